"""Walks protobuf's wire format, for those who must find a model's weights without copying them."""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    """Its tag lies at `tag`, and its contents from `start` up to `end`."""

    number: int
    tag: int
    start: int
    end: int


def delimited_fields(view: memoryview, position: int, end: int) -> Iterator[Field]:
    """A message's strings and messages. Stops at anything malformed, for a parser to report."""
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
