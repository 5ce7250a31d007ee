"""The few primitives that every operation is lowered to.

`ConstantFolder` runs them at once, on tensors whose values are known, and `Recorder` turns them
into steps. So an operation is written once, and serves both constant folding and the run.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.graph.lowering.views import Shape, View, broadcast_shape
from packwell.operators.budget import Meter
from packwell.operators.parameters import SIDE_LIMIT
from packwell_kernels.elementwise import Formula, Positions
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import (
    hint,
    is_one,
)

MAX_RANK = 16
FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)


def flattened(expression: list[Any]) -> tuple[list[list[Any]], list[Any]]:
    """Turn an expression such as ["exp", ["sub", x, 1.0]] into a formula and its operands."""
    name, *parts = expression
    if not any(isinstance(part, list) for part in parts):
        return [[name, *range(len(parts))]], parts  # as they stand, so that patterns can match
    terms = list({id(term): term for term in _terms(expression)}.values())
    parts = [part for _, *arguments in terms for part in arguments]
    leaves = list({id(part): part for part in parts if not isinstance(part, list)}.values())
    places = {id(part): place for place, part in enumerate([*leaves, *terms])}
    return [[name, *(places[id(part)] for part in rest)] for name, *rest in terms], leaves


def _terms(expression: list[Any]) -> Iterator[list[Any]]:
    for part in expression:
        if isinstance(part, list):
            yield from _terms(part)
    yield expression


def working_type(x: View) -> np.dtype:
    """The float type for values computed from `x`. Only constants can need more than f32."""
    is_wide = x.dtype.itemsize > (4 if x.dtype.kind == "f" else 2)
    return np.dtype(np.float64) if is_wide and x.known else FLOAT32


def _spans(tensor: View, shape: Shape) -> bool:
    """Whether it needs no broadcast. It only guides a layout, so the hints decide."""
    return [(hint(n), is_one(n)) for n in tensor.shape] == [(hint(n), is_one(n)) for n in shape]


def _empty_reduction(function: str, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return np.array({"add": 0, "mean": np.nan, "max": -np.inf, "min": np.inf}[function], dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({"max": low, "min": high}.get(function, 0), dtype)


class Builder(ABC):
    """Allocates tensors and applies primitives to them. It charges their costs to `meter`."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter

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
        """Reduce with "add", "max" or "min". The result keeps the axes, which are not empty."""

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
