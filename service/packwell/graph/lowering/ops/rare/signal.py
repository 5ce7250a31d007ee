"""Lowers Fourier transforms and the mel filter bank. A complex number is a last axis of two."""

from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.views import View, symbolic_view, with_size

_PASSES = 8  # over its elements that a transform costs, roughly


def dft(
    b: Builder, x: View, length: View | None, axis: View, *, inverse: int = 0, onesided: int = 0
) -> View:
    """Lower DFT. With `onesided`, the signal is real and only half of its spectrum is kept."""
    time_axis = x.axis(scalar(axis))
    if time_axis == x.rank - 1 or x.shape[-1] not in (1, 2):
        raise InvalidParameter(f"shape {list(x.shape)} must end in 1 or 2, after axis {time_axis}")
    to_real = bool(inverse and onesided)
    if length:
        count = scalar(length)
    elif to_real:
        count = 2 * (x.shape[time_axis] - 1)
    else:
        count = x.shape[time_axis]
    if count < 1:
        raise InvalidParameter(f"the transform's length is {count}, and must be 1 or more")

    def transform(signal: np.ndarray, size: np.ndarray) -> np.ndarray:
        if to_real:
            return np.fft.irfft(_complex(signal), size.item(), time_axis)[..., None]
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(
            _complex(signal), size.item(), time_axis
        )
        return _pairs(
            spectrum.take(range(size.item() // 2 + 1), time_axis) if onesided else spectrum
        )

    bins = count // 2 + 1 if onesided and not inverse else count
    shape = (*with_size(x.shape, time_axis, bins)[:-1], 1 if to_real else 2)
    size = symbolic_view([count], (), np.dtype(np.int64))
    return b.compute_in_numpy(transform, [x, size], shape, x.dtype, _PASSES * (x.size + count))


def frames(b: Builder, x: View, step: View, length: View) -> View:
    """View a signal [batch, time, part] as overlapping frames, for STFT."""
    hop, size = scalar(step), scalar(length)
    if x.rank == 2:  # as PyTorch exports it
        x = x.unsqueezed(2)
    if x.rank != 3 or hop < 1 or not 0 < size <= x.shape[1]:
        raise InvalidParameter(f"shape {list(x.shape)} has no frames of {size}, {hop} apart")
    starts = x.sliced(1, 0, (x.shape[1] - size) // hop + 1, hop)
    shape = (*starts.shape[:2], size, x.shape[2])
    b.check_tensor(shape, x.dtype)
    return x._replace(shape=shape, strides=(*starts.strides[:2], *x.strides[1:]))


def _complex(pairs: np.ndarray) -> np.ndarray:
    wide = pairs.astype(np.result_type(pairs, np.float32))
    return wide[..., 0] + 1j * wide[..., 1] if pairs.shape[-1] == 2 else wide[..., 0]


def _pairs(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1)


def mel_weight_matrix(b: Builder, bins: View, length: View, *others: View, dtype: str) -> View:
    """Lower MelWeightMatrix. `others` are the sample rate and the lowest and highest frequency."""
    shape = (scalar(length) // 2 + 1, scalar(bins))
    if scalar(others[0]) < 1:
        raise InvalidParameter("sample_rate must be 1 or more")
    return b.compute_in_numpy(_triangles, [bins, length, *others], shape, np.dtype(dtype), shape[1])


def _triangles(*arrays: np.ndarray) -> Any:
    """Return the triangular filters as [frequency bin, mel bin]."""
    bins, length, rate, *hertz = (array.item() for array in arrays)
    low, high = 2595 * np.log10(1 + np.array(hertz) / 700)
    mels = low + np.arange(bins + 2) * (high - low) / (bins + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    at = np.arange(length // 2 + 1)[:, None]
    sides = np.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return np.where(at == peak, 1, np.where((left < at) & (at < right), sides, 0))
