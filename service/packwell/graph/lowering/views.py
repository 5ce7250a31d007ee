"""Tensors during lowering: a shape and strides over a buffer.

Axes are always in ONNX's order, and NHWC is only a choice of strides. So a transposition, slice or
broadcast moves nothing, and data is copied only when a kernel needs a layout that it is not in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.graph.ir import Weight
from packwell_kernels.elementwise.loop_nest import speed_rank
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import (
    both,
    either,
    holds,
    is_one,
    is_static,
    select,
    specialized,
)

Shape = tuple[int, ...]

MOST_SIZES = 4096  # in a tensor that describes a shape


@dataclass(eq=False)
class Buffer:
    """Memory that a run uses."""

    nbytes: int
    data: np.ndarray | None = None  # its bytes, if they are the same at every shape
    table: Table | None = None  # what fills it, if they follow from the shape
    weight: int | None = None  # its place in a model's `Weights`, if each model has its own
    symbols: np.ndarray | None = None  # its elements, if they are few and a plan can depend on them
    is_number: bool = False  # a constant that kernels may keep in a register

    @property
    def is_computed(self) -> bool:
        return self.data is None and self.table is None and self.weight is None


class View(NamedTuple):
    """A strided tensor in a buffer. `strides` and `offset` count elements. Any may be a symbol."""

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

    @classmethod
    def of_constant(cls, array: np.ndarray) -> "View":
        """For a constant that is the same in every variant, so that no shape changes a kernel."""
        view = cls.of(array)
        view.buffer.is_number = array.size == 1
        return view

    @classmethod
    def of_weight(cls, weight: Weight, dtype: np.dtype) -> "View":
        view = cls.dense(weight.shape, dtype)
        view.buffer.weight = weight.number
        return view

    @classmethod
    def of_table(cls, table: Table) -> "View":
        view = cls.dense([table.length], table.dtype)
        view.buffer.table = table
        return view

    @classmethod
    def of_symbols(cls, values: Sequence[Any], shape: Shape, dtype: np.dtype) -> "View":
        if is_static(*values):
            return cls.of(np.array(values, dtype).reshape(shape))
        view = cls.dense(shape, dtype)
        view.buffer.table, view.buffer.symbols = Table.of(values, dtype), np.array(values, object)
        return view

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def known(self) -> bool:
        """Whether its values are the same at every shape."""
        return self.buffer.data is not None and self._is_static

    @property
    def determined(self) -> bool:
        """Whether it has `values`: it is known, or holds a fixed number of symbols."""
        return self.known or (self.buffer.symbols is not None and self._is_static)

    @property
    def _is_static(self) -> bool:
        return is_static(*self.shape, *self.strides, self.offset)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        axes = zip(self.strides, self.shape, strict=True)
        spans = [(speed_rank(step), not is_one(size)) for step, size in axes]
        return tuple(sorted(range(self.rank), key=spans.__getitem__, reverse=True))

    @property
    def pixel_stride(self) -> int | None:
        """The distance between pixels, if channels come last and only pixels have gaps between."""
        *outer, _ = order = channels_last(self.rank)
        channels = self.shape[1]
        if not self.size:
            return channels or 1
        long = (self.strides[n] for n in reversed(outer) if not is_one(self.shape[n]))
        if not holds((stride := next(long, channels)) >= channels):
            return None
        strides = dense_strides((self.shape[0], stride, *self.shape[2:]), order)
        return stride if self.has_strides(strides) else None

    def array(self, memory: np.ndarray | None = None) -> np.ndarray:
        """Return the tensor as an array: over its known bytes, or over `memory`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        memory = self.buffer.data if memory is None else memory
        assert memory is not None
        width = self.dtype.itemsize
        strides = [step * width for step in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset * width, strides)

    def values(self) -> list[Any]:
        """The elements of a determined tensor, in C order, as Python's numbers or as symbols."""
        if self.size > MOST_SIZES:
            raise TooLarge(f"{self.size} sizes or axes are given, and the limit is {MOST_SIZES}")
        if (symbols := self.buffer.symbols) is None:
            return list(self.array().ravel().tolist())
        places = self._replace(dtype=np.dtype(np.int64)).array(np.arange(symbols.size))
        return list(symbols[places.ravel()])

    def specialized(self) -> "View":
        """A determined tensor as a known one, under guards on its values."""
        if self.known:
            return self
        values = [specialized(value) for value in self.values()]
        return View.of(np.array(values, self.dtype).reshape(self.shape))

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.rank)

    def has_strides(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        fits = (is_one(size) or either(own == other, size == 1) for size, own, other in axes)
        return holds(reduce(both, fits, True))

    def is_dense(self, order: Shape | None = None) -> bool:
        return self.has_strides(dense_strides(self.shape, order))

    def transposed(self, axes: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in axes)
        return self._replace(shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def moved(self, axis: int, place: int) -> "View":
        others = [n for n in range(self.rank) if n != axis]
        return self.transposed([*others[:place], axis, *others[place:]])

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * select(count > 1, step, 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def unsqueezed(self, axis: int) -> "View":
        step = self.strides[axis] * self.shape[axis] if axis < self.rank else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(
            shape=shape, strides=(*self.strides[:axis], step, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> "View":
        if broadcast_shape(shape, self.shape) != shape:
            raise InvalidParameter(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        own = zip(self.shape, self.strides, shape[len(shape) - self.rank :], strict=True)
        strides = (step if _is_same(size, wanted) else 0 for size, step, wanted in own)
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - self.rank), *strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if no strides can express that."""
        assert prod(shape) == self.size
        if not self.size:
            return self._replace(shape=shape, strides=dense_strides(shape))
        axes = [
            (n, step) for n, step in zip(self.shape, self.strides, strict=True) if not is_one(n)
        ]
        strides: list[int] = []
        left, step = 1, 1  # a run of evenly spaced elements that the next new axis is cut from
        for size in reversed(shape):
            while axes and not is_one(size) and (is_one(left) or not holds(left % size == 0)):
                count, spacing = axes.pop()
                if is_one(left) or not holds(either(spacing == left * step, count == 1)):
                    if not holds(left == 1):
                        return None
                    step = spacing
                left *= count
            strides.append(step)
            left, step = 1 if holds(left == size) else left // size, step * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def dense_strides(shape: Sequence[int], order: Shape | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= (axis := int(axis)) < rank:
        raise InvalidParameter(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    positions = [checked_axis(axis, rank) for axis in axes]
    if len(set(positions)) < len(positions):
        raise InvalidParameter(f"axes {list(axes)} name an axis twice")
    return positions


def one_value(array: np.ndarray, what: str) -> Any:
    if array.size != 1:
        raise InvalidParameter(f"{what} has shape {list(array.shape)}, and must be one value")
    return array.item()


def _is_same(size: int, other: int) -> bool:
    """Whether they are equal. A size that is always 1 broadcasts instead, with no guard."""
    return is_one(size) == is_one(other) and holds(size == other)


def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(size) or _is_same(size, result[axis]):
                result[axis] = size if is_static(size) and not is_one(size) else result[axis]
            elif holds(result[axis] == 1):
                result[axis] = size
            elif size != 1:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise InvalidParameter(f"shapes {listed} do not broadcast together")
    return tuple(result)
