"""Where Resize reads for each output, and how it weighs what lies round that place."""

from collections.abc import Callable
from typing import Any, NamedTuple

from packwell_kernels.runtime.symbols import (
    ceil,
    clip,
    floor,
    maximum,
    minimum,
    select,
    single,
)

_TIE = 1e-6  # so near to a half, a coordinate is taken to be one that f32 has missed


class Filter(NamedTuple):
    """Resize's attributes for weighing more than two neighbours."""

    mode: str
    antialias: int = 0
    exclude_outside: int = 0
    cubic_coeff_a: float = -0.75

    @property
    def support(self) -> int:
        return 2 if self.mode == "cubic" else 1

    def weight(self, distance: Any) -> Any:
        if self.mode != "cubic":
            return maximum(1 - distance, 0.0)
        a, far = self.cubic_coeff_a, minimum(distance, 2.0)
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return select(distance < 1, near, a * (far - 1) * (far - 2) * (far - 2))


class AxisScale(NamedTuple):
    """An axis resized from `given` elements to `made`. The f32 scale need not be their ratio."""

    given: int
    made: int
    scale: float
    start: float = 0.0  # of the region of interest, as a share of the axis
    end: float = 1.0


def _half_pixel(at: int, axis: AxisScale) -> Any:
    return single(single(single(at + 0.5) / axis.scale) - 0.5)


def _symmetric(at: int, axis: AxisScale) -> Any:
    rest = single(1 - single(axis.made / single(axis.scale * axis.given)))
    return single(single(axis.given / 2 * rest) + ((at + 0.5) / axis.scale - 0.5))


def corners(at: int, axis: AxisScale) -> Any:
    return single(single(at * (axis.given - 1)) / maximum(axis.made - 1, 1))


def cropped(at: int, axis: AxisScale) -> Any:
    span = (axis.end - axis.start) * (axis.given - 1)
    within = select(axis.made > 1, 0.0, span / 2) + at * span / maximum(axis.made - 1, 1)
    return single(axis.start * (axis.given - 1) + within)


Transformation = Callable[[int, AxisScale], Any]
"""Gives the coordinate in the input of an output's index."""

COORDINATES: dict[str, Transformation] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (axis.made > 1),
    "align_corners": corners,
    "asymmetric": lambda at, axis: single(at / axis.scale),
    "tf_crop_and_resize": cropped,
    "tf_half_pixel_for_nn": lambda at, axis: single(single(at + 0.5) / axis.scale),
}
ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: floor(at + 0.5 + _TIE),
    "floor": floor,
    "ceil": ceil,
}
POLICIES = {"not_larger": minimum, "not_smaller": maximum}

# For each of Pad's modes, the element that stands at a position outside an axis of some size.
PAD_MODES: dict[str, Callable[[int, int], int]] = {
    "constant": lambda at, size: select(at < size, maximum(at, -1), -1),
    "edge": lambda at, size: clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: size - 1 - abs(at % maximum(2 * size - 2, 1) - (size - 1)),
}

PADDING_MODES = ("zeros", "border", "reflection")
