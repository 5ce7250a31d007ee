"""Defines the modes of Resize, Pad and GridSample: which input elements each output reads.

The modes have the names and the meanings that ONNX gives them. The functions take symbols and
arrays as well as numbers, so they do not branch. `single` rounds to f32, as ONNX Runtime does.
"""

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

_TIE = 1e-6  # A coordinate this near to a half counts as a half that f32 has missed.


class ResizeFilter(NamedTuple):
    """Holds Resize's attributes for modes that weigh more than two neighbours."""

    mode: str
    antialias: int = 0
    exclude_outside: int = 0
    cubic_coeff_a: float = -0.75

    @property
    def support(self) -> int:
        """The distance at which a neighbour's weight reaches zero."""
        return 2 if self.mode == "cubic" else 1

    def weight(self, distance: Any) -> Any:
        """Return the weight of a neighbour at this distance from the sampled coordinate."""
        if self.mode != "cubic":
            return maximum(1 - distance, 0.0)
        a = self.cubic_coeff_a
        far = minimum(distance, 2.0)
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return select(distance < 1, near, a * (far - 1) * (far - 2) * (far - 2))


class AxisScale(NamedTuple):
    """Describes how one axis is resized. The f32 `scale` need not be the ratio of the sizes."""

    input_size: int
    output_size: int
    scale: float
    start: float = 0.0  # of the region of interest, as a share of the axis
    end: float = 1.0


def _half_pixel(at: int, axis: AxisScale) -> Any:
    return single(single(single(at + 0.5) / axis.scale) - 0.5)


def _half_pixel_symmetric(at: int, axis: AxisScale) -> Any:
    rest = single(1 - single(axis.output_size / single(axis.scale * axis.input_size)))
    return single(single(axis.input_size / 2 * rest) + ((at + 0.5) / axis.scale - 0.5))


def align_corners(at: int, axis: AxisScale) -> Any:
    """Map the first and the last output onto the first and the last input."""
    return single(single(at * (axis.input_size - 1)) / maximum(axis.output_size - 1, 1))


def crop_and_resize(at: int, axis: AxisScale) -> Any:
    """Spread the outputs over the region of interest. A single output takes its middle."""
    span = (axis.end - axis.start) * (axis.input_size - 1)
    within = select(axis.output_size > 1, 0.0, span / 2) + at * span / maximum(
        axis.output_size - 1, 1
    )
    return single(axis.start * (axis.input_size - 1) + within)


Transformation = Callable[[int, AxisScale], Any]
"""Maps an output's index to its coordinate in the input."""

COORDINATES: dict[str, Transformation] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (axis.output_size > 1),
    "align_corners": align_corners,
    "asymmetric": lambda at, axis: single(at / axis.scale),
    "tf_crop_and_resize": crop_and_resize,
    "tf_half_pixel_for_nn": lambda at, axis: single(single(at + 0.5) / axis.scale),
}
ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: floor(at + 0.5 + _TIE),
    "floor": floor,
    "ceil": ceil,
}
POLICIES = {"not_larger": minimum, "not_smaller": maximum}  # for keeping the aspect ratio

# Each of Pad's modes maps a position in or beyond an axis to an index, or to -1 for the fill.
PAD_MODES: dict[str, Callable[[int, int], int]] = {
    "constant": lambda at, size: select(at < size, maximum(at, -1), -1),
    "edge": lambda at, size: clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: size - 1 - abs(at % maximum(2 * size - 2, 1) - (size - 1)),
}

PADDING_MODES = ("zeros", "border", "reflection")  # of GridSample
