"""Translates an inference between the protocol's messages and `InferenceService`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.inference import InferenceRequest, InferenceResponse, OutputOptions
from packwell.server.scheduling import Urgency
from packwell.store import Registration
from packwell.wire import tensors
from packwell.wire.documents import validated

_LIGHT_BYTES = 1 << 14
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

    def __init__(self, message: Any, nbytes: int, max_bytes: int) -> None:
        self._message, self._max_bytes = message, max_bytes
        self.nbytes, self.is_light = nbytes, nbytes <= _LIGHT_BYTES

    async def urgency(self) -> Urgency:
        return Urgency.of(values_of(self._message.parameters))

    def decode(self, registration: Registration) -> InferenceRequest:
        inputs, raw = self._message.inputs, self._message.raw_input_contents
        if max(len(inputs), len(self._message.outputs)) > tensors.MAX_TENSORS:
            raise InvalidParameter(f"a request may name up to {tensors.MAX_TENSORS} tensors")
        layouts = tensors.layouts(list(map(_described, inputs)), self._max_bytes)
        if raw and (len(raw) != len(inputs) or any(t.contents.ListFields() for t in inputs)):
            raise InvalidParameter(
                f"there are {len(raw)} raw_input_contents for {len(inputs)} inputs; "
                "give one for each and no contents, or none"
            )
        arrays = {
            name: _from_raw(raw[n], layout, name) if raw else _from_typed(inputs[n], layout)
            for n, (name, layout) in enumerate(layouts.items())
        }
        outputs = [OutputOptions.of(t.name, values_of(t.parameters)) for t in self._message.outputs]
        return InferenceRequest(arrays, outputs, values_of(self._message.parameters))

    def encode(self, response: InferenceResponse) -> Any:
        record, outputs = response
        return service_pb2.ModelInferResponse(
            model_name=record.name,
            model_version=str(record.version),
            id=self._message.id,
            outputs=[tensors.describe(name, x.shape, x.dtype) for name, x in outputs.items()],
            raw_output_contents=[bytes(tensors.to_bytes(x)) for x in outputs.values()],
        )


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter is a message with one field set."""
    return {name: value for name in parameters for _, value in parameters[name].ListFields()}


def _described(tensor: Any) -> tensors.Tensor:
    fields = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
    described = validated(fields, tensors.Tensor)
    if "shared_memory_region" in tensor.parameters:
        raise UnsupportedParameter(f"{described.place}: shared memory is not supported")
    return described


def _from_raw(data: bytes, layout: tensors.Layout, name: str) -> np.ndarray:
    if len(data) != layout.nbytes:
        raise InvalidParameter(
            f"tensor {name[:128]!r} has {len(data)} raw bytes; shape {list(layout.shape)} of "
            f"{layout.dtype} takes {layout.nbytes}"
        )
    return tensors.from_bytes(memoryview(data), layout)


def _from_typed(tensor: Any, layout: tensors.Layout) -> np.ndarray:
    place = f"tensor {tensor.name[:128]!r}"
    if tensor.datatype not in _CONTENTS:
        raise InvalidParameter(f"{place}: {tensor.datatype} can only come in raw_input_contents")
    field, dtype = _CONTENTS[tensor.datatype]
    values, count = getattr(tensor.contents, field), math.prod(layout.shape)
    if len(values) != count:
        raise InvalidParameter(
            f"{place}: {field} has {len(values)} values; shape {list(layout.shape)} needs {count}"
        )
    array = (given := np.asarray(values, dtype)).astype(layout.dtype, copy=False)
    if array is not given and len(wrong := given[given != array]):
        raise InvalidParameter(f"{place}: {field} holds {wrong[0]}, which is no {tensor.datatype}")
    return array.reshape(layout.shape)
