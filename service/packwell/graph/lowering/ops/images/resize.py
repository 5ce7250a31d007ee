"""Lowers Resize. Sizes and coordinates round in f32, as in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import BOOL
from packwell.graph.lowering.builder import Builder, check_axis_lengths, working_type
from packwell.graph.lowering.image_layout import (
    DATATYPE_OF,
    image_of,
    new_image_output,
    to_channels_last,
)
from packwell.graph.lowering.ops.arithmetic import per_axis
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Shape, View, checked_axes, with_size
from packwell.graph.operations.resampling import (
    COORDINATES,
    POLICIES,
    ROUNDINGS,
    AxisScale,
    ResizeFilter,
    Transformation,
    align_corners,
    crop_and_resize,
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
    """Lower Resize. Only nearest and bilinear modes have kernels of their own.

    The other modes are built from gathers and formulas, one axis at a time.
    """
    scalings = _axis_scales(x, scales, sizes, roi, axes, keep_aspect_ratio_policy)
    shape = tuple(
        scalings[n].output_size if n in scalings else size for n, size in enumerate(x.shape)
    )
    b.check_tensor(shape, x.dtype)
    check_axis_lengths(shape)
    if 0 in shape[1:]:
        return b.new(shape, x.dtype)
    coordinate = COORDINATES[coordinate_transformation_mode]
    if mode == "nearest":
        y = _nearest(b, x, shape, scalings, coordinate, nearest_mode)
    elif mode == "cubic" or filter_.get("antialias"):
        y = _by_axis(
            b, x, scalings, partial(_filtered, b, coordinate, ResizeFilter(mode, **filter_))
        )
    elif isinstance(b, Recorder) and x.rank in (3, 4) and scalings.keys() <= {2, 3}:
        coordinates = {n: partial(_clamped_coordinate, coordinate, s) for n, s in scalings.items()}
        y = _bilinear(b, x, shape, coordinates)
    else:
        y = _by_axis(b, x, scalings, partial(_interpolated, b, coordinate))
    if coordinate is not crop_and_resize:
        return y
    for axis, scaling in scalings.items():  # Outputs that lie outside the input get a fixed value.
        flags = b.tabulated(Table(scaling.output_size, BOOL, partial(_is_inside, scaling)))
        value = View.of(np.array(extrapolation_value).astype(x.dtype))
        y = b.compute(["where", per_axis(b, flags, y, axis), y, value], x.dtype)
    return y


def _clamped_coordinate(coordinate: Transformation, scaling: AxisScale, index: int) -> Any:
    return clip(coordinate(index, scaling), 0, scaling.input_size - 1)


def _is_inside(scaling: AxisScale, index: int) -> Any:
    return crop_and_resize(index, scaling) == _clamped_coordinate(crop_and_resize, scaling, index)


def _nearest(
    b: Builder,
    x: View,
    shape: Shape,
    scalings: Mapping[int, AxisScale],
    coordinate: Transformation,
    nearest_mode: str,
) -> View:
    """Gather the nearest input for each output, and note an upsampling by whole numbers."""

    def nearest(scaling: AxisScale, index: Any) -> Any:
        at = _clamped_coordinate(coordinate, scaling, index)
        if nearest_mode == "opset_10":  # It has no attribute for the rounding.
            return to_integer(select(scaling.scale < 1, ceil(at), floor(at)))
        return to_integer(ROUNDINGS[nearest_mode](at))

    def repeats(scaling: AxisScale) -> int:
        """Return how often each element is repeated, or 0 if more happens along the axis."""
        count = hint(scaling.output_size) // max(hint(scaling.input_size), 1)
        if coordinate in (align_corners, crop_and_resize) or not 1 < count <= 64:
            return 0
        sample = nearest(AxisScale(3, 3 * count, float(count)), np.arange(3 * count))
        is_whole = both(scaling.output_size == count * scaling.input_size, scaling.scale == count)
        fits = both(is_whole, scaling.output_size < _EXACT_REPEATS)
        return count if (sample == np.arange(3).repeat(count)).all() and holds(fits) else 0

    def position(axis: int, index: int) -> Any:
        return index // counts[axis] if counts[axis] else nearest(scalings[axis], index)

    counts = tuple(repeats(scalings[n]) if n in scalings else 1 for n in range(x.rank))
    result = b.new_output(shape, x.dtype, x.order)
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
    """Return the scale of each axis that changes, from either `scales` or `sizes`."""
    named_axes = checked_axes(range(x.rank) if axes is None else axes, x.rank)
    count = len(named_axes)
    inputs = [x.shape[axis] for axis in named_axes]
    present = [tensor for tensor in (scales, sizes) if tensor and tensor.size]
    if len(present) != 1 or present[0].size != count:
        raise InvalidParameter(f"either scales or sizes must give {count} numbers")
    numbers = present[0].values()
    has_scales = present[0] is scales
    if has_scales:
        factors = [single(number) for number in numbers]
        outputs = [floor(single(k * single(n))) for k, n in zip(factors, inputs, strict=True)]
    else:
        outputs = numbers
        factors = list(map(_ratio, outputs, inputs))
        if policy in POLICIES:
            factors = [reduce(POLICIES[policy], factors)] * count
            outputs = [floor(single(single(factors[0] * single(n)) + 0.5)) for n in inputs]
    pairs = zip(outputs, factors, strict=True)
    if not all(is_finite(size) and is_finite(factor) and factor > 0 for size, factor in pairs):
        raise InvalidParameter(f"sizes {inputs} cannot be resized by {numbers}")
    bounds = roi.values() if roi and roi.size else [0.0] * count + [1.0] * count
    if len(bounds) != 2 * count or not all(map(is_finite, bounds)):
        raise InvalidParameter(f"roi must give a start and an end for each of {count} axes")

    scalings = {}
    for axis, size, wanted, factor, start, end in zip(
        named_axes, inputs, outputs, factors, bounds, bounds[count:], strict=False
    ):
        is_whole_factor = is_static(factor) and factor == int(factor)
        if is_whole_factor and size * int(factor) < 1 << 24 and has_scales:
            wanted = size * int(factor)  # f32 would give the same, by more steps.
        if isinstance(hint(wanted), float):
            wanted = to_integer(minimum(wanted, 2.0**62))
        if either(either(factor != 1, wanted != size), either(start != 0, end != 1)):
            scalings[axis] = AxisScale(size, wanted, factor, start, end)
    return scalings


def _ratio(output_size: int, input_size: int) -> float:
    """Return output_size / input_size in f32, and 1 if both are 0."""
    return select(
        output_size == input_size,
        1.0,
        single(apply(Op.FLOAT_DIVIDE, single(output_size), single(input_size))),
    )


def _bilinear(b: Recorder, x: View, shape: Shape, coordinates: Mapping[int, Coordinates]) -> View:
    """Record the bilinear kernel. `coordinates` has a function for each axis that changes."""
    b.meter.charge(0, 4 * prod(shape))
    *_, rows, columns = to_float, *(coordinates.get(axis, to_float) for axis in range(2, x.rank))
    x = to_channels_last(b, x)
    y = new_image_output(b, shape, x.dtype)
    arguments = (b.target, DATATYPE_OF[x.dtype], image_of(x), image_of(y), rows, columns, b.threads)
    b.add_steps([x, y], lambda: [bilinear(*arguments)])
    return y


def _by_axis(
    b: Builder,
    x: View,
    scalings: Mapping[int, AxisScale],
    resample: Callable[[View, int, AxisScale, np.dtype], View],
) -> View:
    """Resample one axis at a time in floats, and round once at the end."""
    dtype = x.dtype
    working = working_type(x)
    for axis, scaling in scalings.items():
        x = resample(x, axis, scaling, working)
    if dtype == x.dtype:
        return x
    if dtype.kind == "f":
        return b.compute(["cast", x], dtype)
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return b.compute(["clamp", ["floor", ["add", x, 0.5]], *map(float, limits)], dtype)


def _interpolated(
    b: Builder, coordinate: Transformation, x: View, axis: int, scaling: AxisScale, dtype: np.dtype
) -> View:
    """Interpolate linearly along one axis, between the two inputs round each coordinate."""
    position = partial(_clamped_coordinate, coordinate, scaling)
    low, high = (
        b.new(with_size(x.shape, axis, scaling.output_size), x.dtype, x.order) for _ in range(2)
    )
    b.gather(x, {axis: lambda index: to_integer(floor(position(index)))}, low, 0)
    b.gather(x, {axis: lambda index: to_integer(ceil(position(index)))}, high, 0)
    weights = Table(
        scaling.output_size, dtype, lambda index: position(index) - floor(position(index))
    )
    fractions = per_axis(b, b.tabulated(weights), low, axis)
    return b.compute(["affine", ["sub", high, low], fractions, low], dtype)


def _filtered(
    b: Builder,
    coordinate: Transformation,
    filter_: ResizeFilter,
    x: View,
    axis: int,
    scaling: AxisScale,
    dtype: np.dtype,
) -> View:
    """Gather each output's taps, as [tap, output], and take their weighted mean."""
    narrowing = minimum(scaling.scale, 1.0) if filter_.antialias else 1.0
    reach = to_integer(minimum(ceil(filter_.support / narrowing), 2.0**32))
    outputs = maximum(scaling.output_size, 1)
    last = scaling.input_size - 1

    def tap(index: int) -> Any:
        return floor(coordinate(index % outputs, scaling)) + (index // outputs + 1 - reach)

    def weight(index: int) -> Any:
        at = tap(index)
        value = filter_.weight(abs(at - coordinate(index % outputs, scaling)) * narrowing)
        return value * (at == clip(at, 0, last)) if filter_.exclude_outside else value

    count = 2 * reach * scaling.output_size
    check_axis_lengths([count])
    taps = b.new(with_size(x.shape, axis, count), x.dtype, x.order)
    b.gather(x, {axis: lambda index: to_integer(clip(tap(index), 0, last))}, taps, 0)
    split = (2 * reach, scaling.output_size)
    ones = [1] * (x.rank - axis - 1)
    weights = b.reshaped(b.tabulated(Table(count, dtype, weight)), (*split, *ones))
    weights = b.compute(["div", weights, b.reduced("add", weights, [0], dtype)], dtype)
    taps = b.reshaped(taps, (*x.shape[:axis], *split, *x.shape[axis + 1 :]))
    # Every output has as many taps, and a spare one must not spread a NaN or an infinity.
    parts = b.compute(["where", ["equal", weights, 0.0], 0.0, ["mul", taps, weights]], dtype)
    total = b.reduced("add", parts, [axis], dtype)
    return b.reshaped(total, with_size(x.shape, axis, scaling.output_size))
