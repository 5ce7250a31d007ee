"""Reads and writes the elements of a BYTES tensor, which is an array of objects.

An element is a `str` if it came in JSON, and `bytes` if it came in binary. There each element has
its length before it, in 4 little-endian bytes.
"""

import math
from collections.abc import Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.wire.documents import Reserve, brief, parse
from packwell.wire.elements import flattened
from packwell.wire.json_arrays import ArrayText

_LENGTH_BYTES = 4
_ELEMENT_BYTES = 48  # as a Python object, besides its content


def from_json(data: object, shape: Sequence[int], place: str, reserve: Reserve) -> np.ndarray:
    """Return the tensor for `data`, which is parsed JSON or an `ArrayText`."""
    if isinstance(data, ArrayText):
        data = parse(data.whole(), reserve, data.end - data.start)
    values, types = flattened(data if isinstance(data, list) else [data], shape, place)
    if types - {str}:
        wrong = next(value for value in values if type(value) is not str)
        raise InvalidParameter(f"{place}: data holds {brief(wrong)}; BYTES takes strings")
    return np.array(values, object).reshape(shape)


def from_bytes(data: memoryview, shape: Sequence[int], place: str, reserve: Reserve) -> np.ndarray:
    """Return the tensor whose elements, each after its length, are all of `data`."""
    elements, end = [], 0
    for _ in range(math.prod(shape)):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(data[start:end])
    if end != len(data):
        raise InvalidParameter(
            f"{place}: its {len(data)} bytes are not {len(elements)} elements, each with its "
            f"length in {_LENGTH_BYTES} bytes before it"
        )
    return from_elements(elements, shape, place, reserve)


def from_elements(
    elements: Sequence[memoryview], shape: Sequence[int], place: str, reserve: Reserve
) -> np.ndarray:
    """Return a tensor of copies of these elements."""
    if len(elements) != math.prod(shape):
        raise InvalidParameter(
            f"{place} has {len(elements)} values; shape {list(shape)} needs {math.prod(shape)}"
        )
    reserve(sum(len(element) + _ELEMENT_BYTES for element in elements))
    return np.array(list(map(bytes, elements)), object).reshape(shape)


def to_bytes(array: np.ndarray) -> bytes:
    """Return the elements in binary. A `str` is written in UTF-8."""
    elements = (each.encode() if isinstance(each, str) else each for each in array.flat)
    return b"".join(len(each).to_bytes(_LENGTH_BYTES, "little") + each for each in elements)
