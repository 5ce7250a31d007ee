"""Lowers the operations that move elements without changing them."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder, check_axis_lengths
from packwell.graph.lowering.image_layout import pixel_stride
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.views import Shape, View, channels_last, checked_axes, with_size
from packwell.graph.operations.resampling import PAD_MODES
from packwell_kernels.runtime.symbols import hint, is_one, is_static, maximum, minimum


def concat(b: Builder, *parts: View, axis: int) -> View:
    """Lower Concat. A part that was computed straight into its slice is not copied."""
    first = parts[0]
    axis = first.axis(axis)
    others = [(p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in parts]
    if any(other != others[0] for other in others):
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        raise InvalidParameter(f"shapes {shapes} must agree on every axis but {axis}")
    shape = with_size(first.shape, axis, sum(part.shape[axis] for part in parts))
    result = b.new_output(shape, first.dtype, _concat_order(parts, axis))
    for part, place in zip(parts, slices_for_parts(result, parts, axis), strict=True):
        b.copy(part, place)
    return result


def _concat_order(parts: Sequence[View], axis: int) -> Shape | None:
    """Choose the result's order of axes: that of the parts, and channels-last for images."""
    rank = parts[0].rank
    other_orders = [part.order for part in parts if not (part.is_dense() or _repeats(part))]
    has_images = rank in (3, 4) and any(pixel_stride(x) for x in parts if x.buffer.is_computed)
    if has_images and axis == 1:
        return channels_last(rank)
    return other_orders[0] if other_orders else None


def _repeats(x: View) -> bool:
    """Return whether a tensor is a broadcast, whose strides say nothing of a good layout."""
    axes = zip(x.shape, x.strides, strict=True)
    return any(not hint(stride) and not is_one(size) for size, stride in axes)


def slices_for_parts(whole: View, parts: Sequence[View], axis: int) -> list[View]:
    """Return the slice of a concatenation that each of its parts fills."""
    sizes = [part.shape[axis] for part in parts]
    return list(map(partial(whole.sliced, axis), accumulate(sizes, initial=0), sizes))


def pad(
    b: Builder,
    x: View,
    pads: View,
    value: View | None = None,
    axes: View | None = None,
    *,
    mode: str = "constant",
) -> View:
    """Lower Pad. `pads` has all leading amounts and then all trailing ones, and negatives crop."""
    padded_axes = checked_axes(axes.values() if axes else range(x.rank), x.rank)
    amounts = pads.values()
    if len(amounts) != 2 * len(padded_axes):
        raise InvalidParameter(
            f"pads {amounts} must give two numbers for each of {len(padded_axes)} axes"
        )
    shape = list(x.shape)
    before = {}
    for axis, low, high in zip(padded_axes, amounts, amounts[len(padded_axes) :], strict=False):
        shape[axis] += low + high
        if mode != "constant":  # the other modes repeat only what cropping leaves
            x = x.sliced(axis, maximum(-low, 0), x.shape[axis] + minimum(low, 0) + minimum(high, 0))
            if x.shape[axis] < minimum(shape[axis], 1):
                raise InvalidParameter(f"mode {mode!r} cannot pad axis {axis}, which is empty")
        if not is_static(low, high) or low or high:
            before[axis] = low if mode == "constant" else maximum(low, 0)
    result = b.new_output(shape, x.dtype, x.order)
    check_axis_lengths(shape)
    if result.size:

        def position(axis: int, index: int) -> int:
            return PAD_MODES[mode](index - before[axis], x.shape[axis])

        positions = {axis: partial(position, axis) for axis in before}
        b.gather(x, positions, result, scalar(value) if value and value.size else 0)
    return result


def tile(b: Builder, x: View, repeats: View) -> View:
    """Lower Tile, which repeats the whole tensor along each axis."""
    counts = repeats.values()
    if len(counts) != x.rank:
        raise InvalidParameter(f"repeats {counts} must give a number for each of {x.rank} axes")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    result = b.new_output(shape, x.dtype, x.order)
    check_axis_lengths(shape)
    tiled = [axis for axis, count in enumerate(counts) if not is_one(count)]
    if result.size:
        b.gather(x, {n: partial(_wrapped, x.shape[n]) for n in tiled}, result, 0)
    return result


def depth_to_space(b: Builder, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    """Lower DepthToSpace, which spreads each pixel's channels over a block of pixels."""
    if x.rank != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise InvalidParameter(
            f"shape {list(x.shape)} must be NCHW, with whole blocks of {blocksize} x {blocksize}"
        )
    batch, depth, height, width = x.shape
    shape = (batch, depth // blocksize**2, height * blocksize, width * blocksize)
    result = b.new_output(shape, x.dtype, x.order)
    b.copy(*_blocks(b, x, result, blocksize, mode))
    return result


def space_to_depth(b: Builder, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    """Lower SpaceToDepth, which gathers each block of pixels into the channels of one."""
    if x.rank != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise InvalidParameter(
            f"shape {list(x.shape)} must be NCHW, with whole blocks of {blocksize} x {blocksize}"
        )
    batch, channels, height, width = x.shape
    shape = (batch, channels * blocksize**2, height // blocksize, width // blocksize)
    result = b.new_output(shape, x.dtype, x.order)
    b.copy(*_blocks(b, result, x, blocksize, mode)[::-1])
    return result


def _blocks(b: Builder, deep: View, wide: View, size: int, mode: str) -> tuple[View, View]:
    """View both tensors as [batch, channel, row, row in the block, column, column in the block]."""
    batch, channels = wide.shape[:2]
    height, width = deep.shape[2:]
    if mode == "DCR":
        deep = b.reshaped(deep, (batch, size, size, channels, height, width))
        deep = deep.transposed((0, 3, 4, 1, 5, 2))
    else:
        deep = b.reshaped(deep, (batch, channels, size, size, height, width))
        deep = deep.transposed((0, 1, 4, 2, 5, 3))
    return deep, b.reshaped(wide, deep.shape)


def _wrapped(size: int, index: int) -> int:
    return index % size


def bit_cast(b: Builder, x: View, *, dtype: str) -> View:
    """Lower BitCast, which reads the same bytes as another type of the same width."""
    return x._replace(dtype=np.dtype(dtype))
