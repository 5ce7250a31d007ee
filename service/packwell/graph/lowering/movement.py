"""Lowers the operations that move elements without changing them."""

from collections.abc import Callable, Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder, LazyTables
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.shapes import scalar
from packwell.graph.lowering.views import Shape, View, channels_last, checked_axes

_ZERO = np.array(0)

# For each of Pad's modes, the element that stands at a position outside an axis of some size.
PAD_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "constant": lambda at, size: np.where((at >= 0) & (at < size), at, -1),
    "edge": lambda at, size: at.clip(0, size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: size - 1 - abs(at % max(2 * size - 2, 1) - (size - 1)),
}


def concat(b: Builder, *parts: View, axis: int) -> View:
    first = parts[0]
    axis = first.axis(axis)
    if len({(p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        raise InvalidParameter(f"shapes {shapes} must agree on every axis but {axis}")
    shape = _resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    unusual = [part.order for part in parts if not part.is_dense()]
    images = first.rank in (3, 4) and any(p.pixel_stride for p in parts if not p.known)
    order = channels_last(first.rank) if images and axis == 1 else next(iter(unusual), None)
    result = b.result(shape, first.dtype, order)
    for part, place in zip(parts, places_in(result, parts, axis), strict=True):
        b.copy(part, place)
    return result


def places_in(whole: View, parts: Sequence[View], axis: int) -> list[View]:
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    starts = [0, *ends[:-1]]
    return [whole.sliced(axis, a, z - a) for a, z in zip(starts, ends, strict=True)]


def pad(
    b: Builder,
    x: View,
    pads: View,
    value: View | None = None,
    axes: View | None = None,
    *,
    mode: str = "constant",
) -> View:
    along = checked_axes(axes.integers() if axes else range(x.rank), x.rank)
    amounts = pads.integers()
    if len(amounts) != 2 * len(along):
        raise InvalidParameter(
            f"pads {amounts} must give two numbers for each of {len(along)} axes"
        )
    shape, before = list(x.shape), {}
    for axis, low, high in zip(along, amounts, amounts[len(along) :], strict=False):
        shape[axis] += low + high
        if mode != "constant":  # the other modes repeat only what cropping leaves
            x = x.sliced(axis, max(-low, 0), x.shape[axis] + min(low, 0) + min(high, 0))
            if x.shape[axis] < min(shape[axis], 1):
                raise InvalidParameter(f"mode {mode!r} cannot pad axis {axis}, which is empty")
        if low or high:
            before[axis] = low if mode == "constant" else max(low, 0)
    result = b.result(shape, x.dtype, x.order)
    b.check_sides(shape)
    if result.size:
        rule = PAD_MODES[mode]
        positions = LazyTables(before, lambda n: rule(np.arange(shape[n]) - before[n], x.shape[n]))
        b.gather(x, positions, result, scalar(value) if value and value.size else _ZERO)
    return result


def gather(b: Builder, x: View, indices: View, *, axis: int = 0) -> View:
    axis = x.axis(axis)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def checked(given: np.ndarray) -> np.ndarray:
        size = x.shape[axis]
        if (outside := given[(given < -size) | (given >= size)]).size:
            raise InvalidParameter(f"index {outside[0]} is outside axis {axis}, of size {size}")
        return np.where(given < 0, given + size, given).reshape(-1)

    if indices.known and indices.size == 1:
        return b.reshaped(x.sliced(axis, int(checked(indices.array())[0]), 1), shape)
    result = b.new(_resized(x.shape, axis, indices.size), x.dtype, x.order)
    b.meter.charge_table(indices.size)
    if indices.known:
        b.check_sides(result.shape)
        b.meter.charge_numpy(indices.size)
        b.gather(x, {axis: checked(indices.array())}, result, _ZERO)
    else:
        assert isinstance(b, Recorder)
        b.meter.charge_numpy(result.size)
        b.call([x, indices, result], lambda x, at, out: x.take(checked(at), axis, out))
    return b.reshaped(result, shape)


def tile(b: Builder, x: View, repeats: View) -> View:
    counts = repeats.integers()
    if len(counts) != x.rank:
        raise InvalidParameter(f"repeats {counts} must give a number for each of {x.rank} axes")
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    result = b.result(shape, x.dtype, x.order)
    b.check_sides(shape)
    tiled = [axis for axis, count in enumerate(counts) if count != 1]
    positions = LazyTables(tiled, lambda axis: np.tile(np.arange(x.shape[axis]), counts[axis]))
    b.gather(x, positions, result, _ZERO)
    return result


def depth_to_space(b: Builder, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    if x.rank != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise InvalidParameter(
            f"shape {list(x.shape)} must be NCHW, with whole blocks of {blocksize} x {blocksize}"
        )
    batch, depth, height, width = x.shape
    shape = (batch, depth // blocksize**2, height * blocksize, width * blocksize)
    result = b.result(shape, x.dtype, x.order)
    b.copy(*_blocks(b, x, result, blocksize, mode))
    return result


def space_to_depth(b: Builder, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    if x.rank != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise InvalidParameter(
            f"shape {list(x.shape)} must be NCHW, with whole blocks of {blocksize} x {blocksize}"
        )
    batch, channels, height, width = x.shape
    shape = (batch, channels * blocksize**2, height // blocksize, width // blocksize)
    result = b.result(shape, x.dtype, x.order)
    b.copy(*_blocks(b, result, x, blocksize, mode)[::-1])
    return result


def _blocks(b: Builder, deep: View, wide: View, size: int, mode: str) -> tuple[View, View]:
    """View both tensors as [batch, channel, row, row in the block, column, column in the block]."""
    batch, channels, (height, width) = wide.shape[0], wide.shape[1], deep.shape[2:]
    if mode == "DCR":
        deep = b.reshaped(deep, (batch, size, size, channels, height, width))
        deep = deep.transposed((0, 3, 4, 1, 5, 2))
    else:
        deep = b.reshaped(deep, (batch, channels, size, size, height, width))
        deep = deep.transposed((0, 1, 4, 2, 5, 3))
    return deep, b.reshaped(wide, deep.shape)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
