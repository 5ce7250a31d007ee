"""Walks protobuf's wire format, to find, count and replace the fields of a file in place.

A protobuf library would copy every weight, and does not say where in the file it lies. It also
builds a hundred bytes for a message that is written in two, so a file is counted before it parses.
"""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from packwell.errors import TooLarge

Piece = bytes | memoryview
Schema = Mapping[str, Mapping[int, str]]
"""For each kind of message, the kind of each field that matters, by the field's number."""

MALFORMED = "malformed"
"""The kind that `leaves` gives to the rest of a message that it cannot read."""

_VARINT, _DELIMITED = 0, 2
_STARTS_WITH_VARINT = (_DELIMITED, _VARINT)
_FIXED_BYTES = {1: 8, 5: 4}
_BAD_KEY = 0
_MAX_DEPTH = 100  # Protobuf's parser refuses messages that are nested more deeply.
_MAX_SKIPPED_BYTES = 1 << 22
_COPY_BYTES = 1 << 24  # One copy moves this much, while it holds the GIL.


class Field(NamedTuple):
    """A length-delimited field, with the offsets of its tag and of its contents."""

    number: int
    tag: int
    start: int
    end: int


def delimited_fields(view: memoryview, position: int, end: int) -> Iterator[Field]:
    """Yield a message's length-delimited fields. Stop at malformed data, which a parser reports."""
    for key, tag, start, stop in _fields(view, position, end):
        if key & 7 == _DELIMITED:
            yield Field(key >> 3, tag, start, stop)


def leaves(
    view: memoryview,
    schema: Schema,
    root: str,
    limits: Mapping[str, int],
    cheap_kinds: Collection[str] = (),
) -> Iterator[tuple[str, int, int]]:
    """Yield the kind, start and end of each field that `schema` names but does not look into.

    `view` is a message of the kind `root`. It raises `TooLarge` if that holds more fields of a kind
    than `limits` allows. The keys "message" and "field" limit those of all kinds together. To save
    time, the first few megabytes of messages of `cheap_kinds` are not looked into.
    """
    counts = Counter[str]()
    max_fields = limits.get("field", inf)
    fields = skipped_bytes = 0

    def count(kind: str) -> None:
        counts[kind] += 1
        if counts[kind] > limits.get(kind, inf):
            raise _too_many(root, kind, limits[kind])

    open_messages = [(schema[root], _fields(view, 0, len(view)))]
    while open_messages:
        kinds, remaining = open_messages[-1]
        for key, _, start, end in remaining:
            fields += 1
            if fields > max_fields:
                raise _too_many(root, "field", limits["field"])
            if key == _BAD_KEY:
                yield MALFORMED, start, end
            elif key & 7 == _DELIMITED and (kind := kinds.get(key >> 3)):
                if kind in limits:
                    count(kind)
                if kind not in schema:
                    yield kind, start, end
                elif kind in cheap_kinds and skipped_bytes + end - start <= _MAX_SKIPPED_BYTES:
                    count("message")
                    skipped_bytes += end - start
                elif len(open_messages) == _MAX_DEPTH:
                    yield MALFORMED, start, end
                else:
                    count("message")
                    open_messages.append((schema[kind], _fields(view, start, end)))
                    break
        else:
            open_messages.pop()


def rewritten(
    view: memoryview, schema: Schema, kind: str, replace: Callable[[memoryview], list[Piece] | None]
) -> list[Piece] | None:
    """Return a message in pieces, with each of its `leaves` replaced, or None if none changes.

    `replace` returns a leaf's new contents, or None to keep it. This checks no limit, so `leaves`
    must have walked the message before.
    """
    if kind not in schema:
        return replace(view)
    pieces: list[Piece] = []
    position = 0
    for number, tag, start, end in delimited_fields(view, 0, len(view)):
        inner = schema[kind].get(number)
        if inner and (contents := rewritten(view[start:end], schema, inner, replace)):
            pieces += view[position:tag], field_header(number, sum(map(len, contents))), *contents
            position = end
    return [*pieces, view[position:]] if pieces else None


def field_header(number: int, length: int) -> bytes:
    """Encode what comes before the contents of a length-delimited field."""
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def joined(pieces: Iterable[Piece]) -> bytes:
    """Concatenate the pieces, and let other threads run meanwhile."""
    whole = io.BytesIO()
    for piece in pieces:
        for start in range(0, len(piece), _COPY_BYTES):
            whole.write(memoryview(piece)[start : start + _COPY_BYTES])
    return whole.getvalue()


def _too_many(root: str, kind: str, limit: int) -> TooLarge:
    return TooLarge(f"the {root} is too large to load: it holds more than {limit:,} {kind}s")


def _fields(view: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's key, and the offsets of its tag, its contents and its end.

    Malformed data ends the message, with `_BAD_KEY`. So does a group, which ONNX does not use.
    """
    while position < end:
        tag = position
        key = view[position]
        position += 1
        if key >= 0x80:
            key, position = _varint(view, tag, end)
        start = position
        wire_type = key & 7
        if wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        elif position < end and wire_type in _STARTS_WITH_VARINT:
            value = view[position]
            position += 1
            if value >= 0x80:
                value, position = _varint(view, start, end)
            if wire_type == _DELIMITED:
                start, position = position, position + value
        else:
            position = end + 1
        if position > end or key < 8:
            yield _BAD_KEY, tag, tag, end
            return
        yield key, tag, start, position


def _varint(view: memoryview, position: int, end: int) -> tuple[int, int]:
    """Return a varint and the position after it, which is past `end` if it is malformed."""
    value = 0
    for index, byte in enumerate(view[position : min(position + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, end + 1
