"""Reductions, running sums, and the operators whose sizes come from their data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from packwell.formats.onnx.translations.precision import working_dtype
from packwell.formats.onnx.translator import Made, Table, Translator, direct, integers, listed
from packwell.graph.ir import FLOAT32, INT64, Value


def _reduction(function: str) -> Callable[..., Value]:
    return listed("Reduce", "axes", function=function)


def _of_sum(before: Callable[[Value], Any], after: str = "") -> Callable[..., Made]:
    """A function of the sum of another. The sum of f16 terms is kept in f32."""

    def translate(t: Translator, x: Value, *axes: Value | None, **attributes: Any) -> Made:
        total = _reduction("add")(t, t.compute(before(x), working_dtype(x)), *axes, **attributes)
        if after and x.dtype.kind != "f":
            total = t.Cast(total, to=np.dtype(np.float64))
        return t.compute([after, total], x.dtype) if after else t.Cast(total, to=x.dtype)

    return translate


def _log_sum_exp(t: Translator, x: Value, *given: Value | None, **attributes: Any) -> Made:
    real = x if x.dtype.kind == "f" else t.Cast(x, to=np.dtype(np.float64))
    peak = _reduction("max")(t, real, *given, **attributes | {"keepdims": 1})
    shift = t.compute(["where", ["less", ["abs", peak], np.inf], peak, 0])
    powers = t.compute(["exp", ["sub", real, shift]], np.result_type(real.dtype, FLOAT32))
    total, shift = (_reduction("add")(t, each, *given, **attributes) for each in (powers, shift))
    return t.compute(["add", ["log", total], shift], x.dtype)


def _arg_extreme(function: str, t: Translator, x: Value, **attributes: int) -> Made:
    return t.several("ArgExtreme", [x], [INT64], function=function, **attributes)


def _hardmax(t: Translator, x: Value, *, axis: int | None = None) -> Made:
    is_older = t.opset < 13
    axis = (1 if is_older else -1) if axis is None else axis
    rows = t.Flatten(x, axis=axis) if is_older else t.moved(x, axis, -1)
    chosen = t.compute(["equal", t.ArgMax(rows, axis=-1), t.positions(rows, -1)], x.dtype)
    return t.Reshape(chosen, t.Shape(x), allowzero=1) if is_older else t.moved(chosen, -1, axis)


def _top_k(t: Translator, x: Value, count: Value | None = None, **attributes: Any) -> Made:
    count = count or integers([attributes.pop("k")])
    return t.several("TopK", [x, count], [x.dtype, INT64], **attributes)


def _indices(op: str) -> Callable[..., Made]:
    return lambda t, *inputs, **attributes: t.several(op, inputs, [INT64], **attributes)


TRANSLATIONS: Table = {
    "ArgMax": partial(_arg_extreme, "max"),
    "ArgMin": partial(_arg_extreme, "min"),
    "Compress": direct("Compress"),
    "CumProd": direct("Accumulate", function="mul"),
    "CumSum": direct("Accumulate", function="add"),
    "Hardmax": _hardmax,
    "LogCumSumExp": lambda t, x, axis=0: t.node(
        "Accumulate", x, Value.of(axis), function="log_add_exp"
    ),
    "NonMaxSuppression": _indices("NonMaxSuppression"),
    "NonZero": _indices("NonZero"),
    "ReduceL1": _of_sum(lambda x: ["abs", x]),
    "ReduceL2": _of_sum(lambda x: ["mul", x, x], "sqrt"),
    "ReduceLogSum": _of_sum(lambda x: ["cast", x], "log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _reduction("max"),
    "ReduceMean": _reduction("mean"),
    "ReduceMin": _reduction("min"),
    "ReduceProd": _reduction("mul"),
    "ReduceSum": _reduction("add"),
    "ReduceSumSquare": _of_sum(lambda x: ["mul", x, x]),
    "TopK": _top_k,
    "Unique": lambda t, x, **given: t.several("Unique", [x], [x.dtype, *[INT64] * 3], **given),
}
