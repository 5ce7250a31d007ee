"""Reads operators' parameters as Python, JSON or a query gives them, and refuses wrong ones."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from packwell.errors import Error, InvalidParameter, UnsupportedParameter
from packwell_kernels.datatypes import DATATYPES, DataType
from packwell_kernels.geometry import Pair

Parsed = TypeVar("Parsed")

IntOrPair: TypeAlias = int | Pair
Sides: TypeAlias = tuple[int, int, int, int]  # top, right, bottom, left
Padding: TypeAlias = Sides | Literal["same"]

SIDE_LIMIT = 1 << 24


class Parameters:
    """Parses arguments by name, and collects the results in `accepted`. None counts as absent.

    A parser, `read`, takes a parameter's name and its value, and raises if the value is invalid.
    """

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._unread = dict(arguments)
        self._known: list[str] = []
        self.accepted: dict[str, Any] = {}

    def require(self, name: str, read: Callable[[str, Any], Parsed], default: Any = None) -> Parsed:
        """Parse a parameter or else its default, and raise if there is neither."""
        value = self.optional(name, read, default)
        if value is None:
            raise InvalidParameter(f"{name} is missing: it is required")
        return value

    def optional(
        self, name: str, read: Callable[[str, Any], Parsed], default: Any = None
    ) -> Parsed | None:
        """Parse a parameter or else its default, and return None if there is neither."""
        self._known.append(name)
        argument = self._unread.pop(name, None)
        if argument is None and default is None:
            return None
        value = self.accepted[name] = read(name, default if argument is None else argument)
        return value

    def refuse_unknown(self) -> None:
        """Raise if an argument remains that nothing has asked for."""
        if self._unread:
            name = reprlib.repr(next(iter(self._unread)))
            known = ", ".join(self._known) or "none"
            raise InvalidParameter(f"parameter {name} is unknown here: it takes {known}")


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Prefix the message of any packwell error raised in the block with `place`."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise


def invalid_value(name: str, value: object, rule: str) -> InvalidParameter:
    """Make the error that gives a parameter's name, its value and the rule that it breaks."""
    return InvalidParameter(f"{name} is {reprlib.repr(value)}: it must be {rule}")


def number(name: str, value: object) -> float:
    """Parse a number, which may be text and may be infinite, but is not NaN or a bool."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Real | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if not math.isnan(parsed := float(value)):
                return parsed
    raise invalid_value(name, value, "a number")


def whole_number(name: str, value: object, lowest: float, highest: float = math.inf) -> int:
    """Parse a whole number from `lowest` to `highest`."""
    if type(value) is int and lowest <= value <= min(highest, 2**53):
        return value  # This is the fast path, which each new shape takes several times.
    parsed = number(name, value)
    if not parsed.is_integer() or not lowest <= parsed <= highest:
        limits = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise invalid_value(name, value, f"a whole number {limits}")
    return int(parsed)


def axis_length(name: str, value: object, lowest: int = 1) -> int:
    """Parse a length along one axis, which must be below 2^24."""
    length = whole_number(name, value, lowest)
    if length >= SIDE_LIMIT:
        raise UnsupportedParameter(f"{name} is {reprlib.repr(value)}: it must be below 2^24")
    return length


def items(value: object) -> list[object]:
    """Split a sequence, or text such as "a,b", into its members. Anything else is one member."""
    if isinstance(value, str):
        return list(value.split(","))
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    return [value]


def _sides(name: str, value: object, count: int, lowest: int, form: str) -> list[int]:
    """Parse `count` lengths, or one that stands for all. `form` describes them in the error."""
    members = items(value)
    if len(members) not in (1, count):
        raise invalid_value(name, value, form)
    return [axis_length(name, member, lowest) for member in members] * (count // len(members))


def pair(name: str, value: object, lowest: int = 1) -> Pair:
    """Parse a height and a width, or one number for both."""
    height, width = _sides(name, value, 2, lowest, "an integer or (height, width)")
    return height, width


def padding(name: str, value: object) -> Padding:
    """Parse the padding on four sides, one number for all four, or the word "same"."""
    form = 'an integer, (top, right, bottom, left) or "same"'
    if isinstance(value, str) and value.isalpha():
        if value.lower() != "same":
            raise invalid_value(name, value, form)
        return "same"
    top, right, bottom, left = _sides(name, value, 4, 0, form)
    return top, right, bottom, left


def flag(name: str, value: object) -> bool:
    """Parse a truth value, which may be 0 or 1."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise invalid_value(name, value, "true or false")
    return bool(value)


def one_of(choices: Collection[str]) -> Callable[[str, object], str]:
    """Return a parser that takes only these texts."""

    def read(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise invalid_value(name, value, f"one of {', '.join(choices)}")
        return value

    return read


def read_dtype(parameters: Parameters) -> DataType:
    """Read the `dtype` parameter, which is f32 by default."""
    return DATATYPES[parameters.require("dtype", one_of(DATATYPES), "f32")]


def stored_integer(dtype: DataType) -> Callable[[str, object], int]:
    """Return a parser that takes the whole numbers that this type can hold."""
    return lambda name, value: whole_number(name, value, *dtype.limits)


def read_bounds(parameters: Parameters, dtype: DataType) -> tuple[float, float]:
    """Read `output_min` and `output_max`, and limit them to the range of the type."""

    def bound(name: str, value: object) -> float:
        parsed = number(name, value)
        if dtype.quantized and math.isfinite(parsed):
            return stored_integer(dtype)(name, value)
        return parsed

    low = parameters.optional("output_min", bound)
    high = parameters.optional("output_max", bound)
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    if low >= high:
        raise InvalidParameter(f"output_min is {low}: it must be below output_max, which is {high}")
    return max(low, dtype.limits[0]), min(high, dtype.limits[1])
