"""Implements the arithmetic primitives in NumPy, in a type that holds their operands exactly."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.views import View, symbolic_view
from packwell.graph.operations.array_functions import ARRAY_FUNCTIONS, divide, exact_type
from packwell_kernels.elementwise import Formula, evaluate

BLOCK = 1 << 15  # elements computed at once, which bounds a formula's temporaries


class NumpyBuilder(Builder):
    """Turns each primitive into a `call` of a NumPy function. Subclasses decide when calls run."""

    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        self.meter.charge_numpy(result.size * len(formula))
        dtypes = [operand.dtype for operand in operands if isinstance(operand, View)]
        compute_type = exact_type(formula, dtypes, result.dtype)
        tensors = [x if isinstance(x, View) else View.of(np.array(x)) for x in operands]
        self.call([*tensors, result], partial(_map, formula, compute_type))

    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: int = 1
    ) -> None:
        self.meter.charge_numpy(source.size)
        self.meter.charge(8 * result.size)
        count = symbolic_view([divisor], (), np.dtype(np.int64))
        self.call([source, count, result], partial(_reduce, function, tuple(axes)))

    def take(self, source: View, indices: View, result: View, check: IndexCheck) -> None:
        self.meter.charge_numpy(result.size * result.rank)
        self.meter.charge(result.buffer.nbytes)
        self.call([source, indices, result], partial(_take, check))

    def put(
        self, result: View, indices: View, values: View, check: IndexCheck, reduction: str = "none"
    ) -> None:
        self.meter.charge_numpy(values.size * values.rank)
        self.call([result, indices, values], partial(_put, check, reduction))

    def matmul(self, left: View, right: View, result: View) -> None:
        self.meter.charge_numpy(prod(result.shape) * left.shape[-1] // 8)
        self.call([left, right, result], _matmul)


def _map(formula: Formula, compute_type: np.dtype, *arrays: np.ndarray) -> None:
    """Apply a formula block by block. The last array is the result."""
    access: list[Any] = [["readonly"]] * (len(arrays) - 1) + [["writeonly"]]
    flags: Any = ["buffered", "external_loop", "zerosize_ok"]
    with np.nditer(arrays, flags, access, buffersize=BLOCK) as blocks, np.errstate(all="ignore"):
        for *inputs, output in blocks:
            values = [block.astype(compute_type, copy=False) for block in inputs]
            output[...] = evaluate(formula, values, ARRAY_FUNCTIONS)


def _reduce(
    function: str, axes: tuple[int, ...], x: np.ndarray, divisor: np.ndarray, result: np.ndarray
) -> None:
    combine: Any = ARRAY_FUNCTIONS[function]
    with np.errstate(all="ignore"):
        reduced = combine.reduce(
            x, axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True
        )
        result[...] = reduced if divisor == 1 else divide(reduced, divisor.item())


def _checked_index(
    check: IndexCheck, tensor: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Check indices along one axis, and return the NumPy index that selects with them."""
    check.verify(indices, tensor.shape[check.axis])
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[check.axis] = indices
    return tuple(index)


def _take(check: IndexCheck, source: np.ndarray, indices: np.ndarray, result: np.ndarray) -> None:
    result[...] = source[_checked_index(check, source, indices)]


def _put(
    check: IndexCheck, reduction: str, result: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> None:
    if reduction == "none":
        result[_checked_index(check, result, indices)] = values
    else:
        combine: Any = ARRAY_FUNCTIONS[reduction]
        with np.errstate(all="ignore"):
            combine.at(result, _checked_index(check, result, indices), values)


def _matmul(left: np.ndarray, right: np.ndarray, result: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # einsum has loops of its own, and starts no BLAS threads
        np.einsum("...ik,...kj->...ij", left, right, out=result)
