"""Translates the quantized operators.

QLinearConv and QLinearMatMul become a float operator between Dequantize and Quantize (the QDQ
form), so that the passes meet only one form.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.layers import convolution
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import FLOAT32, INT32, Value

_UINT8 = np.dtype(np.uint8)


def _granularity(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that say which elements share a scale: the axis, and any block size."""
    granularity = {"axis": attributes.get("axis", 1)}
    if attributes.get("block_size"):
        granularity["block_size"] = attributes["block_size"]
    return granularity


def _quantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point = zero_point or Value.of(0, attributes.get("output_dtype", np.uint8))
    if zero_point.dtype.kind not in "iu":
        raise InvalidParameter(f"it cannot quantize to {zero_point.dtype}")
    dtype = zero_point.dtype.name
    return t.node("Quantize", x, scale, zero_point, **_granularity(attributes), dtype=dtype)


def _dequantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point = zero_point or Value.of(0, x.dtype)
    dtype = attributes.get("output_dtype", scale.dtype)
    return t.node("Dequantize", x, scale, zero_point, **_granularity(attributes), dtype=dtype.name)


def _quantized_conv(t: Translator, *inputs: Value, **attributes: Any) -> Outputs:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = inputs
    weights = _dequantize(t, w, w_scale, w_zero, axis=0)
    weights.rank = w.rank
    bias = rest[0] if rest else None
    if bias:
        bias = _dequantize(t, bias, t.compute(["mul", x_scale, w_scale]), axis=0)
    y = convolution("Conv", t, _dequantize(t, x, x_scale, x_zero), weights, bias, **attributes)
    return _quantize(t, y, y_scale, y_zero)


def _quantized_matmul(t: Translator, *inputs: Value) -> Outputs:
    """Translate QLinearMatMul. Each factor, and then the output, has a scale and a zero point."""
    a = _dequantize(t, *inputs[0:3], axis=-2, output_dtype=FLOAT32)
    b = _dequantize(t, *inputs[3:6], axis=-1, output_dtype=FLOAT32)
    return _quantize(t, t.MatMul(a, b), *inputs[6:])


def _quantize_dynamically(t: Translator, x: Value) -> Outputs:
    return t.add_node("DynamicQuantize", [x], [_UINT8, FLOAT32, _UINT8])


TRANSLATIONS: Translations = {
    "ConvInteger": partial(convolution, "ConvInteger"),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": lambda t, *inputs: t.add_node("MatMulInteger", inputs, [INT32]),
    "QLinearConv": _quantized_conv,
    "QLinearMatMul": _quantized_matmul,
    "QuantizeLinear": _quantize,
}
