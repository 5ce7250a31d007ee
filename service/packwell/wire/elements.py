"""Reads a tensor's elements from flat or nested JSON lists, and writes them as a flat list.

simdjson reads blocks of numbers and orjson writes them, with no Python object for an element. That
is 2 to 6 times as fast as pydantic (`python -m benchmarks json`), which takes all other values.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from operator import mul
from typing import Any

import numpy as np
import orjson
import simdjson

from packwell.errors import InvalidParameter
from packwell.wire.datatypes import BFLOAT16, datatype_of, holds_floats
from packwell.wire.documents import Reserve, brief, dumps, parse
from packwell.wire.json_arrays import ArrayText

_NON_FINITE = frozenset({"NaN", "Infinity", "-Infinity"})
# Writing this many at a time bounds the temporary memory, and how long the GIL is held.
_BLOCK_ELEMENTS = 1 << 15


def from_json(
    data: object, shape: Sequence[int], dtype: np.dtype, place: str, reserve: Reserve
) -> np.ndarray:
    """Return the tensor for `data`, which is parsed JSON or an `ArrayText`.

    A value that does not fit `dtype` is refused, never cast. `place` names the tensor in a refusal.
    """
    if isinstance(data, ArrayText):
        if math.prod(shape):
            return _from_text(data, shape, dtype, place, reserve)
        data = parse(data.whole(), reserve)
    values, types = flattened(data if isinstance(data, list) else [data], shape, place)
    return _to_array(values, types, dtype, place).reshape(shape)


def to_json(array: np.ndarray) -> Iterator[bytes | memoryview]:
    """Yield the pieces of a JSON list of the array's elements, in row-major order."""
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, _BLOCK_ELEMENTS):
        if start:
            yield b","
        yield memoryview(_format_block(flat[start : start + _BLOCK_ELEMENTS]))[1:-1]
    yield b"]"


def _format_block(block: np.ndarray) -> bytes:
    """Return a block as a JSON list. orjson would write a NaN or an infinity as null."""
    kind = "f" if holds_floats(block.dtype) else block.dtype.kind
    if kind == "O" or (kind == "f" and not np.isfinite(block).all()):
        return dumps(block.tolist())
    # Floats go as doubles, so that a reader gets the exact value whatever type it parses into.
    native = np.float64 if kind == "f" else block.dtype.newbyteorder("=")
    return orjson.dumps(np.ascontiguousarray(block, native), option=orjson.OPT_SERIALIZE_NUMPY)


def _from_text(
    text: ArrayText, shape: Sequence[int], dtype: np.dtype, place: str, reserve: Reserve
) -> np.ndarray:
    """Parse an array's text into a tensor, a block at a time."""
    size = math.prod(shape)
    parser = simdjson.Parser()
    if text.is_one_flat_block:  # Most arrays are, and need no scan and no copy.
        values = _parse_numbers(parser, text.whole(), dtype)
        if values is not None and len(values) == size:
            reserve(values.nbytes)
            return values.reshape(shape)
    nesting, blocks = text.split(reserve)
    if nesting is None:
        raise _ragged(place)
    _check_nesting(nesting, math.prod(nesting), shape, place)
    reserve(size * dtype.itemsize)
    array = np.empty(size, dtype)
    filled = 0
    for block in blocks:
        values = _parse_numbers(parser, block, dtype)
        if values is None:
            leaves = _leaves(parse(block), len(nesting), place)
            values = _to_array(leaves, set(map(type, leaves)), dtype, place)
        array[filled : filled + len(values)] = values
        filled += len(values)
    _check_nesting(nesting, filled, shape, place)  # An empty list has left a gap.
    return array.reshape(shape)


def _parse_numbers(parser: simdjson.Parser, block: bytes, dtype: np.dtype) -> np.ndarray | None:
    """Return a block's elements, or None unless all are plain numbers that fit `dtype`."""
    type_code, wide_type = ("d", np.float64) if holds_floats(dtype) else ("i", np.int64)
    try:
        parsed: Any = parser.parse(block)
        wide = np.frombuffer(parsed.as_buffer(of_type=type_code), wide_type)
        if dtype.kind == "f":
            with np.errstate(over="raise"):
                return wide.astype(dtype, copy=False)
        if dtype == BFLOAT16:  # Its conversion does not report an overflow.
            with np.errstate(over="ignore"):
                return values if np.isfinite(values := wide.astype(dtype)).all() else None
    except (FloatingPointError, RuntimeError, TypeError, ValueError):
        return None
    values = wide.astype(dtype, copy=False)
    return values if values is wide or (values == wide).all() else None


def _leaves(values: list[Any], depth: int, place: str) -> list[Any]:
    """Flatten a block, whose first and last lists may be parts of longer ones."""
    for _ in range(depth - 1):
        if set(map(type, values)) - {list}:
            raise _ragged(place)
        values = list(chain.from_iterable(values))
    return values


def flattened(values: list[Any], shape: Sequence[int], place: str) -> tuple[list[Any], set[type]]:
    """Return the elements of lists that are nested as `shape` allows, and their types."""
    nesting = [len(values)]
    while list in (types := set(map(type, values))):
        if len(types) > 1 or len(set(map(len, values))) > 1:
            raise _ragged(place)
        nesting.append(len(values[0]))
        values = list(chain.from_iterable(values))
    _check_nesting(nesting, len(values), shape, place)
    return values, types


def _ragged(place: str) -> InvalidParameter:
    return InvalidParameter(f"{place}: data is ragged; nested lists must be of one size")


def _to_array(values: list[Any], types: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    if holds_floats(dtype):
        return _to_floats(values, types, dtype, place)
    return _to_integers(values, types, dtype, place)


def _check_nesting(nesting: Sequence[int], count: int, shape: Sequence[int], place: str) -> None:
    """Raise unless `count` values, in lists of the lengths `nesting`, make a tensor of `shape`."""
    if count != math.prod(shape):
        raise InvalidParameter(
            f"{place}: data has {count} values; shape {list(shape)} needs {math.prod(shape)}"
        )
    # Lists may merge neighbouring axes. Any other nesting is most likely a transposed tensor.
    if count and not set(accumulate(nesting, mul)) <= {1, *accumulate(shape, mul)}:
        raise InvalidParameter(
            f"{place}: data is nested as {list(nesting)}, which contradicts shape {list(shape)}"
        )


def _to_floats(values: list[Any], types: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    """Return an array of floats, or raise if a value is no number or overflows `dtype`."""
    if not types <= {int, float}:
        for value in values:
            is_non_finite = type(value) is str and value in _NON_FINITE
            if not is_non_finite and type(value) not in (int, float):
                raise InvalidParameter(
                    f"{place}: data holds {brief(value)}; {datatype_of(dtype)} takes numbers, "
                    '"NaN", "Infinity" and "-Infinity"'
                )
    with suppress(OverflowError), np.errstate(over="ignore"):
        array = np.fromiter(values, np.float64, len(values)).astype(dtype, copy=False)
        # An infinity that was not written as a string is an overflow.
        if all(type(values[index]) is str for index in np.isinf(array).nonzero()[0].tolist()):
            return array
    numbers = (value for value in values if type(value) is not str)
    largest = max((number for number in numbers if number == number), key=abs)  # NaN aside
    shown = "a number past 1e308" if abs(largest) == math.inf else brief(largest)
    end = float(np.nextafter(np.array(np.inf, dtype), np.zeros((), dtype)))
    raise InvalidParameter(f"{place}: data holds {shown}; {datatype_of(dtype)} ends at {end:g}")


def _to_integers(values: list[Any], types: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    """Return an array of integers or booleans, or raise if `dtype` cannot hold a value exactly."""
    if dtype.kind == "b":
        low, high = 0, 1
        whole_types = {int, bool}
        rule = "true and false"
    else:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        whole_types = {int}
        rule = f"whole numbers from {low} to {high}"
    if not values or (types <= whole_types and low <= min(values) and max(values) <= high):
        return np.array(values, dtype)
    for value in values:
        # Some languages have one number type, and write 1 as 1.0.
        is_whole = type(value) in whole_types or (type(value) is float and value.is_integer())
        if not is_whole or not low <= value <= high:
            raise InvalidParameter(
                f"{place}: data holds {brief(value)}; {datatype_of(dtype)} takes {rule}"
            )
    return np.array(values, dtype)
