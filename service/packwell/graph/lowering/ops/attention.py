"""Lowers Attention: softmax(stages(queries @ keys)) @ values, as `attention_fusion` found it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.graph.ir import FLOAT32, INT32, INT64
from packwell.graph.lowering.actions import Access, NativeAction, after_writers
from packwell.graph.lowering.ops.arithmetic import narrowed, widened
from packwell.graph.lowering.ops.normalization import softmax
from packwell.graph.lowering.ops.products import matrix_product
from packwell.graph.lowering.recorder import Recorder, as_number
from packwell.graph.lowering.views import Shape, View, broadcast_shape
from packwell.graph.operations.formulas import expression_of, flattened, with_first
from packwell_kernels.attention.scores import Modifier
from packwell_kernels.attention.survey import survey_step, surveyed_queries
from packwell_kernels.attention.tiles import attention_step
from packwell_kernels.rows.selection import list_words, selection_step
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.symbols import either, holds, identity, is_one

_LONGEST = 1 << 31  # The survey counts keys in int32.


class _Stage(NamedTuple):
    """A step from the queries and keys to the weights.

    Its kind is "query" or "key", for a formula on those, "scores" or "weights" for one before or
    after the "softmax", or "reshape". A formula's first operand is the tensor that it changes.
    """

    kind: str
    formula: Any
    operands: Sequence[View]


def attention(
    b: Recorder,
    q: View,
    k: View,
    v: View,
    *others: View,
    stages: Sequence[Mapping[str, Any]],
    axis: int,
    flatten: int,
    empty_rows: str,
    dtype: str,
) -> View:
    """`others` are the stages' operands, by position. `k` has its depth before its tokens."""
    listed = [
        _Stage(s["kind"], s.get("formula"), [others[n] for n in s["operands"]]) for s in stages
    ]
    if (result := _in_tiles(b, q, k, v, listed, axis, empty_rows)) is not None:
        return narrowed(b, result, np.dtype(dtype))
    sides = {"query": widened(b, q), "key": widened(b, k)}
    for kind, formula, operands in (stage for stage in listed if stage.kind in sides):
        sides[kind] = b.apply(formula, [sides[kind], *operands], FLOAT32, final=False)
    x = matrix_product(b, *sides.values())
    for kind, formula, operands in (stage for stage in listed if stage.kind not in sides):
        if kind == "softmax":
            x = softmax(
                b, x, axis=axis, flatten=flatten, masked_zero=empty_rows == "zero_if_masked"
            )
            if empty_rows == "zero_if_nan":
                x = b.compute(["where", ["equal", x, x], x, 0.0], x.dtype)
        elif kind == "reshape":
            x = b.reshaped(x, operands[0].values())
        else:
            x = b.apply(formula, [x, *operands], FLOAT32, final=False)
    return narrowed(b, matrix_product(b, x, widened(b, v)), np.dtype(dtype))


def _in_tiles(
    b: Recorder, q: View, k: View, v: View, stages: Sequence[_Stage], axis: int, empty_rows: str
) -> View | None:
    """Record the kernel, unless the shapes make this something other than attention."""
    if min(q.rank, k.rank, v.rank) < 2 or not holds(q.shape[-1] == k.shape[-2]):
        return None
    first = (*broadcast_shape(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
    if (levels := _levels(first, stages, axis)) is None or not _fits(
        v.shape[:-1], (*levels[-1][:-2], first[-1])
    ):
        return None
    if is_one(v.shape[-2]) != is_one(first[-1]) or not holds(v.shape[-2] == first[-1]):
        return None
    if not all(holds(size > 0) for size in (*first, *q.shape, *v.shape)) or not holds(
        first[-1] < _LONGEST
    ):
        return None
    batch = max(levels, key=len)[:-2] or (1,)
    score = object()
    expression: Any = ["cast", score]
    for (kind, formula, operands), level in zip(stages, levels, strict=False):
        if kind in ("query", "key", "scores"):
            masks = [
                _as_mask(b, x, level if kind == "scores" else None, (*batch, *first[-2:]))
                for x in operands
            ]
            expression = expression_of(formula, [expression, *masks])
    formula, leaves = flattened(["cast", expression])
    formula, given = with_first(formula, leaves, score)
    tensors = [
        _by_head(b, x, level[:-2], batch)
        for x, level in ((q, first), (k.moved(k.rank - 1, k.rank - 2), first), (v, levels[-1]))
    ]
    order = (*(n for n in tensors[0].order if n <= len(batch)), len(batch) + 1)
    result = b.new((*batch, first[-2], v.shape[-1]), FLOAT32, order)
    _record(b, [*tensors, result], Modifier.of(formula, given), empty_rows)
    for (kind, formula, operands), level in zip(stages, levels, strict=False):
        if kind == "weights":  # It zeroes whole rows, which it may as well do afterwards.
            result = b.reshaped(result, (*level[:-1], v.shape[-1]))
            result = b.apply(formula, [result, *operands], FLOAT32, final=False)
    return b.reshaped(result, (*levels[-1][:-1], v.shape[-1]))


def _levels(shape: Shape, stages: Sequence[_Stage], axis: int) -> list[Shape] | None:
    """The scores' shape before each stage and after the last, if they only regroup the batch."""
    levels = [shape]
    for kind, _, operands in stages:
        if kind == "reshape":
            before, shape = shape, tuple(operands[0].values())
            fits = (
                len(shape) > 1 and holds(shape[-1] == before[-1]) and holds(shape[-2] == before[-2])
            )
        elif kind == "softmax":
            fits = axis in (-1, len(shape) - 1)
        else:
            room = {"scores": shape, "weights": (*shape[:-1], 1)}.get(kind, (1, 1))
            fits = all(_fits(x.shape, room) for x in operands)
        if not fits:
            return None
        levels.append(shape)
    return levels


def _fits(shape: Shape, whole: Shape) -> bool:
    """Whether it broadcasts to `whole`."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(
        is_one(n) or holds(n == other) or holds(n == 1) for n, other in pairs
    )


def _as_mask(b: Recorder, x: View, level: Shape | None, shape: Shape) -> View | float:
    if not isinstance(number := as_number(x), View):
        return number
    if (
        x.rank
        and not is_one(x.shape[-1])
        and not holds(either(x.strides[-1] == 1, x.strides[-1] == 0))
    ):
        x = b.copied(x)
    spread = x.broadcast(level or shape)
    return (
        spread
        if spread.rank == len(shape) and _fits(spread.shape, shape)
        else b.reshaped(spread, shape)
    )


def _by_head(b: Recorder, x: View, own: Shape, batch: Shape) -> View:
    x = widened(b, x).broadcast((*own, *x.shape[-2:]))
    if len(own) != len(batch) or not _fits(own, batch):
        x = b.reshaped(x, (*batch, *x.shape[-2:]))
    return b.before_reshaping(x)


def _record(b: Recorder, tensors: Sequence[View], modifier: Modifier, empty_rows: str) -> None:
    q, k, v, result = tensors
    label, masks = b.label, [mask for mask in modifier.masks if isinstance(mask, View)]
    flags, *survey = _surveyed(b, modifier, masks) if masks else [None]

    def action(queries: View) -> NativeAction:
        def steps() -> list[Step]:
            is_listed = queries is not result
            return [attention_step(b.target, tensors, modifier, empty_rows, is_listed, b.threads)]

        return NativeAction(label, [*tensors, queries, *filter(None, survey), *masks], steps)

    if flags:  # by batch entry and key, whatever the head and the depth
        ones = [1] * (k.rank - 3)
        flags = flags._replace(
            shape=(k.shape[0], *ones, k.shape[-2], 1), strides=(k.shape[-2], *ones, 1, 1)
        )
    access = Access([result], [q], [0, result.rank - 2], action, [k, v] * bool(flags), flags)
    b.meter.charge(0, (q.size + result.size + q.size // q.shape[-1] * 16) * k.shape[-2])
    b.actions.append(action(result)._replace(access=access))


def _surveyed(b: Recorder, modifier: Modifier, masks: Sequence[View]) -> Sequence[View]:
    """The flags of the keys that count, their list, and the queries' ends. Layers share them."""
    places = ((x.buffer, x.dtype, *map(identity, (x.offset, *x.shape, *x.strides))) for x in masks)
    key = (modifier.formula, modifier.numbers.tobytes(), *places)
    if key not in b.surveys:
        entries, keys = masks[0].shape[0], masks[0].shape[-1]
        flags, listed = b.new((entries, keys), INT32), b.new([list_words(entries * keys)], INT64)
        ends = b.new((entries, surveyed_queries(modifier) + 1), INT32)
        # As early as can be, since the layers that make the keys may skip the others too.
        place = after_writers(b.actions, masks)
        b.actions[place:place] = [
            NativeAction(
                b.label,
                [*masks, flags, ends],
                lambda: [survey_step(b.target, modifier, b.threads)],
                Access([flags, ends]),
            ),
            NativeAction(
                b.label,
                [listed, flags],
                lambda: [selection_step(b.target, [flags], flags.size)],
                Access([listed]),
            ),
        ]
        b.surveys[key] = flags, listed, ends
    return b.surveys[key]
