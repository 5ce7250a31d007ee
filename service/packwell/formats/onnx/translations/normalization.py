"""Translates Softmax and the normalizations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translations.reductions import p_norm
from packwell.formats.onnx.translator import Outputs, Translations, Translator, one_to_one
from packwell.graph.ir import FLOAT32, Value


def _softmax(t: Translator, x: Value, *, axis: int | None = None, log: int = 0) -> Outputs:
    """Translate Softmax, which before opset 13 flattened its input into a matrix at `axis`."""
    flattens = t.opset < 13
    if axis is None:
        axis = 1 if flattens else -1
    return t.node("Softmax", x, axis=axis, flatten=int(flattens), log=log)


def _layer_normalization(
    t: Translator, x: Value, *inputs: Value | None, **attributes: Any
) -> Outputs:
    return t.add_node("LayerNormalization", [x, *inputs], [x.dtype, FLOAT32, FLOAT32], **attributes)


def _rms_normalization(t: Translator, x: Value, scale: Value, **attributes: Any) -> Outputs:
    return t.add_node("RMSNormalization", [x, scale], [scale.dtype], **attributes)


def _lp_normalization(t: Translator, x: Value, *, axis: int = -1, p: int = 2) -> Outputs:
    norm = p_norm(t, x, p, lambda powers: t.ReduceSum(powers, [axis]))
    return t.compute(["where", norm, ["div", x, norm], 0], x.dtype)


def _mean_variance_normalization(
    t: Translator, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Outputs:
    wide = widened(t, x)
    deviation = t.Sub(wide, t.ReduceMean(wide, axes))
    spread = t.Sqrt(t.ReduceMean(t.Mul(deviation, deviation), axes))
    return t.CastLike(t.Div(deviation, t.Add(spread, epsilon)), x)


def _local_response(
    t: Translator,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Outputs:
    """Translate LRN by average pooling, over an image whose rows are the input's channels."""
    squares = t.compute(["mul", x, x], np.result_type(x.dtype, FLOAT32))
    squares = t.Unsqueeze(t.Reshape(squares, [0, 0, -1]), [1])
    window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0]}
    means = t.Reshape(t.AveragePool(squares, **window, count_include_pad=1), t.Shape(x))
    return t.compute(["div", x, ["pow", ["affine", means, alpha, bias], beta]], x.dtype)


TRANSLATIONS: Translations = {
    "BatchNormalization": one_to_one("BatchNormalization"),
    "GroupNormalization": one_to_one("GroupNormalization"),
    "InstanceNormalization": one_to_one("InstanceNormalization"),
    "LRN": _local_response,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": partial(_softmax, log=1),
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "RMSNormalization": _rms_normalization,
    "Softmax": _softmax,
}
