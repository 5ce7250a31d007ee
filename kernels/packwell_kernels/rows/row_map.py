"""The row kernel: a formula in which one term, such as Softmax, spans the last axis.

The terms before it are computed into scratch, where its passes stay in L1. So each operand is read
from memory once, and an operand may be the rows of a table that a tensor of indices chooses.
"""

import math
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.math_functions import decay
from packwell_kernels.codegen.types import F32, F64, I64, Type
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.elementwise.formulas import (
    VECTOR_FUNCTIONS,
    Formula,
    evaluate,
    in_order,
    narrow,
    operand_pointers,
    split_operands,
    widen,
)
from packwell_kernels.elementwise.indexing import IndexedAxis, report
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    job_words,
    offsets_at,
    task_share,
)
from packwell_kernels.rows.selection import Chosen
from packwell_kernels.runtime.program import CACHE_LINE, Field, Step
from packwell_kernels.targets import Target

LONGEST_ROW = 1 << 16  # Beyond it, sums in f32 lose too much, and one row is worth several threads.

_CHAINS = 2  # independent vectors, which hide an addition's latency
_SPLAT_BYTES = 2 * CACHE_LINE


class Lookup(NamedTuple):
    """Says that a tensor is a table, whose row for each of the result's these indices give."""

    table: int  # its position among the tensors
    indices: Strided  # in the result's shape
    axis: IndexedAxis


def row_map_step(
    target: Target,
    formula: Formula,
    operands: Sequence[Strided | float],
    lookups: Sequence[Lookup],
    result: Strided,
    is_listed: bool,
    threads: int,
) -> Step:
    """Plan a step on the tensors, the result, the lookups' indices, and the run's status or a list.

    All have the result's shape. Its rows are dense and fill a vector, and the others' are dense
    or repeat one element. Only a step without lookups can take a list of rows.
    """
    tensors, numbers, dtypes = split_operands([*operands, result])
    every = [*tensors, *(each.indices for each in lookups)]
    *outer, length = result.shape
    axes = map(Axis, outer, zip(*(tensor.strides for tensor in every), strict=True))
    work = prod(result.shape) // target.lanes * (len(formula) + 4 * len(tensors) + 12)
    nest = LoopNest.over(list(axes)[::-1], work, threads)
    tables = tuple((each.table, each.indices.dtype) for each in lookups)
    listed_rows = prod(outer) if is_listed else 0
    with np.errstate(over="ignore"):
        job: list[Field] = [*nest, length, listed_rows, np.array(numbers, np.float32)]
    job += [tensor.strides[-1] for tensor in tensors[:-1]]
    job += [word for each in lookups for word in each.axis]
    kernel = _row_map(target, tuple(map(tuple, formula)), dtypes, tables)
    scratch = len(tensors) * _SPLAT_BYTES + 4 * (length + _CHAINS * target.lanes)
    return Step(kernel.address, job, nest.tasks, scratch)


class _Row(NamedTuple):
    """A row in scratch, with room for a few vectors after it."""

    code: FunctionBuilder
    first: Pointer
    length: Value

    def fold(
        self,
        neutral: Value | float,
        combine: Callable[[Value, Value], Value],
        term: Callable[[Value, Pointer], Value],
        carried: Type = F32,
    ) -> Value:
        """Combine `term(vector, its place)` over the row, which `neutral` pads to whole vectors."""
        code, lanes = self.code, _CHAINS * self.code.target.lanes
        self.first[self.length] = code.constant(F32 * lanes, 0).like(neutral)
        total = Variable(term(self.first.load(lanes), self.first).to(carried))
        with code.loop(self.length, start=lanes, step=lanes) as column:
            place = self.first + column
            total.value = combine(total.value, term(place.load(lanes), place).to(carried))
        return total.value.reduced(combine)

    def inverse_deviation(self, mean: Value, epsilon: Value) -> Value:
        squares = self.fold(mean, Value.__add__, lambda x, _: (x - mean) * (x - mean))
        return 1 / VECTOR_FUNCTIONS["sqrt"](squares / self.length.to(F32) + epsilon.lane(0))


def _standardize(row: _Row, epsilon: Value) -> Callable[[Value], Value]:
    # In f64, so that the mean of equal values is that value.
    mean = (row.fold(0, Value.__add__, lambda x, _: x, F64) / row.length.to(F64)).to(F32)
    inverse = row.inverse_deviation(mean, epsilon)
    return lambda x: (x - mean) * inverse


def _unit_rms(row: _Row, epsilon: Value) -> Callable[[Value], Value]:
    inverse = row.inverse_deviation(row.code.constant(F32, 0), epsilon)
    return lambda x: x * inverse


def _softmax(row: _Row) -> Callable[[Value], Value]:
    def weight(x: Value, place: Pointer) -> Value:
        place.store(power := decay(x - peak))
        return power

    peak = row.fold(-math.inf, Value.maximum, lambda x, _: x)
    inverse = 1 / row.fold(-math.inf, Value.__add__, weight)
    return lambda x: x * inverse


ROW_FUNCTIONS: dict[str, Callable[..., Callable[[Value], Value]]] = {
    "standardize": _standardize,
    "unit_rms": _unit_rms,
    "softmax": _softmax,
}
"""Each makes its passes over a row, and returns what turns the row's vectors into its result."""


@generated
def _row_map(
    code: FunctionBuilder,
    formula: Formula,
    dtypes: tuple[np.dtype[Any] | None, ...],
    tables: tuple[tuple[int, np.dtype[Any]], ...],
) -> None:
    lanes, tensors = code.target.lanes, [dtype for dtype in dtypes if dtype is not None]
    count, words = len(tensors), len(IndexedAxis._fields)
    length, listed, constants, *rest = job_words(code, 2 + count + words * len(tables))
    steps, checks = rest[: count - 1], rest[count - 1 :]
    numbers = [constants.pointer(F32)[n].splat(lanes) for n in range(len(dtypes) - count)]
    *bases, last = operand_pointers(code, [*tensors, *(t for _, t in tables), np.dtype(np.int64)])
    scratch = _Row(code, (code.arguments[3] + count * _SPLAT_BYTES).pointer(F32), length)
    spanning = [n for n, (name, *_) in enumerate(formula) if name in ROW_FUNCTIONS]
    every = code.arguments[0].pointer(I64)[LoopNest._fields.index("iterations")]
    chosen = Chosen.among(code, last, listed, code.index(0), every)

    with task_share(code, chosen.length) as position:
        offsets = offsets_at(code, chosen.row(position), len(bases))
        rows = [base + offset for base, offset in zip(bases, offsets, strict=True)]
        for n, (table, _) in enumerate(tables):
            rows[table] += _table_offset(code, rows[count + n], last, *checks[n * words :][:words])
        for n, step in enumerate(steps):
            splat = (code.arguments[3] + n * _SPLAT_BYTES).pointer(rows[n].element)
            with code.when(step.equals(0)):
                splat.store(rows[n].load().splat(lanes))
            rows[n] = step.equals(0).select(splat.address, rows[n].address).pointer(splat.element)

        def operands(column: Value) -> list[Value]:
            places = zip(rows, steps, tensors, strict=False)
            loaded = (widen((at + (column & -step)).load(lanes), t, F32) for at, step, t in places)
            return in_order(dtypes[:-1], loaded, numbers)

        # LLVM drops what a pass computes and does not store.
        for term in spanning:
            name, argument, *parameters = formula[term]
            with code.vectors(length, lanes) as column:
                before = [*formula[:term], ["cast", argument]]
                scratch.first[column] = evaluate(before, operands(column), VECTOR_FUNCTIONS)
            given = in_order(dtypes[:-1], numbers[:1] * count, numbers) if parameters else []
            finish = ROW_FUNCTIONS[name](scratch, *(given[n] for n in parameters))
        with code.vectors(length, lanes) as column:
            functions = dict(VECTOR_FUNCTIONS)
            if spanning:
                spanned = finish((scratch.first + column).load(lanes))
                functions[name] = lambda *_: spanned
            made = evaluate(formula, operands(column), functions)
            rows[count - 1][column] = narrow(made, tensors[-1])


def _table_offset(code: FunctionBuilder, indices: Pointer, status: Pointer, *axis: Value) -> Value:
    """A bad index is reported, and reads the first row."""
    (size, stride, lowest, check), index = axis, indices.load().to(I64)
    inside = (index >= lowest) & (index < size)
    with code.when(~inside):
        report(code, status, check, index, size)
    return inside.select((index < 0).select(index + size, index) * stride, 0)
