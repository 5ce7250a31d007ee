"""Lowers Softmax and the normalizations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.builder import Builder, working_type
from packwell.graph.lowering.ops.arithmetic import check_min_rank, per_axis
from packwell.graph.lowering.views import View


def spanned_axes(x: View, axis: int, flatten: int) -> Sequence[int]:
    """Return the axes of a softmax or a normalization: `axis`, and with `flatten` later ones."""
    return range(x.axis(axis), x.rank) if flatten else [x.axis(axis)]


def softmax(
    b: Builder, x: View, *, axis: int, flatten: int = 0, log: int = 0, masked_zero: int = 0
) -> View:
    """Lower Softmax. With `flatten` it spans `axis` and all later axes, and `log` is LogSoftmax.

    With `masked_zero`, a row of nothing but -inf gives zeros instead of NaNs.
    """
    axes = spanned_axes(x, axis, flatten)
    dtype = working_type(x)
    shifted, powers, total = _exponentials(b, x, axes, bool(masked_zero))
    if not log:
        return b.compute(
            ["div", powers, ["max", total, 1.0] if masked_zero else total], x.dtype, is_output=True
        )
    # The maximum adds exactly 1. Summed without it, a probability near 1 keeps its logarithm.
    others = b.compute(["where", ["less", powers, 1.0], powers, 0.0], dtype)
    rest = b.reduced("add", others, axes, dtype)
    ties = ["sub", ["round", ["sub", total, rest]], 1.0]
    logarithm = b.compute(["log1p", ["add", rest, ties]], dtype)
    return b.compute(["sub", shifted, logarithm], x.dtype, is_output=True)


def batch_normalization(
    b: Builder, x: View, scale: View, bias: View, mean: View, var: View, *, epsilon: float = 1e-5
) -> View:
    """Lower BatchNormalization, with a given mean and variance for each channel."""
    scale, bias, mean, var = (per_axis(b, vector, x, 1) for vector in (scale, bias, mean, var))
    factor = b.compute(["div", scale, ["sqrt", ["add", var, epsilon]]], working_type(x))
    return b.compute(["affine", ["sub", x, mean], factor, bias], x.dtype, is_output=True)


def instance_normalization(
    b: Builder, x: View, scale: View, bias: View, *, epsilon: float = 1e-5
) -> View:
    """Lower InstanceNormalization, which standardizes each channel of each image."""
    check_min_rank(x, 3)
    mean, inverse = _statistics(b, x, range(2, x.rank), epsilon)
    factor = b.compute(["mul", inverse, per_axis(b, scale, x, 1)], working_type(x))
    return b.compute(
        ["affine", ["sub", x, mean], factor, per_axis(b, bias, x, 1)], x.dtype, is_output=True
    )


def layer_normalization(
    b: Builder,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[View]:
    """Lower LayerNormalization. Return the result, the mean and the inverse deviation."""
    mean, inverse = _statistics(b, x, range(x.axis(axis), x.rank), epsilon)
    standard = ["mul", ["sub", x, mean], inverse]
    shift = bias.broadcast(x.shape) if bias else 0.0
    result = b.compute(
        ["affine", standard, scale.broadcast(x.shape), shift], x.dtype, is_output=True
    )
    statistics = (s if s.dtype == FLOAT32 else b.compute(["cast", s]) for s in (mean, inverse))
    return [result, *statistics]


def group_normalization(
    b: Builder, x: View, scale: View, bias: View, *, num_groups: int, epsilon: float = 1e-5
) -> View:
    """Lower GroupNormalization. Its scale and bias may go by channel or by group."""
    check_min_rank(x, 2)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise InvalidParameter(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    groups = b.reshaped(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    mean, inverse = _statistics(b, groups, range(2, groups.rank), epsilon)

    def spread(vector: View) -> View:
        if vector.shape not in ((num_groups,), x.shape[1:2]):
            raise InvalidParameter(
                f"a parameter of shape {list(vector.shape)} must be [{x.shape[1]}]"
            )
        return b.reshaped(vector, (num_groups, vector.size // num_groups, *[1] * (x.rank - 2)))

    standard = ["mul", ["sub", groups, mean], inverse]
    return b.reshaped(
        b.compute(["affine", standard, spread(scale), spread(bias)], x.dtype), x.shape
    )


def rms_normalization(
    b: Builder, x: View, scale: View, *, axis: int = -1, epsilon: float = 1e-5
) -> View:
    """Lower RMSNormalization, over `axis` and all later axes."""
    unit = _unit_rms(b, x, range(x.axis(axis), x.rank), epsilon)
    return b.compute(["mul", unit, scale.broadcast(x.shape)], scale.dtype, is_output=True)


def _exponentials(
    b: Builder, x: View, axes: Sequence[int], finite_peak: bool = False
) -> tuple[list[Any], View, View]:
    """Return the expression for `x` less its maximum, the exponentials of that, and their sum."""
    dtype = working_type(x)
    peak = b.reduced("max", x, axes, dtype)
    shifted = ["sub", x, ["max", peak, float(np.finfo(dtype).min)] if finite_peak else peak]
    powers = b.compute(["exp", shifted], dtype)
    return shifted, powers, b.reduced("add", powers, axes, dtype)


def _unit_rms(b: Builder, x: View, axes: Sequence[int], epsilon: View | float) -> list[Any]:
    """Return the expression for `x` divided by its root mean square."""
    dtype = working_type(x)
    squares = b.reduced("mean", b.compute(["mul", x, x], dtype), axes, dtype)
    return ["mul", x, b.compute(["div", 1.0, ["sqrt", ["add", squares, epsilon]]], dtype)]


def _standardized(b: Builder, x: View, axes: Sequence[int], epsilon: View) -> list[Any]:
    """Return the expression for `x` less its mean, divided by its standard deviation."""
    mean, inverse = _statistics(b, x, axes, epsilon)
    return ["mul", ["sub", x, mean], inverse]


UNFUSED_ROW_FUNCTIONS: dict[str, Callable[..., list[Any]]] = {
    "softmax": lambda b, x, axes: ["div", *_exponentials(b, x, axes)[1:]],
    "standardize": _standardized,
    "unit_rms": _unit_rms,
}
"""These build the row kernel's functions from separate reductions, over any axes."""


def _statistics(
    b: Builder, x: View, axes: Sequence[int], epsilon: View | float
) -> tuple[View, View]:
    """Compute the mean and the inverse standard deviation, in two passes to avoid cancellation."""
    dtype = working_type(x)
    mean = b.reduced("mean", x, axes, dtype)
    deviation = ["sub", x, mean]
    variance = b.reduced("mean", b.compute(["mul", deviation, deviation], dtype), axes, dtype)
    return mean, b.compute(["div", 1.0, ["sqrt", ["add", variance, epsilon]]], dtype)
