"""Walks protobuf's wire format, for the importer and for `onnx_parts`.

A protobuf library would copy every weight, and does not say where in the file it lies.
"""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    """A length-delimited field, with the offsets of its tag and of its contents."""

    number: int
    tag: int
    start: int
    end: int


def delimited_fields(view: memoryview, position: int, end: int) -> Iterator[Field]:
    """Yield a message's length-delimited fields. Stop at malformed data, which a parser reports."""
    while position < end:
        tag = position
        key, position = _varint(view, position, end)
        if key & 7 in _FIXED_BYTES:
            position += _FIXED_BYTES[key & 7]
            continue
        value, position = _varint(view, position, end)
        if key < 8 or key & 7 not in (_VARINT, _DELIMITED):
            return
        if key & 7 == _DELIMITED:
            start, position = position, position + value
            if position <= end:
                yield Field(key >> 3, tag, start, position)


def _varint(view: memoryview, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(view[position : min(position + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, end + 1
