"""Lowers the gather and scatter families, whose indices are tensors."""

from math import prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT64
from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.views import View, resized
from packwell_kernels.runtime.symbols import is_static, select

_ROWS = IndexCheck(1, from_end=False, complaint="an index is outside its axis")


def gather(b: Builder, x: View, indices: View, *, axis: int = 0) -> View:
    along = IndexCheck(axis := x.axis(axis))
    shape, size = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if indices.determined and indices.size == 1:
        if not -size <= (index := scalar(indices)) < size:
            raise along.error(index, size)
        return b.reshaped(x.sliced(axis, index + select(index < 0, size, 0), 1), shape)
    if indices.known and is_static(size):
        b.meter.charge_numpy(indices.size)
        along.verify(indices.array(), size)
    result = b.new(resized(x.shape, axis, indices.size), x.dtype, x.order)
    listed = b.reshaped(indices, resized((1,) * x.rank, axis, indices.size))
    b.take(x, listed.broadcast(result.shape), result, along)
    return b.reshaped(result, shape)


def gather_elements(b: Builder, x: View, indices: View, *, axis: int = 0) -> View:
    result = b.result(indices.shape, x.dtype)
    b.take(_reached(x, indices, axis), indices, result, IndexCheck(x.axis(axis)))
    return result


def scatter_elements(
    b: Builder, x: View, indices: View, updates: View, *, axis: int = 0, reduction: str = "none"
) -> View:
    _check_updates(updates, indices.shape)
    result = b.copied(x)
    b.put(_reached(result, indices, axis), indices, updates, IndexCheck(x.axis(axis)), reduction)
    return result


def _reached(x: View, indices: View, axis: int) -> View:
    """The part of `x` that has the indices' own sizes on all other axes."""
    others = [n for n in range(x.rank) if n != x.axis(axis)]
    if indices.rank != x.rank or any(indices.shape[n] > x.shape[n] for n in others):
        raise InvalidParameter(
            f"indices of shape {list(indices.shape)} must fit in shape {list(x.shape)}"
        )
    for other in others:
        x = x.sliced(other, 0, indices.shape[other])
    return x


def gather_nd(b: Builder, x: View, indices: View, *, batch_dims: int = 0) -> View:
    rows, listed, shape = _as_rows(b, x, indices, batch_dims)
    result = b.new(listed.shape, x.dtype)
    b.take(rows, listed, result, _ROWS)
    return b.reshaped(result, shape)


def scatter_nd(
    b: Builder, x: View, indices: View, updates: View, *, reduction: str = "none"
) -> View:
    result = b.copied(x)
    rows, listed, shape = _as_rows(b, result, indices, 0)
    _check_updates(updates, shape)
    b.put(rows, listed, b.reshaped(updates, listed.shape), _ROWS, reduction)
    return result


def _as_rows(b: Builder, x: View, indices: View, batch: int) -> tuple[View, View, tuple[int, ...]]:
    """View `x` as [batch, row, element], and turn each tuple of indices into a row, or into -1.

    The last result is the shape of what they select.
    """
    depth = int(indices.shape[-1]) if indices.rank else -1
    fits = 0 <= batch < indices.rank and 0 <= depth <= x.rank - batch
    if not fits or indices.shape[:batch] != x.shape[:batch]:
        raise InvalidParameter(
            f"indices of shape {list(indices.shape)} cannot select from shape {list(x.shape)}"
            + f" with {batch} batch axes" * bool(batch)
        )
    outer, indexed, inner = x.shape[:batch], x.shape[batch:][:depth], x.shape[batch + depth :]
    row = View.of(np.zeros((), INT64))
    for position, length in enumerate(indexed):
        index, size = (
            indices.sliced(indices.rank - 1, position, 1),
            View.of_symbols([length], (), INT64),
        )
        at = ["where", ["less", index, 0], ["add", index, size], index]
        negative = ["less", ["min", row, at], 0]
        inside = ["where", negative, 0, ["less", at, size]]
        row = b.compute(["where", inside, ["add", ["mul", row, size], at], -1], INT64)
    count = prod(indices.shape[batch:-1])
    listed = b.reshaped(row.broadcast((*indices.shape[:-1], 1)), (prod(outer), count, 1))
    rows = b.reshaped(x, (prod(outer), prod(indexed), prod(inner)))
    return rows, listed.broadcast((prod(outer), count, prod(inner))), (*indices.shape[:-1], *inner)


def _check_updates(updates: View, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        given = list(updates.shape)
        raise InvalidParameter(f"the updates have shape {given}, and must have {list(shape)}")
