"""Lowers RowMap: a formula that may read rows of tables, and have one term that spans an axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.graph.lowering.actions import Access, NativeAction, conditional_inputs
from packwell.graph.lowering.builder import IndexCheck
from packwell.graph.lowering.ops import indexing, normalization
from packwell.graph.lowering.recorder import Recorder, as_number
from packwell.graph.lowering.views import View, broadcast_shape
from packwell.graph.operations.formulas import expression_of, flattened
from packwell_kernels.elementwise import Formula
from packwell_kernels.rows.row_map import LONGEST_ROW, ROW_FUNCTIONS, Lookup, row_map_step
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.symbols import both, either, holds


def row_map(
    b: Recorder,
    *inputs: View,
    formula: Formula,
    dtype: str,
    axis: int = -1,
    flatten: int = 0,
    tables: Sequence[Sequence[Any]] = (),
) -> View:
    """Each of `tables` is an operand's position and its Gather's label. Their indices come last.

    `axis` is one of the spanning term's argument. With `flatten`, it spans all later ones too.
    """
    count = len(inputs) - len(tables)
    operands, shaped = list(inputs[:count]), list(inputs[:count])
    for (position, _), indices in zip(tables, inputs[count:], strict=True):
        first = operands[position].sliced(0, 0, 1).transposed([1])
        shaped[position] = first.broadcast((*indices.shape, *first.shape))
    shape = broadcast_shape(*(each.shape for each in shaped))
    b.check(shape, np.dtype(dtype))
    spread = [each.broadcast(shape) for each in shaped]
    spanned = _spanned_axis(formula, shaped, len(shape), axis, flatten)
    fills = all(
        operands[n].shape[0] and holds(operands[n].shape[1] == shape[-1]) for n, _ in tables
    )
    if (
        spanned is not None
        and fills
        and _has_rows(b, spread, spanned)
        and (not tables or spanned == len(shape) - 1)
    ):
        order = (*(n for n in range(len(shape)) if n != spanned), spanned)
        result = b.result(shape, np.dtype(dtype), order)
        result = (
            result if holds(result.strides[spanned] == 1) else b.new(shape, result.dtype, order)
        )
        given = [as_number(each.transposed(order)) for each in spread]
        lookups = []
        for (position, label), indices in zip(tables, inputs[count:], strict=True):
            place = sum(isinstance(each, View) for each in given[:position])
            checked = b.indexed_axis(label, operands[position], IndexCheck(0))
            lookups.append(
                Lookup(place, indices.unsqueezed(indices.rank).broadcast(shape), checked)
            )
        _record(b, formula, given, lookups, result.transposed(order))
        return result

    label = b.label
    for (position, b.label), indices in zip(tables, inputs[count:], strict=True):
        operands[position] = indexing.gather(b, operands[position], indices)
    b.label = label
    passes = {name: partial(_in_passes, b, name, axis, flatten) for name in ROW_FUNCTIONS}
    return b.compute(expression_of(formula, operands, **passes), np.dtype(dtype), final=True)


def _spanned_axis(
    formula: Formula, operands: Sequence[View], rank: int, axis: int, flatten: int
) -> int | None:
    """The result's axis that rows run along, or None unless that is just one of full length."""
    arguments: list[Any] = []
    expression_of(
        formula, operands, **dict.fromkeys(ROW_FUNCTIONS, lambda x, *_: arguments.append(x))
    )
    if not arguments:
        return rank - 1 if rank else None
    own = View.dense(
        broadcast_shape(*(x.shape for x in flattened(["cast", *arguments])[1])), np.dtype(bool)
    )
    spanned = own.axis(axis) + rank - own.rank
    whole = broadcast_shape(*(x.shape for x in operands))[spanned]
    return (
        spanned
        if holds(own.shape[axis] == whole) and (not flatten or spanned == rank - 1)
        else None
    )


def _has_rows(b: Recorder, tensors: Sequence[View], axis: int) -> bool:
    length = tensors[0].shape[axis]
    dense = (holds(either(x.strides[axis] == 1, x.strides[axis] == 0)) for x in tensors)
    return all(dense) and holds(both(length >= b.target.lanes, length <= LONGEST_ROW))


def _record(
    b: Recorder,
    formula: Formula,
    given: Sequence[View | float],
    lookups: Sequence[Lookup],
    result: View,
) -> None:
    label, tensors = b.label, [each for each in given if isinstance(each, View)]
    indices: list[Any] = [each.indices for each in lookups]

    def action(last: View) -> NativeAction:
        def steps() -> list[Step]:
            is_listed = last is not status
            return [row_map_step(b.target, formula, given, lookups, result, is_listed, b.threads)]

        return NativeAction(label, [*tensors, result, *indices, last], steps)

    # With tables, every index is checked, whether or not its row is needed.
    chosen = conditional_inputs(formula, given)
    status = b.status if lookups else result
    access = None if lookups else Access([result], tensors, range(result.rank - 1), action, *chosen)
    b.meter.charge(0, result.size * (len(formula) + 4))
    b.actions.append(action(status)._replace(access=access))


def _in_passes(b: Recorder, name: str, axis: int, flatten: int, given: Any, *epsilon: View) -> Any:
    """A spanning term from reductions, for rows that the kernel does not take."""
    x = given if isinstance(given, View) else b.compute(given)
    axes = range(x.axis(axis), x.rank) if flatten else [x.axis(axis)]
    return normalization.IN_PASSES[name](b, x, axes, *epsilon)
