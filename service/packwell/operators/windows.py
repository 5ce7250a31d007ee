"""How windows and padding set the size of an output."""

from typing import NamedTuple

from packwell.errors import InvalidParameter
from packwell.operators.parameters import Padding, Sides, axis_length
from packwell_kernels.geometry import Pair, Window
from packwell_kernels.runtime.program import divide_up

Windows = tuple[Window, Window]

AXES = "height", "width"


class OutputAxis(NamedTuple):
    """One axis of an output, and the padding that gives it."""

    outputs: int
    before: int
    after: int


def windows_of(size: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Windows:
    down, across = map(Window, size, stride, dilation)
    for axis, window in zip(AXES, (down, across), strict=True):
        axis_length(f"the dilated window's {axis}", window.extent)
    return down, across


def by_axis(sides: Sides) -> tuple[Pair, Pair]:
    top, right, bottom, left = sides
    return (top, bottom), (left, right)


def split_padding(total: int) -> Pair:
    """Padding on two sides, with the odd pixel at the end."""
    before = max(0, total) // 2
    return before, max(0, total) - before


def sliding_output(
    size: Pair, windows: Windows, padding: Padding, ceil_mode: bool = False
) -> list[OutputAxis]:
    """The output of windows that slide over an input."""
    axes = []
    for axis, (length, window) in enumerate(zip(size, windows, strict=True)):
        if padding == "same":
            outputs = divide_up(length, window.stride)
            axes.append(
                OutputAxis(
                    outputs, *split_padding((outputs - 1) * window.stride + window.extent - length)
                )
            )
            continue
        before, after = by_axis(padding)[axis]
        room = length + before + after - window.extent
        outputs = room // window.stride + 1
        if ceil_mode and room % window.stride and outputs * window.stride < before + length:
            outputs += 1
        elif ceil_mode and (outputs - 1) * window.stride >= before + length:
            outputs -= 1
        if outputs < 1:
            raise InvalidParameter(
                f"the input {AXES[axis]} is {length}, and {length + before + after} with padding: "
                f"it must hold a window of {window.extent}, or the output is empty"
            )
        axes.append(OutputAxis(outputs, before, after))
    return axes


def cropped_output(lengths: Pair, padding: Sides) -> list[OutputAxis]:
    """The output of an operator that enlarges its input, and whose padding crops the result."""
    axes = []
    for axis, length, (before, after) in zip(AXES, lengths, by_axis(padding), strict=True):
        if length <= before + after:
            raise InvalidParameter(
                f"padding is {before} + {after} along the {axis}: it must be less than the "
                f"{length} pixels that it crops, or the output is empty"
            )
        axes.append(OutputAxis(length - before - after, before, after))
    return axes


def leading_padding(axes: list[OutputAxis]) -> Pair:
    return axes[0].before, axes[1].before
