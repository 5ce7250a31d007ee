"""Lowers sampling at computed places: each tap's pixel and weight, then one gather and one sum."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT64
from packwell.graph.lowering.builder import Builder, IndexCheck, working_type
from packwell.graph.lowering.image_layout import as_pixels
from packwell.graph.lowering.views import View, channels_last, resized
from packwell.graph.operations.windows import Windows
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import maximum, to_float

TAP_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def grid_sample(b: Builder, x: View, grid: View, *, align_corners: int = 0, **modes: str) -> View:
    rank, dtype = x.rank - 2, np.result_type(working_type(x), working_type(grid))
    if rank < 1 or (grid.rank, *grid.shape[:1], *grid.shape[-1:]) != (x.rank, x.shape[0], rank):
        raise InvalidParameter(f"a grid of {list(grid.shape)} cannot sample {list(x.shape)}")
    places = []
    for axis, length in enumerate(x.shape[2:]):
        given = grid.sliced(rank + 1, rank - 1 - axis, 1)
        half = _number((length - bool(align_corners)) / 2, dtype)
        place = ["sub", ["mul", ["add", given, 1.0], half], 0.0 if align_corners else 0.5]
        places.append(b.compute(place, dtype))
    y = _sampled(b, x, places, prod(grid.shape[1:-1]), bool(align_corners), **modes)
    return b.reshaped(y, (*x.shape[:2], *grid.shape[1:-1]))


def deformable_taps(
    b: Builder, x: View, offsets: View, mask: View | None, *, offset_group: int = 1, **window: Any
) -> View:
    """What DeformConv multiplies by its weights: [batch, channel and tap, output...]."""
    windows, dtype = Windows(**window), working_type(x)
    outputs, taps = windows.output_axes(x.shape), prod(windows.kernel_shape)
    (batch, channels), sizes, rank = x.shape[:2], [out.size for out in outputs], len(outputs)
    wanted = (batch, offset_group * taps * rank, *sizes)
    if offset_group < 1 or channels % offset_group or offsets.shape != wanted:
        raise InvalidParameter(f"the offsets are {list(offsets.shape)}, and must be {list(wanted)}")
    groups = (batch * offset_group, channels // offset_group)
    offsets = b.reshaped(offsets, (groups[0], *windows.kernel_shape, rank, *sizes))
    places = []
    for axis, ((size, stride, dilation), out) in enumerate(zip(windows.axes, outputs, strict=True)):
        ones = (1,) * (2 * rank + 2)
        starts = Table(out.size, dtype, partial(_spaced, stride, -out.before))
        start = b.reshaped(b.tabulated(starts), resized(ones, rank + 2 + axis, out.size))
        reaches = Table(size, dtype, partial(_spaced, dilation, 0))
        reach = b.reshaped(b.tabulated(reaches), resized(ones, 1 + axis, size))
        places.append(
            b.compute(["add", ["add", start, reach], offsets.sliced(rank + 1, axis, 1)], dtype)
        )
    y = _sampled(b, b.reshaped(x, (*groups, *x.shape[2:])), places, taps * prod(sizes))
    if mask:
        by_group = mask.broadcast((batch, offset_group * taps, *sizes))
        y = b.compute(["mul", y, b.reshaped(by_group, (groups[0], 1, y.shape[2]))], x.dtype)
    return b.reshaped(y, (batch, channels * taps, *sizes))


def _spaced(step: int, first: int, index: int) -> int:
    return first + step * index


def _number(value: float, dtype: np.dtype) -> View:
    return View.of_symbols([to_float(value)], (), dtype)


def _sampled(
    b: Builder,
    x: View,
    places: Sequence[View],
    count: int,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> View:
    """Sample `count` points of each image into [batch, channel, point]. `places` are by axis."""
    (batch, channels), rank, dtype = x.shape[:2], len(places), places[0].dtype
    b.check_sides(x.shape[2:])
    pixel, weight = View.of(np.zeros((), INT64)), View.of(np.ones((), dtype))
    for axis, length in enumerate(x.shape[2:]):
        # Each spatial axis has an axis of taps: [batch, tap..., point].
        place, last = (
            b.reshaped(places[axis], (batch, *[1] * rank, count)),
            _number(length - 1, dtype),
        )
        taps = np.reshape(TAP_OFFSETS[mode], resized((1,) * (rank + 1), axis, -1)).astype(dtype)
        tap: Any = ["add", ["round" if mode == "nearest" else "floor", place], View.of(taps)]
        own = _weight(mode, ["abs", ["sub", tap, place]])
        if padding_mode == "zeros":
            own = ["where", ["equal", tap, ["clamp", tap, 0.0, last]], own, 0.0]
        elif padding_mode == "reflection":
            period = _number(maximum(2 * (length - align_corners), 1), dtype)
            tap = ["sub", tap, ["mul", ["floor", ["div", tap, period]], period]]
            tap = ["min", tap, ["sub", ["sub", period, tap], float(not align_corners)]]
        index = b.compute(["where", ["equal", tap, tap], ["clamp", tap, 0.0, last], 0.0], INT64)
        size = View.of_symbols([length], (), INT64)
        pixel = b.compute(["add", ["mul", pixel, size], index], INT64)
        weight = b.compute(["mul", weight, own], dtype)

    corners = len(TAP_OFFSETS[mode]) ** rank
    taken = b.new((batch, channels, corners * count), x.dtype, channels_last(3))
    pixels = b.reshaped(as_pixels(b, x), (batch, channels, prod(x.shape[2:])))
    listed = b.reshaped(pixel, (batch, 1, corners * count)).broadcast(taken.shape)
    b.take(pixels, listed, taken, IndexCheck(2))
    taken = b.reshaped(taken, (batch, channels, corners, count))
    weight = b.reshaped(weight, (batch, 1, corners, count))
    # The padding's zeros must not make a NaN of an infinity at the edge.
    parts = b.compute(["where", ["equal", weight, 0.0], 0.0, ["mul", taken, weight]], dtype)
    return b.reshaped(b.reduced("add", parts, [2], x.dtype), (batch, channels, count))


def _weight(mode: str, distance: list[Any]) -> list[Any]:
    if mode == "nearest":
        return ["affine", distance, 0.0, 1.0]
    if mode == "linear":
        return ["sub", 1.0, distance]
    a, square = -0.75, ["mul", distance, distance]
    near = ["affine", ["affine", distance, a + 2, -(a + 3)], square, 1.0]
    far = ["affine", ["affine", distance, a, -5 * a], square, ["affine", distance, 8 * a, -4 * a]]
    return ["where", ["less", distance, 1.0], near, far]
