"""Tensors during lowering: a shape and strides over a buffer.

Axes are always in ONNX's order, and NHWC is only a choice of strides. So a transposition, slice or
broadcast moves nothing, and data is copied only when a kernel needs a layout that it is not in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge

Shape = tuple[int, ...]

MOST_SIZES = 4096  # in a tensor that describes a shape


@dataclass(eq=False)
class Buffer:
    """Memory that a run uses. `data` holds its bytes if they are known before the run."""

    nbytes: int
    data: np.ndarray | None = None


class View(NamedTuple):
    """A strided tensor in a buffer. `strides` and `offset` count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> "View":
        """Make a view of a new buffer whose axes, from slowest to fastest, are `order`."""
        buffer = Buffer(prod(shape) * dtype.itemsize)
        return cls(buffer, dtype, tuple(shape), dense_strides(shape, order))

    @classmethod
    def of(cls, array: np.ndarray) -> "View":
        view = cls.dense(array.shape, array.dtype)
        view.buffer.data = np.require(array, requirements=["C", "A"]).reshape(-1).view(np.uint8)
        return view

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def known(self) -> bool:
        return self.buffer.data is not None

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        spans = [(abs(step), size > 1) for step, size in zip(self.strides, self.shape, strict=True)]
        return tuple(sorted(range(self.rank), key=spans.__getitem__, reverse=True))

    @property
    def pixel_stride(self) -> int | None:
        """The distance between pixels, if channels come last and only pixels have gaps between."""
        *outer, _ = order = channels_last(self.rank)
        channels = self.shape[1]
        stride = next((self.strides[n] for n in reversed(outer) if self.shape[n] > 1), channels)
        strides = dense_strides((self.shape[0], stride, *self.shape[2:]), order)
        if not self.size:
            return max(channels, 1)
        return stride if stride >= channels and self.has_strides(strides) else None

    def array(self, memory: np.ndarray | None = None) -> np.ndarray:
        """Return the tensor as an array: over its known bytes, or over `memory`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        memory = self.buffer.data if memory is None else memory
        assert memory is not None
        width = self.dtype.itemsize
        strides = [step * width for step in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset * width, strides)

    def integers(self) -> list[int]:
        if self.size > MOST_SIZES:
            raise TooLarge(f"{self.size} sizes or axes are given, and the limit is {MOST_SIZES}")
        return [int(number) for number in self.array().reshape(-1)]

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.rank)

    def has_strides(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in axes)

    def is_dense(self, order: Shape | None = None) -> bool:
        return self.has_strides(dense_strides(self.shape, order))

    def transposed(self, axes: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in axes)
        return self._replace(shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * (step if count > 1 else 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def unsqueezed(self, axis: int) -> "View":
        step = self.strides[axis] * self.shape[axis] if axis < self.rank else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(
            shape=shape, strides=(*self.strides[:axis], step, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        if broadcast_shape(self.shape, shape) != shape:
            raise InvalidParameter(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        own = zip(self.shape, self.strides, strict=True)
        strides = (0,) * (len(shape) - self.rank) + tuple(s if n > 1 else 0 for n, s in own)
        return self._replace(shape=shape, strides=strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if no strides can express that."""
        assert prod(shape) == self.size
        if not self.size:
            return self._replace(shape=shape, strides=dense_strides(shape))
        axes = [(n, step) for n, step in zip(self.shape, self.strides, strict=True) if n > 1]
        strides: list[int] = []
        left, step = 1, 1  # a run of evenly spaced elements that the next new axis is cut from
        for size in reversed(shape):
            while left % size:
                count, spacing = axes.pop()
                if left == 1:
                    step = spacing
                elif spacing != left * step:
                    return None
                left *= count
            strides.append(step)
            left, step = left // size, step * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def dense_strides(shape: Sequence[int], order: Shape | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidParameter(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    positions = [checked_axis(axis, rank) for axis in axes]
    if len(set(positions)) < len(positions):
        raise InvalidParameter(f"axes {list(axes)} name an axis twice")
    return positions


def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise InvalidParameter(f"shapes {listed} do not broadcast together")
    return tuple(result)
