"""The float operators that ONNX Runtime's optimizer writes, in terms of standard ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.formats.onnx.translations.activations import activation as named_activation
from packwell.formats.onnx.translations.attention import (
    scaled_scores,
    split_heads,
    weighted_values,
    windowed,
    with_past,
)
from packwell.formats.onnx.translations.precision import (
    check_inputs,
    is_weight_matrix,
    widened,
    widened_factors,
    widened_sum,
    widened_unless_layer,
)
from packwell.formats.onnx.translations.recurrent import with_bias
from packwell.formats.onnx.translator import Made, Table, Translator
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
) -> Made:
    y = t.Conv(*widened_unless_layer(t, "Conv", x, w, bias), **window)
    y = with_bias(t, y, residual and t.CastLike(residual, y))
    return t.CastLike(_activated(t, y, activation, activation_params[:1], activation_params[1:]), x)


def _fused_gemm(
    t: Translator, a: Value, b: Value, c: Value | None = None, *, activation: str = "", **given: Any
) -> Made:
    alpha, beta, gamma = (
        [given.pop(name)] if name in given else []
        for name in ("activation_alpha", "activation_beta", "activation_gamma")
    )
    second = gamma if activation == "Selu" else beta
    y = t.Gemm(*widened_unless_layer(t, "Gemm", a, b, c), **given)
    return t.CastLike(_activated(t, y, activation, alpha, second), a)


def _activated(t: Translator, x: Value, name: str, *parameters: Sequence[float]) -> Value:
    """Apply an activation. Each of its two parameters is a list, which is empty for the default."""
    return t.compute(named_activation(name, *map(iter, parameters))(x)) if name else x


def _fused_product(t: Translator, a: Value, b: Value, *, alpha: float = 1.0, **flags: int) -> Made:
    def arranged(x: Value, side: str) -> Value:
        x = t.moved(x, 0, -2) if flags.pop(f"transBatch{side}", 0) else x
        return t.moved(x, -1, -2) if flags.pop(f"trans{side}", 0) and x.rank != 1 else x

    left, right = (a, b) if alpha == 1 or is_weight_matrix(b) else widened_factors(t, a, b)
    y = t.MatMul(arranged(left, "A"), arranged(right, "B"), **flags)
    return y if alpha == 1 else t.CastLike(t.Mul(y, alpha), a)


def _bias_gelu(t: Translator, x: Value, bias: Value | None = None, *, approximate: str) -> Made:
    return t.Gelu(with_bias(t, x, bias), approximate=approximate)


def _gelu(t: Translator, x: Value) -> Made:
    return t.Gelu(x)


def _quick_gelu(t: Translator, x: Value, *, alpha: float = 1.702) -> Made:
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
) -> Made:
    # The optimizer gives the layer's output, which the bias belongs to, in either place.
    total = widened_sum(t, with_bias(t, x, bias), skip)
    return [*_normalized(t, total, x, scale, shift, epsilon), t.CastLike(total, x)]


def _normalized(
    t: Translator, total: Value, like: Value, scale: Value, shift: Value | None, epsilon: float
) -> list[Value]:
    """Apply LayerNormalization to a widened sum, and return the result in the type of `like`."""
    check_inputs("LayerNormalization", like, scale, shift)
    types = [total.dtype, FLOAT32, FLOAT32]
    y, *statistics = t.several("LayerNormalization", [total, scale, shift], types, epsilon=epsilon)
    return [t.CastLike(y, like), *statistics]


def _skip_rms_normalization(
    t: Translator,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Made:
    if t.wants(1) or t.wants(2):
        raise UnsupportedParameter("its statistics, which training uses, are not supported")
    total = widened_sum(t, with_bias(t, x, bias), skip)
    return [t.RMSNormalization(total, scale, epsilon=epsilon), *[t.CastLike(total, x)] * 3]


def _rms_normalization(t: Translator, x: Value, scale: Value, **attributes: Any) -> Made:
    return t.RMSNormalization(x, scale, **attributes)


def _layer_normalization(
    t: Translator, x: Value, scale: Value, bias: Value | None = None, **given: Any
) -> Made:
    return t.apply("LayerNormalization", 3, x, scale, bias, **given)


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
    """`look_up(table, indices)` reads the words (0), the positions (1) or the segments (2)."""
    words, places = look_up(0, ids), look_up(1, positions or t.positions(ids, 1))
    total = widened_sum(t, words, places, segments and look_up(2, segments))
    ones = t.compute(["equal", mask, 1], FLOAT32) if mask else t.Expand(0.0, t.Shape(ids))
    lengths = t.Cast(t.ReduceSum(ones, [1], keepdims=0), to=INT32)
    y, *_ = _normalized(t, total, words, scale, shift, epsilon)
    return [y, lengths, t.CastLike(total, words)]


def _embed_layer_normalization(
    t: Translator,
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Made:
    def look_up(table: int, indices: Value) -> Value:
        return t.Gather((words, places, kinds)[table], indices)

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
    """The result, and the keys and values with their past."""
    q, k, v = (split_heads(t, each, num_heads) for each in inputs)
    k, v = with_past(t, pasts[0], k), with_past(t, pasts[1], v)
    scores = with_bias(t, scaled_scores(t, q, k, scale or None), bias and widened(t, bias))
    if mask:
        kept = t.node("KeyMask", t.Cast(mask, to=INT32), q, k, dtype="bool")
        scores = t.compute(["add", scores, ["where", kept, 0, mask_filter_value]])
    if unidirectional:
        # ONNX Runtime never masks the last query, which shows where keys outnumber the queries.
        is_last = t.Equal(t.Unsqueeze(t.positions(q, 2), [1]), t.Sub(t.size(q, 2), 1))
        offset = t.Where(is_last, t.size(k, 2), t.size(pasts[0], 2) if pasts[0] else 0)
        scores = windowed(t, scores, q, k, offset, -1, 0)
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
) -> Made:
    """Attend with queries, keys and values that lie side by side. The results have `dtype`."""
    past = past and t.CastLike(past, projected)
    inputs = t.apply("Split", 3, projected, qkv_hidden_sizes, axis=-1)
    y, *present = _attend(
        t, inputs, [past and t.Gather(past, n) for n in (0, 1)], mask, bias, **attributes
    )
    stacked = t.Concat(*(t.Unsqueeze(each, [0]) for each in present), axis=0)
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
) -> Made:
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
) -> Made:
    inputs = [q, k, v]
    if bias:
        width = t.Shape(q, start=-1)
        edges = [[0], width, t.Mul(width, 2), [2**62]]
        for n in range(1 if k.rank == 4 else 3):  # Keys in heads are an earlier step's, with bias.
            inputs[n] = widened_sum(t, inputs[n], t.Slice(bias, edges[n], edges[n + 1]))
        inputs = [widened(t, each) for each in inputs]
        past_key, past_value = (each and widened(t, each) for each in (past_key, past_value))
    made = _attend(t, inputs, [past_key, past_value], mask, attention_bias, **attributes)
    return [t.CastLike(each, q) for each in made]


TRANSLATIONS: Table = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.BiasGelu": partial(_bias_gelu, approximate="none"),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_normalization,
    "com.microsoft.FastGelu": partial(_bias_gelu, approximate="tanh"),
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_product,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.LayerNormalization": _layer_normalization,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SimplifiedLayerNormalization": _rms_normalization,
    "com.microsoft.SkipLayerNormalization": _skip_layer_normalization,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_normalization,
}
