"""Gathers the taps of sliding windows, for what the image kernels do not compute."""

from collections.abc import Sequence
from functools import partial

from packwell.graph.lowering.builder import Builder, check_axis_lengths
from packwell.graph.lowering.views import View, channels_last
from packwell.operators.windows import OutputAxis
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.symbols import both, select


def unfolded(
    b: Builder,
    x: View,
    windows: Sequence[Window],
    outputs: Sequence[OutputAxis],
    fill: float,
    transposed: bool = False,
) -> View:
    """Replace each of the first spatial axes by an axis of outputs and an axis of their taps.

    This is im2col. A tap that falls in the padding gets `fill`.
    """

    def position(length: int, window: Window, out: OutputAxis, index: int) -> int:
        """Return the input index that a flat index of output and tap reads, or -1 for padding."""
        output = index // window.size
        reach = index % window.size * window.dilation
        if not transposed:
            at = output * window.stride + reach - out.before
            return select(both(at >= 0, at < length), at, -1)
        spread = output + out.before - reach
        at = spread // window.stride
        return select(both(spread == at * window.stride, both(at >= 0, at < length)), at, -1)

    pairs = [(out.size, window.size) for out, window in zip(outputs, windows, strict=True)]
    rest = x.shape[2 + len(pairs) :]
    shape = (*x.shape[:2], *(count * taps for count, taps in pairs), *rest)
    check_axis_lengths(shape[2:])
    result = b.new(shape, x.dtype, channels_last(x.rank))
    axes = zip(x.shape[2:], windows, outputs, strict=False)
    b.gather(x, {n: partial(position, *axis) for n, axis in enumerate(axes, 2)}, result, fill)
    return b.reshaped(result, (*x.shape[:2], *(size for pair in pairs for size in pair), *rest))


def depth_as_batch(b: Builder, x: View) -> View:
    """View [batch, channel, depth, height, width] as a batch of images."""
    batch, channels, depth, *plane = x.shape
    return b.reshaped(x.transposed((0, 2, 1, 3, 4)), (batch * depth, channels, *plane))


def batch_as_depth(b: Builder, x: View, batch: int, depth: int) -> View:
    """Undo `depth_as_batch`."""
    return b.reshaped(x, (batch, depth, *x.shape[1:])).transposed((0, 2, 1, 3, 4))
