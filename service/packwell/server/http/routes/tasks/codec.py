"""Does what all routes for texts share: it parses a body, runs its call, and sends the answer."""

from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field

from packwell.errors import InvalidParameter
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.inference.calls import TaskCall
from packwell.server.inference.requests import InferenceRequest, InferenceResponse
from packwell.server.protocol import parse_version
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.wire.documents import AnyDocument, Document
from packwell.wire.results import Embeddings

_FLOAT_BYTES = 56  # as a Python object, and then as text


class TaskDocument(Document):
    """A request with texts or pictures. An unknown field might change a result, and is refused."""

    holds_files = True

    truncate: bool | None = Field(None, description="False refuses a text that is too long.")

    @property
    def truncates(self) -> bool:
        return self.truncate is not False


def example(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


def name_and_version(model: str) -> tuple[str, int | None]:
    """Read `NAME` or `NAME:VERSION`."""
    name, colon, version = model.partition(":")
    return name, parse_version(version) if colon else None


def listed_inputs(given: object) -> list[Any]:
    """Return one input or several as a list, and refuse token ids."""
    inputs = given if isinstance(given, list) else [given]
    if not inputs:
        raise InvalidParameter("the list of inputs is empty")
    first = inputs[0][0] if isinstance(inputs[0], list) and inputs[0] else inputs[0]
    if type(first) is int:
        raise InvalidParameter(
            "the input holds token ids, whose vocabulary is unknown: send the texts. LangChain's "
            "OpenAIEmbeddings does so with check_embedding_ctx_length=False"
        )
    return inputs


async def parsed(request: HttpRequest, schema: type[AnyDocument]) -> AnyDocument:
    """Parse the body. A long one is parsed off the event loop."""
    if request.body.is_light:
        return request.document(schema)
    return await request.worker.translations.call_for(request.tenant, request.document, schema)


async def run(
    request: HttpRequest, model: str, call: TaskCall, answer: Callable[[Any], object]
) -> HttpResponse:
    """Have a model do a call, and respond with the JSON that `answer` makes of the result."""
    name, version = name_and_version(model)
    return await request.worker.inference.infer(name, _TaskCodec(request, call, answer), version)


class _TaskCodec:
    is_light = False  # Tokenizing is never done on the event loop.

    def __init__(
        self, request: HttpRequest, call: TaskCall, answer: Callable[[Any], object]
    ) -> None:
        self._request, self._call, self._answer = request, call, answer
        self.nbytes = request.body.nbytes

    async def urgency(self) -> Urgency:
        return Urgency()

    def decode(self, registration: Registration) -> InferenceRequest:
        return InferenceRequest({}, call=self._call)

    def encode(self, response: InferenceResponse) -> HttpResponse:
        request, result = self._request, response.result
        reserved = result.vectors.size * _FLOAT_BYTES if isinstance(result, Embeddings) else 0
        request.reservation.add(reserved)
        encoded = HttpResponse.of(self._answer(result))
        encoded.prepare(request.headers.get("accept-encoding", ""), keep_views=request.sends_views)
        request.reservation.add(encoded.size - reserved)
        return encoded
