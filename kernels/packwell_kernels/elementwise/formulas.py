"""Formulas, which the map kernel and the constant folder evaluate, and their vector functions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.math_functions import (
    FUNCTIONS,
    clamp,
    exp,
    polynomial,
    square_root,
    tanh,
)
from packwell_kernels.codegen.types import F32, F64, I32, I64, U8, Type
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import BFLOAT16, NARROW_FLOATS
from packwell_kernels.elementwise.trigonometry import sine

Formula: TypeAlias = Sequence[Sequence[Any]]
"""Terms, each a function's name and its arguments. The last term is the result.

An argument is a position in the list of the operands followed by the terms.
"""

T = TypeVar("T")

_SMALLEST_NORMAL = 2.0**-126


def evaluate(
    formula: Formula, operands: Iterable[T], functions: Mapping[str, Callable[..., T]]
) -> T:
    values = list(operands)
    for name, *arguments in formula:
        values.append(functions[name](*(values[position] for position in arguments)))
    return values[-1]


def split_operands(
    operands: Sequence[T | float],
) -> tuple[list[T], list[float], tuple[np.dtype[Any] | None, ...]]:
    """The tensors, the numbers, and for a kernel's specification each one's type or None."""
    tensors: list[Any] = [o for o in operands if not isinstance(o, int | float)]
    numbers = [o for o in operands if isinstance(o, int | float)]
    return tensors, numbers, tuple(getattr(o, "dtype", None) for o in operands)


def in_order(dtypes: Sequence[object], tensors: Iterable[T], numbers: Iterable[T]) -> list[T]:
    """Undo `split_operands`."""
    tensors, numbers = iter(tensors), iter(numbers)
    return [next(numbers if dtype is None else tensors) for dtype in dtypes]


def computed_type(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The type that a formula is computed in: f32 if any tensor holds floats, or else int64."""
    has_floats = any(dtype.kind == "f" or dtype in NARROW_FLOATS for dtype in dtypes)
    return np.dtype(np.float32 if has_floats else np.int64)


def as_bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The unsigned type of the same width, so that one kernel moves every type of that width."""
    return np.dtype(f"u{dtype.itemsize}")


def stored_type(dtype: np.dtype[Any]) -> Type:
    if dtype in NARROW_FLOATS:
        return NARROW_FLOATS[dtype].stored
    return U8 if dtype.kind == "b" else Type(dtype.kind, 8 * dtype.itemsize)


def operand_pointers(code: FunctionBuilder, dtypes: Sequence[np.dtype[Any]]) -> list[Pointer]:
    return [code.operand(n, stored_type(dtype)) for n, dtype in enumerate(dtypes)]


def widen(stored: Value, dtype: np.dtype[Any], computed: Type) -> Value:
    if dtype in NARROW_FLOATS:
        return NARROW_FLOATS[dtype].widen(stored)
    if computed == F32 and dtype.itemsize < 4:
        stored = stored.to(I32)  # the width that has a vector conversion everywhere
    return stored.to(computed)


def narrow(computed: Value, dtype: np.dtype[Any]) -> Value:
    if dtype in NARROW_FLOATS:
        return NARROW_FLOATS[dtype].narrow(computed)
    if dtype.kind == "b":
        return computed.differs(0).to(U8)
    if computed.type.kind == "f" and dtype.itemsize < 4:
        computed = computed.to(I32)
    return computed.to(stored_type(dtype))


def _divide(x: Value, y: Value) -> Value:
    if x.type.kind == "f":
        return x / y
    # The CPU traps on a divisor of 0, and on -1 with the lowest integer.
    traps = y.equals(0) | y.equals(-1)
    return traps.select(x * y, x // traps.select(1, y))


def _round(x: Value) -> Value:
    """Round to nearest even, without the instruction that SSE2 lacks."""
    whole = 2.0**23  # from here on, every f32 is a whole number
    rounded = (abs(x) + whole) - whole
    return (abs(x) < whole).select((x < 0).select(-rounded, rounded), x)


def _floor(x: Value) -> Value:
    nearest = _round(x)
    return (nearest > x).select(nearest - 1, nearest)


def _log(x: Value) -> Value:
    # x = 2**power * m with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m-1) / (m+1)).
    power = (x.view(I32) - 0x3F3504F3) >> 23
    mantissa = (x.view(I32) - (power << 23)).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / degree for degree in range(1, 11, 2)])
    finite = power.to(F32).multiply_add(math.log(2), ratio * series)
    near_zero = (x < 0).select(math.nan, x.like(-math.inf))
    return (x < _SMALLEST_NORMAL).select(near_zero, (x < math.inf).select(finite, x))


def _power(x: Value, y: Value) -> Value:
    """C's pow, computed in f64 so that a result that f32 can hold, such as 7**1, is exact."""
    magnitude = _exp_f64(y.to(F64) * _log_f64(abs(x).to(F64))).to(F32)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & ~y.is_nan())
    magnitude = is_one.select(1, magnitude)
    whole, even = _round(y).equals(y), _round(y * 0.5).equals(y * 0.5)
    signed = (whole & ~even & (x.view(I32) < 0)).select(-magnitude, magnitude)
    return (~whole & (x < 0) & (x > -math.inf)).select(math.nan, signed)


def _log_f64(x: Value) -> Value:
    """As `_log`, for a value of f32 that is not negative."""
    power = (x.view(I64) - 0x3FE6A09E667F3BCD) >> 52
    mantissa = (x.view(I64) - (power << 52)).view(F64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / degree for degree in range(1, 19, 2)])
    finite = power.to(I32).to(F64).multiply_add(math.log(2), ratio * series)
    return x.equals(0).select(-math.inf, (x < math.inf).select(finite, x))


def _exp_f64(x: Value) -> Value:
    """Within 1e-13, over the range of f32."""
    x, rounder = clamp(x, -110, 90), 1.5 * 2.0**52
    rounded = x.multiply_add(1 / math.log(2), rounder)
    rest = (rounded - rounder).multiply_add(-math.log(2), x)
    taylor = polynomial(rest, [1 / math.factorial(degree) for degree in range(12)])
    return taylor * ((rounded.view(I64) + 1023) << 52).view(F64)


def _log_one_plus(x: Value) -> Value:
    series = x * x.multiply_add(-0.5, 1)  # where adding 1 would round most of x away
    return (abs(x) < 2.0**-8).select(series, _log(x + 1))


def _or_nan(chosen: Value, y: Value) -> Value:
    return y.is_nan().select(y, chosen) if y.type.kind == "f" else chosen


def _truth(condition: Value, like: Value) -> Value:
    return condition.select(like.like(1), 0)


VECTOR_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **FUNCTIONS,
    "cast": lambda x: x,
    "neg": lambda x: -x,
    "abs": abs,
    "sub": lambda x, y: x - y,
    "div": _divide,
    "min": lambda x, y: _or_nan(x.minimum(y), y),
    "max": lambda x, y: _or_nan(x.maximum(y), y),
    "pow": _power,
    "sqrt": square_root,
    "pow_half": lambda x: x.equals(-math.inf).select(math.inf, square_root(x) + 0),
    "log": _log,
    "log1p": _log_one_plus,
    "softplus": lambda x: x.maximum(0) + _log_one_plus(exp(-abs(x))),
    "sin": sine,
    "cos": lambda x: sine(x, 0.5),
    "expm1": lambda x: (abs(x) < 1).select(tanh(x / 2) * (exp(x) + 1), exp(x) - 1),
    "round": _round,
    "round_to_bf16": lambda x: BFLOAT16.widen(BFLOAT16.narrow(x)),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "equal": lambda x, y: _truth(x.equals(y), x),
    "less": lambda x, y: _truth(x < y, x),
    "where": lambda condition, x, y: condition.differs(0).select(x, y),
}
