"""The float operators that ONNX Runtime's optimizer writes, in terms of standard ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from packwell.errors import UnsupportedParameter
from packwell.graph.ir import Value
from packwell.graph.lowering.builder import FLOAT32, INT32
from packwell.graph.onnx.translations.activations import activation as named_activation
from packwell.graph.onnx.translations.attention import (
    scaled_scores,
    split_heads,
    weighted_values,
    windowed,
    with_past,
)
from packwell.graph.onnx.translations.recurrent import with_bias
from packwell.graph.onnx.translator import Made, Table, Translator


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
    y = with_bias(t, t.Conv(x, w, bias, **window), residual)
    return _activated(t, y, activation, activation_params)


def _fused_gemm(
    t: Translator, a: Value, b: Value, c: Value | None = None, *, activation: str = "", **given: Any
) -> Made:
    names = ("activation_alpha", "activation_beta")
    parameters = [given.pop(name) for name in names if name in given]
    return _activated(t, t.Gemm(a, b, c, **given), activation, parameters)


def _activated(t: Translator, x: Value, name: str, parameters: Sequence[float]) -> Value:
    remaining = iter(parameters)
    return t.compute(named_activation(name, remaining, remaining)(x)) if name else x


def _fused_product(t: Translator, a: Value, b: Value, *, alpha: float = 1.0, **flags: int) -> Made:
    def arranged(x: Value, side: str) -> Value:
        x = t.moved(x, 0, -2) if flags.pop(f"transBatch{side}", 0) else x
        return t.moved(x, -1, -2) if flags.pop(f"trans{side}", 0) and x.rank != 1 else x

    y = t.MatMul(arranged(a, "A"), arranged(b, "B"), **flags)
    return y if alpha == 1 else t.Mul(y, alpha)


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
    total = t.Add(with_bias(t, x, bias), skip)
    return [*t.apply("LayerNormalization", 3, total, scale, shift, epsilon=epsilon), total]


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
    total = t.Add(with_bias(t, x, bias), skip)
    return [t.RMSNormalization(total, scale, epsilon=epsilon), total, total, total]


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
    *parameters: Value,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`look_up(table, indices)` reads the words (0), the positions (1) or the segments (2)."""
    total = t.Add(look_up(0, ids), look_up(1, positions or t.positions(ids, 1)))
    total = t.Add(total, look_up(2, segments)) if segments else total
    ones = t.compute(["equal", mask, 1], FLOAT32) if mask else t.Expand(0.0, t.Shape(ids))
    lengths = t.Cast(t.ReduceSum(ones, [1], keepdims=0), to=INT32)
    return [t.LayerNormalization(total, *parameters, epsilon=epsilon), lengths, total]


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
    scores = with_bias(t, scaled_scores(t, q, k, scale or None), bias)
    if mask:
        kept = t.node("KeyMask", t.Cast(mask, to=INT32), q, k, dtype="bool")
        scores = t.compute(["add", scores, ["where", kept, 0, mask_filter_value]])
    if unidirectional:
        scores = windowed(t, scores, q, k, t.size(pasts[0], 2) if pasts[0] else 0, -1, 0)
    return [weighted_values(t, t.Softmax(scores), v, q, inputs[0]), k, v]


def packed_attention(
    t: Translator,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    qkv_hidden_sizes: Sequence[int] | None = None,
    **attributes: Any,
) -> Made:
    """Attend with queries, keys and values that lie side by side."""
    inputs = t.apply("Split", 3, projected, qkv_hidden_sizes, axis=-1)
    y, *present = _attend(
        t, inputs, [past and t.Gather(past, n) for n in (0, 1)], mask, bias, **attributes
    )
    return [y, t.Concat(*(t.Unsqueeze(each, [0]) for each in present), axis=0)]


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
    projected = with_bias(t, t.MatMul(x, weights), bias)
    return packed_attention(t, projected, mask, past, attention_bias, **attributes)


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
            inputs[n] = t.Add(inputs[n], t.Slice(bias, edges[n], edges[n + 1]))
    return _attend(t, inputs, [past_key, past_value], mask, attention_bias, **attributes)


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
