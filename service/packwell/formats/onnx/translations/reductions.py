"""Translates reductions, running sums, and the operators whose sizes come from their data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.precision import widened, working_dtype
from packwell.formats.onnx.translator import (
    Outputs,
    Translations,
    Translator,
    attributes_as_inputs,
    int64_constant,
    one_to_one,
)
from packwell.graph.ir import FLOAT32, INT64, Value


def _reduction(function: str) -> Callable[..., Value]:
    return attributes_as_inputs("Reduce", "axes", function=function)


def _function_of_sum(term: Callable[[Value], Any], after: str = "") -> Callable[..., Outputs]:
    """Return a translation that sums the formula `term(x)`, and then applies the function `after`.

    The sum of f16 terms is kept in f32.
    """

    def translate(t: Translator, x: Value, *axes: Value | None, **attributes: Any) -> Outputs:
        total = _reduction("add")(t, t.compute(term(x), working_dtype(x)), *axes, **attributes)
        if not after:
            return t.Cast(total, to=x.dtype)
        if x.dtype.kind != "f":
            total = t.Cast(total, to=np.dtype(np.float64))
        return t.compute([after, total], x.dtype)

    return translate


def p_norm(t: Translator, x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """Return the p-norm of `x` in its working type. `total` sums the powers over the right axes."""
    if p < 1:
        raise InvalidParameter(f"p is {p}, and must be 1 or more")
    powers = t.Pow(t.Abs(widened(t, x)), float(p))
    return t.Pow(total(powers), 1 / p)


def _log_sum_exp(t: Translator, x: Value, *axes: Value | None, **attributes: Any) -> Outputs:
    """Translate ReduceLogSumExp. A finite maximum is subtracted first, so no power overflows."""
    real = x if x.dtype.kind == "f" else t.Cast(x, to=np.dtype(np.float64))
    peak = _reduction("max")(t, real, *axes, **attributes | {"keepdims": 1})
    shift = t.compute(["where", ["less", ["abs", peak], np.inf], peak, 0])
    powers = t.compute(["exp", ["sub", real, shift]], np.result_type(real.dtype, FLOAT32))
    total = _reduction("add")(t, powers, *axes, **attributes)
    shift = _reduction("add")(t, shift, *axes, **attributes)  # only to give it the total's shape
    return t.compute(["add", ["log", total], shift], x.dtype)


def _arg_extreme(function: str, t: Translator, x: Value, **attributes: int) -> Outputs:
    return t.add_node("ArgExtreme", [x], [INT64], function=function, **attributes)


def _hardmax(t: Translator, x: Value, *, axis: int | None = None) -> Outputs:
    """Translate Hardmax, which before opset 13 flattened its input into a matrix at `axis`."""
    flattens = t.opset < 13
    if axis is None:
        axis = 1 if flattens else -1
    rows = t.Flatten(x, axis=axis) if flattens else t.move_axis(x, axis, -1)
    is_largest = t.compute(["equal", t.ArgMax(rows, axis=-1), t.positions(rows, -1)], x.dtype)
    return (
        t.Reshape(is_largest, t.Shape(x), allowzero=1)
        if flattens
        else t.move_axis(is_largest, -1, axis)
    )


def _top_k(t: Translator, x: Value, count: Value | None = None, **attributes: Any) -> Outputs:
    """Translate TopK, whose count was the attribute `k` before opset 10."""
    count = count or int64_constant([attributes.pop("k")])
    return t.add_node("TopK", [x, count], [x.dtype, INT64], **attributes)


def _with_int64_output(op: str) -> Callable[..., Outputs]:
    return lambda t, *inputs, **attributes: t.add_node(op, inputs, [INT64], **attributes)


TRANSLATIONS: Translations = {
    "ArgMax": partial(_arg_extreme, "max"),
    "ArgMin": partial(_arg_extreme, "min"),
    "Compress": one_to_one("Compress"),
    "CumProd": one_to_one("Accumulate", function="mul"),
    "CumSum": one_to_one("Accumulate", function="add"),
    "Hardmax": _hardmax,
    "LogCumSumExp": lambda t, x, axis=0: t.node(
        "Accumulate", x, Value.of(axis), function="log_add_exp"
    ),
    "NonMaxSuppression": _with_int64_output("NonMaxSuppression"),
    "NonZero": _with_int64_output("NonZero"),
    "ReduceL1": _function_of_sum(lambda x: ["abs", x]),
    "ReduceL2": _function_of_sum(lambda x: ["mul", x, x], "sqrt"),
    "ReduceLogSum": _function_of_sum(lambda x: ["cast", x], "log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _reduction("max"),
    "ReduceMean": _reduction("mean"),
    "ReduceMin": _reduction("min"),
    "ReduceProd": _reduction("mul"),
    "ReduceSum": _reduction("add"),
    "ReduceSumSquare": _function_of_sum(lambda x: ["mul", x, x]),
    "TopK": _top_k,
    "Unique": lambda t, x, **attributes: t.add_node(
        "Unique", [x], [x.dtype, *[INT64] * 3], **attributes
    ),
}
