"""Defines `Builder`, with the few primitives to which every operation is lowered.

`ConstantFolder` runs them at once in NumPy, `Recorder` turns them into kernel steps, and `RarePath`
into NumPy calls. So an operation is written once, and serves constant folding and both paths.
Throughout lowering, `b` is the builder.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.views import Shape, View, broadcast_shape, table_view
from packwell.graph.operations.formulas import flattened
from packwell.operators.budget import Meter
from packwell.operators.parameters import SIDE_LIMIT
from packwell_kernels.elementwise import Formula, Positions
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import hint, is_one

MAX_RANK = 16
_TEMPORARY_BYTES = 32  # for each element that a NumPy function reads or writes


class IndexCheck(NamedTuple):
    """Names the axis from which indices select, and words the error for an index outside it."""

    axis: int
    from_end: bool = True  # whether negative indices count from the end
    message: str = "index {index} is outside axis {axis}, of size {size}"

    def lowest(self, size: int) -> int:
        """Return the lowest valid index into an axis of this size."""
        return -size if self.from_end else 0

    def error(self, index: int, size: int) -> InvalidParameter:
        return InvalidParameter(self.message.format(index=index, axis=self.axis, size=size))

    def verify(self, indices: np.ndarray, size: int) -> None:
        """Raise if any index lies outside an axis of this size."""
        if not indices.size:
            return
        for index in (indices.min(), indices.max()):
            if not self.lowest(size) <= int(index) < size:
                raise self.error(index, size)


def working_type(x: View) -> np.dtype:
    """Return the float type for values computed from `x`. Only NumPy computes in more than f32."""
    widest_in_f32 = 4 if x.dtype.kind == "f" else 2
    return np.dtype(np.float64) if x.dtype.itemsize > widest_in_f32 else FLOAT32


def check_axis_lengths(shape: Sequence[int]) -> None:
    """Limit each axis of a tensor whose axes get index tables, which could outweigh it."""
    if any(size >= SIDE_LIMIT for size in shape):
        raise UnsupportedParameter(f"each size of shape {list(shape)} must be below 2^24")


def _store(function: Callable[..., Any], *arrays: np.ndarray) -> None:
    """Call a function on all arrays but the last, and write its result into the last."""
    with np.errstate(all="ignore"):
        if arrays[-1].size:
            arrays[-1][...] = function(*arrays[:-1])


def _needs_no_broadcast(tensor: View, shape: Shape) -> bool:
    """Return whether a tensor has this shape. It only guides a layout, so it adds no guard."""
    return [(hint(n), is_one(n)) for n in tensor.shape] == [(hint(n), is_one(n)) for n in shape]


def _empty_reduction(function: str, dtype: np.dtype) -> np.ndarray:
    """Return the result of reducing no elements."""
    if dtype.kind == "f":
        results = {"add": 0, "mul": 1, "mean": np.nan, "max": -np.inf, "min": np.inf}
        return np.array(results[function], dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({"max": low, "min": high, "mul": 1}.get(function, 0), dtype)


class Builder(ABC):
    """Allocates tensors and applies primitives to them, and charges their costs to `meter`.

    The abstract methods are the primitives, which write into a given tensor. The others are built
    on them, and return a new one.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    @abstractmethod
    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        """Call a function on these tensors as arrays. The function must not hold a symbol."""

    @abstractmethod
    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        """Apply a formula to operands that have the result's shape."""

    @abstractmethod
    def copy(self, source: View, result: View) -> None:
        """Copy a tensor into another of the same shape and type."""

    @abstractmethod
    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        """Take the elements at these positions along each axis, and `fill` for a -1."""

    @abstractmethod
    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: int = 1
    ) -> None:
        """Reduce by "add", "mul", "max" or "min". The result keeps the axes; none is empty."""

    @abstractmethod
    def take(self, source: View, indices: View, result: View, check: IndexCheck) -> None:
        """Take elements along an axis. Off that axis, all three tensors have one shape."""

    @abstractmethod
    def put(
        self, result: View, indices: View, values: View, check: IndexCheck, reduction: str = "none"
    ) -> None:
        """Write `values` at `indices` along an axis. Only NumPy takes another `reduction`."""

    @abstractmethod
    def matmul(self, left: View, right: View, result: View) -> None:
        """Multiply matrices. All three tensors have the same leading axes."""

    def compute_in_numpy(
        self,
        function: Callable[..., Any],
        inputs: Sequence[View],
        shape: Sequence[int],
        dtype: np.dtype,
        work: int = 0,
    ) -> View:
        """Return a tensor of this shape, which a NumPy function computes from `inputs`.

        `work` counts the elements that the function handles beyond its inputs and its result.
        """
        result = self.new(shape, dtype)
        elements = result.size + sum(tensor.size for tensor in inputs)
        self.meter.charge(_TEMPORARY_BYTES * elements)
        self.meter.charge_numpy(elements + work)
        self.call([*inputs, result], partial(_store, function))
        return result

    def tabulated(self, table: Table) -> View:
        """Return a vector whose elements a `Table` computes from their indices."""
        self.check_tensor([table.length], table.dtype)
        return table_view(table)

    def check_tensor(self, shape: Sequence[int], dtype: np.dtype) -> None:
        """Raise if a tensor of this shape is invalid, or is past the limits on rank and size."""
        if any(size < 0 for size in shape):
            raise InvalidParameter(f"shape {list(shape)} has a negative size")
        if len(shape) > MAX_RANK:
            raise TooLarge(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
        self.meter.check_tensor(shape, dtype.itemsize)

    def new(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        """Allocate a dense tensor whose axes, from slowest to fastest in memory, are `order`."""
        self.check_tensor(shape, dtype)
        return View.dense(shape, dtype, order)

    def new_output(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        """Allocate the node's output, which may be a part of a later concatenation.

        Use it only for the output itself, with its own axes. Equal sizes do not make a transposed
        or an intermediate tensor the same one.
        """
        return self.new(shape, dtype, order)

    def apply(
        self,
        formula: Formula,
        operands: Sequence[View | float],
        dtype: np.dtype,
        *,
        is_output: bool = False,
    ) -> View:
        """Broadcast the operands and apply a formula. `is_output` says that it ends the node.

        The result takes the layout of an operand of its own shape, by choice a computed one.
        """
        tensors = [operand for operand in operands if isinstance(operand, View)]
        shape = broadcast_shape(*(tensor.shape for tensor in tensors))
        broadcast = [x.broadcast(shape) if isinstance(x, View) else x for x in operands]
        full_sized = [tensor for tensor in tensors if _needs_no_broadcast(tensor, shape)]
        like = max(full_sized, key=lambda x: (x.buffer.is_computed, not x.is_dense()), default=None)
        allocate = self.new_output if is_output else self.new
        result = allocate(shape, dtype, like.order if like else None)
        self.map(formula, broadcast, result)
        return result

    def compute(
        self, expression: list[Any], dtype: np.dtype = FLOAT32, *, is_output: bool = False
    ) -> View:
        """Apply a nested expression, such as ["exp", ["sub", x, 1.0]], as one formula."""
        return self.apply(*flattened(expression), dtype, is_output=is_output)

    def reduced(
        self, function: str, source: View, axes: Sequence[int], dtype: np.dtype = FLOAT32
    ) -> View:
        """Reduce into a new tensor that keeps the axes, with size 1. `function` may be "mean"."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
        result = self.new(shape, dtype, source.order)
        count = prod(source.shape[axis] for axis in axes)
        if not count:
            self.copy(View.of(_empty_reduction(function, dtype)).broadcast(shape), result)
        elif function == "mean":
            self.reduce("add", source, axes, result, count)
        else:
            self.reduce(function, source, axes, result)
        return result

    def copied(self, source: View, order: Shape | None = None) -> View:
        """Return a dense copy of a tensor, with its axes in `order`."""
        result = self.new(source.shape, source.dtype, order)
        self.copy(source, result)
        return result

    def arranged(self, source: View, order: Shape | None = None) -> View:
        """Return the tensor dense, with its axes in `order`, copying it only if need be."""
        return source if source.is_dense(order) else self.copied(source, order)

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        """Return the tensor in another shape, copying it only if no strides can express that."""
        self.check_tensor(shape, source.dtype)
        result = source.reshaped(tuple(shape)) or self.copied(source).reshaped(tuple(shape))
        assert result is not None
        return result
