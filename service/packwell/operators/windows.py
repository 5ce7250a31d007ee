"""Computes an output's size from windows and padding, for operators and models' nodes alike."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators.parameters import Padding, Sides, axis_length
from packwell_kernels.geometry import Pair, Window
from packwell_kernels.runtime.program import Table, divide_up
from packwell_kernels.runtime.symbols import both, maximum
from packwell_kernels.spatial.pooling import taps_within

WindowPair = tuple[Window, Window]

AXES = "height", "width"


class OutputAxis(NamedTuple):
    """Holds the size of an output along one axis, and the padding on each side that gives it."""

    size: int
    before: int
    after: int

    @classmethod
    def padded(cls, length: int, window: Window, pads: Sequence[int], ceil: bool) -> "OutputAxis":
        """Slide a window over a padded input. The size is below 1 if the window does not fit.

        `ceil` adds a last, partial window, unless that would start in the trailing padding.
        """
        before, after = pads
        room = length + before + after - window.extent
        size = (divide_up(room, window.stride) if ceil else room // window.stride) + 1
        starts_in_padding = both(ceil, (size - 1) * window.stride >= before + length)
        return cls(size - starts_in_padding, before, after)  # It may be a symbol, so no branch.

    @classmethod
    def same(cls, length: int, window: Window, odd_last: bool = True) -> "OutputAxis":
        """Pad as "same" does, which gives an output for each stride."""
        size = divide_up(length, window.stride)
        return cls.split(size, (size - 1) * window.stride + window.extent - length, odd_last)

    @classmethod
    def split(cls, size: int, padding: int, odd_last: bool = True) -> "OutputAxis":
        """Divide `padding` between the two sides. `odd_last` puts an odd pixel at the end."""
        before = maximum(0, padding if odd_last else padding + 1) // 2
        return cls(size, before, maximum(0, padding) - before)

    def tap_counts(self, length: int, window: Window, with_padding: bool = False) -> Table:
        """Count, for each output, the taps that fall on the input, or on its padding too."""
        start, stop = (-self.before, length + self.after) if with_padding else (0, length)
        count = partial(taps_within, window, before=self.before, start=start, stop=stop)
        return Table(self.size, np.dtype(np.int32), count)

    def empty_window(self, length: int, window: Window, with_padding: bool = False) -> int | None:
        """Return the first output that has no tap to count, or None if every output has one."""
        count = self.tap_counts(length, window, with_padding).element
        # Unless a window can step over the whole input, only those at the ends can miss it.
        if length >= window.dilation and count(0) and count(self.size - 1):
            return None
        static = OutputAxis(*map(int, self)).tap_counts(int(length), window, with_padding)
        counts = static.element(np.arange(static.length))
        return None if counts.all() else int(counts.argmin())


def windows_of(size: Pair, stride: Pair, dilation: Pair = (1, 1)) -> WindowPair:
    """Return the vertical and the horizontal window, once their extents are checked."""
    down, across = map(Window, size, stride, dilation)
    for axis, window in zip(AXES, (down, across), strict=True):
        axis_length(f"the dilated window's {axis}", window.extent)
    return down, across


def by_axis(sides: Sides) -> tuple[Pair, Pair]:
    """Regroup the four sides as (top, bottom) and (left, right)."""
    top, right, bottom, left = sides
    return (top, bottom), (left, right)


def sliding_output(
    size: Pair, windows: WindowPair, padding: Padding, ceil_mode: bool = False
) -> list[OutputAxis]:
    """Return the output axes of a convolution or a pooling operator, or raise if one is empty."""
    if padding == "same":
        return list(map(OutputAxis.same, size, windows))
    axes = []
    for name, length, window, pads in zip(AXES, size, windows, by_axis(padding), strict=True):
        axes.append(OutputAxis.padded(length, window, pads, ceil_mode))
        if axes[-1].size < 1:
            raise InvalidParameter(
                f"the input {name} is {length}, and {length + sum(pads)} with padding: "
                f"it must hold a window of {window.extent}, or the output is empty"
            )
    return axes


def cropped_output(lengths: Pair, padding: Sides) -> list[OutputAxis]:
    """Return the output axes of an operator that enlarges its input, and crops it by `padding`."""
    axes = []
    for name, length, (before, after) in zip(AXES, lengths, by_axis(padding), strict=True):
        if length <= before + after:
            raise InvalidParameter(
                f"padding is {before} + {after} along the {name}: it must be less than the "
                f"{length} pixels that it crops, or the output is empty"
            )
        axes.append(OutputAxis(length - before - after, before, after))
    return axes


def leading_padding(axes: Sequence[OutputAxis]) -> Pair:
    """Return the padding at the top and on the left. A single axis is the width."""
    *_, top, left = 0, 0, *(axis.before for axis in axes)
    return top, left
