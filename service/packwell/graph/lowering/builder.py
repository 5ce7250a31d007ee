"""The few primitives that every operation is lowered to.

`ConstantFolder` runs them at once in NumPy, `Recorder` turns them into kernel steps, and `RarePath`
into NumPy calls. So an operation is written once, and serves constant folding and both paths.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.views import Shape, View, broadcast_shape
from packwell.graph.operations.formulas import flattened
from packwell.operators.budget import Meter
from packwell.operators.parameters import SIDE_LIMIT
from packwell_kernels.elementwise import Formula, Positions
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import (
    hint,
    is_one,
)

MAX_RANK = 16
_TEMPORARY_BYTES = 32  # for each element that a NumPy function reads or writes


class IndexCheck(NamedTuple):
    """The axis that indices select from, and what to say of one that lies outside it."""

    axis: int
    from_end: bool = True  # negative indices count from there
    complaint: str = "index {index} is outside axis {axis}, of size {size}"

    def error(self, index: int, size: int) -> InvalidParameter:
        return InvalidParameter(self.complaint.format(index=index, axis=self.axis, size=size))

    def verify(self, indices: np.ndarray, size: int) -> None:
        for index in (indices.min(), indices.max()) if indices.size else ():
            if not -size * self.from_end <= int(index) < size:
                raise self.error(index, size)


def working_type(x: View) -> np.dtype:
    """The float type for values computed from `x`. Only NumPy computes in more than f32."""
    is_wide = x.dtype.itemsize > (4 if x.dtype.kind == "f" else 2)
    return np.dtype(np.float64) if is_wide else FLOAT32


def _store(function: Callable[..., Any], *arrays: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        if arrays[-1].size:
            arrays[-1][...] = function(*arrays[:-1])


def _spans(tensor: View, shape: Shape) -> bool:
    """Whether it needs no broadcast. It only guides a layout, so the hints decide."""
    return [(hint(n), is_one(n)) for n in tensor.shape] == [(hint(n), is_one(n)) for n in shape]


def _empty_reduction(function: str, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.array(
            {"add": 0, "mul": 1, "mean": np.nan, "max": -np.inf, "min": np.inf}[function], dtype
        )
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({"max": low, "min": high, "mul": 1}.get(function, 0), dtype)


class Builder(ABC):
    """Allocates tensors and applies primitives to them. It charges their costs to `meter`."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    @abstractmethod
    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        """Call a function on these tensors as arrays. It must hold no symbol."""

    @abstractmethod
    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        """Apply a formula to operands that have the result's shape."""

    @abstractmethod
    def copy(self, source: View, result: View) -> None: ...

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
    def take(self, source: View, indices: View, result: View, along: IndexCheck) -> None:
        """Take elements along an axis. Off that axis, all three tensors have one shape."""

    @abstractmethod
    def put(
        self, result: View, indices: View, values: View, along: IndexCheck, reduction: str = "none"
    ) -> None:
        """The reverse of `take`. Only NumPy can combine the values with what is there."""

    @abstractmethod
    def matmul(self, left: View, right: View, result: View) -> None:
        """Multiply matrices. All three have the same leading axes."""

    def numpy(
        self,
        function: Callable[..., Any],
        inputs: Sequence[View],
        shape: Sequence[int],
        dtype: np.dtype,
        work: int = 0,
    ) -> View:
        """Compute a tensor of a known shape with NumPy. `work` counts elements beyond its own."""
        result = self.new(shape, dtype)
        elements = result.size + sum(each.size for each in inputs)
        self.meter.charge(_TEMPORARY_BYTES * elements)
        self.meter.charge_numpy(elements + work)
        self.call([*inputs, result], partial(_store, function))
        return result

    def tabulated(self, table: Table) -> View:
        """A vector whose elements follow from their indices."""
        self.check([table.length], table.dtype)
        return View.of_table(table)

    def check(self, shape: Sequence[int], dtype: np.dtype) -> None:
        if any(size < 0 for size in shape):
            raise InvalidParameter(f"shape {list(shape)} has a negative size")
        if len(shape) > MAX_RANK:
            raise TooLarge(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
        self.meter.check_tensor(shape, dtype.itemsize)

    def check_sides(self, shape: Sequence[int]) -> None:
        """Limit each axis of a tensor whose axes get index tables, which could outweigh it."""
        if any(size >= SIDE_LIMIT for size in shape):
            raise UnsupportedParameter(f"each size of shape {list(shape)} must be below 2^24")

    def new(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        self.check(shape, dtype)
        return View.dense(shape, dtype, order)

    def result(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        """Allocate the node's output, which may be a part of a later concatenation.

        Use it only for the output itself, with its own axes. Equal sizes do not make a transposed
        or an intermediate tensor the same one.
        """
        return self.new(shape, dtype, order)

    def apply(
        self, formula: Formula, operands: Sequence[View | float], dtype: np.dtype, final: bool
    ) -> View:
        """Broadcast the operands and apply a formula. The result is laid out like the largest.

        `final` says that it is the node's output.
        """
        tensors = [operand for operand in operands if isinstance(operand, View)]
        shape = broadcast_shape(*(tensor.shape for tensor in tensors))
        spread = [o.broadcast(shape) if isinstance(o, View) else o for o in operands]
        whole = [tensor for tensor in tensors if _spans(tensor, shape)]
        largest = max(whole, key=lambda t: (t.buffer.is_computed, not t.is_dense()), default=None)
        order = largest.order if largest else None
        result = (self.result if final else self.new)(shape, dtype, order)
        self.map(formula, spread, result)
        return result

    def compute(
        self, expression: list[Any], dtype: np.dtype = FLOAT32, final: bool = False
    ) -> View:
        return self.apply(*flattened(expression), dtype, final)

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
        result = self.new(source.shape, source.dtype, order)
        self.copy(source, result)
        return result

    def arranged(self, source: View, order: Shape | None = None) -> View:
        """Return the tensor dense, with its axes in `order`, copying it only if need be."""
        return source if source.is_dense(order) else self.copied(source, order)

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        self.check(shape, source.dtype)
        result = source.reshaped(tuple(shape)) or self.copied(source).reshaped(tuple(shape))
        assert result is not None
        return result
