"""Lowers pooling in 1-D and 2-D, and its inverse."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.lowering.arithmetic import float_indices, position_of
from packwell.graph.lowering.builder import INT64
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, channels_last
from packwell.graph.lowering.windows import (
    DATATYPE_OF,
    Windows,
    as_pixels,
    image,
    new_pixels,
)
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.elementwise import scatter_step
from packwell_kernels.runtime.program import Step
from packwell_kernels.spatial.pooling import LARGEST_WINDOW, Pooling


def max_pool(
    b: Recorder, x: View, *, indices: bool, storage_order: int = 0, **attributes: Any
) -> list[View]:
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)

    def step(pooling: Pooling) -> Step:
        _tap_counts(x, windows, output_axes)
        return pooling.maximum()

    x = as_pixels(b, x)
    y = _pool(b, x, windows, output_axes, step)
    return [y, _indices(b, x, y, windows, output_axes, storage_order)] if indices else [y]


def average_pool(b: Recorder, x: View, *, count_include_pad: int = 0, **attributes: Any) -> View:
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)

    def step(pooling: Pooling) -> Step:
        return pooling.average(_tap_counts(x, windows, output_axes, bool(count_include_pad)))

    return _pool(b, as_pixels(b, x), windows, output_axes, step)


def _tap_counts(
    x: View, windows: Windows, output_axes: Sequence[OutputAxis], with_padding: bool = False
) -> list[np.ndarray]:
    """For each output row, and for each column, the taps that fall on the input."""
    counts = [np.ones(1)] * (2 - len(output_axes))
    for window, out, size in zip(windows.axes, output_axes, x.shape[2:], strict=True):
        counts.append(out.tap_counts(size, window, with_padding))
        if not counts[-1].all():
            raise InvalidParameter(f"on shape {list(x.shape)}, a window lies wholly in the padding")
    return counts


def _pool(
    b: Recorder,
    x: View,
    windows: Windows,
    output_axes: Sequence[OutputAxis],
    step: Callable[[Pooling], Step],
) -> View:
    if (taps := prod(windows.kernel_shape)) > LARGEST_WINDOW:
        raise UnsupportedParameter(f"a window has {taps} pixels, and the limit is {LARGEST_WINDOW}")
    y = new_pixels(b, (*x.shape[:2], *(out.size for out in output_axes)), x.dtype)
    geometry = (windows.pair, image(x), image(y), leading_padding(output_axes))
    pooling = Pooling(b.target, DATATYPE_OF[x.dtype], *geometry, b.threads)
    b.meter.charge(0, y.size * taps)
    b.meter.charge_table(sum(y.shape[2:]))
    b.native([x, y], lambda: [step(pooling)])
    return y


def _indices(
    b: Recorder,
    x: View,
    y: View,
    windows: Windows,
    output_axes: Sequence[OutputAxis],
    storage_order: int,
) -> View:
    """Compute MaxPool's indices: where in the whole of `x` each maximum first occurs."""
    plane, spatial = x.shape[2:], range(2, x.rank)
    taps = {}
    for axis, window, out in zip(spatial, windows.axes, output_axes, strict=True):
        b.check_sides([out.size * window.size])
        b.meter.charge_table(out.size * window.size)
        starts = np.arange(out.size)[:, None] * window.stride - out.before
        at = (starts + np.arange(window.size) * window.dilation).reshape(-1)
        taps[axis] = np.where((at >= 0) & (at < x.shape[axis]), at, -1)

    def unfolded(tensor: View, fill: float) -> View:
        """Gather the windows, as [batch, channel] and then [output, tap] for each spatial axis."""
        shape = (*tensor.shape[:2], *map(len, taps.values()))
        result = b.new(shape, tensor.dtype, channels_last(x.rank))
        b.gather(tensor, taps, result, np.array(fill))
        pairs = zip(y.shape[2:], windows.kernel_shape, strict=True)
        return b.reshaped(result, (*shape[:2], *(size for pair in pairs for size in pair)))

    places = unfolded(b.reshaped(float_indices(b, prod(plane)), (1, 1, *plane)), np.inf)
    tap_axes = range(3, places.rank, 2)
    maxima = b.reshaped(y, (*y.shape[:2], *(n for size in y.shape[2:] for n in (size, 1))))
    within = b.reshaped(position_of(b, unfolded(x, 0), maxima, places, tap_axes), y.shape)
    offset: Any = within
    if storage_order and len(plane) == 2:
        row = ["div", within, plane[1]]
        offset = ["add", ["mul", ["sub", within, ["mul", row, plane[1]]], plane[0]], row]
    b.meter.charge_table(prod(x.shape[:2]))
    planes = np.arange(prod(x.shape[:2]), dtype=INT64).reshape(*x.shape[:2], *[1] * len(plane))
    return b.compute(["add", offset, View.of(planes * prod(plane))], INT64)


def max_unpool(
    b: Recorder,
    x: View,
    indices: View,
    output_shape: View | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> View:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if indices.shape != x.shape or not x.rank - 2 == rank == len(strides) == len(pads) / 2:
        raise InvalidParameter(
            f"the input {list(x.shape)}, its indices {list(indices.shape)}, kernel_shape "
            f"{kernel_shape}, strides {strides} and pads {pads} must agree"
        )
    sizes = [
        (x.shape[2 + n] - 1) * strides[n] + kernel_shape[n] - sum(pads[n::rank])
        for n in range(rank)
    ]
    y = b.new(output_shape.integers() if output_shape else (*x.shape[:2], *sizes), x.dtype)
    indices, outside = b.arranged(indices), b.new((), INT64)

    def check(indices: np.ndarray, outside: np.ndarray) -> None:
        if outside >= 0:
            index = indices.flat[int(outside)]
            raise InvalidParameter(f"index {index} is outside the output, of shape {list(y.shape)}")

    b.meter.charge(0, x.size + y.size)
    tensors = [b.arranged(x), indices, y, outside]
    b.native(tensors, lambda: [scatter_step(b.target, x.dtype, x.size, y.size)])
    b.call([indices, outside], check)
    return y
