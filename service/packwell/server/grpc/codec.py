"""Translates an inference between the protocol's messages and `InferenceService`."""

import math

import numpy as np
from tritonclient.grpc import service_pb2

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.grpc import messages
from packwell.server.grpc.messages import Message, parameters_of
from packwell.server.inference.execution import InferenceRequest, InferenceResponse, OutputOptions
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.wire import tensors
from packwell.wire.documents import Reserve, validated
from packwell.wire.tensors import Chunk, Layout

_LIGHT_BYTES = 1 << 14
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
    """Takes raw or typed contents. It answers in raw ones, the only kind that all clients read."""

    def __init__(self, message: Message, nbytes: int, max_bytes: int, reserve: Reserve) -> None:
        self._message, self._max_bytes, self._reserve = message, max_bytes, reserve
        self.nbytes, self.is_light = nbytes, nbytes <= _LIGHT_BYTES

    async def urgency(self) -> Urgency:
        return Urgency.of(parameters_of(self._message))

    def decode(self, registration: Registration) -> InferenceRequest:
        message = self._message
        inputs, raw = message.get("inputs", ()), message.get("raw_input_contents", ())
        asked = message.get("outputs", ())
        if max(len(inputs), len(asked)) > tensors.MAX_TENSORS:
            raise InvalidParameter(f"a request may name up to {tensors.MAX_TENSORS} tensors")
        layouts = tensors.layouts(list(map(_described, inputs)), self._max_bytes)
        if raw and (len(raw) != len(inputs) or any(map(_has_contents, inputs))):
            raise InvalidParameter(
                f"there are {len(raw)} raw_input_contents for {len(inputs)} inputs; "
                "give one for each and no contents, or none"
            )
        arrays = {
            name: self._from_raw(raw[n], layout, name)
            if raw
            else self._from_typed(inputs[n], layout)
            for n, (name, layout) in enumerate(layouts.items())
        }
        outputs = [OutputOptions.of(each.get("name", ""), parameters_of(each)) for each in asked]
        return InferenceRequest(arrays, outputs, parameters_of(message))

    def encode(self, response: InferenceResponse) -> list[Chunk]:
        """Return a ModelInferResponse in chunks, so that a tensor is sent from where it lies."""
        record, outputs = response
        contents = list(map(tensors.to_bytes, outputs.values()))
        self._reserve(sum(map(len, contents)))  # Until now they counted as the run's.
        head = service_pb2.ModelInferResponse(
            model_name=record.name,
            model_version=str(record.version),
            id=self._message.get("id"),
            outputs=[tensors.describe(name, x.shape, x.dtype) for name, x in outputs.items()],
        )
        chunks: list[Chunk] = [head.SerializeToString()]
        for data in contents:
            chunks += messages.field_head(_RAW_OUTPUT_CONTENTS, len(data)), data
        return chunks

    def _from_raw(self, data: memoryview, layout: Layout, name: str) -> np.ndarray:
        if len(data) != layout.nbytes:
            raise InvalidParameter(
                f"tensor {name[:128]!r} has {len(data)} raw bytes; shape {list(layout.shape)} of "
                f"{layout.dtype} takes {layout.nbytes}"
            )
        return tensors.from_bytes(data, layout, self._reserve)

    def _from_typed(self, tensor: Message, layout: Layout) -> np.ndarray:
        place, datatype = f"tensor {tensor.get('name', '')[:128]!r}", tensor["datatype"]
        if datatype not in _CONTENTS:
            raise InvalidParameter(f"{place}: {datatype} can only come in raw_input_contents")
        field, field_type = _CONTENTS[datatype]
        data = self._joined(tensor.get("contents", {}).get(field, ()))
        is_float, size = layout.dtype.kind == "f", math.prod(layout.shape)
        count = len(data) / layout.dtype.itemsize if is_float else messages.varint_count(data)
        if count != size:
            raise InvalidParameter(
                f"{place}: {field} has {count:.15g} values; shape {list(layout.shape)} needs {size}"
            )
        if is_float:
            return tensors.from_bytes(data, layout, self._reserve)
        self._reserve(layout.nbytes)
        array, filled = np.empty(size, layout.dtype), 0
        for block in messages.varint_blocks(data):
            given, part = block.astype(field_type), array[filled : filled + len(block)]
            part[:] = given
            if len(wrong := given[given != part]):
                raise InvalidParameter(f"{place}: {field} holds {wrong[0]}, which is no {datatype}")
            filled += len(block)
        return array.reshape(layout.shape)

    def _joined(self, pieces: list[memoryview]) -> memoryview:
        if len(pieces) == 1:
            return pieces[0]
        self._reserve(sum(map(len, pieces)))
        return memoryview(b"".join(pieces))


def _has_contents(tensor: Message) -> bool:
    return any(len(piece) for pieces in tensor.get("contents", {}).values() for piece in pieces)


def _described(tensor: Message) -> tensors.Tensor:
    fields = {
        "name": tensor.get("name", ""),
        "datatype": tensor.get("datatype", ""),
        "shape": messages.integers(tensor.get("shape", ()), tensors.MAX_RANK + 1),
    }
    described = validated(fields, tensors.Tensor)
    if any(entry.get("key") == "shared_memory_region" for entry in tensor.get("parameters", ())):
        raise UnsupportedParameter(f"{described.place}: shared memory is not supported")
    return described
