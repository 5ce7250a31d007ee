"""Translates an inference between the protocol's gRPC messages and arrays."""

import math

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.grpc import messages
from packwell.server.grpc.messages import Message, parameters_of
from packwell.server.inference.requests import (
    LIGHT_BYTES,
    InferenceRequest,
    InferenceResponse,
    OutputOptions,
)
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.wire import strings, tensors
from packwell.wire.documents import Reserve, validated
from packwell.wire.tensors import Chunk, Layout
from packwell.wire.triton import grpc_service

_RAW_OUTPUT_CONTENTS = 6  # the field's number
# The field of a tensor's `contents` for each datatype, and the type of that field.
_CONTENTS = {
    "BOOL": ("bool_contents", "?"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "i4")),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "u4")),
    "INT64": ("int64_contents", "i8"),
    "UINT64": ("uint64_contents", "u8"),
    "FP32": ("fp32_contents", "f4"),
    "FP64": ("fp64_contents", "f8"),
}


class GrpcCodec:
    """Decodes raw or typed contents. It answers in raw ones, which alone all clients read."""

    def __init__(self, message: Message, nbytes: int, max_bytes: int, reserve: Reserve) -> None:
        self._message = message
        self._max_bytes = max_bytes
        self._reserve = reserve
        self.nbytes = nbytes
        self.is_light = nbytes <= LIGHT_BYTES

    async def urgency(self) -> Urgency:
        return Urgency.of(parameters_of(self._message))

    def decode(self, registration: Registration) -> InferenceRequest:
        """Return the request as arrays. Raw contents are used where they lie, if they can be."""
        message = self._message
        inputs = message.get("inputs", ())
        raw = message.get("raw_input_contents", ())
        requested = message.get("outputs", ())
        if max(len(inputs), len(requested)) > tensors.MAX_TENSORS:
            raise InvalidParameter(f"a request may name up to {tensors.MAX_TENSORS} tensors")
        layouts = tensors.layouts(list(map(_tensor_header, inputs)), self._max_bytes)
        if raw and (len(raw) != len(inputs) or any(map(_has_contents, inputs))):
            raise InvalidParameter(
                f"there are {len(raw)} raw_input_contents for {len(inputs)} inputs; "
                "give one for each and no contents, or none"
            )
        arrays = {}
        for index, (name, layout) in enumerate(layouts.items()):
            if raw:
                arrays[name] = self._from_raw(raw[index], layout, name)
            else:
                arrays[name] = self._from_typed(inputs[index], layout)
        outputs = [
            OutputOptions.of(output.get("name", ""), parameters_of(output)) for output in requested
        ]
        return InferenceRequest.of(arrays, outputs, parameters_of(message))

    def encode(self, response: InferenceResponse) -> list[Chunk]:
        """Return a ModelInferResponse in chunks, so that a tensor is sent from where it lies."""
        registration, outputs = response.registration, response.outputs
        contents = list(map(tensors.to_bytes, outputs.values()))
        self._reserve(sum(map(len, contents)))  # So far only the run's budget has counted them.
        head = grpc_service.ModelInferResponse(
            model_name=registration.name,
            model_version=str(registration.version),
            id=self._message.get("id"),
            outputs=[
                tensors.describe(name, array.shape, array.dtype) for name, array in outputs.items()
            ],
        )
        chunks: list[Chunk] = [head.SerializeToString()]
        for data in contents:
            chunks += messages.field_head(_RAW_OUTPUT_CONTENTS, len(data)), data
        return chunks

    def _from_raw(self, data: memoryview, layout: Layout, name: str) -> np.ndarray:
        place = f"tensor {name[:128]!r}"
        if len(data) != layout.nbytes and not layout.dtype.hasobject:
            raise InvalidParameter(
                f"{place} has {len(data)} raw bytes; shape {list(layout.shape)} of "
                f"{layout.dtype} takes {layout.nbytes}"
            )
        return tensors.from_bytes(data, layout, self._reserve, place)

    def _from_typed(self, tensor: Message, layout: Layout) -> np.ndarray:
        """Return the array in a tensor's `contents`, or raise if a value does not fit its type."""
        place = f"tensor {tensor.get('name', '')[:128]!r}"
        datatype = tensor["datatype"]
        if layout.dtype.hasobject:
            elements = tensor.get("contents", {}).get("bytes_contents", ())
            return strings.from_elements(elements, layout.shape, place, self._reserve)
        if datatype not in _CONTENTS:
            raise InvalidParameter(f"{place}: {datatype} can only come in raw_input_contents")
        field, field_type = _CONTENTS[datatype]
        data = self._joined(tensor.get("contents", {}).get(field, ()))
        is_float = layout.dtype.kind == "f"
        size = math.prod(layout.shape)
        count = len(data) / layout.dtype.itemsize if is_float else messages.varint_count(data)
        if count != size:
            raise InvalidParameter(
                f"{place}: {field} has {count:.15g} values; shape {list(layout.shape)} needs {size}"
            )
        if is_float:
            return tensors.from_bytes(data, layout, self._reserve)
        self._reserve(layout.nbytes)
        array = np.empty(size, layout.dtype)
        filled = 0
        for block in messages.varint_blocks(data):
            values = block.astype(field_type)
            part = array[filled : filled + len(block)]
            part[:] = values
            if len(wrong := values[values != part]):
                raise InvalidParameter(f"{place}: {field} holds {wrong[0]}, which is no {datatype}")
            filled += len(block)
        return array.reshape(layout.shape)

    def _joined(self, pieces: list[memoryview]) -> memoryview:
        """Return the pieces of a repeated field as one buffer, copied only if there are several."""
        if len(pieces) == 1:
            return pieces[0]
        self._reserve(sum(map(len, pieces)))
        return memoryview(b"".join(pieces))


def _has_contents(tensor: Message) -> bool:
    return any(len(piece) for pieces in tensor.get("contents", {}).values() for piece in pieces)


def _tensor_header(tensor: Message) -> tensors.Tensor:
    """Return an input's name, datatype and shape, validated as those in JSON are."""
    fields = {
        "name": tensor.get("name", ""),
        "datatype": tensor.get("datatype", ""),
        "shape": messages.integers(tensor.get("shape", ()), tensors.MAX_RANK + 1),
    }
    header = validated(fields, tensors.Tensor)
    if any(entry.get("key") == "shared_memory_region" for entry in tensor.get("parameters", ())):
        raise UnsupportedParameter(f"{header.place}: shared memory is not supported")
    return header
