"""Translates the operators that ONNX Runtime's quantizers and optimizer write."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translations.layers import with_bias
from packwell.formats.onnx.translations.microsoft.floats import embedding_layer, packed_attention
from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translations.recurrent import (
    LSTM_ACTIVATIONS,
    Product,
    lstm_step,
    recurrent_layer,
)
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import FLOAT32, Value

_LARGEST_BLOCK = 1 << 14  # A whole block is dequantized, however few inputs there are.


def _quantized_like(
    t: Translator, y: Value, scale: Value, zero: Value | None, like: Value
) -> Outputs:
    """Quantize `y`. Without a zero point, the result has the type of `like`."""
    return t.QuantizeLinear(y, scale, zero or Value.of(0, like.dtype))


def _unary(
    op: str,
    t: Translator,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    opset: int = 13,
    **attributes: Any,
) -> Outputs:
    """Dequantize an input, apply the standard operator `op`, and quantize the result."""
    real = t.DequantizeLinear(x, x_scale, x_zero)
    y = t.apply(op, 1, t.move_axis(real, -1, 1) if channels_last else real, **attributes)[0]
    if op == "Softmax":
        t.nodes[-1].attributes["flatten"] = int(opset < 13)
    if op == "AveragePool" and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        # Unlike AveragePool, it also counts what overhangs the padding.
        t.nodes[-1].attributes["divides"] = 0
        y = t.Div(y, float(math.prod(attributes["kernel_shape"])))
    return _quantized_like(t, t.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)


def _binary(
    op: str,
    t: Translator,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Outputs:
    """Dequantize two inputs, apply the standard operator `op`, and quantize the result."""
    y = getattr(t, op)(
        t.DequantizeLinear(a, a_scale, a_zero), t.DequantizeLinear(b, b_scale, b_zero)
    )
    return _quantized_like(t, y, y_scale, y_zero, a)


def _dequantized_triples(t: Translator, inputs: Sequence[Value]) -> list[Value]:
    """Dequantize inputs that come in threes: a tensor, its scale and its zero point."""
    return [t.DequantizeLinear(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]


def _concat(t: Translator, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Outputs:
    parts = (t.QuantizeLinear(x, y_scale, y_zero) for x in _dequantized_triples(t, inputs))
    return t.Concat(*parts, axis=axis)


def _where(t: Translator, condition: Value, *inputs: Value) -> Outputs:
    return t.QuantizeLinear(t.Where(condition, *_dequantized_triples(t, inputs[:6])), *inputs[6:])


def _gemm(
    t: Translator,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    **transposes: int,
) -> Outputs:
    """Translate QGemm, whose output is in floats if it has no `y_scale`."""
    b_scale = b_scale if alpha == 1 else t.Mul(b_scale, alpha)
    if not y_scale:
        a = t.Transpose(a) if transposes.get("transA") else a
        b = t.Transpose(b) if transposes.get("transB") else b
        y = _matmul_to_float(t, a, b, a_scale, b_scale, a_zero, b_zero)
        return t.Add(y, t.Mul(t.Cast(c, to=FLOAT32), t.Mul(a_scale, b_scale))) if c else y
    weights = t.DequantizeLinear(b, b_scale, b_zero, axis=0 if transposes.get("transB") else 1)
    # C may have one value for all columns, which have their own scales.
    if c and (c.rank != 1 or c.is_one_number):
        c = t.Expand(c, t.Shape(b_scale))
    bias = c and t.DequantizeLinear(c, t.Mul(a_scale, b_scale), axis=-1)
    y = t.Gemm(t.DequantizeLinear(a, a_scale, a_zero), weights, bias, **transposes)
    return _quantized_like(t, y, y_scale, y_zero, a)


def _matmul_to_float(
    t: Translator,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Multiply 8-bit matrices in integers, and scale the sums to the float type of `a_scale`."""
    sums = t.MatMulInteger(a, b, a_zero, b_zero)
    scales = t.Mul(widened(t, a_scale), widened(t, b_scale))
    y = t.Mul(t.CastLike(sums, scales), scales)
    if (b_scale.rank or 0) > 2:  # The scales have an axis of rows, which a vector's product lacks.
        y = t.Reshape(y, t.Shape(sums), allowzero=1)
    return t.CastLike(with_bias(t, y, bias and widened(t, bias)), a_scale)


def _dynamic_matmul(
    t: Translator,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Quantize `a` by its own range in each run, and multiply it by 8-bit weights."""
    quantized, a_scale, a_zero = t.apply("DynamicQuantizeLinear", 3, a)
    return _matmul_to_float(t, quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


def _dynamic_lstm(
    t: Translator,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Outputs:
    def product(weights: Sequence[Value], inner: Translator, rows: Value) -> Value:
        return _dynamic_matmul(inner, rows, *weights)

    def products(direction: int) -> list[Product]:
        return [
            partial(product, [t.Gather(tensor, direction) for tensor in triple])
            for triple in ((w, w_scale, w_zero), (r, r_scale, r_zero))
        ]

    step = partial(lstm_step, peepholes, input_forget)
    attributes.setdefault("hidden_size", t.size(r, 1))
    return recurrent_layer(
        t, step, LSTM_ACTIVATIONS, x, products, bias, lengths, [h, c], **attributes
    )


def _attention(
    t: Translator,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> Outputs:
    projected = _matmul_to_float(t, x, weights, widened(t, x_scale), w_scale, x_zero, w_zero, bias)
    return packed_attention(t, projected, x_scale.dtype, mask, past, None, **attributes)


def _embedding(
    t: Translator, ids: Value, segments: Value | None, *inputs: Value | None, epsilon: float = 1e-12
) -> Outputs:
    """Translate QEmbedLayerNormalization.

    `inputs` are five tensors (the three tables, gamma and beta), the mask, and then the tensors'
    five scales and five zero points.
    """
    if len(inputs) != 16:
        raise InvalidParameter(f"the operator cannot take {len(inputs) + 2} inputs")

    def look_up(table: int, indices: Value | None = None) -> Value:
        rows = t.Gather(inputs[table], indices) if indices else inputs[table]
        return t.DequantizeLinear(rows, inputs[6 + table], inputs[11 + table])

    return embedding_layer(
        t, look_up, ids, segments, None, inputs[5], look_up(3), look_up(4), epsilon=epsilon
    )[:2]


def _low_bit_matmul(
    t: Translator,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_indices: Value | None = None,
    bias: Value | None = None,
    **sizes: int,
) -> Outputs:
    """Translate MatMulNBits."""
    inputs, outputs, block = sizes["K"], sizes["N"], sizes["block_size"]
    if min(inputs, outputs) < 1 or block < 16 or block.bit_count() != 1:
        raise InvalidParameter("K and N must be positive, and block_size a power of two from 16")
    if block > _LARGEST_BLOCK:
        raise UnsupportedParameter(f"block_size is {block}, and must be at most {_LARGEST_BLOCK}")
    if group_indices:
        raise UnsupportedParameter("g_idx is not supported: quantize without act_order")
    if a.dtype.name not in ("float16", "float32") or b.dtype.name != "uint8":
        raise InvalidParameter(
            f"A must be floats and B uint8, and they are {a.dtype} and {b.dtype}"
        )
    if scales.dtype != a.dtype or (zero_points and zero_points.dtype not in (a.dtype, b.dtype)):
        raise InvalidParameter("scales must have the type of A, and zero_points that of A or B")
    attributes = {
        "depth": inputs,
        "columns": outputs,
        "block": block,
        "bits": sizes.get("bits", 4),
    }
    y = t.node("MatMulLowBit", a, b, scales, zero_points, transpose_b=1, **attributes)
    return t.Add(y, bias) if bias else y


def _standard(op: str, t: Translator, *inputs: Value | None, **attributes: Any) -> Outputs:
    return t.apply(op, 1, *inputs, **attributes)[0]


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")

TRANSLATIONS: Translations = {
    **{f"com.microsoft.QLinear{op}": partial(_unary, op) for op in _UNARY},
    **{f"com.microsoft.QLinear{op}": partial(_binary, op) for op in ("Add", "Mul")},
    **{
        f"com.microsoft.{op}": partial(_standard, op)
        for op in ("DequantizeLinear", "QuantizeLinear")
    },
    "com.microsoft.DynamicQuantizeLSTM": _dynamic_lstm,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_to_float,
    "com.microsoft.MatMulNBits": _low_bit_matmul,
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _embedding,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearWhere": _where,
}
