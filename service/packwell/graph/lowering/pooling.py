"""Lowers pooling in 1-D and 2-D, and its inverse."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.lowering.arithmetic import float_indices, position_of
from packwell.graph.lowering.builder import INT64
from packwell.graph.lowering.movement import PAD_MODES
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
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import Step, Table
from packwell_kernels.spatial.pooling import LARGEST_WINDOW, Pooling


def max_pool(
    b: Recorder, x: View, *, indices: bool, storage_order: int = 0, **attributes: Any
) -> list[View]:
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)

    _check_windows(x, windows, output_axes)
    x = as_pixels(b, x)
    y = _pool(b, x, windows, output_axes, Pooling.maximum)
    return [y, _indices(b, x, y, windows, output_axes, storage_order)] if indices else [y]


def average_pool(b: Recorder, x: View, *, count_include_pad: int = 0, **attributes: Any) -> View:
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)

    with_padding = bool(count_include_pad)
    _check_windows(x, windows, output_axes, with_padding)
    outputs, lengths = [OutputAxis(1, 0, 0), *output_axes][-2:], image(x := as_pixels(b, x)).size
    counts = list(map(OutputAxis.tap_counts, outputs, lengths, windows.pair, [with_padding] * 2))
    return _pool(b, x, windows, output_axes, lambda pooling: pooling.average(counts))


def _check_windows(
    x: View, windows: Windows, output_axes: Sequence[OutputAxis], with_padding: bool = False
) -> None:
    for window, out, size in zip(windows.axes, output_axes, x.shape[2:], strict=True):
        if out.empty_window(size, window, with_padding) is not None:
            raise InvalidParameter(f"on shape {list(x.shape)}, a window lies wholly in the padding")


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
    lengths = [out.size * size for out, size in zip(output_axes, windows.kernel_shape, strict=True)]
    b.check_sides(lengths)

    def tap(length: int, window: Window, out: OutputAxis, index: int) -> int:
        at = index // window.size * window.stride + index % window.size * window.dilation
        return PAD_MODES["constant"](at - out.before, length)

    taps = dict(
        zip(spatial, map(partial, repeat(tap), plane, windows.axes, output_axes), strict=True)
    )

    def unfolded(tensor: View, fill: float) -> View:
        """Gather the windows, as [batch, channel] and then [output, tap] for each spatial axis."""
        shape = (*tensor.shape[:2], *lengths)
        result = b.new(shape, tensor.dtype, channels_last(x.rank))
        b.gather(tensor, taps, result, fill)
        pairs = zip(y.shape[2:], windows.kernel_shape, strict=True)
        return b.reshaped(result, (*shape[:2], *(size for pair in pairs for size in pair)))

    places = unfolded(b.reshaped(float_indices(b, prod(plane)), (1, 1, *plane)), np.inf)
    tap_axes = range(3, places.rank, 2)
    maxima = b.reshaped(y, (*y.shape[:2], *(n for size in y.shape[2:] for n in (size, 1))))
    within = b.reshaped(position_of(b, unfolded(x, 0), maxima, places, tap_axes), y.shape)
    offset: Any = within
    if storage_order and len(plane) == 2:
        height, width = (View.of_symbols([side], (), INT64) for side in plane)
        row = ["div", within, width]
        offset = ["add", ["mul", ["sub", within, ["mul", row, width]], height], row]
    planes = b.tabulated(Table(prod(x.shape[:2]), INT64, lambda index: index * prod(plane)))
    return b.compute(["add", offset, b.reshaped(planes, (*x.shape[:2], *[1] * len(plane)))], INT64)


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
    y = b.new(output_shape.values() if output_shape else (*x.shape[:2], *sizes), x.dtype)
    indices, outside = b.arranged(indices), b.new((), INT64)

    b.meter.charge(0, x.size + y.size)
    tensors = [b.arranged(x), indices, y, outside]
    b.native(tensors, lambda: [scatter_step(b.target, x.dtype, x.size, y.size)])
    b.call([indices, y, outside], _check_scattered)
    return y


def _check_scattered(indices: np.ndarray, y: np.ndarray, outside: np.ndarray) -> None:
    if outside >= 0:
        index = indices.flat[int(outside)]
        raise InvalidParameter(f"index {index} is outside the output, of shape {list(y.shape)}")
