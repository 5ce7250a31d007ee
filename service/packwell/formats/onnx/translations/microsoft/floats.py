"""Translates the float operators that ONNX Runtime's optimizer writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.formats.onnx.translations.activations import activation_formula
from packwell.formats.onnx.translations.attention import (
    mask_outside_window,
    scaled_scores,
    split_heads,
    weighted_values,
    with_past,
)
from packwell.formats.onnx.translations.layers import with_bias
from packwell.formats.onnx.translations.precision import (
    check_inputs,
    is_weight_matrix,
    widened,
    widened_factors,
    widened_sum,
    widened_unless_layer,
)
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import FLOAT32, INT32, Value


def _fused_conv(
    t: Translator,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Outputs:
    y = t.Conv(*widened_unless_layer(t, "Conv", x, w, bias), **window)
    y = with_bias(t, y, residual and t.CastLike(residual, y))
    return t.CastLike(_activated(t, y, activation, activation_params[:1], activation_params[1:]), x)


def _fused_gemm(
    t: Translator,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    **attributes: Any,
) -> Outputs:
    alpha, beta, gamma = (
        [attributes.pop(name)] if name in attributes else []
        for name in ("activation_alpha", "activation_beta", "activation_gamma")
    )
    second = gamma if activation == "Selu" else beta
    y = t.Gemm(*widened_unless_layer(t, "Gemm", a, b, c), **attributes)
    return t.CastLike(_activated(t, y, activation, alpha, second), a)


def _activated(t: Translator, x: Value, name: str, *parameters: Sequence[float]) -> Value:
    """Apply an activation, if one is named. Each parameter is a list, empty for the default."""
    return t.compute(activation_formula(name, *map(iter, parameters))(x)) if name else x


def _fused_matmul(
    t: Translator, a: Value, b: Value, *, alpha: float = 1.0, **flags: int
) -> Outputs:
    def transposed(x: Value, side: str) -> Value:
        if flags.pop(f"transBatch{side}", 0):
            x = t.move_axis(x, 0, -2)
        if flags.pop(f"trans{side}", 0) and x.rank != 1:
            x = t.move_axis(x, -1, -2)
        return x

    left, right = (a, b) if alpha == 1 or is_weight_matrix(b) else widened_factors(t, a, b)
    y = t.MatMul(transposed(left, "A"), transposed(right, "B"), **flags)
    return y if alpha == 1 else t.CastLike(t.Mul(y, alpha), a)


def _bias_gelu(t: Translator, x: Value, bias: Value | None = None, *, approximate: str) -> Outputs:
    return t.Gelu(with_bias(t, x, bias), approximate=approximate)


def _gelu(t: Translator, x: Value) -> Outputs:
    return t.Gelu(x)


def _quick_gelu(t: Translator, x: Value, *, alpha: float = 1.702) -> Outputs:
    return t.Mul(x, t.Sigmoid(x if alpha == 1 else t.Mul(x, alpha)))


def _skip_layer_normalization(
    t: Translator,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    # The bias belongs to a layer's output, which the optimizer may give as `x` or as `skip`.
    total = widened_sum(t, with_bias(t, x, bias), skip)
    return [*_normalized(t, total, x, scale, shift, epsilon), t.CastLike(total, x)]


def _normalized(
    t: Translator, total: Value, like: Value, scale: Value, shift: Value | None, epsilon: float
) -> list[Value]:
    """Apply LayerNormalization to a widened sum, and return the result in the type of `like`."""
    check_inputs("LayerNormalization", like, scale, shift)
    types = [total.dtype, FLOAT32, FLOAT32]
    y, *statistics = t.add_node("LayerNormalization", [total, scale, shift], types, epsilon=epsilon)
    return [t.CastLike(y, like), *statistics]


def _skip_rms_normalization(
    t: Translator,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    if t.wants(1) or t.wants(2):
        raise UnsupportedParameter("its statistics, which training uses, are not supported")
    total = widened_sum(t, with_bias(t, x, bias), skip)
    return [t.RMSNormalization(total, scale, epsilon=epsilon), *[t.CastLike(total, x)] * 3]


def _rms_normalization(t: Translator, x: Value, scale: Value, **attributes: Any) -> Outputs:
    return t.RMSNormalization(x, scale, **attributes)


def _layer_normalization(
    t: Translator, x: Value, scale: Value, bias: Value | None = None, **attributes: Any
) -> Outputs:
    return t.apply("LayerNormalization", 3, x, scale, bias, **attributes)


def embedding_layer(
    t: Translator,
    look_up: Callable[[int, Value], Value],
    ids: Value,
    segments: Value | None,
    positions: Value | None,
    mask: Value | None,
    scale: Value,
    shift: Value,
    epsilon: float = 1e-12,
) -> list[Value]:
    """Add up BERT's embeddings and normalize them. Return that, the mask's lengths and the sum.

    `look_up(table, indices)` reads the words (0), the positions (1) or the segments (2).
    """
    word_rows = look_up(0, ids)
    position_rows = look_up(1, positions or t.positions(ids, 1))
    total = widened_sum(t, word_rows, position_rows, segments and look_up(2, segments))
    ones = t.compute(["equal", mask, 1], FLOAT32) if mask else t.Expand(0.0, t.Shape(ids))
    lengths = t.Cast(t.ReduceSum(ones, [1], keepdims=0), to=INT32)
    y, *_ = _normalized(t, total, word_rows, scale, shift, epsilon)
    return [y, lengths, t.CastLike(total, word_rows)]


def _embed_layer_normalization(
    t: Translator,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Outputs:
    def look_up(table: int, indices: Value) -> Value:
        return t.Gather((word_table, position_table, segment_table)[table], indices)

    return embedding_layer(
        t, look_up, ids, segments, positions, mask, scale, shift, epsilon=epsilon
    )


def _attend(
    t: Translator,
    inputs: Sequence[Value],
    pasts: Sequence[Value | None],
    mask: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[Value]:
    """Attend as ONNX Runtime does. Return the result, and the keys and values with their past."""
    q, k, v = (split_heads(t, x, num_heads) for x in inputs)
    k, v = with_past(t, pasts[0], k), with_past(t, pasts[1], v)
    scores = with_bias(t, scaled_scores(t, q, k, scale or None), bias and widened(t, bias))
    if mask:
        kept = t.node("KeyMask", t.Cast(mask, to=INT32), q, k, dtype="bool")
        scores = t.compute(["add", scores, ["where", kept, 0, mask_filter_value]])
    if unidirectional:
        # ONNX Runtime never masks the last query, which shows where keys outnumber the queries.
        is_last = t.Equal(t.Unsqueeze(t.positions(q, 2), [1]), t.Sub(t.size(q, 2), 1))
        offset = t.Where(is_last, t.size(k, 2), t.size(pasts[0], 2) if pasts[0] else 0)
        scores = mask_outside_window(t, scores, q, k, offset, -1, 0)
    return [weighted_values(t, t.Softmax(scores), v, q, inputs[0]), k, v]


def packed_attention(
    t: Translator,
    projected: Value,
    dtype: np.dtype,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    qkv_hidden_sizes: Sequence[int] | None = None,
    **attributes: Any,
) -> Outputs:
    """Attend with queries, keys and values that lie side by side in `projected`.

    Return the result, and the present keys and values in one tensor, both of type `dtype`.
    """
    past = past and t.CastLike(past, projected)
    inputs = t.apply("Split", 3, projected, qkv_hidden_sizes, axis=-1)
    y, *present = _attend(
        t, inputs, [past and t.Gather(past, n) for n in (0, 1)], mask, bias, **attributes
    )
    stacked = t.Concat(*(t.Unsqueeze(x, [0]) for x in present), axis=0)
    return [t.Cast(y, to=dtype), t.Cast(stacked, to=dtype)]


def _attention(
    t: Translator,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> Outputs:
    projected = t.MatMul(*widened_unless_layer(t, "MatMul", x, weights))
    projected = with_bias(t, projected, bias and t.CastLike(bias, projected))
    return packed_attention(t, projected, x.dtype, mask, past, attention_bias, **attributes)


def _multi_head_attention(
    t: Translator,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    **attributes: Any,
) -> Outputs:
    inputs = [q, k, v]
    if bias:
        width = t.Shape(q, start=-1)
        edges = [[0], width, t.Mul(width, 2), [2**62]]
        # Keys and values that are split into heads come from an earlier step, with their bias.
        for n in range(1 if k.rank == 4 else 3):
            inputs[n] = widened_sum(t, inputs[n], t.Slice(bias, edges[n], edges[n + 1]))
        inputs = [widened(t, x) for x in inputs]
        past_key, past_value = (past and widened(t, past) for past in (past_key, past_value))
    outputs = _attend(t, inputs, [past_key, past_value], mask, attention_bias, **attributes)
    return [t.CastLike(output, q) for output in outputs]


TRANSLATIONS: Translations = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.BiasGelu": partial(_bias_gelu, approximate="none"),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_normalization,
    "com.microsoft.FastGelu": partial(_bias_gelu, approximate="tanh"),
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.LayerNormalization": _layer_normalization,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SimplifiedLayerNormalization": _rms_normalization,
    "com.microsoft.SkipLayerNormalization": _skip_layer_normalization,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_normalization,
}
