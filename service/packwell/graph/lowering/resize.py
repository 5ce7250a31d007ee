"""Lowers nearest and linear resizing. Sizes and coordinates round in f32, as in ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.arithmetic import along
from packwell.graph.lowering.builder import FLOAT32, INT64, Builder, working_type
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, checked_axes
from packwell.graph.lowering.windows import DATATYPE_OF, as_pixels, image, new_pixels
from packwell_kernels.spatial.resize import bilinear

_ZERO = np.array(0)
_TIE = 1e-6  # so near to a half, a coordinate is taken to be one that f32 has missed


class AxisScale(NamedTuple):
    """An axis resized from `given` elements to `made`. The scale need not be their ratio."""

    given: int
    made: int
    scale: np.float32


def _half_pixel(at: np.ndarray, axis: AxisScale) -> Any:
    return (at + 0.5) / axis.scale - 0.5


def _symmetric(at: np.ndarray, axis: AxisScale) -> Any:
    offset = axis.given / 2 * (1 - axis.made / (axis.scale * axis.given))
    return (offset + _half_pixel(at.astype(np.float64), axis)).astype(FLOAT32)


COORDINATES: dict[str, Callable[[np.ndarray, AxisScale], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (axis.made > 1),
    "align_corners": lambda at, axis: at * (axis.given - 1) / max(axis.made - 1, 1),
    "asymmetric": lambda at, axis: at / axis.scale,
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
POLICIES = {"not_larger": min, "not_smaller": max}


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
    b.meter.charge_table(sum(shape[axis] for axis in scalings))
    places = {}
    for axis, scaling in scalings.items():
        at = COORDINATES[coordinate_transformation_mode](
            np.arange(shape[axis], dtype=FLOAT32), scaling
        )
        places[axis] = at.astype(np.float64).clip(0, scaling.given - 1)
    if mode == "linear":
        if isinstance(b, Recorder) and x.rank in (3, 4) and places.keys() <= {2, 3}:
            return _bilinear(b, x, shape, places)
        return _linear(b, x, places)

    def nearest(axis: int) -> np.ndarray:
        # Opset 10 has no attribute for it.
        unnamed = "ceil" if scalings[axis].scale < 1 else "floor"
        return ROUNDINGS[unnamed if nearest_mode == "opset_10" else nearest_mode](places[axis])

    result = b.result(shape, x.dtype, x.order)
    b.gather(x, {axis: nearest(axis).astype(INT64) for axis in places}, result, _ZERO)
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
    factors: np.ndarray
    numbers = present[0].array().reshape(-1)
    with np.errstate(all="ignore"):
        if present[0] is scales:
            factors = numbers.astype(FLOAT32)
            made = np.floor(factors * np.array(given, FLOAT32))
        else:
            factors, made = numbers.astype(FLOAT32) / np.array(given, FLOAT32), numbers
            factors[numbers == given] = 1
            if policy in POLICIES:
                factors[:] = POLICIES[policy](factors)
                made = np.floor(factors * np.array(given, FLOAT32) + 0.5)
    if not (np.isfinite(made) & np.isfinite(factors) & (factors > 0)).all():
        raise InvalidParameter(f"sizes {given} cannot be resized by {numbers.tolist()}")
    scalings = zip(listed, map(AxisScale, given, map(int, made), factors), strict=True)
    return {axis: each for axis, each in scalings if each.scale != 1 or each.made != each.given}


def _bilinear(
    b: Recorder, x: View, shape: tuple[int, ...], places: Mapping[int, np.ndarray]
) -> View:
    b.meter.charge_table(sum(shape[2:]))
    b.meter.charge(0, 4 * prod(shape))
    *_, rows, columns = np.zeros(1), *(places.get(n, np.arange(shape[n])) for n in range(2, x.rank))
    x, y = as_pixels(b, x), new_pixels(b, shape, x.dtype)
    arguments = (b.target, DATATYPE_OF[x.dtype], image(x), image(y), rows, columns, b.threads)
    b.native([x, y], lambda: [bilinear(*arguments)])
    return y


def _linear(b: Builder, x: View, places: Mapping[int, np.ndarray]) -> View:
    """Interpolate along any axes, one at a time."""
    dtype, working = x.dtype, working_type(x)
    for axis, at in places.items():
        shape = (*x.shape[:axis], len(at), *x.shape[axis + 1 :])
        low, high = (b.new(shape, x.dtype, x.order) for _ in range(2))
        b.gather(x, {axis: np.floor(at).astype(INT64)}, low, _ZERO)
        b.gather(x, {axis: np.ceil(at).astype(INT64)}, high, _ZERO)
        weights = along(b, View.of((at % 1).astype(working)), low, axis)
        x = b.compute(["affine", ["sub", high, low], weights, low], working)
    stored: list[Any] = ["cast", x] if dtype.kind == "f" else ["floor", ["add", x, 0.5]]
    return x if dtype == x.dtype else b.compute(stored, dtype)
