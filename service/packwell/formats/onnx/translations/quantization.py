"""Quantization. The QOperator forms are decomposed, so that the passes meet only one form."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.layers import filter_
from packwell.formats.onnx.translator import Made, Table, Translator
from packwell.graph.ir import FLOAT32, INT32, Value


def _parameters(attributes: Mapping[str, Any]) -> dict[str, Any]:
    blocks = {"block_size": attributes["block_size"]} if attributes.get("block_size") else {}
    return {"axis": attributes.get("axis", 1), **blocks}


def _quantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point = zero_point or Value.of(0, attributes.get("output_dtype", np.uint8))
    if zero_point.dtype.kind not in "iu":
        raise InvalidParameter(f"it cannot quantize to {zero_point.dtype}")
    dtype = zero_point.dtype.name
    return t.node("Quantize", x, scale, zero_point, **_parameters(attributes), dtype=dtype)


def _dequantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point, dtype = (
        zero_point or Value.of(0, x.dtype),
        attributes.get("output_dtype", scale.dtype),
    )
    return t.node("Dequantize", x, scale, zero_point, **_parameters(attributes), dtype=dtype.name)


def _quantized_conv(t: Translator, *inputs: Value, **attributes: Any) -> Made:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = inputs
    weights = _dequantize(t, w, w_scale, w_zero, axis=0)
    weights.rank, bias = w.rank, next(iter(rest), None)
    if bias:
        bias = _dequantize(t, bias, t.compute(["mul", x_scale, w_scale]), axis=0)
    y = filter_("Conv", t, _dequantize(t, x, x_scale, x_zero), weights, bias, **attributes)
    return _quantize(t, y, y_scale, y_zero)


def _quantized_product(t: Translator, *inputs: Value) -> Made:
    a, b = (
        _dequantize(t, *inputs[n : n + 3], axis=axis, output_dtype=FLOAT32)
        for n, axis in ((0, -2), (3, -1))
    )
    return _quantize(t, t.MatMul(a, b), *inputs[6:])


def _quantize_dynamically(t: Translator, x: Value) -> Made:
    return t.several("DynamicQuantize", [x], [_UINT8, FLOAT32, _UINT8])


_UINT8 = np.dtype(np.uint8)

TRANSLATIONS: Table = {
    "ConvInteger": partial(filter_, "ConvInteger"),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": lambda t, *inputs: t.several("MatMulInteger", inputs, [INT32]),
    "QLinearConv": _quantized_conv,
    "QLinearMatMul": _quantized_product,
    "QuantizeLinear": _quantize,
}
