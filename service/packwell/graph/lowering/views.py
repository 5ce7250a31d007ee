"""Defines `View`, a tensor during lowering: a shape and strides over a buffer.

Axes are always in the IR's order, and channels-last is only a choice of strides. So a
transposition, slice or broadcast moves nothing, and data is copied only when a kernel needs a
layout that it is not in.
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

MAX_SHAPE_ELEMENTS = 4096  # in a tensor whose values a plan reads


@dataclass(eq=False)
class Buffer:
    """Stands for memory that a run uses. Unless a field says what fills it, the run computes it."""

    nbytes: int
    data: np.ndarray | None = None  # its bytes, if they are the same at every shape
    table: Table | None = None  # what fills it, if they follow from the shape
    weight: int | None = None  # its position in a model's `Weights`, if each model has its own
    symbols: np.ndarray | None = None  # its elements, if they are few and a plan can depend on them
    is_number: bool = False  # a constant that kernels may keep in a register

    @property
    def is_computed(self) -> bool:
        """Whether the run writes it or is given it, unlike a constant, a table or a weight."""
        return self.data is None and self.table is None and self.weight is None


class View(NamedTuple):
    """Describes a strided tensor in a buffer.

    `strides` and `offset` count elements. They and the sizes may be symbols.
    """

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
        """Make a view of an array, which is copied unless it is aligned and in C order."""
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
    def is_known(self) -> bool:
        """Whether its values are numbers that are the same at every shape."""
        return self.buffer.data is not None and self._is_static

    @property
    def is_determined(self) -> bool:
        """Whether a plan can read its `values`: it is known, or holds a fixed number of symbols."""
        return self.is_known or (self.buffer.symbols is not None and self._is_static)

    @property
    def _is_static(self) -> bool:
        return is_static(*self.shape, *self.strides, self.offset)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in memory."""
        axes = zip(self.strides, self.shape, strict=True)
        keys = [(speed_rank(stride), not is_one(size)) for stride, size in axes]
        return tuple(sorted(range(self.rank), key=keys.__getitem__, reverse=True))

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
        """Return the elements of a determined tensor in C order, as Python numbers or symbols."""
        if self.size > MAX_SHAPE_ELEMENTS:
            raise TooLarge(
                f"{self.size} sizes or axes are given, and the limit is {MAX_SHAPE_ELEMENTS}"
            )
        if (symbols := self.buffer.symbols) is None:
            return list(self.array().ravel().tolist())
        positions = self._replace(dtype=np.dtype(np.int64)).array(np.arange(symbols.size))
        return list(symbols[positions.ravel()])

    def specialized(self) -> "View":
        """Return a determined tensor as a known one, and guard the plan on its values."""
        if self.is_known:
            return self
        values = [specialized(value) for value in self.values()]
        return View.of(np.array(values, self.dtype).reshape(self.shape))

    def axis(self, axis: int) -> int:
        """Return the position of an axis that may count from the end, or raise if there is none."""
        return checked_axis(axis, self.rank)

    def has_strides(self, strides: Shape) -> bool:
        """Return whether it has these strides on every axis that is longer than 1."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        fits = (
            is_one(size) or either(actual == wanted, size == 1) for size, actual, wanted in axes
        )
        return holds(reduce(both, fits, True))

    def is_dense(self, order: Shape | None = None) -> bool:
        """Return whether it has no gaps, with its axes in `order`, or by default in C order."""
        return self.has_strides(dense_strides(self.shape, order))

    def transposed(self, axes: Sequence[int]) -> "View":
        """Return a view with these axes, in this order. Any other axis is fixed at index 0."""
        shape = tuple(self.shape[axis] for axis in axes)
        return self._replace(shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def moved(self, axis: int, position: int) -> "View":
        """Return a view in which one axis is moved to another position."""
        others = [n for n in range(self.rank) if n != axis]
        return self.transposed([*others[:position], axis, *others[position:]])

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        """Return a view of `count` indices along an axis, from `start` and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis] = count
        strides[axis] *= select(count > 1, step, 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def unsqueezed(self, axis: int) -> "View":
        """Return a view with a new axis of size 1 at this position."""
        step = self.strides[axis] * self.shape[axis] if axis < self.rank else 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(
            shape=shape, strides=(*self.strides[:axis], step, *self.strides[axis:])
        )

    def broadcast(self, shape: Shape) -> "View":
        """Return a view of this shape, with a stride of 0 on each axis that is repeated."""
        if broadcast_shape(shape, self.shape) != shape:
            raise InvalidParameter(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        axes = zip(self.shape, self.strides, shape[len(shape) - self.rank :], strict=True)
        strides = (stride if _is_same(size, wanted) else 0 for size, stride, wanted in axes)
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - self.rank), *strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """Return the same elements in another shape, or None if no strides can express that."""
        assert prod(shape) == self.size
        if not self.size:
            return self._replace(shape=shape, strides=dense_strides(shape))
        old_axes = [
            axis for axis in zip(self.shape, self.strides, strict=True) if not is_one(axis[0])
        ]
        strides: list[int] = []
        # Each new axis, from the last, is cut from a run of `left` elements that are `step` apart.
        left, step = 1, 1
        for size in reversed(shape):
            while old_axes and not is_one(size) and (is_one(left) or not holds(left % size == 0)):
                count, spacing = old_axes.pop()
                extends_run = not is_one(left) and holds(either(spacing == left * step, count == 1))
                if not extends_run:
                    if not holds(left == 1):
                        return None
                    step = spacing
                left *= count
            strides.append(step)
            left = 1 if holds(left == size) else left // size
            step *= size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def constant_view(array: np.ndarray) -> View:
    """Make a view of one of the graph's own constants.

    Kernels take one of a single element as a number. That is safe only for these constants, which
    are the same in every variant of a plan, so that no shape needs another kernel.
    """
    view = View.of(array)
    view.buffer.is_number = array.size == 1
    return view


def weight_view(weight: Weight, dtype: np.dtype) -> View:
    """Make a view of a constant that each model has for itself."""
    view = View.dense(weight.shape, dtype)
    view.buffer.weight = weight.number
    return view


def table_view(table: Table) -> View:
    """Make a view of a vector that is filled anew for each shape."""
    view = View.dense([table.length], table.dtype)
    view.buffer.table = table
    return view


def symbolic_view(values: Sequence[Any], shape: Shape, dtype: np.dtype) -> View:
    """Make a determined tensor of these elements, any of which may be a symbol."""
    if is_static(*values):
        return View.of(np.array(values, dtype).reshape(shape))
    view = View.dense(shape, dtype)
    view.buffer.table = Table.of(values, dtype)
    view.buffer.symbols = np.array(values, object)
    return view


def dense_strides(shape: Sequence[int], order: Shape | None = None) -> Shape:
    """Return the strides of a tensor without gaps whose axes, slowest first, are `order`."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return the shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def channels_last(rank: int) -> Shape:
    """Return the order of axes that puts axis 1, the channels, last in memory."""
    return (0, *range(2, rank), 1)


def checked_axis(axis: int, rank: int) -> int:
    """Return the position of an axis that may count from the end, or raise if there is none."""
    axis = int(axis)
    if not -rank <= axis < rank:
        raise InvalidParameter(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Return the positions of several axes, which must be distinct."""
    positions = [checked_axis(axis, rank) for axis in axes]
    if len(set(positions)) < len(positions):
        raise InvalidParameter(f"axes {list(axes)} name an axis twice")
    return positions


def one_value(array: np.ndarray, what: str) -> Any:
    """Return the only element of an array. `what` names the array in the error."""
    if array.size != 1:
        raise InvalidParameter(f"{what} has shape {list(array.shape)}, and must be one value")
    return array.item()


def _is_same(size: int, other: int) -> bool:
    """Return whether two sizes are equal. One that is always 1 broadcasts, with no guard."""
    return is_one(size) == is_one(other) and holds(size == other)


def broadcast_shape(*shapes: Shape) -> Shape:
    """Return the shape to which these broadcast. It keeps a number in preference to a symbol."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(size) or _is_same(size, result[axis]):
                if is_static(size) and not is_one(size):
                    result[axis] = size
            elif holds(result[axis] == 1):
                result[axis] = size
            elif size != 1:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise InvalidParameter(f"shapes {listed} do not broadcast together")
    return tuple(result)
