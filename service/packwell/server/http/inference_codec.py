"""Translates an inference between HTTP and arrays. A body is JSON, binary, .npy or raw bytes."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.operators import TensorSpec
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import InferRequest, RunRequest
from packwell.server.http.response import HttpResponse
from packwell.server.inference.bytes_inputs import has_bytes
from packwell.server.inference.classification import CLASS_BYTES
from packwell.server.inference.requests import InferenceRequest, InferenceResponse, OutputOptions
from packwell.server.inference.signature import (
    is_batched,
    quoted_names,
    served_specs,
    task_output,
    title,
)
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.wire import npy, tensors
from packwell.wire.datatypes import holds_floats
from packwell.wire.documents import brief, loads
from packwell.wire.json_arrays import search

_FLOAT_TEXT_BYTES = 24  # the most that one element takes as JSON
_CACHED_JSON_BYTES = 1024


class HttpCodec:
    """Decodes one request's body, and encodes its answer in the form that it asked for."""

    def __init__(self, request: HttpRequest, schema: type[RunRequest]) -> None:
        self._request = request
        self._schema = schema
        self._id: str | None = None
        self._is_npy = False
        self._document: RunRequest | None = None  # kept if reading the urgency has parsed it
        self._binary_outputs: set[str] = set()
        self._body = request.body
        self._reserve = request.reservation.add
        self.nbytes = request.body.nbytes
        self.is_light = request.body.is_light

    async def urgency(self) -> Urgency:
        """Return the priority and the timeout. A long body is parsed off the event loop."""
        if self.is_light:
            return self._parse_urgency()
        request = self._request
        return await request.worker.translations.call_for(request.tenant, self._parse_urgency)

    def decode(self, registration: Registration) -> InferenceRequest:
        """Return the request as arrays, and remember the form that each output should take."""
        payload = self._body.payload()
        query = self._request.query
        max_bytes = self._request.worker.settings.max_request_bytes
        parameters: dict[str, Any] = {}
        requested: list[tuple[str, Mapping[str, Any]]] = []
        if payload.form == "document":
            if len(payload.binary) and len(payload.document) <= _CACHED_JSON_BYTES:
                document, layouts = _parse_cached(bytes(payload.document), self._schema, max_bytes)
            else:
                document = self._document or loads(payload.document, self._schema, self._reserve)
                layouts = tensors.sent_layouts(document.inputs, max_bytes)
            arrays = tensors.read(document.inputs, layouts, payload.binary, self._reserve)
            self._id = document.id
            parameters = document.parameters or {}
            requested = [
                (output.name, output.parameters or {}) for output in document.outputs or ()
            ]
        elif payload.form == "npy":
            spec = _only_input(registration, "a .npy body")
            self._is_npy = True
            arrays = {spec.name: npy.decode(payload.binary, max_bytes, self._reserve)}
        else:
            spec = _only_input(registration, "a raw body")
            layout = _raw_layout(spec, registration, len(payload.binary))
            arrays = {spec.name: tensors.from_bytes(payload.binary, layout, self._reserve)}

        if not requested:
            requested = [(name, {}) for name in _default_outputs(registration, arrays, query)]
        if self._is_npy and len(requested) != 1:
            offered = served_specs(registration, "output")
            raise InvalidParameter(
                f"{title(registration)} gives {quoted_names(offered)}, and a .npy file "
                "holds one array; choose with ?output=NAME"
            )
        binary = _flag(parameters, "binary_data_output", payload.form != "document")
        self._binary_outputs = {
            name for name, options in requested if _flag(options, "binary_data", binary)
        }
        self._request.answers_in_text = not self._is_npy and len(self._binary_outputs) < len(
            requested
        )
        outputs = [OutputOptions.of(name, options) for name, options in requested]
        return InferenceRequest.of(arrays, outputs, query | parameters)

    def encode(self, response: InferenceResponse) -> HttpResponse:
        """Return the answer ready to send, after reserving the most memory that it may take."""
        request = self._request
        text_bytes = self._most_text_bytes(response)
        if text_bytes > (limit := request.worker.settings.max_run_bytes):
            raise TooLarge(
                f"{title(response.registration)}: as text, the outputs would pass the limit of "
                f"{limit} bytes; set the parameter binary_data_output"
            )
        reserved = text_bytes + sum(array.nbytes for array in response.outputs.values())
        if not request.sends_views:
            reserved *= 2  # It will be joined.
        self._reserve(reserved)
        if self._is_npy:
            (array,) = response.outputs.values()
            encoded = HttpResponse(npy.encode(array), {"content-type": npy.MEDIA_TYPE})
        else:
            encoded = self._encode_document(response)
        encoded.prepare(request.headers.get("accept-encoding", ""), keep_views=request.sends_views)
        self._reserve(encoded.size - reserved)
        return encoded

    def _parse_urgency(self) -> Urgency:
        text = self._body.payload().document
        if search(text, b'"priority"') < 0 and search(text, b'"timeout"') < 0:
            return Urgency()
        self._document = loads(text, self._schema, self._reserve)
        return Urgency.of(self._document.parameters or {})

    def _most_text_bytes(self, response: InferenceResponse) -> int:
        """Return a bound on the size of the outputs that will be written as text."""
        text_bytes = 0
        for name, array in response.outputs.items():
            if array.dtype.kind == "O":
                text_bytes += array.size * CLASS_BYTES
            elif not self._is_npy and name not in self._binary_outputs:
                width = _FLOAT_TEXT_BYTES if holds_floats(array.dtype) else 2 + 3 * array.itemsize
                text_bytes += array.size * width
        return text_bytes

    def _encode_document(self, response: InferenceResponse) -> HttpResponse:
        registration = response.registration
        fields = {}
        if self._schema is InferRequest:
            fields = {"model_name": registration.name, "model_version": str(registration.version)}
        if self._id is not None:
            fields["id"] = self._id
        message = tensors.encode(fields, "outputs", response.outputs, self._binary_outputs)
        return HttpResponse(message.chunks, message.headers)


# The JSON before binary tensors holds no values, so clients send the same one again and again.
@lru_cache(512)
def _parse_cached(
    text: bytes, schema: type[RunRequest], max_bytes: int
) -> tuple[RunRequest, list[tensors.Layout]]:
    document = loads(text, schema)
    return document, tensors.sent_layouts(document.inputs, max_bytes)


def _default_outputs(
    registration: Registration, inputs: Mapping[str, np.ndarray], query: Mapping[str, str]
) -> Iterable[str]:
    """Return the outputs for a body that names none: the one in the query, or else all."""
    if name := query.get("output"):
        return [name]
    return [task_output(registration)] if has_bytes(inputs) else registration.signature.outputs


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    """Return a parameter that must be true or false."""
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidParameter(f"{name} is {brief(value)}; it must be true or false")
    return value


def _only_input(registration: Registration, form: str) -> TensorSpec:
    """Return the model's one input, or raise since a body of this `form` cannot name several."""
    if len(inputs := served_specs(registration, "input")) != 1:
        raise InvalidParameter(
            f"{title(registration)} takes {quoted_names(inputs)}; {form} can only be the one input"
        )
    return inputs[0]


def _raw_layout(spec: TensorSpec, registration: Registration, size: int) -> tensors.Layout:
    """Infer an input's shape from the size of a raw body, or raise if that does not settle it."""
    shape = list(spec.shape)
    if shape.count(-1) > 1 and is_batched(registration):
        shape[0] = 1
    step = math.prod(side for side in shape if side != -1) * spec.dtype.itemsize
    free_side = size // (step or 1)
    layout = tensors.Layout(tuple(free_side if side == -1 else side for side in shape), spec.dtype)
    if shape.count(-1) > 1 or layout.nbytes != size:
        raise InvalidParameter(
            f"{title(registration)}: a raw body of {size} bytes does not settle the shape "
            f"{list(spec.shape)} of {spec.name!r}; name the shape in a JSON header"
        )
    return layout
