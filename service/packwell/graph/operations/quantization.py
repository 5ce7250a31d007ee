"""Defines Quantize and Dequantize as expressions, which `formulas.flattened` takes."""

from typing import Any

import numpy as np


def quantize_expression(x: Any, scale: Any, zero_point: Any, dtype: np.dtype) -> list[Any]:
    """Return round(x / scale) + zero_point, clamped to the range of `dtype`."""
    limits = np.iinfo(dtype)
    shifted = ["add", ["round", ["div", x, scale]], zero_point]
    return ["clamp", shifted, float(limits.min), float(limits.max)]


def dequantize_expression(x: Any, scale: Any, zero_point: Any, dtype: np.dtype) -> list[Any]:
    """Return (x - zero_point) * scale, which is the same for every result `dtype`."""
    return ["mul", ["sub", x, zero_point], scale]
