"""Defines the functions of formulas in NumPy, for constant folding and for the rare path."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packwell.graph.ir import FLOAT32, INT64
from packwell_kernels.datatypes import BFLOAT16
from packwell_kernels.elementwise import Formula


def exact_type(formula: Formula, operands: Sequence[np.dtype], result: np.dtype) -> np.dtype:
    """Return the type in which NumPy computes a formula, so that it holds each operand exactly."""
    if floats := [dtype for dtype in (*operands, result) if dtype.kind == "f"]:
        is_integer_power = formula[-1][0] == "pow" and result.kind != "f"
        return np.result_type(np.float64 if is_integer_power else FLOAT32, *floats)
    return np.dtype(np.uint64) if np.dtype(np.uint64) in operands else INT64


def divide(x: np.ndarray, y: Any) -> Any:
    """Return x / y. A quotient of integers is rounded towards zero."""
    if x.dtype.kind == "f":
        return x / y
    was_rounded_away = (x % y != 0) & ((x < 0) != (y < 0))
    return x // y + was_rounded_away


def _power(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y, dtype=np.float64).astype(x.dtype)
    return np.where(y < 0, (abs(x) == 1) * np.power(x, y & 1), np.power(x, np.maximum(y, 0)))


def _clamp(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
    """Clamp as the kernels do: a NaN passes through, and a bound that is NaN is no bound."""
    raised = np.where(low > x, low, x)
    return np.where(high < raised, high, raised)


def _shift_left(x: np.ndarray, count: np.ndarray, bits: np.ndarray) -> Any:
    return np.where((count >= 0) & (count < bits), x << count, 0)


def _shift_right(x: np.ndarray, count: np.ndarray, bits: np.ndarray) -> Any:
    return np.where((count >= 0) & (count < bits), x >> count, (x >> 63) * (x < 0))


def _erf(x: np.ndarray) -> Any:
    return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)


def _sigmoid(x: np.ndarray) -> Any:
    return 1 / (1 + np.exp(-x))


def _hard_sigmoid(x: np.ndarray, slope: Any, offset: Any) -> Any:
    return np.clip(x * slope + offset, 0, 1)


EXACT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "clamp": _clamp,
    "affine": lambda x, factor, addend: x * factor + addend,
    "pow": _power,
    "pow_half": lambda x: np.where(x == -np.inf, np.inf, np.sqrt(x) + 0),
    "sqrt": np.sqrt,
    "round": np.rint,
    "round_to_bf16": lambda x: x.astype(BFLOAT16.numpy).astype(FLOAT32),
    "floor": np.floor,
    "ceil": np.ceil,
    "equal": np.equal,
    "less": np.less,
    "where": np.where,
    "fmod": np.fmod,
    "mod": np.mod,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
"""These functions give the same bits on every CPU, so constant folding may use them."""

_NUMPY_NAMES = """exp expm1 log log1p sin cos tan sinh cosh tanh
    acos asin atan acosh asinh atanh"""

ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **EXACT_FUNCTIONS,
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "erf": _erf,
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
}
