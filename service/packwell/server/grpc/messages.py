"""Reads the protocol's requests from protobuf's wire format, and counts before it builds.

A protobuf library would make an object of 90 bytes from every two, copy each tensor, and hold the
GIL throughout. Here a message becomes a dict of the fields that it has, and tensors stay views.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.wire.documents import Reserve

Message = dict[str, Any]

MOST_FIELDS = 1 << 16
_LONGEST_STRING = 1 << 22  # as long as a model's configuration may be
_STRING_BYTES_PER_FIELD = 1 << 10  # Decoding so many takes about as long as one field.
_FIELD_BYTES = 256  # a dict, or a view, with its place in a list
_RESERVED_AT_ONCE = 1 << 14
_BLOCK_BYTES = 1 << 16
_VARINT = 0
_FIXED64 = 1
_DELIMITED = 2
_FIXED32 = 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}


class TooManyFields(TooLarge):
    """A message has more fields than its reader was allowed."""


class _Field(NamedTuple):
    """Says how to read one field: by `convert`, as a nested `schema`, or else as a view."""

    name: str
    convert: Callable[[Any], Any] | None = None  # from a varint's value, or from a view
    is_repeated: bool = False
    schema: "Schema | None" = None


Schema = Mapping[int, _Field]
"""A message's fields by their tags. As in protobuf, other tags are passed over."""


def _text(view: memoryview) -> str:
    return str(view, "utf-8")


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _string(number: int, name: str) -> dict[int, _Field]:
    return {number << 3 | _DELIMITED: _Field(name, _text)}


def _integer(number: int, name: str, convert: Callable[[int], Any]) -> dict[int, _Field]:
    return {number << 3 | _VARINT: _Field(name, convert)}


def _bytes(number: int, name: str, *, is_repeated: bool = False) -> dict[int, _Field]:
    return {number << 3 | _DELIMITED: _Field(name, None, is_repeated)}


def _numbers(number: int, name: str, wire_type: int = _VARINT) -> dict[int, _Field]:
    """Describe a repeated number, packed or not. It is read as a list of views of the values."""
    return {
        number << 3 | encoding: _Field(name, None, True) for encoding in (wire_type, _DELIMITED)
    }


def _nested(number: int, name: str, schema: Schema, is_repeated: bool = True) -> dict[int, _Field]:
    return {number << 3 | _DELIMITED: _Field(name, None, is_repeated, schema)}


def _parameters(number: int, other_kinds: dict[int, _Field]) -> dict[int, _Field]:
    """Describe a map of parameters. Each is a `oneof`, so all its fields share one name."""
    kinds = _integer(1, "value", bool) | _integer(2, "value", _signed) | _string(3, "value")
    entry = _string(1, "key") | _nested(2, "parameter", kinds | other_kinds, is_repeated=False)
    return _nested(number, "parameters", entry)


_DOUBLE = {4 << 3 | _FIXED64: _Field("value", lambda view: struct.unpack("<d", view)[0])}
_INFERENCE_KINDS = _DOUBLE | _integer(5, "value", int)
_CONTENTS = (
    _numbers(1, "bool_contents")
    | _numbers(2, "int_contents")
    | _numbers(3, "int64_contents")
    | _numbers(4, "uint_contents")
    | _numbers(5, "uint64_contents")
    | _numbers(6, "fp32_contents", _FIXED32)
    | _numbers(7, "fp64_contents", _FIXED64)
    | _bytes(8, "bytes_contents", is_repeated=True)
)
_INPUT = (
    _string(1, "name")
    | _string(2, "datatype")
    | _numbers(3, "shape")
    | _parameters(4, _INFERENCE_KINDS)
    | _nested(5, "contents", _CONTENTS, is_repeated=False)
)

EMPTY: Schema = {}
HEALTH_CHECK: Schema = _string(1, "service")
MODEL: Schema = _string(1, "name") | _string(2, "version")
INDEX: Schema = _integer(2, "ready", bool)
REPOSITORY_CHANGE: Schema = (
    _string(1, "repository_name") | _string(2, "model_name") | _parameters(3, _bytes(4, "value"))
)
INFER: Schema = (
    _string(1, "model_name")
    | _string(2, "model_version")
    | _string(3, "id")
    | _parameters(4, _INFERENCE_KINDS)
    | _nested(5, "inputs", _INPUT)
    | _nested(6, "outputs", _string(1, "name") | _parameters(2, _INFERENCE_KINDS))
    | _bytes(7, "raw_input_contents", is_repeated=True)
)


def read(
    data: memoryview, schema: Schema, reserve: Reserve, most_fields: int = MOST_FIELDS
) -> Message:
    """Read a message of up to `most_fields` fields, at all depths together."""
    message: Message = {}
    try:
        _Reader(data, reserve, most_fields).merge(message, schema, 0, len(data))
    except IndexError:
        raise _unparsable("it is cut short") from None
    except UnicodeDecodeError:
        raise _unparsable("a string is not UTF-8") from None
    return message


def parameters_of(message: Message) -> dict[str, Any]:
    """Return the values of a message's parameters, by name."""
    entries = message.get("parameters", ())
    named = {entry.get("key", ""): entry.get("parameter", {}) for entry in entries}
    return {name: parameter["value"] for name, parameter in named.items() if parameter}


def integers(pieces: Sequence[memoryview], most: int) -> list[int]:
    """Return the first `most` values of a repeated int64."""
    values: list[int] = []
    try:
        for piece in pieces:
            position = 0
            while position < len(piece) and len(values) < most:
                value, position = _varint(piece, position)
                values.append(_signed(value))
    except IndexError:
        raise _unparsable("a number is cut short") from None
    return values


def varint_count(data: memoryview) -> int:
    """Return the number of packed varints in `data`, without decoding them."""
    codes = np.frombuffer(data, np.uint8)
    starts = range(0, len(codes), _BLOCK_BYTES)
    return sum(
        int(np.count_nonzero(codes[start : start + _BLOCK_BYTES] < 0x80)) for start in starts
    )


def varint_blocks(data: memoryview) -> Iterator[np.ndarray]:
    """Yield packed varints as uint64, a block at a time."""
    rest = np.frombuffer(data, np.uint8)
    while len(rest):
        ends = np.flatnonzero(rest[:_BLOCK_BYTES] < 0x80)
        lengths = np.diff(ends, prepend=-1)
        if not len(ends) or lengths.max() > 10:
            raise _unparsable("a number is cut short, or is too long")
        # A varint's last byte holds its highest bits.
        values = rest[ends].astype(np.uint64)
        for back in range(1, lengths.max()):
            lower = rest[np.maximum(ends - back, 0)] & 0x7F
            values = np.where(lengths > back, values << 7 | lower, values)
        yield values
        rest = rest[ends[-1] + 1 :]


def field_head(number: int, size: int) -> bytes:
    """Return what goes before the `size` bytes of a string, of bytes or of a nested message."""
    head = bytearray([number << 3 | _DELIMITED])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)


class _Reader:
    """Reads one message, and counts its fields and their memory at all depths."""

    def __init__(self, data: memoryview, reserve: Reserve, most_fields: int) -> None:
        self._data = data
        self._reserve = reserve
        self._most_fields = most_fields
        self._fields = self._unreserved = 0

    def merge(self, message: Message, schema: Schema, position: int, end: int) -> None:
        """Add the fields between two offsets to `message`, as protobuf merges them."""
        data = self._data
        while position < end:
            tag, start = _varint(data, position)
            wire_type = tag & 7
            value = 0
            if wire_type == _DELIMITED:
                size, start = _varint(data, start)
                position = start + size
            elif wire_type == _VARINT:
                value, position = _varint(data, start)
            elif wire_type in _FIXED_BYTES:
                position = start + _FIXED_BYTES[wire_type]
            else:
                raise _unparsable(f"it has a field of wire type {wire_type}")
            if position > end or tag < 8:
                raise _unparsable("a field is cut short, or has the number 0")
            self._count(1, _FIELD_BYTES)
            if (field := schema.get(tag)) is None:
                continue
            name, convert, is_repeated, nested_schema = field
            item: Any
            if nested_schema is not None:
                item = {} if is_repeated else message.get(name, {})
                self.merge(item, nested_schema, start, position)
            elif convert is None:
                item = data[start:position]
            elif wire_type == _VARINT:
                item = convert(value)
            else:
                self._count_string(name, position - start)
                item = convert(data[start:position])
            if is_repeated:
                message.setdefault(name, []).append(item)
            else:
                message[name] = item

    def _count_string(self, name: str, size: int) -> None:
        if size > _LONGEST_STRING:
            raise TooLarge(f"the message's {name} is past the limit of {_LONGEST_STRING} bytes")
        self._count(size // _STRING_BYTES_PER_FIELD, 4 * size)  # A character may take four bytes.

    def _count(self, fields: int, nbytes: int) -> None:
        """Count fields against the limit, and reserve their memory in batches."""
        self._fields += fields
        if self._fields > self._most_fields:
            raise TooManyFields(f"the message has more than {self._most_fields} fields")
        self._unreserved += nbytes
        if self._unreserved >= _RESERVED_AT_ONCE:
            self._reserve(self._unreserved)
            self._unreserved = 0


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Return a varint's low 64 bits, and the position after it."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        position += 1
        value |= (data[position] & 0x7F) << shift
        if data[position] < 0x80:
            return value & (1 << 64) - 1, position + 1
    raise _unparsable("a number is too long")


def _unparsable(reason: str) -> InvalidParameter:
    return InvalidParameter(f"the message cannot be parsed: {reason}")
