"""Lowers resizing. Sizes and coordinates round in f32, as in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import BOOL
from packwell.graph.lowering.builder import Builder, working_type
from packwell.graph.lowering.image_layout import DATATYPE_OF, as_pixels, image, new_pixels
from packwell.graph.lowering.ops.arithmetic import along
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Shape, View, checked_axes, resized
from packwell.graph.operations.resampling import (
    COORDINATES,
    POLICIES,
    ROUNDINGS,
    AxisScale,
    Filter,
    Transformation,
    corners,
    cropped,
)
from packwell_kernels.elementwise import MAX_TABLES
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import (
    Op,
    apply,
    both,
    ceil,
    clip,
    either,
    floor,
    hint,
    holds,
    is_finite,
    is_static,
    maximum,
    minimum,
    select,
    single,
    to_float,
    to_integer,
)
from packwell_kernels.spatial.resize import Coordinates, bilinear

_EXACT_REPEATS = 1 << 20  # outputs along an axis, below which no rounding moves a repeated pixel


def resize(
    b: Builder,
    x: View,
    scales: View | None = None,
    sizes: View | None = None,
    roi: View | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
    extrapolation_value: float = 0.0,
    **filter_: Any,
) -> View:
    scalings = _axis_scales(x, scales, sizes, roi, axes, keep_aspect_ratio_policy)
    shape = tuple(scalings[n].made if n in scalings else size for n, size in enumerate(x.shape))
    b.check(shape, x.dtype)
    b.check_sides(shape)
    if 0 in shape[1:]:
        return b.new(shape, x.dtype)
    coordinate = COORDINATES[coordinate_transformation_mode]
    if mode == "nearest":
        y = _nearest(b, x, shape, scalings, coordinate, nearest_mode)
    elif mode == "cubic" or filter_.get("antialias"):
        y = _by_axis(b, x, scalings, partial(_filtered, b, coordinate, Filter(mode, **filter_)))
    elif isinstance(b, Recorder) and x.rank in (3, 4) and scalings.keys() <= {2, 3}:
        y = _bilinear(
            b, x, shape, {n: partial(_inside, coordinate, s) for n, s in scalings.items()}
        )
    else:
        y = _by_axis(b, x, scalings, partial(_interpolated, b, coordinate))
    for axis, scaling in scalings.items() if coordinate is cropped else ():
        flags = b.tabulated(Table(scaling.made, BOOL, partial(_is_inside, scaling)))
        value = View.of(np.array(extrapolation_value).astype(x.dtype))
        y = b.compute(["where", along(b, flags, y, axis), y, value], x.dtype)
    return y


def _inside(coordinate: Transformation, scaling: AxisScale, index: int) -> Any:
    return clip(coordinate(index, scaling), 0, scaling.given - 1)


def _is_inside(scaling: AxisScale, index: int) -> Any:
    return cropped(index, scaling) == _inside(cropped, scaling, index)


def _nearest(
    b: Builder,
    x: View,
    shape: Shape,
    scalings: Mapping[int, AxisScale],
    coordinate: Transformation,
    nearest_mode: str,
) -> View:
    def nearest(scaling: AxisScale, index: Any) -> Any:
        at = _inside(coordinate, scaling, index)
        if nearest_mode == "opset_10":  # It has no attribute for the rounding.
            return to_integer(select(scaling.scale < 1, ceil(at), floor(at)))
        return to_integer(ROUNDINGS[nearest_mode](at))

    def repeats(scaling: AxisScale) -> int:
        """How often each element is repeated, if that is all that happens along an axis."""
        count = hint(scaling.made) // max(hint(scaling.given), 1)
        if coordinate in (corners, cropped) or not 1 < count <= 64:
            return 0
        sample = nearest(AxisScale(3, 3 * count, float(count)), np.arange(3 * count))
        is_whole = both(scaling.made == count * scaling.given, scaling.scale == count)
        fits = both(is_whole, scaling.made < _EXACT_REPEATS)
        return count if (sample == np.arange(3).repeat(count)).all() and holds(fits) else 0

    def position(axis: int, index: int) -> Any:
        return index // counts[axis] if counts[axis] else nearest(scalings[axis], index)

    counts = tuple(repeats(scalings[n]) if n in scalings else 1 for n in range(x.rank))
    result = b.result(shape, x.dtype, x.order)
    b.gather(x, {axis: partial(position, axis) for axis in scalings}, result, 0)
    if isinstance(b, Recorder) and 0 < len(scalings) <= MAX_TABLES and x.size and all(counts):
        b.mark_upsampled(x, counts, result)
    return result


def _axis_scales(
    x: View,
    scales: View | None,
    sizes: View | None,
    roi: View | None,
    axes: Sequence[int] | None,
    policy: str,
) -> dict[int, AxisScale]:
    """Return the scale of each axis that changes."""
    listed = checked_axes(range(x.rank) if axes is None else axes, x.rank)
    given = [x.shape[axis] for axis in listed]
    present = [tensor for tensor in (scales, sizes) if tensor and tensor.size]
    if len(present) != 1 or present[0].size != len(listed):
        raise InvalidParameter(f"either scales or sizes must give {len(listed)} numbers")
    numbers = present[0].values()
    if present[0] is scales:
        factors = [single(number) for number in numbers]
        made = [floor(single(k * single(n))) for k, n in zip(factors, given, strict=True)]
    else:
        factors, made = list(map(_ratio, numbers, given)), numbers
        if policy in POLICIES:
            factors = [reduce(POLICIES[policy], factors)] * len(factors)
            made = [floor(single(single(factors[0] * single(n)) + 0.5)) for n in given]
    if not all(is_finite(n) and is_finite(k) and k > 0 for n, k in zip(made, factors, strict=True)):
        raise InvalidParameter(f"sizes {given} cannot be resized by {numbers}")
    bounds = roi.values() if roi and roi.size else [0.0] * len(listed) + [1.0] * len(listed)
    if len(bounds) != 2 * len(listed) or not all(map(is_finite, bounds)):
        raise InvalidParameter(f"roi must give a start and an end for each of {len(listed)} axes")
    found = {}
    for axis, size, wanted, factor, start, end in zip(
        listed, given, made, factors, bounds, bounds[len(listed) :], strict=False
    ):
        if is_static(factor) and factor == int(factor) and size * int(factor) < 1 << 24:
            wanted = size * int(factor) if present[0] is scales else wanted  # Exact in f32.
        if isinstance(hint(wanted), float):
            wanted = to_integer(minimum(wanted, 2.0**62))
        if either(either(factor != 1, wanted != size), either(start != 0, end != 1)):
            found[axis] = AxisScale(size, wanted, factor, start, end)
    return found


def _ratio(made: int, given: int) -> float:
    return select(made == given, 1.0, single(apply(Op.FLOAT_DIVIDE, single(made), single(given))))


def _bilinear(b: Recorder, x: View, shape: Shape, places: Mapping[int, Coordinates]) -> View:
    b.meter.charge(0, 4 * prod(shape))
    *_, rows, columns = to_float, *(places.get(axis, to_float) for axis in range(2, x.rank))
    x, y = as_pixels(b, x), new_pixels(b, shape, x.dtype)
    arguments = (b.target, DATATYPE_OF[x.dtype], image(x), image(y), rows, columns, b.threads)
    b.native([x, y], lambda: [bilinear(*arguments)])
    return y


def _by_axis(
    b: Builder,
    x: View,
    scalings: Mapping[int, AxisScale],
    resample: Callable[[View, int, AxisScale, np.dtype], View],
) -> View:
    """Resample one axis at a time in floats, and round once at the end."""
    dtype, working = x.dtype, working_type(x)
    for axis, scaling in scalings.items():
        x = resample(x, axis, scaling, working)
    if dtype == x.dtype or dtype.kind == "f":
        return x if dtype == x.dtype else b.compute(["cast", x], dtype)
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return b.compute(["clamp", ["floor", ["add", x, 0.5]], *map(float, limits)], dtype)


def _interpolated(
    b: Builder, coordinate: Transformation, x: View, axis: int, scaling: AxisScale, dtype: np.dtype
) -> View:
    place = partial(_inside, coordinate, scaling)
    low, high = (b.new(resized(x.shape, axis, scaling.made), x.dtype, x.order) for _ in range(2))
    b.gather(x, {axis: lambda index: to_integer(floor(place(index)))}, low, 0)
    b.gather(x, {axis: lambda index: to_integer(ceil(place(index)))}, high, 0)
    weights = Table(scaling.made, dtype, lambda index: place(index) - floor(place(index)))
    spread = along(b, b.tabulated(weights), low, axis)
    return b.compute(["affine", ["sub", high, low], spread, low], dtype)


def _filtered(
    b: Builder,
    coordinate: Transformation,
    filter_: Filter,
    x: View,
    axis: int,
    scaling: AxisScale,
    dtype: np.dtype,
) -> View:
    """Gather each output's taps, as [tap, output], and take their weighted mean."""
    narrowing = minimum(scaling.scale, 1.0) if filter_.antialias else 1.0
    reach = to_integer(minimum(ceil(filter_.support / narrowing), 2.0**32))
    made, last = maximum(scaling.made, 1), scaling.given - 1

    def tap(index: int) -> Any:
        return floor(coordinate(index % made, scaling)) + (index // made + 1 - reach)

    def weight(index: int) -> Any:
        at = tap(index)
        value = filter_.weight(abs(at - coordinate(index % made, scaling)) * narrowing)
        return value * (at == clip(at, 0, last)) if filter_.exclude_outside else value

    b.check_sides([count := 2 * reach * scaling.made])
    taps = b.new(resized(x.shape, axis, count), x.dtype, x.order)
    b.gather(x, {axis: lambda index: to_integer(clip(tap(index), 0, last))}, taps, 0)
    split, ones = (2 * reach, scaling.made), [1] * (x.rank - axis - 1)
    weights = b.reshaped(b.tabulated(Table(count, dtype, weight)), (*split, *ones))
    weights = b.compute(["div", weights, b.reduced("add", weights, [0], dtype)], dtype)
    taps = b.reshaped(taps, (*x.shape[:axis], *split, *x.shape[axis + 1 :]))
    # Every output has as many taps, and a spare one must not spread a NaN or an infinity.
    parts = b.compute(["where", ["equal", weights, 0.0], 0.0, ["mul", taps, weights]], dtype)
    total = b.reduced("add", parts, [axis], dtype)
    return b.reshaped(total, resized(x.shape, axis, scaling.made))
