"""Lowers nearest and linear resizing. Sizes and coordinates round in f32, as in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.arithmetic import along
from packwell.graph.lowering.builder import Builder, working_type
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Shape, View, checked_axes
from packwell.graph.lowering.windows import DATATYPE_OF, as_pixels, image, new_pixels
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

_TIE = 1e-6  # so near to a half, a coordinate is taken to be one that f32 has missed
_EXACT_REPEATS = 1 << 20  # outputs along an axis, below which no rounding moves a repeated pixel


class AxisScale(NamedTuple):
    """An axis resized from `given` elements to `made`. The f32 scale need not be their ratio."""

    given: int
    made: int
    scale: float


def _half_pixel(at: int, axis: AxisScale) -> Any:
    return single(single(single(at + 0.5) / axis.scale) - 0.5)


def _symmetric(at: int, axis: AxisScale) -> Any:
    rest = single(1 - single(axis.made / single(axis.scale * axis.given)))
    return single(single(axis.given / 2 * rest) + ((at + 0.5) / axis.scale - 0.5))


def _corners(at: int, axis: AxisScale) -> Any:
    return single(single(at * (axis.given - 1)) / maximum(axis.made - 1, 1))


COORDINATES: dict[str, Callable[[int, AxisScale], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (axis.made > 1),
    "align_corners": _corners,
    "asymmetric": lambda at, axis: single(at / axis.scale),
    "tf_half_pixel_for_nn": lambda at, axis: single(single(at + 0.5) / axis.scale),
}
ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: floor(at + 0.5 + _TIE),
    "floor": floor,
    "ceil": ceil,
}
POLICIES = {"not_larger": minimum, "not_smaller": maximum}


def resize(
    b: Builder,
    x: View,
    scales: View | None = None,
    sizes: View | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> View:
    scalings = _axis_scales(x, scales, sizes, axes, keep_aspect_ratio_policy)
    shape = tuple(scalings[n].made if n in scalings else size for n, size in enumerate(x.shape))
    b.check(shape, x.dtype)
    b.check_sides(shape)
    if 0 in shape[1:]:
        return b.new(shape, x.dtype)

    def place(scaling: AxisScale, index: int) -> Any:
        at = COORDINATES[coordinate_transformation_mode](index, scaling)
        return clip(at, 0, scaling.given - 1)

    if mode == "linear":
        places = {axis: partial(place, scaling) for axis, scaling in scalings.items()}
        if isinstance(b, Recorder) and x.rank in (3, 4) and places.keys() <= {2, 3}:
            return _bilinear(b, x, shape, places)
        return _linear(b, x, shape, places)

    def nearest(scaling: AxisScale, index: Any) -> Any:
        at = place(scaling, index)
        if nearest_mode == "opset_10":  # It has no attribute for the rounding.
            return to_integer(select(scaling.scale < 1, ceil(at), floor(at)))
        return to_integer(ROUNDINGS[nearest_mode](at))

    def repeats(scaling: AxisScale) -> int:
        """How often each element is repeated, if that is all that happens along an axis."""
        count = hint(scaling.made) // max(hint(scaling.given), 1)
        if coordinate_transformation_mode == "align_corners" or not 1 < count <= 64:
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
    x: View, scales: View | None, sizes: View | None, axes: Sequence[int] | None, policy: str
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
    found = {}
    for axis, size, wanted, factor in zip(listed, given, made, factors, strict=True):
        if is_static(factor) and factor == int(factor) and size * int(factor) < 1 << 24:
            wanted = size * int(factor) if present[0] is scales else wanted  # Exact in f32.
        if isinstance(hint(wanted), float):
            wanted = to_integer(minimum(wanted, 2.0**62))
        if either(factor != 1, wanted != size):
            found[axis] = AxisScale(size, wanted, factor)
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


def _linear(b: Builder, x: View, resized: Shape, places: Mapping[int, Coordinates]) -> View:
    """Interpolate along any axes, one at a time."""

    def interpolate(x: View, axis: int, place: Coordinates) -> View:
        shape = (*x.shape[:axis], resized[axis], *x.shape[axis + 1 :])
        low, high = (b.new(shape, x.dtype, x.order) for _ in range(2))
        b.gather(x, {axis: lambda index: to_integer(floor(place(index)))}, low, 0)
        b.gather(x, {axis: lambda index: to_integer(ceil(place(index)))}, high, 0)
        weights = Table(shape[axis], working, lambda index: place(index) - floor(place(index)))
        spread = along(b, b.tabulated(weights), low, axis)
        return b.compute(["affine", ["sub", high, low], spread, low], working)

    dtype, working = x.dtype, working_type(x)
    for axis, place in places.items():
        x = interpolate(x, axis, place)
    stored: list[Any] = ["cast", x] if dtype.kind == "f" else ["floor", ["add", x, 0.5]]
    return x if dtype == x.dtype else b.compute(stored, dtype)
