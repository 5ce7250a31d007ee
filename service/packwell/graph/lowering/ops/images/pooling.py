"""Lowers MaxPool, AveragePool and MaxUnpool. The rare path reduces the unfolded windows."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import INT32, INT64
from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.image_layout import (
    DATATYPE_OF,
    image_of,
    new_image_output,
    to_channels_last,
)
from packwell.graph.lowering.ops.arithmetic import float_indices, per_axis, position_of
from packwell.graph.lowering.ops.images.unfolding import batch_as_depth, depth_as_batch, unfolded
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, symbolic_view
from packwell.graph.operations.windows import Windows
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import Step, Table
from packwell_kernels.spatial.pooling import LARGEST_WINDOW, Pooling

_OUTSIDE = IndexCheck(0, False, "index {index} is outside the output, of {size} elements")


def max_pool(
    b: Builder, x: View, *, indices: bool, storage_order: int = 0, **attributes: Any
) -> list[View]:
    """Lower MaxPool. With `indices`, a second output says where each maximum lies."""
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)
    _check_windows(x, windows, output_axes)
    if isinstance(b, Recorder):
        x = to_channels_last(b, x)
        y = _pool(b, x, windows.axes, output_axes, lambda pooling, _: pooling.maximum())
    else:
        y = _reduced_taps(b, "max", unfolded(b, x, windows.axes, output_axes, -np.inf))
    return [y, _indices(b, x, y, windows, output_axes, storage_order)] if indices else [y]


def average_pool(
    b: Builder, x: View, *, count_include_pad: int = 0, divides: int = 1, **attributes: Any
) -> View:
    """Lower AveragePool. Unless it `divides`, it gives each window's sum."""
    windows = Windows(**attributes)
    output_axes = windows.output_axes(x.shape)
    with_padding = bool(count_include_pad)
    _check_windows(x, windows, output_axes, with_padding)

    def divisors(length: int, window: Window, out: OutputAxis) -> Table:
        if divides:
            return out.tap_counts(length, window, with_padding)
        return Table(out.size, INT32, lambda _: 1)

    def average(pooling: Pooling, outputs: Sequence[OutputAxis]) -> Step:
        return pooling.average(list(map(divisors, pooling.source.size, pooling.windows, outputs)))

    if isinstance(b, Recorder):
        return _pool(b, to_channels_last(b, x), windows.axes, output_axes, average)
    y = _reduced_taps(b, "add", unfolded(b, x, windows.axes, output_axes, 0))
    for axis, table in enumerate(map(divisors, x.shape[2:], windows.axes, output_axes), 2):
        y = b.compute(["div", y, per_axis(b, b.tabulated(table), y, axis)], x.dtype)
    return y


def _check_windows(
    x: View, windows: Windows, output_axes: Sequence[OutputAxis], with_padding: bool = False
) -> None:
    """Raise if a window has no element to count."""
    for window, out, size in zip(windows.axes, output_axes, x.shape[2:], strict=True):
        if out.empty_window(size, window, with_padding) is not None:
            raise InvalidParameter(f"on shape {list(x.shape)}, a window lies wholly in the padding")


def _pool(
    b: Recorder,
    x: View,
    windows: Sequence[Window],
    outputs: Sequence[OutputAxis],
    step: Callable[[Pooling, Sequence[OutputAxis]], Step],
) -> View:
    """Record the pooling kernel on a channels-last tensor. `step` chooses what it computes."""
    if len(windows) == 3:  # Maxima and means are separable: each plane first, and then the depth.
        batch, channels, depth = x.shape[:3]
        down, *plane = outputs
        y = _pool(b, to_channels_last(b, depth_as_batch(b, x)), windows[1:], plane, step)
        pixels = OutputAxis(prod(y.shape[2:]), 0, 0)
        y = b.reshaped(batch_as_depth(b, y, batch, depth), (batch, channels, depth, pixels.size))
        y = _pool(b, to_channels_last(b, y), [windows[0], Window(1)], [down, pixels], step)
        return b.reshaped(y, (batch, channels, *(out.size for out in outputs)))
    if (taps := prod(window.size for window in windows)) > LARGEST_WINDOW:
        raise UnsupportedParameter(f"a window has {taps} pixels, and the limit is {LARGEST_WINDOW}")
    y = new_image_output(b, (*x.shape[:2], *(out.size for out in outputs)), x.dtype)
    *_, rows, columns = Window(1), *windows
    geometry = ((rows, columns), image_of(x), image_of(y), leading_padding(outputs))
    pooling = Pooling(b.target, DATATYPE_OF[x.dtype], *geometry, b.threads)
    b.meter.charge(0, y.size * taps)
    b.add_steps([x, y], lambda: [step(pooling, [OutputAxis(1, 0, 0), *outputs][-2:])])
    return y


def _reduced_taps(b: Builder, function: str, x: View) -> View:
    """Reduce the axes of taps in an `unfolded` tensor, and drop them."""
    y = b.reduced(function, x, range(3, x.rank, 2), x.dtype)
    return y.transposed([0, 1, *range(2, x.rank, 2)])


def _indices(
    b: Builder,
    x: View,
    y: View,
    windows: Windows,
    output_axes: Sequence[OutputAxis],
    storage_order: int,
) -> View:
    """Compute MaxPool's indices: where in the whole of `x` each maximum first occurs."""
    plane = x.shape[2:]
    numbered = b.reshaped(float_indices(b, prod(plane)), (1, 1, *plane))
    taps = unfolded(b, x, windows.axes, output_axes, 0)
    tap_positions = unfolded(b, numbered, windows.axes, output_axes, np.inf)
    maxima = b.reshaped(y, (*y.shape[:2], *(n for size in y.shape[2:] for n in (size, 1))))
    offset: Any = b.reshaped(
        position_of(b, taps, maxima, tap_positions, range(3, taps.rank, 2)), y.shape
    )
    if storage_order:  # The first axis is then the fastest.
        rest, offset = offset, 0
        for length in reversed(plane):
            size = symbolic_view([length], (), INT64)
            quotient = ["div", rest, size]
            remainder = ["sub", rest, ["mul", quotient, size]]
            offset = ["add", ["mul", offset, size], remainder]
            rest = quotient
    planes = b.tabulated(Table(prod(x.shape[:2]), INT64, lambda index: index * prod(plane)))
    return b.compute(["add", offset, b.reshaped(planes, (*x.shape[:2], *[1] * len(plane)))], INT64)


def max_unpool(
    b: Builder,
    x: View,
    indices: View,
    output_shape: View | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> View:
    """Lower MaxUnpool, which puts each value at its flat index in a tensor of zeros."""
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    pads = pads or [0] * 2 * rank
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
    b.copy(View.of(np.zeros((), x.dtype)).broadcast(y.shape), y)
    flat, flat_indices, values = (b.reshaped(tensor, [tensor.size]) for tensor in (y, indices, x))
    b.put(flat, flat_indices, values, _OUTSIDE)
    return y
