"""Parses ONNX's messages for `model_file`: counted first, and then in pieces.

The protobuf library holds the GIL while it parses or copies, and a server's probes need it. So the
library never gets more than a piece at once, and the values of large tensors stay in the file.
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
_MOST_WIDE_BYTES = 1 << 26  # Each may be a number that takes eight.
_CHEAP_KINDS = ("declared tensor", "stringstringentry")  # They hold no nodes and no values.
_TENSOR = onnx.TensorProto.DESCRIPTOR
_NARROW_VALUES = ("float_data", "double_data", "int32_data", "raw_data")
_WIDE_VALUES = ("int64_data", "uint64_data")
_VALUES = {_TENSOR.fields_by_name[name].number for name in (*_NARROW_VALUES, *_WIDE_VALUES)}
# The way to the main graph's initializers, whose raw bytes stay in the file at any size.
_TO_INITIALIZERS = ("onnx.ModelProto.graph", "onnx.GraphProto.initializer")


def _check_counts(content: memoryview, limited: bool) -> None:
    """Raise unless the file is well formed and, if `limited`, holds no more than the limits."""
    numbers = wide_bytes = 0
    limits = LIMITS | {"int64 list": MOST_TENSORS} if limited else {}
    for kind, start, end in protobuf.leaves(content, _schema(), "model", limits, _CHEAP_KINDS):
        if kind == protobuf.MALFORMED:
            raise DecodeError("a field is malformed")
        if kind == "int64 list":
            wide_bytes += end - start
        elif kind == "numbers":
            numbers += end - start
    if limited and numbers > LIMITS["field"]:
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
    """Parses one file, and keeps the values that it has left out of the messages."""

    def __init__(self, content: memoryview, limited: bool) -> None:
        self._content, self._limited = content, limited
        self.raw_data: dict[str, memoryview] = {}
        """The bytes of the main graph's initializers, by name."""
        self._left_out: dict[str, list[protobuf.Field]] = {}

    def model(self) -> onnx.ModelProto:
        _check_counts(self._content, self._limited)
        model = onnx.ModelProto()
        self._merge(model, 0, len(self._content), in_main_graph=True)
        return model

    def has_left_out(self, tensor: onnx.TensorProto) -> bool:
        return tensor.doc_string in self._left_out

    def left_out_values(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Decode such a tensor's values into a new array. Raise ValueError if they do not fit."""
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
        values, filled = np.empty(size, dtype), 0
        for piece in (piece for field in fields for piece in self._pieces(field, name)):
            part = onnx.TensorProto.FromString(protobuf.field_header(number, len(piece)) + piece)
            part.data_type = tensor.data_type
            part.dims.append(count := len(getattr(part, name)))
            if filled + count > size:
                raise ValueError(f"its {name} is too long")
            values[filled : filled + count] = numpy_helper.to_array(part)
            filled += count
        return values[:filled].reshape(tensor.dims)

    def _pieces(self, field: protobuf.Field, name: str) -> Iterator[memoryview]:
        """Cut a packed list between its numbers."""
        start, is_varint = field.start, name not in ("float_data", "double_data")
        while start < field.end:
            end = min(start + PIECE_BYTES, field.end)
            last = min(end + 10, field.end)
            while is_varint and end < last and self._content[end - 1] >= 0x80:
                end += 1
            yield self._content[start:end]
            start = end

    def _merge(self, message: Any, start: int, end: int, in_main_graph: bool) -> None:
        """Parse a part of the file into `message`, in runs of whole fields."""
        known, is_tensor = message.DESCRIPTOR.fields_by_number, message.DESCRIPTOR is _TENSOR
        is_large, values, parsed = end - start > PIECE_BYTES, [], start
        for field in protobuf.delimited_fields(self._content, start, end):
            own, nbytes = known.get(field.number), field.end - field.start
            is_message = own is not None and own.message_type is not None
            leads_on = is_message and in_main_graph and own.full_name in _TO_INITIALIZERS
            if is_tensor and field.number in (_VALUES if is_large else [RAW_DATA]):
                message.MergeFromString(self._content[parsed : field.tag])
                values.append(field)
            elif leads_on or (is_message and nbytes > PIECE_BYTES):
                message.MergeFromString(self._content[parsed : field.tag])
                self._merge(_new_child(message, own), field.start, field.end, leads_on)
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
