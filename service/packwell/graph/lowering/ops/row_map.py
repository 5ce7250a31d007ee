"""Lowers RowMap: a formula that may look up rows of tables, and have one row function.

A row function, such as softmax, reads a whole axis. One kernel computes all of it row by row. For
layouts and lengths that the kernel does not take, look-ups and reductions are separate steps.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from packwell.graph.lowering.actions import Access, NativeAction, conditional_inputs
from packwell.graph.lowering.builder import IndexCheck
from packwell.graph.lowering.ops import indexing, normalization
from packwell.graph.lowering.recorder import Recorder, as_number
from packwell.graph.lowering.views import View, broadcast_shape, checked_axis
from packwell.graph.operations.formulas import expression_of, flattened
from packwell_kernels.elementwise import Formula
from packwell_kernels.rows.row_map import LONGEST_ROW, ROW_FUNCTIONS, Lookup, row_map_step
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.symbols import both, either, holds


class _Gather(NamedTuple):
    """Says that the operand at `position` is a table, whose rows `indices` select."""

    position: int
    label: str
    indices: View


def row_map(
    b: Recorder,
    *inputs: View,
    formula: Formula,
    dtype: str,
    axis: int = -1,
    flatten: int = 0,
    tables: Sequence[Sequence[Any]] = (),
) -> View:
    """Lower RowMap. Its row function spans `axis` of its argument, and with `flatten` later axes.

    Each of `tables` is an operand's position and the label of the Gather that read it. The last
    inputs are the indices into those tables.
    """
    count = len(inputs) - len(tables)
    operands = list(inputs[:count])
    gathers = [
        _Gather(position, label, indices)
        for (position, label), indices in zip(tables, inputs[count:], strict=True)
    ]
    result = _in_one_kernel(b, formula, operands, gathers, np.dtype(dtype), axis, flatten)
    if result is not None:
        return result

    label = b.label
    for gather in gathers:
        b.label = gather.label
        operands[gather.position] = indexing.gather(b, operands[gather.position], gather.indices)
    b.label = label
    unfused = {name: partial(_unfused, b, name, axis, flatten) for name in ROW_FUNCTIONS}
    return b.compute(expression_of(formula, operands, **unfused), np.dtype(dtype), is_output=True)


def _in_one_kernel(
    b: Recorder,
    formula: Formula,
    operands: Sequence[View],
    gathers: Sequence[_Gather],
    dtype: np.dtype,
    axis: int,
    flatten: int,
) -> View | None:
    """Record the row kernel and return its result, or None if the shapes do not suit it."""
    # A table stands as its first row, repeated for each index. The kernel adds the row's offset.
    tensors = list(operands)
    for position, _, indices in gathers:
        first_row = operands[position].sliced(0, 0, 1).transposed([1])
        tensors[position] = first_row.broadcast((*indices.shape, *first_row.shape))
    shape = broadcast_shape(*(x.shape for x in tensors))
    b.check_tensor(shape, dtype)
    broadcast = [x.broadcast(shape) for x in tensors]
    row_axis = _row_axis(formula, tensors, len(shape), axis, flatten)
    tables = [operands[gather.position] for gather in gathers]
    tables_fill_rows = all(
        table.shape[0] and holds(table.shape[1] == shape[-1]) for table in tables
    )
    if row_axis is None or not tables_fill_rows or not _has_rows(b, broadcast, row_axis):
        return None
    if tables and row_axis != len(shape) - 1:
        return None

    order = (*(n for n in range(len(shape)) if n != row_axis), row_axis)
    result = b.new_output(shape, dtype, order)
    if not holds(result.strides[row_axis] == 1):
        result = b.new(shape, dtype, order)
    arguments = [as_number(x.transposed(order)) for x in broadcast]
    lookups = []
    for position, label, indices in gathers:
        slot = sum(isinstance(argument, View) for argument in arguments[:position])
        indexed = b.indexed_axis(label, operands[position], IndexCheck(0))
        lookups.append(Lookup(slot, indices.unsqueezed(indices.rank).broadcast(shape), indexed))
    _record(b, formula, arguments, lookups, result.transposed(order))
    return result


def _row_axis(
    formula: Formula, operands: Sequence[View], rank: int, axis: int, flatten: int
) -> int | None:
    """Return the result's axis along which rows run.

    Return None if the row function spans several axes, or its own argument is broadcast along it.
    """
    arguments: list[Any] = []
    collect = dict.fromkeys(ROW_FUNCTIONS, lambda x, *_: arguments.append(x))
    expression_of(formula, operands, **collect)
    if not arguments:
        return rank - 1 if rank else None
    _, leaves = flattened(["cast", *arguments])
    argument_shape = broadcast_shape(*(x.shape for x in leaves))
    row_axis = checked_axis(axis, len(argument_shape)) + rank - len(argument_shape)
    length = broadcast_shape(*(x.shape for x in operands))[row_axis]
    if not holds(argument_shape[axis] == length) or (flatten and row_axis != rank - 1):
        return None
    return row_axis


def _has_rows(b: Recorder, tensors: Sequence[View], axis: int) -> bool:
    """Return whether rows along `axis` are dense or broadcast, and of a length the kernel takes."""
    length = tensors[0].shape[axis]
    dense = (holds(either(x.strides[axis] == 1, x.strides[axis] == 0)) for x in tensors)
    return all(dense) and holds(both(length >= b.target.lanes, length <= LONGEST_ROW))


def _record(
    b: Recorder,
    formula: Formula,
    operands: Sequence[View | float],
    lookups: Sequence[Lookup],
    result: View,
) -> None:
    """Record the kernel's action, with what row skipping needs to know of it."""
    label = b.label
    tensors = [operand for operand in operands if isinstance(operand, View)]
    indices: list[Any] = [lookup.indices for lookup in lookups]
    status = b.status if lookups else result  # Without look-ups, the kernel ignores it.

    def action(status_or_row_list: View) -> NativeAction:
        def steps() -> list[Step]:
            is_listed = status_or_row_list is not status
            return [
                row_map_step(b.target, formula, operands, lookups, result, is_listed, b.threads)
            ]

        return NativeAction(label, [*tensors, result, *indices, status_or_row_list], steps)

    access = None
    if not lookups:  # Every index must be checked, whether or not its row is needed.
        conditional, flags = conditional_inputs(formula, operands)
        access = Access([result], tensors, range(result.rank - 1), action, conditional, flags)
    b.meter.charge(0, result.size * (len(formula) + 4))
    b.actions.append(action(status)._replace(access=access))


def _unfused(b: Recorder, name: str, axis: int, flatten: int, argument: Any, *epsilon: View) -> Any:
    """Record the reductions of a row function, and return the expression that finishes it."""
    x = argument if isinstance(argument, View) else b.compute(argument)
    axes = normalization.spanned_axes(x, axis, flatten)
    return normalization.UNFUSED_ROW_FUNCTIONS[name](b, x, axes, *epsilon)
