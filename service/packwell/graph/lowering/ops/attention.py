"""Lowers Attention, which is softmax(stages(queries @ keys)) @ values.

One kernel computes it in tiles, without storing the scores. Shapes that make the node something
other than attention are computed stage by stage.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.graph.ir import FLOAT32, INT32, INT64
from packwell.graph.lowering.actions import Access, NativeAction, position_after_writers
from packwell.graph.lowering.ops.arithmetic import narrowed, widened
from packwell.graph.lowering.ops.normalization import softmax
from packwell.graph.lowering.ops.products import matrix_product
from packwell.graph.lowering.recorder import Recorder, as_number
from packwell.graph.lowering.views import Shape, View, broadcast_shape
from packwell.graph.operations.formulas import expression_of, flattened, move_operand_first
from packwell_kernels.attention.mask_summary import summarized_queries, summary_step
from packwell_kernels.attention.scores import Modifier
from packwell_kernels.attention.tiles import attention_step
from packwell_kernels.rows.selection import list_words, selection_step
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.symbols import either, holds, identity, is_one

_MAX_KEYS = 1 << 31  # The summary counts keys in int32.


class _Stage(NamedTuple):
    """Describes one step on the way from the queries and keys to the attention weights.

    Its kind is "query" or "key" for a formula on those, "scores" for one before the softmax,
    "weights" for one after it, "softmax" or "reshape". A formula's first operand is the tensor that
    it changes.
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
    """Lower Attention. `k` is [..., depth, token], and `others` are the stages' operands."""
    chain = [
        _Stage(stage["kind"], stage.get("formula"), [others[n] for n in stage["operands"]])
        for stage in stages
    ]
    if (result := _tiled(b, q, k, v, chain, axis, empty_rows)) is not None:
        return narrowed(b, result, np.dtype(dtype))
    sides = {"query": widened(b, q), "key": widened(b, k)}
    for kind, formula, operands in (stage for stage in chain if stage.kind in sides):
        sides[kind] = b.apply(formula, [sides[kind], *operands], FLOAT32)
    x = matrix_product(b, *sides.values())
    for kind, formula, operands in (stage for stage in chain if stage.kind not in sides):
        if kind == "softmax":
            x = softmax(
                b, x, axis=axis, flatten=flatten, masked_zero=empty_rows == "zero_if_masked"
            )
            if empty_rows == "zero_if_nan":
                x = b.compute(["where", ["equal", x, x], x, 0.0], x.dtype)
        elif kind == "reshape":
            x = b.reshaped(x, operands[0].values())
        else:
            x = b.apply(formula, [x, *operands], FLOAT32)
    return narrowed(b, matrix_product(b, x, widened(b, v)), np.dtype(dtype))


def _tiled(
    b: Recorder, q: View, k: View, v: View, stages: Sequence[_Stage], axis: int, empty_rows: str
) -> View | None:
    """Record the attention kernel and return its result, or None if the shapes do not suit it."""
    if min(q.rank, k.rank, v.rank) < 2 or not holds(q.shape[-1] == k.shape[-2]):
        return None
    scores = (*broadcast_shape(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
    keys = scores[-1]
    shapes = _score_shapes(scores, stages, axis)
    if shapes is None or not _broadcasts_to(v.shape[:-1], (*shapes[-1][:-2], keys)):
        return None
    if is_one(v.shape[-2]) != is_one(keys) or not holds(v.shape[-2] == keys):
        return None
    if not all(holds(size > 0) for size in (*scores, *q.shape, *v.shape)):
        return None
    if not holds(keys < _MAX_KEYS):
        return None

    batch = max(shapes, key=len)[:-2] or (1,)
    modifier = _score_modifier(b, stages, shapes, (*batch, *scores[-2:]))
    tensors = [
        _by_head(b, q, scores[:-2], batch),
        _by_head(b, k.moved(k.rank - 1, k.rank - 2), scores[:-2], batch),
        _by_head(b, v, shapes[-1][:-2], batch),
    ]
    # The result is laid out like the queries, so that merging the heads needs no copy.
    order = (*(n for n in tensors[0].order if n <= len(batch)), len(batch) + 1)
    result = b.new((*batch, scores[-2], v.shape[-1]), FLOAT32, order)
    _record(b, [*tensors, result], modifier, empty_rows)
    for (kind, formula, operands), shape in zip(stages, shapes, strict=False):
        if kind == "weights":  # The stage zeroes whole rows, which it can do to the result instead.
            result = b.reshaped(result, (*shape[:-1], v.shape[-1]))
            result = b.apply(formula, [result, *operands], FLOAT32)
    return b.reshaped(result, (*shapes[-1][:-1], v.shape[-1]))


def _score_modifier(
    b: Recorder, stages: Sequence[_Stage], shapes: Sequence[Shape], kernel_shape: Shape
) -> Modifier:
    """Compose the stages before the softmax into one formula, which the kernel applies."""
    score = object()
    expression: Any = ["cast", score]
    for (kind, formula, operands), shape in zip(stages, shapes, strict=False):
        if kind in ("query", "key", "scores"):
            stage_shape = shape if kind == "scores" else kernel_shape
            masks = [_as_mask(b, x, stage_shape, kernel_shape) for x in operands]
            expression = expression_of(formula, [expression, *masks])
    formula, leaves = flattened(["cast", expression])
    return Modifier.of(*move_operand_first(formula, leaves, score))


def _score_shapes(shape: Shape, stages: Sequence[_Stage], axis: int) -> list[Shape] | None:
    """Return the shape of the scores before each stage, and after the last.

    Return None if a stage does more to that shape than to regroup its batch axes.
    """
    shapes = [shape]
    for kind, _, operands in stages:
        if kind == "reshape":
            shape = tuple(operands[0].values())
            fits = len(shape) > 1 and all(holds(shape[n] == shapes[-1][n]) for n in (-1, -2))
        elif kind == "softmax":
            fits = axis in (-1, len(shape) - 1)
        else:
            largest = {"scores": shape, "weights": (*shape[:-1], 1)}.get(kind, (1, 1))
            fits = all(_broadcasts_to(x.shape, largest) for x in operands)
        if not fits:
            return None
        shapes.append(shape)
    return shapes


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return all(is_one(size) or holds(size == wanted) or holds(size == 1) for size, wanted in pairs)


def _as_mask(b: Recorder, x: View, stage_shape: Shape, kernel_shape: Shape) -> View | float:
    """Return a stage's operand as a number, or as a tensor of the shape of the kernel's scores."""
    if not isinstance(number := as_number(x), View):
        return number
    varies_by_key = x.rank > 0 and not is_one(x.shape[-1])
    if varies_by_key and not holds(either(x.strides[-1] == 1, x.strides[-1] == 0)):
        x = b.copied(x)
    mask = x.broadcast(stage_shape)
    if mask.rank == len(kernel_shape) and _broadcasts_to(mask.shape, kernel_shape):
        return mask
    return b.reshaped(mask, kernel_shape)


def _by_head(b: Recorder, x: View, leading: Shape, batch: Shape) -> View:
    """Return a matrix in f32 for each entry of `batch`, from `x` broadcast to `leading` axes."""
    x = widened(b, x).broadcast((*leading, *x.shape[-2:]))
    if len(leading) != len(batch) or not _broadcasts_to(leading, batch):
        x = b.reshaped(x, (*batch, *x.shape[-2:]))
    return b.undo_reshape_copy(x)


def _record(b: Recorder, tensors: Sequence[View], modifier: Modifier, empty_rows: str) -> None:
    """Record the kernel's action, with what row skipping needs to know of it."""
    q, k, v, result = tensors
    label = b.label
    masks = [mask for mask in modifier.masks if isinstance(mask, View)]
    key_flags, *summary = _mask_summary(b, modifier, masks) if masks else [None]

    def action(query_list: View) -> NativeAction:
        """Make the action for the listed queries. `result` in place of a list means all."""

        def steps() -> list[Step]:
            is_listed = query_list is not result
            return [attention_step(b.target, tensors, modifier, empty_rows, is_listed, b.threads)]

        return NativeAction(label, [*tensors, query_list, *filter(None, summary), *masks], steps)

    access = Access([result], aligned=[q], row_axes=[0, result.rank - 2], for_listed_rows=action)
    if key_flags:  # They go by batch entry and key, whatever the head and the depth.
        ones = [1] * (k.rank - 3)
        flags = key_flags._replace(
            shape=(k.shape[0], *ones, k.shape[-2], 1), strides=(k.shape[-2], *ones, 1, 1)
        )
        access = access._replace(conditional=[k, v], flags=flags)
    b.meter.charge(0, (q.size + result.size + q.size // q.shape[-1] * 16) * k.shape[-2])
    b.actions.append(action(result)._replace(access=access))


def _mask_summary(b: Recorder, modifier: Modifier, masks: Sequence[View]) -> Sequence[View]:
    """Return a flag for each key that the masks leave, a list of those, and where queries end.

    The steps that compute them are recorded once, for all nodes that have the same masks.
    """
    layouts = ((x.buffer, x.dtype, *map(identity, (x.offset, *x.shape, *x.strides))) for x in masks)
    key = (modifier.formula, modifier.numbers.tobytes(), *layouts)
    if key not in b.mask_summaries:
        entries, keys = masks[0].shape[0], masks[0].shape[-1]
        flags = b.new((entries, keys), INT32)
        key_list = b.new([list_words(entries * keys)], INT64)
        ends = b.new((entries, summarized_queries(modifier) + 1), INT32)
        # They run as early as they can, so that the layers that make the keys can skip rows too.
        position = position_after_writers(b.actions, masks)
        b.actions[position:position] = [
            NativeAction(
                b.label,
                [*masks, flags, ends],
                lambda: [summary_step(b.target, modifier, b.threads)],
                Access([flags, ends]),
            ),
            NativeAction(
                b.label,
                [key_list, flags],
                lambda: [selection_step(b.target, [flags], flags.size)],
                Access([key_list]),
            ),
        ]
        b.mask_summaries[key] = flags, key_list, ends
    return b.mask_summaries[key]
