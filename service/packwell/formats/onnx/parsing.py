"""Parses an ONNX file's protobuf messages in pieces, after it has checked their counts.

The protobuf library holds the GIL while it parses or copies, and a server needs the GIL to answer
its health probes. So the library never gets more than a piece at once, and the values of large
tensors stay in the file.
"""

import secrets
from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from packwell.errors import TooLarge
from packwell.formats.onnx.parts import LIMITS, MOST_TENSORS
from packwell.wire import protobuf

RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

PIECE_BYTES = 1 << 20
_LONGEST_TEXT = 1 << 26  # bytes of a name or a description, which cannot be parsed in pieces
_MOST_WIDE_BYTES = 1 << 26  # of 64-bit varints, where one byte in the file may decode to eight
_LONGEST_VARINT = 10
_CHEAP_KINDS = ("declared tensor", "stringstringentry")  # They hold no nodes and no values.
_TENSOR = onnx.TensorProto.DESCRIPTOR
_NARROW_VALUES = ("float_data", "double_data", "int32_data", "raw_data")
_WIDE_VALUES = ("int64_data", "uint64_data")
_VALUE_FIELDS = {_TENSOR.fields_by_name[name].number for name in (*_NARROW_VALUES, *_WIDE_VALUES)}
# These fields lead to the main graph's initializers, whose raw bytes stay in the file at any size.
_TO_INITIALIZERS = ("onnx.ModelProto.graph", "onnx.GraphProto.initializer")


def _check_counts(content: memoryview, limited: bool) -> None:
    """Raise unless the file is well formed and, if `limited`, holds no more than the limits."""
    number_bytes = wide_bytes = 0
    limits = LIMITS | {"int64 list": MOST_TENSORS} if limited else {}
    for kind, start, end in protobuf.leaves(content, _schema(), "model", limits, _CHEAP_KINDS):
        if kind == protobuf.MALFORMED:
            raise DecodeError("a field is malformed")
        if kind == "int64 list":
            wide_bytes += end - start
        elif kind == "numbers":
            number_bytes += end - start
    if limited and number_bytes > LIMITS["field"]:
        raise TooLarge(
            f"the model is too large to load: it holds more than {LIMITS['field']:,} bytes of "
            "packed attributes and shapes"
        )
    if limited and wide_bytes > _MOST_WIDE_BYTES:
        raise TooLarge(
            f"the model is too large to load: it holds more than {_MOST_WIDE_BYTES:,} bytes of "
            "int64_data and uint64_data. Save those tensors as raw_data"
        )


@cache
def _schema() -> protobuf.Schema:
    """Describe every message that a model can hold, and the lists of numbers that can be packed."""
    schema: dict[str, dict[int, str]] = {}

    def add(message: Any) -> str:
        kind: str = message.full_name.removeprefix("onnx.").removesuffix("Proto").lower()
        if kind == "valueinfo":
            kind = "declared tensor"
        if kind not in schema:
            fields = schema[kind] = {}
            for field in message.fields:
                if field.message_type:
                    fields[field.number] = add(field.message_type)
                elif field.name in _WIDE_VALUES:
                    fields[field.number] = "int64 list"
                elif field.name in _NARROW_VALUES:
                    fields[field.number] = "weight list"
                elif field.is_repeated and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                    fields[field.number] = "numbers"
        return kind

    add(onnx.ModelProto.DESCRIPTOR)
    return schema


class Parser:
    """Parses one file, and remembers where the values lie that it has left out of the messages."""

    def __init__(self, content: memoryview, limited: bool) -> None:
        self._content = content
        self._limited = limited
        self.raw_data: dict[str, memoryview] = {}
        """The bytes of the main graph's initializers, by name."""
        self._left_out: dict[str, list[protobuf.Field]] = {}

    def model(self) -> onnx.ModelProto:
        """Check and parse the whole file. Raise DecodeError if it is malformed."""
        _check_counts(self._content, self._limited)
        model = onnx.ModelProto()
        self._merge(model, 0, len(self._content), in_main_graph=True)
        return model

    def has_left_out(self, tensor: onnx.TensorProto) -> bool:
        """Return whether a tensor's values must be read with `left_out_values`."""
        return tensor.doc_string in self._left_out

    def left_out_values(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Decode a tensor's values from the file. Raise ValueError if they do not fit its shape."""
        fields = self._left_out[tensor.doc_string]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if raw := [field for field in fields if field.number == RAW_DATA]:
            data = np.frombuffer(self._content[raw[-1].start : raw[-1].end], np.uint8)
            return data.copy().view(dtype).reshape(tensor.dims)
        name = helper.tensor_dtype_to_field(tensor.data_type)
        number = _TENSOR.fields_by_name[name].number
        fields = [field for field in fields if field.number == number]
        size = prod(tensor.dims)
        if getattr(tensor, name) or size > sum(field.end - field.start for field in fields):
            raise ValueError(f"its {name} is too short, or only partly packed")
        values = np.empty(size, dtype)
        filled = 0
        for piece in (piece for field in fields for piece in self._pieces(field, name)):
            part = onnx.TensorProto.FromString(protobuf.field_header(number, len(piece)) + piece)
            part.data_type = tensor.data_type
            count = len(getattr(part, name))
            part.dims.append(count)
            if filled + count > size:
                raise ValueError(f"its {name} is too long")
            values[filled : filled + count] = numpy_helper.to_array(part)
            filled += count
        return values[:filled].reshape(tensor.dims)

    def _pieces(self, field: protobuf.Field, name: str) -> Iterator[memoryview]:
        """Yield a packed list in pieces of about `PIECE_BYTES`, each cut between two numbers."""
        is_varint = name not in ("float_data", "double_data")
        start = field.start
        while start < field.end:
            end = min(start + PIECE_BYTES, field.end)
            last = min(end + _LONGEST_VARINT, field.end)
            while is_varint and end < last and self._content[end - 1] >= 0x80:
                end += 1
            yield self._content[start:end]
            start = end

    def _merge(self, message: Any, start: int, end: int, in_main_graph: bool) -> None:
        """Parse a range of the file into `message`, a piece of whole fields at a time.

        Large child messages are parsed recursively, and tensors' values are left out.
        """
        descriptors = message.DESCRIPTOR.fields_by_number
        is_tensor = message.DESCRIPTOR is _TENSOR
        left_in_file = _VALUE_FIELDS if end - start > PIECE_BYTES else {RAW_DATA}
        values = []
        parsed = start  # The bytes before this place have been merged, or left out.
        for field in protobuf.delimited_fields(self._content, start, end):
            descriptor = descriptors.get(field.number)
            nbytes = field.end - field.start
            is_message = descriptor is not None and descriptor.message_type is not None
            leads_to_initializers = (
                is_message and in_main_graph and descriptor.full_name in _TO_INITIALIZERS
            )
            if is_tensor and field.number in left_in_file:
                message.MergeFromString(self._content[parsed : field.tag])
                values.append(field)
            elif leads_to_initializers or (is_message and nbytes > PIECE_BYTES):
                message.MergeFromString(self._content[parsed : field.tag])
                self._merge(
                    _new_child(message, descriptor), field.start, field.end, leads_to_initializers
                )
            elif nbytes > _LONGEST_TEXT and self._limited:
                raise TooLarge(
                    f"the model is too large to load: a field of a {message.DESCRIPTOR.name} that "
                    f"holds no weights has {nbytes:,} bytes, and the limit is {_LONGEST_TEXT:,}"
                )
            elif field.end - parsed > PIECE_BYTES:
                message.MergeFromString(self._content[parsed : field.end])
            else:
                continue
            parsed = field.end
        message.MergeFromString(self._content[parsed:end])
        if values:
            self._leave_out(message, values, in_main_graph)

    def _leave_out(
        self, tensor: onnx.TensorProto, values: list[protobuf.Field], is_initializer: bool
    ) -> None:
        """Remember the fields of the file that hold a tensor's values."""
        raw = [field for field in values if field.number == RAW_DATA]
        if is_initializer and raw:
            self.raw_data[tensor.name] = self._content[raw[-1].start : raw[-1].end]
        else:
            # A message has no identity to look it up by, and nothing reads a tensor's description.
            tensor.doc_string = secrets.token_hex()
            self._left_out[tensor.doc_string] = values


def _new_child(message: Any, field: Any) -> Any:
    child = getattr(message, field.name)
    if field.is_repeated:
        return child.add()
    child.SetInParent()
    return child
