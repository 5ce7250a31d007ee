"""A tensor's elements as JSON: flat or nested lists in, a flat list out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from operator import mul
from typing import Any

import numpy as np
import orjson

from packwell.errors import InvalidParameter
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief, dumps

_NON_FINITE = frozenset({"NaN", "Infinity", "-Infinity"})
# Elements handled in one go. It bounds the Python floats alive, and how long the GIL is held.
_BLOCK, _READ_BLOCK = 1 << 15, 1 << 20


def from_json(data: object, shape: Sequence[int], dtype: np.dtype, place: str) -> np.ndarray:
    if isinstance(data, np.ndarray):
        _check_nesting(data.shape, data.size, shape, place)
        with np.errstate(over="ignore"):
            array = data.astype(dtype, copy=False)
        if (np.isfinite(array) if dtype.kind == "f" else array == data).all():
            return array.reshape(shape)
        data = data.tolist()  # The long way names the value.
    values, kinds = _flatten(data if isinstance(data, list) else [data], shape, place)
    convert = _floats if dtype.kind == "f" else _integers
    parts = [convert(block, kinds, dtype, place) for block in _blocks(values)]
    return (np.concatenate(parts) if parts[1:] else parts[0]).reshape(shape)


def to_json(array: np.ndarray) -> Iterator[bytes | memoryview]:
    """The pieces of a JSON list of the array's elements, in row-major order."""
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, _BLOCK):
        yield b"," if start else b""
        yield memoryview(_text(flat[start : start + _BLOCK]))[1:-1]
    yield b"]"


def _text(block: np.ndarray) -> bytes:
    kind = block.dtype.kind
    if kind == "O" or (kind == "f" and not np.isfinite(block).all()):
        return dumps(block.tolist())
    # As doubles, so that a reader gets the exact value whatever type it parses into.
    native = np.float64 if kind == "f" else block.dtype.newbyteorder("=")
    return orjson.dumps(np.ascontiguousarray(block, native), option=orjson.OPT_SERIALIZE_NUMPY)


def _blocks(values: list[Any]) -> Iterable[list[Any]]:
    if len(values) <= _READ_BLOCK:
        return [values]
    return (values[start : start + _READ_BLOCK] for start in range(0, len(values), _READ_BLOCK))


def _flatten(values: list[Any], shape: Sequence[int], place: str) -> tuple[list[Any], set[type]]:
    nesting = [len(values)]
    while list in (kinds := {kind for each in _blocks(values) for kind in set(map(type, each))}):
        inner: list[Any] = []
        for block in _blocks(values):
            if len(kinds) > 1 or set(map(len, block)) != {len(values[0])}:
                raise InvalidParameter(
                    f"{place}: data is ragged at depth {len(nesting)}; "
                    "nested lists must be of one size"
                )
            inner += chain.from_iterable(block)
        nesting.append(len(values[0]))
        values = inner
    _check_nesting(nesting, len(values), shape, place)
    return values, kinds


def _check_nesting(nesting: Sequence[int], count: int, shape: Sequence[int], place: str) -> None:
    if count != math.prod(shape):
        raise InvalidParameter(
            f"{place}: data has {count} values; shape {list(shape)} needs {math.prod(shape)}"
        )
    # Lists may merge neighbouring axes. Any other nesting is most likely a transposed tensor.
    if count and not set(accumulate(nesting, mul)) <= {1, *accumulate(shape, mul)}:
        raise InvalidParameter(
            f"{place}: data is nested as {list(nesting)}, which contradicts shape {list(shape)}"
        )


def _floats(values: list[Any], kinds: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    if not kinds <= {int, float}:
        for value in values:
            if type(value) not in (int, float) and (
                type(value) is not str or value not in _NON_FINITE
            ):
                raise InvalidParameter(
                    f"{place}: data holds {brief(value)}; {datatype_of(dtype)} takes numbers, "
                    '"NaN", "Infinity" and "-Infinity"'
                )
    with suppress(OverflowError), np.errstate(over="ignore"):
        array = np.fromiter(values, np.float64, len(values)).astype(dtype, copy=False)
        if all(type(values[at]) is str for at in np.isinf(array).nonzero()[0].tolist()):
            return array
    value = max((value for value in values if type(value) is not str and value == value), key=abs)
    shown = "a number past 1e308" if value in (math.inf, -math.inf) else brief(value)
    raise InvalidParameter(
        f"{place}: data holds {shown}; {datatype_of(dtype)} ends at {np.finfo(dtype).max:g}"
    )


def _integers(values: list[Any], kinds: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    if dtype.kind == "b":
        low, high, exact, rule = 0, 1, {int, bool}, "true and false"
    else:
        low, high, exact = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), {int}
        rule = f"whole numbers from {low} to {high}"
    if not kinds <= exact or (values and not low <= min(values) <= max(values) <= high):
        for value in values:
            # Some languages have one number type, and write 1 as 1.0.
            whole = type(value) in exact or (type(value) is float and value.is_integer())
            if not whole or not low <= value <= high:
                raise InvalidParameter(
                    f"{place}: data holds {brief(value)}; {datatype_of(dtype)} takes {rule}"
                )
    return np.array(values, dtype)
