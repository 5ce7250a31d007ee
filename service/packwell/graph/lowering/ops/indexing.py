"""Lowers the gather and scatter families, whose indices are tensors."""

from math import prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT64
from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.views import View, symbolic_view, with_size
from packwell_kernels.runtime.symbols import is_static, select

_ROW_CHECK = IndexCheck(1, from_end=False, message="an index is outside its axis")


def gather(b: Builder, x: View, indices: View, *, axis: int = 0) -> View:
    """Lower Gather. A single index that the plan knows makes it a slice."""
    axis = x.axis(axis)
    check = IndexCheck(axis)
    size = x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.is_determined and indices.size == 1:
        index = scalar(indices)
        if not -size <= index < size:
            raise check.error(index, size)
        return b.reshaped(x.sliced(axis, index + select(index < 0, size, 0), 1), shape)
    if indices.is_known and is_static(size):
        b.meter.charge_numpy(indices.size)
        check.verify(indices.array(), size)
    result = b.new(with_size(x.shape, axis, indices.size), x.dtype, x.order)
    flat_indices = b.reshaped(indices, with_size((1,) * x.rank, axis, indices.size))
    b.take(x, flat_indices.broadcast(result.shape), result, check)
    return b.reshaped(result, shape)


def gather_elements(b: Builder, x: View, indices: View, *, axis: int = 0) -> View:
    """Lower GatherElements, which has an index along `axis` for each output element."""
    result = b.new_output(indices.shape, x.dtype)
    b.take(_reachable_part(x, indices, axis), indices, result, IndexCheck(x.axis(axis)))
    return result


def scatter_elements(
    b: Builder, x: View, indices: View, updates: View, *, axis: int = 0, reduction: str = "none"
) -> View:
    """Lower ScatterElements, which writes `updates` into a copy of `x`, each at its own index."""
    _check_updates(updates, indices.shape)
    result = b.copied(x)
    b.put(
        _reachable_part(result, indices, axis),
        indices,
        updates,
        IndexCheck(x.axis(axis)),
        reduction,
    )
    return result


def _reachable_part(x: View, indices: View, axis: int) -> View:
    """Return the part of `x` that has the sizes of `indices` on every axis but `axis`."""
    others = [n for n in range(x.rank) if n != x.axis(axis)]
    if indices.rank != x.rank or any(indices.shape[n] > x.shape[n] for n in others):
        raise InvalidParameter(
            f"indices of shape {list(indices.shape)} must fit in shape {list(x.shape)}"
        )
    for other in others:
        x = x.sliced(other, 0, indices.shape[other])
    return x


def gather_nd(b: Builder, x: View, indices: View, *, batch_dims: int = 0) -> View:
    """Lower GatherND, in which each tuple of indices selects a slice."""
    rows, row_indices, shape = _as_rows(b, x, indices, batch_dims)
    result = b.new(row_indices.shape, x.dtype)
    b.take(rows, row_indices, result, _ROW_CHECK)
    return b.reshaped(result, shape)


def scatter_nd(
    b: Builder, x: View, indices: View, updates: View, *, reduction: str = "none"
) -> View:
    """Lower ScatterND, which writes slices into a copy of `x`, each at a tuple of indices."""
    result = b.copied(x)
    rows, row_indices, shape = _as_rows(b, result, indices, 0)
    _check_updates(updates, shape)
    b.put(rows, row_indices, b.reshaped(updates, row_indices.shape), _ROW_CHECK, reduction)
    return result


def _as_rows(b: Builder, x: View, indices: View, batch: int) -> tuple[View, View, tuple[int, ...]]:
    """Return `x` as [batch, row, element], the row of each tuple, and the shape they select.

    A tuple with an index outside its axis gets the row -1, which `_ROW_CHECK` then refuses.
    """
    depth = int(indices.shape[-1]) if indices.rank else -1
    fits = 0 <= batch < indices.rank and 0 <= depth <= x.rank - batch
    if not fits or indices.shape[:batch] != x.shape[:batch]:
        error = f"indices of shape {list(indices.shape)} cannot select from shape {list(x.shape)}"
        raise InvalidParameter(f"{error} with {batch} batch axes" if batch else error)
    outer, indexed, inner = x.shape[:batch], x.shape[batch:][:depth], x.shape[batch + depth :]
    row = View.of(np.zeros((), INT64))
    for position, length in enumerate(indexed):
        index = indices.sliced(indices.rank - 1, position, 1)
        size = symbolic_view([length], (), INT64)
        wrapped = ["where", ["less", index, 0], ["add", index, size], index]
        negative = ["less", ["min", row, wrapped], 0]
        inside = ["where", negative, 0, ["less", wrapped, size]]
        row = b.compute(["where", inside, ["add", ["mul", row, size], wrapped], -1], INT64)
    count = prod(indices.shape[batch:-1])
    row_indices = b.reshaped(row.broadcast((*indices.shape[:-1], 1)), (prod(outer), count, 1))
    rows = b.reshaped(x, (prod(outer), prod(indexed), prod(inner)))
    return (
        rows,
        row_indices.broadcast((prod(outer), count, prod(inner))),
        (*indices.shape[:-1], *inner),
    )


def _check_updates(updates: View, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        actual = list(updates.shape)
        raise InvalidParameter(f"the updates have shape {actual}, and must have {list(shape)}")
