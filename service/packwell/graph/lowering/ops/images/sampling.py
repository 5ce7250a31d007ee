"""Lowers GridSample and DeformableTaps, which sample an image at computed coordinates.

Formulas find each tap's pixel and weight, and then one gather and one sum give the samples.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT64
from packwell.graph.lowering.builder import Builder, IndexCheck, check_axis_lengths, working_type
from packwell.graph.lowering.image_layout import to_channels_last
from packwell.graph.lowering.views import View, channels_last, symbolic_view, with_size
from packwell.graph.operations.windows import Windows
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import maximum, to_float

_TAP_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def grid_sample(b: Builder, x: View, grid: View, *, align_corners: int = 0, **modes: str) -> View:
    """Lower GridSample. The grid's coordinates run from -1 to 1, and give the last axis first."""
    rank = x.rank - 2
    dtype = np.result_type(working_type(x), working_type(grid))
    if rank < 1 or (grid.rank, *grid.shape[:1], *grid.shape[-1:]) != (x.rank, x.shape[0], rank):
        raise InvalidParameter(f"a grid of {list(grid.shape)} cannot sample {list(x.shape)}")
    coordinates = []
    for axis, length in enumerate(x.shape[2:]):
        normalized = grid.sliced(rank + 1, rank - 1 - axis, 1)
        half = _scalar_view((length - 1 if align_corners else length) / 2, dtype)
        coordinate = ["sub", ["mul", ["add", normalized, 1.0], half], 0.0 if align_corners else 0.5]
        coordinates.append(b.compute(coordinate, dtype))
    y = _sampled(b, x, coordinates, prod(grid.shape[1:-1]), bool(align_corners), **modes)
    return b.reshaped(y, (*x.shape[:2], *grid.shape[1:-1]))


def deformable_taps(
    b: Builder, x: View, offsets: View, mask: View | None, *, offset_group: int = 1, **window: Any
) -> View:
    """Return what a deformable convolution multiplies by its weights.

    The result is [batch, channel and tap, output...], with each tap sampled at its own offset.
    """
    windows = Windows(**window)
    dtype = working_type(x)
    outputs = windows.output_axes(x.shape)
    taps = prod(windows.kernel_shape)
    batch, channels = x.shape[:2]
    sizes = [out.size for out in outputs]
    rank = len(outputs)
    wanted = (batch, offset_group * taps * rank, *sizes)
    if offset_group < 1 or channels % offset_group or offsets.shape != wanted:
        raise InvalidParameter(f"the offsets are {list(offsets.shape)}, and must be {list(wanted)}")
    groups = (batch * offset_group, channels // offset_group)
    offsets = b.reshaped(offsets, (groups[0], *windows.kernel_shape, rank, *sizes))
    coordinates = []
    for axis, ((size, stride, dilation), out) in enumerate(zip(windows.axes, outputs, strict=True)):
        ones = (1,) * (2 * rank + 2)
        starts = Table(out.size, dtype, partial(_spaced, stride, -out.before))
        start = b.reshaped(b.tabulated(starts), with_size(ones, rank + 2 + axis, out.size))
        reaches = Table(size, dtype, partial(_spaced, dilation, 0))
        reach = b.reshaped(b.tabulated(reaches), with_size(ones, 1 + axis, size))
        coordinates.append(
            b.compute(["add", ["add", start, reach], offsets.sliced(rank + 1, axis, 1)], dtype)
        )
    y = _sampled(b, b.reshaped(x, (*groups, *x.shape[2:])), coordinates, taps * prod(sizes))
    if mask:
        by_group = mask.broadcast((batch, offset_group * taps, *sizes))
        y = b.compute(["mul", y, b.reshaped(by_group, (groups[0], 1, y.shape[2]))], x.dtype)
    return b.reshaped(y, (batch, channels * taps, *sizes))


def _spaced(step: int, first: int, index: int) -> int:
    return first + step * index


def _scalar_view(value: float, dtype: np.dtype) -> View:
    return symbolic_view([to_float(value)], (), dtype)


def _sampled(
    b: Builder,
    x: View,
    coordinates: Sequence[View],
    count: int,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> View:
    """Sample `count` points of each image into [batch, channel, point].

    `coordinates` has a tensor for each spatial axis, in pixels.
    """
    batch, channels = x.shape[:2]
    rank = len(coordinates)
    dtype = coordinates[0].dtype
    check_axis_lengths(x.shape[2:])
    pixel = View.of(np.zeros((), INT64))
    weight = View.of(np.ones((), dtype))
    for axis, length in enumerate(x.shape[2:]):
        # Each spatial axis has an axis of taps: [batch, tap..., point].
        coordinate = b.reshaped(coordinates[axis], (batch, *[1] * rank, count))
        last = _scalar_view(length - 1, dtype)
        taps = np.reshape(_TAP_OFFSETS[mode], with_size((1,) * (rank + 1), axis, -1)).astype(dtype)
        tap: Any = ["add", ["round" if mode == "nearest" else "floor", coordinate], View.of(taps)]
        axis_weight = _weight(mode, ["abs", ["sub", tap, coordinate]])
        if padding_mode == "zeros":
            axis_weight = ["where", ["equal", tap, ["clamp", tap, 0.0, last]], axis_weight, 0.0]
        elif padding_mode == "reflection":
            span = length - 1 if align_corners else length
            period = _scalar_view(maximum(2 * span, 1), dtype)
            tap = ["sub", tap, ["mul", ["floor", ["div", tap, period]], period]]
            tap = ["min", tap, ["sub", ["sub", period, tap], 0.0 if align_corners else 1.0]]
        index = b.compute(["where", ["equal", tap, tap], ["clamp", tap, 0.0, last], 0.0], INT64)
        size = symbolic_view([length], (), INT64)
        pixel = b.compute(["add", ["mul", pixel, size], index], INT64)
        weight = b.compute(["mul", weight, axis_weight], dtype)

    corners = len(_TAP_OFFSETS[mode]) ** rank
    taken = b.new((batch, channels, corners * count), x.dtype, channels_last(3))
    pixels = b.reshaped(to_channels_last(b, x), (batch, channels, prod(x.shape[2:])))
    indices = b.reshaped(pixel, (batch, 1, corners * count)).broadcast(taken.shape)
    b.take(pixels, indices, taken, IndexCheck(2))
    taken = b.reshaped(taken, (batch, channels, corners, count))
    weight = b.reshaped(weight, (batch, 1, corners, count))
    # The padding's zeros must not make a NaN of an infinity at the edge.
    parts = b.compute(["where", ["equal", weight, 0.0], 0.0, ["mul", taken, weight]], dtype)
    return b.reshaped(b.reduced("add", parts, [2], x.dtype), (batch, channels, count))


def _weight(mode: str, distance: list[Any]) -> list[Any]:
    """Return the expression for the weight of a tap at this distance from the coordinate."""
    if mode == "nearest":
        return ["affine", distance, 0.0, 1.0]
    if mode == "linear":
        return ["sub", 1.0, distance]
    a = -0.75  # the cubic kernel's coefficient
    square = ["mul", distance, distance]
    near = ["affine", ["affine", distance, a + 2, -(a + 3)], square, 1.0]
    far = ["affine", ["affine", distance, a, -5 * a], square, ["affine", distance, 8 * a, -4 * a]]
    return ["where", ["less", distance, 1.0], near, far]
