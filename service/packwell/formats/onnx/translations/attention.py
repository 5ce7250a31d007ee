"""Translates attention and rotary embeddings into products, formulas and Softmax."""

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.precision import check_inputs, widened
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import BOOL, FLOAT32, Value


def split_heads(t: Translator, x: Value, heads: int | None) -> Value:
    """Return `x` as [batch, head, token, depth]. An input that has four axes is split already."""
    return t.node("SplitHeads", x, heads=heads or 0)


def scaled_scores(t: Translator, q: Value, k: Value, scale: float | None) -> Value:
    """Return the scaled products of [batch, head, query, depth] and [batch, head, key, depth].

    The default scale is 1 / sqrt(depth). The scores of f16 tensors are f32.
    """
    check_inputs("MatMul", q, k)
    q, k = widened(t, q), widened(t, k)
    scores = t.MatMul(q, t.Transpose(t.node("RepeatHeads", k, q), perm=[0, 1, 3, 2]))
    if scale is not None:
        return t.compute(["mul", scores, scale])
    depth = t.Cast(t.size(q, 3), to=np.result_type(q.dtype, FLOAT32))
    return t.compute(["mul", scores, t.Reciprocal(t.Sqrt(depth))])


def mask_outside_window(
    t: Translator, scores: Value, q: Value, k: Value, offset: Value | int, left: int, right: int
) -> Value:
    """Mask the keys that lie over `left` places before a query, or over `right` places after it.

    A bound of -1 masks nothing. `offset` is the place of the first query among the keys.
    """
    queries = t.Add(t.Unsqueeze(t.positions(q, 2), [1]), offset)
    keys = t.positions(k, 2)
    key, query = t.Cast(keys, to=FLOAT32), t.Cast(queries, to=FLOAT32)
    if right >= 0:
        scores = t.compute(
            ["where", ["less", ["add", query, right], key], -np.inf, scores], scores.dtype
        )
    if left >= 0:
        scores = t.compute(
            ["where", ["less", key, ["sub", query, left]], -np.inf, scores], scores.dtype
        )
    return scores


def weighted_values(t: Translator, weights: Value, v: Value, q: Value, like: Value) -> Value:
    """Multiply the attention weights by the values.

    The heads are merged again if they were merged in `like`, the query as the node received it.
    """
    y = t.MatMul(t.CastLike(weights, v), t.node("RepeatHeads", v, q))
    return t.node("MergeHeads", y, like)


def with_past(t: Translator, past: Value | None, x: Value) -> Value:
    """Append keys or values to those of the earlier tokens, if there are any."""
    return t.Concat(past, x, axis=2) if past else x


def _attention(
    t: Translator,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Outputs:
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise InvalidParameter("past_key and past_value go together, and not with nonpad_kv_seqlen")
    q = split_heads(t, query, q_num_heads)
    k = with_past(t, past_key, split_heads(t, key, kv_num_heads))
    v = with_past(t, past_value, split_heads(t, value, kv_num_heads))
    raw = scaled_scores(t, q, k, scale)
    capped = t.compute(["mul", ["tanh", ["div", raw, softcap]], softcap]) if softcap else raw
    scores = capped
    if mask and mask.dtype == BOOL:
        scores = t.Where(t.node("PadMask", mask, k), scores, -np.inf)
    elif mask:
        scores = t.Add(scores, t.node("PadMask", t.CastLike(mask, raw), k))
    offset: Value | int = t.size(past_key, 2) if past_key else 0
    if lengths:
        ends = t.Unsqueeze(lengths, [1, 2, 3])
        scores = t.Where(t.Less(t.positions(k, 2), ends), scores, -np.inf)
        offset = t.Sub(ends, t.size(q, 2))
    scores = mask_outside_window(
        t, scores, q, k, offset, left_window_size, 0 if is_causal else right_window_size
    )
    weights = t.node("Softmax", scores, axis=-1, masked_zero=1)
    y = weighted_values(t, weights, v, q, query)
    qk_matmul_output = (raw, capped, scores, weights)[qk_matmul_output_mode]
    return [t.CastLike(y, q), k, v, t.CastLike(qk_matmul_output, q)]


def _rotary_embedding(
    t: Translator,
    source: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Outputs:
    """Rotate pairs of each head's channels, taken as complex numbers, by the given angles."""
    x = split_heads(t, source, num_heads)
    cos, sin = (
        t.Unsqueeze(t.Gather(table, positions) if positions else table, [1])
        for table in (cosines, sines)
    )
    rotated = t.Slice(x, [0], [rotary_embedding_dim], [3]) if rotary_embedding_dim else x
    axis, shape_of_pairs = (4, [0, 0, 0, -1, 2]) if interleaved else (3, [0, 0, 0, 2, -1])
    real, imaginary = (t.Gather(t.Reshape(rotated, shape_of_pairs), n, axis=axis) for n in (0, 1))
    parts = (
        t.compute(["sub", ["mul", real, cos], ["mul", imaginary, sin]]),
        t.compute(["add", ["mul", real, sin], ["mul", imaginary, cos]]),
    )
    y = t.Reshape(
        t.Concat(*(t.Unsqueeze(part, [axis]) for part in parts), axis=axis), [0, 0, 0, -1]
    )
    if rotary_embedding_dim:
        y = t.Concat(y, t.Slice(x, [rotary_embedding_dim], [2**62], [3]), axis=3)
    return t.node("MergeHeads", y, source)


TRANSLATIONS: Translations = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
