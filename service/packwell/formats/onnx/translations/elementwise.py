"""Arithmetic, comparisons, logic and activations: each is a formula."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.activations import elu
from packwell.formats.onnx.translations.precision import widened_sum, working_dtype
from packwell.formats.onnx.translator import Made, Table, Translator
from packwell.graph.ir import BOOL, Value


def _function(name: str, dtype: np.dtype | None = None) -> Callable[..., Made]:
    return lambda t, *operands: t.compute([name, *operands], dtype)


def _variadic(name: str) -> Callable[..., Made]:
    return lambda t, *operands: reduce(lambda x, y: t.compute([name, x, y]), operands)


def _sum(t: Translator, *terms: Value) -> Made:
    *most, last = terms
    return t.compute(["add", widened_sum(t, *most), last], last.dtype) if most else last


def _mean(t: Translator, *terms: Value) -> Made:
    return t.compute(["div", widened_sum(t, *terms), len(terms)], terms[0].dtype)


def _clip(
    t: Translator, x: Value, low: Value | None = None, high: Value | None = None, **older: float
) -> Made:
    whole = x.dtype.kind != "f"
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if whole else (-np.inf, np.inf)
    dtype = working_dtype(x)
    low = low or Value.of(older.get("min", least), dtype)
    return t.compute(["clamp", x, low, high or Value.of(older.get("max", most), dtype)])


def _power(t: Translator, x: Value, y: Value) -> Made:
    exact: dict[float, list[Any]] = {
        0.5: ["pow_half", x],
        2: ["mul", x, x],
        3: ["mul", ["mul", x, x], x],
    }
    exponent = y.data if y.rank == 0 and x.dtype.kind == "f" else None
    if exponent is not None and exponent.item() in exact:
        return t.compute(exact[exponent.item()])
    return t.compute(["pow", x, y])


def _modulo(t: Translator, x: Value, y: Value, *, fmod: int = 0) -> Made:
    if x.dtype.kind == "f":
        return t.compute(["fmod" if fmod else "mod", x, y])
    rest = ["where", y, ["sub", x, ["mul", ["div", x, y], y]], 0]  # It has the sign of x.
    opposed = ["where", ["less", y, 0], ["less", 0, rest], ["less", rest, 0]]
    return t.compute(rest if fmod else ["where", opposed, ["add", rest, y], rest], x.dtype)


def _is_infinite(
    t: Translator, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Made:
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return t.compute(["max", ["equal", x, low], ["equal", x, high]], BOOL)


def _at_most(t: Translator, x: Value, y: Value) -> Made:
    return t.compute(["max", ["less", x, y], ["equal", x, y]], BOOL)


def _cast(t: Translator, x: Value, to: np.dtype) -> Made:
    return x if to == x.dtype else t.compute(["cast", x], to)


def _bit_cast(t: Translator, x: Value, to: np.dtype) -> Made:
    if to.itemsize != x.dtype.itemsize:
        raise InvalidParameter(f"{x.dtype} and {to} must have the same width")
    return (
        t.compute(["cast", t.node("BitCast", x, dtype="uint8")], to)
        if to == BOOL
        else t.node("BitCast", x, dtype=to.name)
    )


_SAME_NAMES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log
    Log1p Mul Neg PRelu Relu Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh"""

TRANSLATIONS: Table = {
    **{op: _function(op.lower()) for op in _SAME_NAMES.split()},
    **{f"Bitwise{op}": _function(f"bitwise_{op.lower()}") for op in ("And", "Not", "Or", "Xor")},
    "And": _function("min"),
    "BitCast": _bit_cast,
    "BitShift": lambda t, x, y, direction: t.compute(
        [f"shift_{direction.lower()}", x, y, 8 * x.dtype.itemsize]
    ),
    "Cast": _cast,
    "CastLike": lambda t, x, like: _cast(t, x, like.dtype),
    "Clip": _clip,
    "Elu": lambda t, x, **alpha: t.compute(elu(x, **alpha)),
    "Equal": _function("equal", BOOL),
    "Gelu": lambda t, x, approximate="": t.compute(["gelu" + "_tanh" * (approximate == "tanh"), x]),
    "Greater": lambda t, x, y: t.compute(["less", y, x], BOOL),
    "GreaterOrEqual": lambda t, x, y: _at_most(t, y, x),
    "HardSigmoid": lambda t, x, alpha=0.2, beta=0.5: t.compute(["hard_sigmoid", x, alpha, beta]),
    "HardSwish": _function("hard_swish"),
    "IsInf": _is_infinite,
    "IsNaN": lambda t, x: t.compute(["equal", ["equal", x, x], 0], BOOL),
    "LeakyRelu": lambda t, x, alpha=0.01: t.compute(["prelu", x, alpha]),
    "Less": _function("less", BOOL),
    "LessOrEqual": _at_most,
    "Max": _variadic("max"),
    "Mean": _mean,
    "Min": _variadic("min"),
    "Mish": lambda t, x: t.compute(["mul", x, ["tanh", ["softplus", x]]]),
    "Mod": _modulo,
    "Not": lambda t, x: t.compute(["equal", x, 0]),
    "Or": _function("max"),
    "Pow": _power,
    "Reciprocal": lambda t, x: t.compute(["div", 1, x]),
    "Sign": lambda t, x: t.compute(["where", ["less", 0, x], 1, ["where", ["less", x, 0], -1, x]]),
    "Sum": _sum,
    "Where": lambda t, condition, x, y: t.compute(["where", condition, x, y], x.dtype),
    "Xor": lambda t, x, y: t.compute(["equal", ["equal", x, y], 0]),
}
