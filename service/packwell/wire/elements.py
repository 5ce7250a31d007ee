"""A tensor's elements as JSON: flat or nested lists in, a flat list out."""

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
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import Reserve, brief, dumps, parse
from packwell.wire.json_arrays import ArrayText

_NON_FINITE = frozenset({"NaN", "Infinity", "-Infinity"})
# Elements written in one go. It bounds the Python floats alive, and how long the GIL is held.
_BLOCK = 1 << 15


def from_json(
    data: object, shape: Sequence[int], dtype: np.dtype, place: str, reserve: Reserve
) -> np.ndarray:
    """Return the tensor that `data` holds, as parsed lists or as an array's text."""
    if isinstance(data, ArrayText):
        if math.prod(shape):
            return _from_text(data, shape, dtype, place, reserve)
        data = parse(data.whole(), reserve)
    values, kinds = _flatten(data if isinstance(data, list) else [data], shape, place)
    return _converted(values, kinds, dtype, place).reshape(shape)


def to_json(array: np.ndarray) -> Iterator[bytes | memoryview]:
    """The pieces of a JSON list of the array's elements, in row-major order."""
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, _BLOCK):
        yield b"," if start else b""
        yield memoryview(_format_block(flat[start : start + _BLOCK]))[1:-1]
    yield b"]"


def _format_block(block: np.ndarray) -> bytes:
    kind = block.dtype.kind
    if kind == "O" or (kind == "f" and not np.isfinite(block).all()):
        return dumps(block.tolist())
    # As doubles, so that a reader gets the exact value whatever type it parses into.
    native = np.float64 if kind == "f" else block.dtype.newbyteorder("=")
    return orjson.dumps(np.ascontiguousarray(block, native), option=orjson.OPT_SERIALIZE_NUMPY)


def _from_text(
    text: ArrayText, shape: Sequence[int], dtype: np.dtype, place: str, reserve: Reserve
) -> np.ndarray:
    size, parser = math.prod(shape), simdjson.Parser()
    if text.is_one_flat_block:  # Most are, and need neither a survey nor a copy.
        values = _parse_numbers(parser, text.whole(), dtype)
        if values is not None and len(values) == size:
            reserve(values.nbytes)
            return values.reshape(shape)
    nesting, blocks = text.survey(reserve)
    if nesting is None:
        raise _ragged(place)
    _check_nesting(nesting, math.prod(nesting), shape, place)
    reserve(size * dtype.itemsize)
    array, filled = np.empty(size, dtype), 0
    for block in blocks:
        values = _parse_numbers(parser, block, dtype)
        if values is None:
            leaves = _leaves(parse(block), len(nesting), place)
            values = _converted(leaves, set(map(type, leaves)), dtype, place)
        array[filled : filled + len(values)] = values
        filled += len(values)
    _check_nesting(nesting, filled, shape, place)  # An empty list has left a gap.
    return array.reshape(shape)


def _parse_numbers(parser: simdjson.Parser, block: bytes, dtype: np.dtype) -> np.ndarray | None:
    """Read a block with no Python object for each element, if all are numbers that fit."""
    kind, wide_type = ("d", np.float64) if dtype.kind == "f" else ("i", np.int64)
    try:
        parsed: Any = parser.parse(block)
        wide = np.frombuffer(parsed.as_buffer(of_type=kind), wide_type)
        if dtype.kind == "f":
            with np.errstate(over="raise"):
                return wide.astype(dtype, copy=False)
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


def _flatten(values: list[Any], shape: Sequence[int], place: str) -> tuple[list[Any], set[type]]:
    """Return the elements of lists that are nested as `shape` allows, and their types."""
    nesting = [len(values)]
    while list in (kinds := set(map(type, values))):
        if len(kinds) > 1 or len(set(map(len, values))) > 1:
            raise _ragged(place)
        nesting.append(len(values[0]))
        values = list(chain.from_iterable(values))
    _check_nesting(nesting, len(values), shape, place)
    return values, kinds


def _ragged(place: str) -> InvalidParameter:
    return InvalidParameter(f"{place}: data is ragged; nested lists must be of one size")


def _converted(values: list[Any], kinds: set[type], dtype: np.dtype, place: str) -> np.ndarray:
    convert = _floats if dtype.kind == "f" else _integers
    return convert(values, kinds, dtype, place)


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
