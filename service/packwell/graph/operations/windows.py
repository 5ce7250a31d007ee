"""Checks the window attributes of convolutions and pools, and computes their output sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.operators.parameters import SIDE_LIMIT
from packwell.operators.windows import OutputAxis
from packwell_kernels.geometry import Window

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Windows:
    """Holds the attributes that convolutions and pools share, as ONNX defines them.

    An empty sequence stands for the attribute's default.
    """

    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        rank = len(self.kernel_shape)
        if not 1 <= rank <= 3:
            raise UnsupportedParameter(f"the window is {rank}-D, and must have 1 to 3 axes")
        minima = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}
        for name, least in minima.items():
            numbers = getattr(self, name)
            count = 2 * rank if name == "pads" else rank
            if numbers and (len(numbers) != count or min(numbers) < least):
                raise InvalidParameter(f"{name} {numbers} must be {count} numbers, {least} or more")
            if max(numbers, default=0) >= SIDE_LIMIT:
                raise UnsupportedParameter(f"{name} {numbers} must each be below 2^24")
        if len(self.output_shape) not in (0, rank, rank + 2):
            raise InvalidParameter(f"output_shape {self.output_shape} must be {rank} numbers")
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise InvalidParameter(f"pads {self.pads} contradict auto_pad {self.auto_pad}")

    @property
    def axes(self) -> list[Window]:
        """The window along each spatial axis."""
        ones = [1] * len(self.kernel_shape)
        fields = zip(self.kernel_shape, self.strides or ones, self.dilations or ones, strict=True)
        return [Window(size, stride, dilation) for size, stride, dilation in fields]

    @property
    def pair(self) -> tuple[Window, Window]:
        """The vertical and the horizontal window. A 1-D window has height 1."""
        *_, rows, columns = Window(1), *self.axes
        return rows, columns

    def output_axes(self, shape: Sequence[int], transposed: bool = False) -> list[OutputAxis]:
        """Return the output's spatial axes. `shape` is the input's, with batch and channels."""
        if len(shape) != len(self.kernel_shape) + 2 or 0 in shape[1:]:
            rule = f"{len(self.kernel_shape) + 2} axes, of which only the first may be empty"
            raise InvalidParameter(f"the input has shape {list(shape)}, and must have {rule}")
        measure = self._transposed_axis if transposed else self._sliding_axis
        output_axes = [measure(axis, size) for axis, size in enumerate(shape[2:])]
        sizes = [out.size for out in output_axes]
        if any(size < 1 for size in sizes):
            raise InvalidParameter(
                f"an input of shape {list(shape)} is too small: the output's size would be {sizes}"
            )
        if any(size >= SIDE_LIMIT for size in (*sizes, *shape[2:])):
            raise UnsupportedParameter(f"sizes {list(shape[2:])} and {sizes} must be below 2^24")
        return output_axes

    def _sliding_axis(self, axis: int, size: int) -> OutputAxis:
        window = self.axes[axis]
        if self.auto_pad.startswith("SAME"):
            return OutputAxis.same(size, window, self.auto_pad == "SAME_UPPER")
        return OutputAxis.padded(size, window, self._pads(axis), bool(self.ceil_mode))

    def _transposed_axis(self, axis: int, size: int) -> OutputAxis:
        """Return one output axis of a transposed convolution, whose padding crops the output."""
        window = self.axes[axis]
        extra = self.output_padding[axis] if self.output_padding else 0
        uncropped = window.stride * (size - 1) + extra + window.extent
        if self.output_shape:
            count = self.output_shape[axis - len(self.kernel_shape)]
        elif self.auto_pad.startswith("SAME"):
            count = size * window.stride
        else:
            before, after = self._pads(axis)
            return OutputAxis(uncropped - before - after, before, after)
        return OutputAxis.split(count, uncropped - count, self.auto_pad == "SAME_UPPER")

    def _pads(self, axis: int) -> Sequence[int]:
        """Return the padding before and after one axis."""
        return self.pads[axis :: len(self.kernel_shape)] or (0, 0)


def window_of(shape: Sequence[int], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checked fields of `Windows`, from the weights' shape and a node's attributes."""
    window = {"kernel_shape": list(shape[2:]), **attributes}
    window.pop("group", None)
    if window["kernel_shape"] != list(shape[2:]):
        declared = window["kernel_shape"]
        raise InvalidParameter(
            f"kernel_shape {declared} contradicts the weights' shape {list(shape)}"
        )
    Windows(**window)  # It raises if they are invalid.
    return window


def check_groups(shape: Sequence[int], groups: int) -> None:
    """Raise unless weights of this shape are not empty and divide into `groups`."""
    if groups < 1 or 0 in shape or shape[0] % groups:
        raise InvalidParameter(f"weights of shape {list(shape)} do not divide into {groups} groups")


def grouped(weights: np.ndarray, groups: int, transposed: bool) -> np.ndarray:
    """Return a Conv's or ConvTranspose's weights as [group, output, height, width, input].

    The depth axis of a 3-D kernel is merged into the inputs.
    """
    check_groups(weights.shape, groups)
    *_, depth, height, width = 1, 1, *weights.shape[2:]
    split = weights.reshape(groups, -1, weights.shape[1], depth, height, width)
    moved = np.moveaxis(split, (3, 1 if transposed else 2), (-2, -1))
    return moved.reshape(*moved.shape[:4], -1)
