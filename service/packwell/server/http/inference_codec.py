"""Translates an inference between HTTP and `InferenceService`: JSON, binary, .npy or raw bytes."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import InferRequest, RunRequest
from packwell.server.http.response import HttpResponse
from packwell.server.inference.classification import CLASS_BYTES
from packwell.server.inference.execution import (
    InferenceRequest,
    InferenceResponse,
    OutputOptions,
    check_text_size,
    listed,
    title,
)
from packwell.server.inference.signature import is_batched, outer_specs
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.wire import npy, tensors
from packwell.wire.documents import brief, loads
from packwell.wire.json_arrays import search

_FLOAT_TEXT_BYTES = 24  # the most that one element takes as JSON
_KEPT_HEAD_BYTES = 1024


class HttpCodec:
    """Decodes one request's body, and encodes its answer in the form that it asked for."""

    def __init__(self, request: HttpRequest, schema: type[RunRequest]) -> None:
        self._request, self._schema = request, schema
        self._id: str | None = None
        self._is_npy = False
        self._document: RunRequest | None = None  # if its urgency has been read
        self._binary: set[str] = set()
        self._body, self._reserve = request.body, request.reservation.add
        self.nbytes, self.is_light = request.body.nbytes, request.body.is_light

    async def urgency(self) -> Urgency:
        if self.is_light:
            return self._urgency()
        return await self._request.service.translate(self._urgency, self._request.tenant)

    def decode(self, registration: Registration) -> InferenceRequest:
        payload, query = self._body.payload(), self._request.query
        max_bytes = self._request.service.settings.max_request_bytes
        parameters: dict[str, Any] = {}
        asked: list[tuple[str, Mapping[str, Any]]] = []
        if payload.form == "document":
            if len(payload.binary) and len(payload.document) <= _KEPT_HEAD_BYTES:
                document, layouts = _parse_once(bytes(payload.document), self._schema, max_bytes)
            else:
                document = self._document or loads(payload.document, self._schema, self._reserve)
                layouts = tensors.sent_layouts(document.inputs, max_bytes)
            arrays = tensors.read(document.inputs, layouts, payload.binary, self._reserve)
            self._id, parameters = document.id, document.parameters or {}
            asked = [(output.name, output.parameters or {}) for output in document.outputs or ()]
        elif payload.form == "npy":
            spec, self._is_npy = _only_input(registration, "a .npy body"), True
            arrays = {spec.name: npy.decode(payload.binary, max_bytes, self._reserve)}
        else:
            spec = _only_input(registration, "a raw body")
            layout = _raw_layout(spec, registration, len(payload.binary))
            arrays = {spec.name: tensors.from_bytes(payload.binary, layout, self._reserve)}

        if not asked:
            every = (spec.name for spec in outer_specs(registration, "output"))
            asked = [(name, {}) for name in ([query["output"]] if query.get("output") else every)]
        if self._is_npy and len(asked) != 1:
            offered = outer_specs(registration, "output")
            raise InvalidParameter(
                f"{title(registration)} gives {listed(offered)}, and a .npy file "
                "holds one array; choose with ?output=NAME"
            )
        binary = _flag(parameters, "binary_data_output", payload.form != "document")
        self._binary = {name for name, own in asked if _flag(own, "binary_data", binary)}
        self._request.answers_in_text = not self._is_npy and len(self._binary) < len(asked)
        outputs = [OutputOptions.of(name, own) for name, own in asked]
        return InferenceRequest(arrays, outputs, query | parameters)

    def encode(self, response: InferenceResponse) -> HttpResponse:
        request = self._request
        text_bytes = self._longest_text(response)
        check_text_size(response.registration, text_bytes, request.service.settings.max_run_bytes)
        reserved = text_bytes + sum(array.nbytes for array in response.outputs.values())
        if not request.sends_views:
            reserved *= 2  # It will be joined.
        self._reserve(reserved)
        if self._is_npy:
            (array,) = response.outputs.values()
            encoded = HttpResponse(npy.encode(array), {"content-type": npy.MEDIA_TYPE})
        else:
            encoded = self._with_document(response)
        encoded.prepare(request.headers.get("accept-encoding", ""), keep_views=request.sends_views)
        self._reserve(encoded.size - reserved)
        return encoded

    def _urgency(self) -> Urgency:
        text = self._body.payload().document
        if search(text, b'"priority"') < 0 and search(text, b'"timeout"') < 0:
            return Urgency()
        self._document = loads(text, self._schema, self._reserve)
        return Urgency.of(self._document.parameters or {})

    def _longest_text(self, response: InferenceResponse) -> int:
        text_bytes = 0
        for name, array in response.outputs.items():
            if array.dtype.kind == "O":
                text_bytes += array.size * CLASS_BYTES
            elif not self._is_npy and name not in self._binary:
                width = _FLOAT_TEXT_BYTES if array.dtype.kind == "f" else 2 + 3 * array.itemsize
                text_bytes += array.size * width
        return text_bytes

    def _with_document(self, response: InferenceResponse) -> HttpResponse:
        record, fields = response.registration, {}
        if self._schema is InferRequest:
            fields = {"model_name": record.name, "model_version": str(record.version)}
        if self._id is not None:
            fields["id"] = self._id
        message = tensors.encode(fields, "outputs", response.outputs, self._binary)
        return HttpResponse(message.chunks, message.headers)


# The JSON before binary tensors holds no values, so clients send the same one again and again.
@lru_cache(512)
def _parse_once(
    text: bytes, schema: type[RunRequest], max_bytes: int
) -> tuple[RunRequest, list[tensors.Layout]]:
    document = loads(text, schema)
    return document, tensors.sent_layouts(document.inputs, max_bytes)


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidParameter(f"{name} is {brief(value)}; it must be true or false")
    return value


def _only_input(record: Registration, form: str) -> TensorSpec:
    if len(inputs := outer_specs(record, "input")) != 1:
        raise InvalidParameter(
            f"{title(record)} takes {listed(inputs)}; {form} can only be the one input"
        )
    return inputs[0]


def _raw_layout(spec: TensorSpec, record: Registration, size: int) -> tensors.Layout:
    shape = list(spec.shape)
    if shape.count(-1) > 1 and is_batched(record):
        shape[0] = 1
    step = math.prod(side for side in shape if side != -1) * spec.dtype.itemsize
    layout = tensors.Layout(tuple(size // (step or 1) if n == -1 else n for n in shape), spec.dtype)
    if shape.count(-1) > 1 or layout.nbytes != size:
        raise InvalidParameter(
            f"{title(record)}: a raw body of {size} bytes does not settle the shape "
            f"{list(spec.shape)} of {spec.name!r}; name the shape in a JSON header"
        )
    return layout
