"""Translates arithmetic, comparisons, logic and activations, each into a formula."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.activations import elu
from packwell.formats.onnx.translations.precision import widened_sum, working_dtype
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import BOOL, FLOAT32, Value
from packwell_kernels.datatypes import BFLOAT16


def _function(name: str, dtype: np.dtype | None = None) -> Callable[..., Outputs]:
    """Return a translation that applies one of the formulas' functions to all the inputs."""
    return lambda t, *operands: t.compute([name, *operands], dtype)


def _variadic(name: str) -> Callable[..., Outputs]:
    """Return a translation that folds any number of inputs with a function of two."""
    return lambda t, *operands: reduce(lambda x, y: t.compute([name, x, y]), operands)


def _sum(t: Translator, *terms: Value) -> Outputs:
    *earlier, last = terms
    return t.compute(["add", widened_sum(t, *earlier), last], last.dtype) if earlier else last


def _mean(t: Translator, *terms: Value) -> Outputs:
    return t.compute(["div", widened_sum(t, *terms), len(terms)], terms[0].dtype)


def _clip(
    t: Translator, x: Value, low: Value | None = None, high: Value | None = None, **bounds: float
) -> Outputs:
    """Translate Clip, whose bounds were the attributes `min` and `max` before opset 11."""
    is_float = x.dtype.kind == "f"
    least, most = (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    dtype = working_dtype(x)
    low = low or Value.of(bounds.get("min", least), dtype)
    high = high or Value.of(bounds.get("max", most), dtype)
    return t.compute(["clamp", x, low, high])


def _power(t: Translator, x: Value, y: Value) -> Outputs:
    """Translate Pow. The commonest constant exponents become a root or products."""
    special_cases: dict[float, list[Any]] = {
        0.5: ["pow_half", x],
        2: ["mul", x, x],
        3: ["mul", ["mul", x, x], x],
    }
    exponent = y.data if y.rank == 0 and x.dtype.kind == "f" else None
    if exponent is not None and exponent.item() in special_cases:
        return t.compute(special_cases[exponent.item()])
    return t.compute(["pow", x, y])


def _modulo(t: Translator, x: Value, y: Value, *, fmod: int = 0) -> Outputs:
    """Translate Mod. The result has the sign of `x` with `fmod`, and otherwise that of `y`."""
    if x.dtype.kind == "f":
        return t.compute(["fmod" if fmod else "mod", x, y])
    remainder = ["where", y, ["sub", x, ["mul", ["div", x, y], y]], 0]  # It has the sign of x.
    signs_differ = ["where", ["less", y, 0], ["less", 0, remainder], ["less", remainder, 0]]
    return t.compute(
        remainder if fmod else ["where", signs_differ, ["add", remainder, y], remainder], x.dtype
    )


def _is_infinite(
    t: Translator, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Outputs:
    low = -np.inf if detect_negative else np.nan  # Nothing equals a NaN.
    high = np.inf if detect_positive else np.nan
    return t.compute(["max", ["equal", x, low], ["equal", x, high]], BOOL)


def _less_or_equal(t: Translator, x: Value, y: Value) -> Outputs:
    return t.compute(["max", ["less", x, y], ["equal", x, y]], BOOL)


def _cast(t: Translator, x: Value, to: np.dtype) -> Outputs:
    if to == BFLOAT16.numpy:  # Its values are computed in f32.
        return t.compute(["round_to_bf16", t.Cast(x, to=FLOAT32)])
    return x if to == x.dtype else t.compute(["cast", x], to)


def _bit_cast(t: Translator, x: Value, to: np.dtype) -> Outputs:
    if to.itemsize != x.dtype.itemsize:
        raise InvalidParameter(f"{x.dtype} and {to} must have the same width")
    if to == BOOL:  # Any byte but 0 must become 1.
        return t.compute(["cast", t.node("BitCast", x, dtype="uint8")], to)
    return t.node("BitCast", x, dtype=to.name)


def _gelu(t: Translator, x: Value, *, approximate: str = "none") -> Outputs:
    return t.compute(["gelu_tanh" if approximate == "tanh" else "gelu", x])


# The formulas have a function for each of these, with the same name in lower case.
_SAME_NAMES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log
    Log1p Mul Neg PRelu Relu Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh"""

TRANSLATIONS: Translations = {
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
    "Gelu": _gelu,
    "Greater": lambda t, x, y: t.compute(["less", y, x], BOOL),
    "GreaterOrEqual": lambda t, x, y: _less_or_equal(t, y, x),
    "HardSigmoid": lambda t, x, alpha=0.2, beta=0.5: t.compute(["hard_sigmoid", x, alpha, beta]),
    "HardSwish": _function("hard_swish"),
    "IsInf": _is_infinite,
    "IsNaN": lambda t, x: t.compute(["equal", ["equal", x, x], 0], BOOL),
    "LeakyRelu": lambda t, x, alpha=0.01: t.compute(["prelu", x, alpha]),
    "Less": _function("less", BOOL),
    "LessOrEqual": _less_or_equal,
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
