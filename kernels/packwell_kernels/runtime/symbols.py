"""Symbolic sizes, with which a plan is made once and serves every shape.

Planning code is written as if for numbers. Given a `Symbol`, its arithmetic is recorded in a
`Trace`, which `interpreter` replays natively for each new shape. A symbol also has a hint: its
value at the shape being traced. Code that branches on a symbol, or takes it for an int, follows the
hint and records a guard. A shape that fails a guard is traced again.

So any code is correct, and code that uses `select`, `minimum` and `holds` is also general.
Annotations say `int` or `float` wherever a symbol may stand for one.
"""

# mypy: disable-error-code="no-any-return, operator, return-value"

import math
import operator
import random
import struct
from collections.abc import Callable, Hashable, Iterable
from enum import IntEnum
from typing import Any, Self, TypeVar

import numpy as np

Number = TypeVar("Number", bound=Any)

_PRIME = 2**127 - 1
_WORDS = range(-(2**63), 2**63)


class Op(IntEnum):
    """An instruction. A register holds an int64, or the bits of a float64."""

    INPUT = 0
    GUARD = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    MINIMUM = 6
    MAXIMUM = 7
    LESS = 8
    EQUAL = 9
    SELECT = 10
    FLOAT_ADD = 11
    FLOAT_SUBTRACT = 12
    FLOAT_MULTIPLY = 13
    FLOAT_DIVIDE = 14
    FLOAT_LESS = 15
    FLOAT_EQUAL = 16
    TO_FLOAT = 17
    TO_INTEGER = 18
    FLOOR = 19
    SQUARE_ROOT = 20
    ROUND_TO_F32 = 21
    F32_BITS = 22


def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    """As the hardware does it: with infinities and NaNs, where Python would raise."""

    def compute(*operands: float) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(np.float64, operands)).item()

    return compute


_MEANINGS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: lambda x, y: x // y if y else 0,
    Op.MINIMUM: min,
    Op.MAXIMUM: max,
    Op.LESS: lambda x, y: int(x < y),
    Op.EQUAL: lambda x, y: int(bits(x) == bits(y)),
    Op.SELECT: lambda condition, x, y: x if condition else y,
    Op.FLOAT_ADD: operator.add,
    Op.FLOAT_SUBTRACT: operator.sub,
    Op.FLOAT_MULTIPLY: operator.mul,
    Op.FLOAT_DIVIDE: _quietly(np.divide),
    Op.FLOAT_LESS: lambda x, y: int(x < y),
    Op.FLOAT_EQUAL: lambda x, y: int(x == y),
    Op.TO_FLOAT: float,
    Op.TO_INTEGER: lambda x: int(x) if abs(x) < 2.0**63 else _WORDS[0],
    Op.FLOOR: _quietly(np.floor),
    Op.SQUARE_ROOT: _quietly(np.sqrt),
    Op.ROUND_TO_F32: _quietly(np.float32),
    Op.F32_BITS: _quietly(lambda x: np.float32(x).view(np.int32)),
}
_POLYNOMIAL = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY)


def _binary(whole: Op | None, real: Op | None, *, swap: bool = False) -> Callable[..., Any]:
    def method(x: Any, y: Any) -> Any:
        if whole and type(x.hint) is int and type(y.hint if type(y) is Symbol else y) is int:
            return x.trace.apply(whole, (y, x) if swap else (x, y))  # By far the most common.
        if isinstance(y, np.ndarray):
            return np.array([method(x, each) for each in y.ravel().tolist()], object).reshape(
                y.shape
            )
        if not isinstance(y := y.item() if isinstance(y, np.generic) else y, Symbol | int | float):
            return NotImplemented
        x, y = (y, x) if swap else (x, y)
        if whole and not (_is_float(x) or _is_float(y)):
            return apply(whole, x, y)
        assert real, "floats have no floor division"
        return apply(real, to_float(x), to_float(y))

    return method


class Symbol:
    """A number that depends on the inputs of a trace.

    `fingerprint` is its value as a polynomial at a random point, so that sums and products which
    are equal, however they are written, become one symbol (Gulwani and Necula's value numbering).
    """

    __slots__ = ("fingerprint", "hint", "op", "operands", "trace", "varies")
    __array_ufunc__ = None  # An array then leaves the arithmetic to us.

    def __init__(
        self, trace: "Trace", hint: Any, op: Op, operands: tuple[Any, ...], fingerprint: int
    ) -> None:
        self.trace, self.hint, self.op, self.operands = trace, hint, op, operands
        self.fingerprint = fingerprint
        self.varies: bool = any(type(each) is Symbol and each.varies for each in operands)
        """Whether it depends on the index of a table's element."""

    __add__ = __radd__ = _binary(Op.ADD, Op.FLOAT_ADD)
    __mul__ = __rmul__ = _binary(Op.MULTIPLY, Op.FLOAT_MULTIPLY)
    __sub__ = _binary(Op.SUBTRACT, Op.FLOAT_SUBTRACT)
    __rsub__ = _binary(Op.SUBTRACT, Op.FLOAT_SUBTRACT, swap=True)
    __floordiv__ = _binary(Op.DIVIDE, None)
    __rfloordiv__ = _binary(Op.DIVIDE, None, swap=True)
    __truediv__ = _binary(None, Op.FLOAT_DIVIDE)
    __rtruediv__ = _binary(None, Op.FLOAT_DIVIDE, swap=True)
    __lt__ = _binary(Op.LESS, Op.FLOAT_LESS)
    __gt__ = _binary(Op.LESS, Op.FLOAT_LESS, swap=True)
    __eq__ = _binary(Op.EQUAL, Op.FLOAT_EQUAL)

    def __ne__(self, other: object) -> Any:
        return 1 - (self == other)

    def __le__(self, other: Any) -> Any:
        is_float = _is_float(self) or _is_float(other)  # With a NaN, not greater is not enough.
        return (self < other) + (self == other) if is_float else 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        is_float = _is_float(self) or _is_float(other)
        return (self > other) + (self == other) if is_float else 1 - (self < other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return select(self < 0, -self, self + 0)

    def __bool__(self) -> bool:
        self.trace.guard(self if self.hint and not _is_float(self) else self._is_as_hinted(0))
        return bool(self.hint)

    def __index__(self) -> int:
        return operator.index(specialized(self))

    def __float__(self) -> float:
        return float(specialized(self))

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return repr(self.hint)

    def __format__(self, form: str) -> str:
        return format(self.hint, form)

    def _is_as_hinted(self, value: int) -> Any:
        return self == value if self.hint == value else self != value


class Trace:
    """The symbols made from some inputs, and the guards on them, in the order of their making."""

    def __init__(self, hints: Iterable[Any] = ()) -> None:
        self.symbols: list[Symbol] = []
        self.varying: list[Symbol] = []  # Those that depend on `index` are kept apart.
        self._known: dict[object, Any] = {}
        self._random = random.Random()  # Not seeded: no file can then be made to collide.
        self.inputs = [self._new(hint, Op.INPUT, ()) for hint in hints]
        self.index = self._new(0, Op.INPUT, ())
        self.index.varies = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Break the cycles between a trace and its symbols, which would outlast it by far."""
        vars(self).clear()

    def guard(self, condition: Any) -> None:
        if type(condition) is Symbol and (key := (Op.GUARD, id(condition))) not in self._known:
            assert not condition.varies, "a table's elements cannot branch"
            self._known[key] = self._new(1, Op.GUARD, (condition,))

    def apply(self, op: Op, operands: tuple[Any, ...]) -> Any:
        key = (op, *map(identity, operands))
        if (made := self._known.get(key)) is None:
            made = self._known[key] = self._simplified(op, operands)
        return made

    def _simplified(self, op: Op, operands: tuple[Any, ...]) -> Any:
        value = _MEANINGS[op](*map(hint, operands))
        for number in (value, *operands):
            if type(number) is int and number not in _WORDS:
                return _MEANINGS[op](*map(specialized, operands))  # Python's integers are exact.
        if op in _POLYNOMIAL:
            mark = _MEANINGS[op](*map(_fingerprint, operands)) % _PRIME
            if mark != value % _PRIME and mark not in self._known:
                return self._new(value, op, operands, mark)
            return self._known.get(mark, value)
        if op is Op.DIVIDE and (divisor := hint(operands[1])) and not hint(operands[0]) % divisor:
            mark = _fingerprint(operands[0]) * pow(_fingerprint(operands[1]), -1, _PRIME) % _PRIME
            if mark == value % _PRIME or mark in self._known:
                return self._known.get(mark, value)
        if op in (Op.MINIMUM, Op.MAXIMUM, Op.LESS, Op.EQUAL) and operands[0] is operands[1]:
            return operands[0] if op in (Op.MINIMUM, Op.MAXIMUM) else value
        return self._new(value, op, operands)

    def _new(self, value: Any, op: Op, operands: tuple[Any, ...], mark: int = 0) -> Symbol:
        symbol = Symbol(self, value, op, operands, mark or self._random.getrandbits(126))
        (self.varying if symbol.varies else self.symbols).append(symbol)
        self._known[symbol.fingerprint] = symbol
        return symbol


def apply(op: Op, *operands: Any) -> Any:
    for operand in operands:
        if type(operand) is Symbol:
            return operand.trace.apply(op, operands)
    return _MEANINGS[op](*operands)


def hint(number: Any) -> Any:
    """The value at the traced shape, with no guard: for choices that are right either way."""
    return number.hint if type(number) is Symbol else number


def is_static(*numbers: Any) -> bool:
    return Symbol not in map(type, numbers)


def is_one(size: int) -> bool:
    """Whether it is 1 at every shape."""
    return is_static(size) and size == 1


def specialized(number: Any) -> Any:
    """The value at the traced shape, with a guard that it stays so."""
    if type(number) is Symbol:
        number.trace.guard(apply(Op.EQUAL, number, number.hint))
    return hint(number)


def holds(condition: Any) -> bool:
    """Whether a shortcut applies. The other way must always be right, so only a yes is guarded."""
    return bool(hint(condition)) and bool(condition)


def select(condition: Any, x: Number, y: Number) -> Number:
    """`x if condition else y`, for every shape. Like those below, it takes arrays too."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, x, y)
    if type(condition) is not Symbol:
        return x if condition else y
    if _is_float(x) or _is_float(y):
        x, y = to_float(x), to_float(y)
    if x is y or (is_static(x, y) and bits(x) == bits(y)):
        return x
    return apply(Op.SELECT, condition, x, y)


def minimum(x: Number, y: Number) -> Number:
    if _is_float(x) or _is_float(y) or isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        return select(y < x, y, x)
    return apply(Op.MINIMUM, x, y)


def maximum(x: Number, y: Number) -> Number:
    if _is_float(x) or _is_float(y) or isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        return select(y > x, y, x)
    return apply(Op.MAXIMUM, x, y)


def clip(x: Number, low: Number, high: Number) -> Number:
    return minimum(maximum(x, low), high)


def both(x: Any, y: Any) -> Any:
    """`and` of two truth values. If one is static, it folds."""
    return select(x, y, 0) if type(y) is Symbol or type(x) is not Symbol else select(y, x, 0)


def either(x: Any, y: Any) -> Any:
    return select(x, 1, y) if type(y) is Symbol or type(x) is not Symbol else select(y, 1, x)


def _unary(op: Op, on_arrays: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: on_arrays(x) if isinstance(x, np.ndarray) else apply(op, to_float(x))


floor = _unary(Op.FLOOR, np.floor)
square_root = _unary(Op.SQUARE_ROOT, np.sqrt)
to_integer = _unary(Op.TO_INTEGER, lambda x: x.astype(np.int64))
single = _unary(Op.ROUND_TO_F32, lambda x: x.astype(np.float32).astype(np.float64))
"""Round to f32. After one operation on f32 values, that is the result of f32 arithmetic."""


def ceil(x: Any) -> Any:
    return -floor(-x)


def to_float(x: Any) -> Any:
    return x if _is_float(x) or isinstance(x, np.ndarray) else apply(Op.TO_FLOAT, x)


def is_finite(x: Any) -> Any:
    return abs(x) < math.inf


def bits(number: float) -> int:
    """A number as a register holds it."""
    return struct.unpack("q", struct.pack("d", number))[0] if type(number) is float else int(number)


def _is_float(number: Any) -> bool:
    return type(number.hint if type(number) is Symbol else number) is float


def identity(number: Any) -> Hashable:
    """A key that is equal for numbers that are the same at every shape. It adds no guard."""
    kind = type(number)
    return number.fingerprint if kind is Symbol else number if kind is int else repr(number)


def _fingerprint(number: Any) -> Any:
    return number.fingerprint if type(number) is Symbol else number
