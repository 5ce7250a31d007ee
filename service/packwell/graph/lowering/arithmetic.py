"""Lowers elementwise operations, reductions, and the normalizations that are built from both."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.lowering.builder import FLOAT32, INT64, Builder, working_type
from packwell.graph.lowering.views import View, checked_axes
from packwell_kernels.elementwise import Formula
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import (
    is_one,
)

_BOOL = np.dtype(np.bool_)
_EXACT_INTEGERS = 2**24  # f32 holds every whole number up to here


def map_(b: Builder, *operands: View, formula: Formula, dtype: str) -> View:
    return b.apply(formula, operands, np.dtype(dtype), final=True)


def quantization(x: Any, scale: Any, zero_point: Any, dtype: np.dtype) -> list[Any]:
    limits = np.iinfo(dtype)
    shifted = ["add", ["round", ["div", x, scale]], zero_point]
    return ["clamp", shifted, float(limits.min), float(limits.max)]


def dequantization(x: Any, scale: Any, zero_point: Any, dtype: np.dtype) -> list[Any]:
    return ["mul", ["sub", x, zero_point], scale]


def convert(
    expression: Callable[..., list[Any]],
    b: Builder,
    x: View,
    *given: View,
    axis: int = 1,
    dtype: str,
) -> View:
    """Lower Quantize or Dequantize, whose further inputs are the scale and the zero point."""
    scale, zero_point = (along(b, parameter, x, axis) for parameter in given)
    made = np.dtype(dtype)
    return b.compute(expression(x, scale, zero_point, made), made, final=True)


def along(b: Builder, vector: View, x: View, axis: int) -> View:
    """Reshape one value, or one for each index of an axis of `x`, to broadcast to `x`."""
    if is_one(vector.size) or (vector.rank != 1 and vector.size == 1):
        return b.reshaped(vector, ())
    axis = x.axis(axis)
    if vector.shape != (x.shape[axis],) and vector.size != 1:
        raise InvalidParameter(
            f"a parameter of shape {list(vector.shape)} must hold one value, "
            f"or one for each index of axis {axis} of shape {list(x.shape)}"
        )
    return b.reshaped(vector, (vector.size, *[1] * (x.rank - axis - 1)))


def reduce(
    b: Builder,
    x: View,
    axes: View | None = None,
    *,
    function: str,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    listed = checked_axes(axes.values(), x.rank) if axes else []
    if not listed and noop_with_empty_axes:
        return x
    listed = listed or list(range(x.rank))
    return _dropping(b.reduced(function, x, listed, x.dtype), [] if keepdims else listed)


def global_pool(b: Builder, x: View, *, function: str) -> View:
    _need_rank(x, 3)
    return b.reduced(function, x, range(2, x.rank), x.dtype)


def arg_extreme(
    b: Builder,
    x: View,
    *,
    function: str,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> View:
    axis = x.axis(axis)
    if not x.shape[axis]:
        raise InvalidParameter(f"axis {axis} of shape {list(x.shape)} is empty")
    positions = along(b, float_indices(b, x.shape[axis]), x, axis)
    if working_type(x) == FLOAT32:
        extreme = b.reduced(function, x, [axis])
    else:  # Compare in the constant's own type, and then find the first 1.
        is_extreme = b.compute(["equal", x, b.reduced(function, x, [axis], x.dtype)], _BOOL)
        x = b.compute(["where", ["equal", x, x], is_extreme, 1], _BOOL)
        extreme = View.of(np.ones((), FLOAT32))
    found = position_of(b, x, extreme, positions, [axis], last=bool(select_last_index))
    return _dropping(found, [] if keepdims else [axis])


def float_indices(b: Builder, count: int) -> View:
    if count > _EXACT_INTEGERS:
        raise UnsupportedParameter(f"indices run to {count}, and the limit is {_EXACT_INTEGERS}")
    return b.tabulated(Table(count, FLOAT32, lambda index: index))


def position_of(
    b: Builder, x: View, extreme: View, positions: View, axes: Sequence[int], last: bool = False
) -> View:
    """Find the first or last of `positions` where `x` has its extreme, or is NaN."""
    elsewhere = ["where", ["equal", x, x], -np.inf if last else np.inf, positions]
    candidates = b.compute(["where", ["equal", x, extreme], positions, elsewhere])
    return b.reduced("max" if last else "min", candidates, axes, INT64)


def softmax(b: Builder, x: View, *, axis: int, flatten: int = 0, log: int = 0) -> View:
    """Lower Softmax. With `flatten`, as before opset 13, it spans `axis` and all later axes."""
    axes = range(x.axis(axis), x.rank) if flatten else [x.axis(axis)]
    shifted = ["sub", x, b.reduced("max", x, axes)]
    powers = b.compute(["exp", shifted])
    total = b.reduced("add", powers, axes)
    if not log:
        return b.compute(["div", powers, total], x.dtype, final=True)
    # The maximum adds exactly 1. Summed without it, a probability near 1 keeps its logarithm.
    rest = b.reduced("add", b.compute(["where", ["less", powers, 1.0], powers, 0.0]), axes)
    ties = ["sub", ["round", ["sub", total, rest]], 1.0]
    return b.compute(["sub", shifted, b.compute(["log1p", ["add", rest, ties]])], x.dtype, True)


def batch_normalization(
    b: Builder, x: View, scale: View, bias: View, mean: View, var: View, *, epsilon: float = 1e-5
) -> View:
    scale, bias, mean, var = (along(b, each, x, 1) for each in (scale, bias, mean, var))
    factor = b.compute(["div", scale, ["sqrt", ["add", var, epsilon]]], working_type(x))
    return b.compute(["affine", ["sub", x, mean], factor, bias], x.dtype, final=True)


def instance_normalization(
    b: Builder, x: View, scale: View, bias: View, *, epsilon: float = 1e-5
) -> View:
    _need_rank(x, 3)
    mean, inverse = _statistics(b, x, range(2, x.rank), epsilon)
    factor = b.compute(["mul", inverse, along(b, scale, x, 1)], working_type(x))
    return b.compute(["affine", ["sub", x, mean], factor, along(b, bias, x, 1)], x.dtype, True)


def layer_normalization(
    b: Builder,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[View]:
    mean, inverse = _statistics(b, x, range(x.axis(axis), x.rank), epsilon)
    standard = ["mul", ["sub", x, mean], inverse]
    shift = bias.broadcast(x.shape) if bias else 0.0
    result = b.compute(["affine", standard, scale.broadcast(x.shape), shift], x.dtype, True)
    statistics = (s if s.dtype == FLOAT32 else b.compute(["cast", s]) for s in (mean, inverse))
    return [result, *statistics]


def _statistics(b: Builder, x: View, axes: Sequence[int], epsilon: float) -> tuple[View, View]:
    """Compute the mean and the inverse standard deviation, in two passes to avoid cancellation."""
    dtype = working_type(x)
    mean = b.reduced("mean", x, axes, dtype)
    deviation = ["sub", x, mean]
    variance = b.reduced("mean", b.compute(["mul", deviation, deviation], dtype), axes, dtype)
    return mean, b.compute(["div", 1.0, ["sqrt", ["add", variance, epsilon]]], dtype)


def _dropping(x: View, axes: Sequence[int]) -> View:
    return x.transposed([axis for axis in range(x.rank) if axis not in axes])


def _need_rank(x: View, least: int) -> None:
    if x.rank < least:
        raise InvalidParameter(
            f"the input has shape {list(x.shape)}, and needs {least} axes or more"
        )
