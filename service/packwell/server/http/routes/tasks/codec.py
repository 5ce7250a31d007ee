"""Does what all routes for texts share: it parses a body, runs its call, and sends the answer."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ConfigDict, Field

from packwell.errors import InvalidParameter, TooLarge
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.inference.requests import InferenceRequest, InferenceResponse
from packwell.server.protocol import parse_version
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.tasks.calls import Call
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
    request: HttpRequest, model: str, call: Call, answer: Callable[[Any], object]
) -> HttpResponse:
    """Have a model do a call, and respond with the JSON that `answer` makes of the result."""
    return await run_all(request, [model], call, lambda results: answer(results[0]))


async def run_all(
    request: HttpRequest,
    models: Sequence[str],
    call: Call,
    answer: Callable[[Sequence[Any]], object],
) -> HttpResponse:
    """Have each of several models do one call. `answer` gets their results in turn."""
    settings = request.worker.settings
    if not models:
        raise InvalidParameter("the list of models is empty")
    if len(models) > settings.max_models:
        raise TooLarge(
            f"the request names {len(models)} models, past the limit of {settings.max_models}: "
            "split it, or raise max_models"
        )
    if len(models) > 1 and len(models) * len(call.inputs) > settings.max_inputs:
        raise TooLarge(
            f"{len(models)} models times {len(call.inputs)} inputs is past the limit of "
            f"{settings.max_inputs}: split the request, or raise max_inputs"
        )
    names = list(map(name_and_version, models))
    return await request.worker.inference.infer_all(names, _TaskCodec(request, call, answer))


class _TaskCodec:
    def __init__(
        self, request: HttpRequest, call: Call, answer: Callable[[Sequence[Any]], object]
    ) -> None:
        self._request, self._call, self._answer = request, call, answer
        self.nbytes, self.is_light = request.body.nbytes, request.body.is_light

    async def urgency(self) -> Urgency:
        return Urgency()

    def decode(self, registration: Registration) -> InferenceRequest:
        return InferenceRequest({}, call=self._call)

    def encode(self, response: InferenceResponse) -> HttpResponse:
        request, results = self._request, response.results
        floats = sum(each.vectors.size for each in results if isinstance(each, Embeddings))
        request.reservation.add(reserved := floats * _FLOAT_BYTES)
        encoded = HttpResponse.of(self._answer(results))
        encoded.prepare(request.headers.get("accept-encoding", ""), keep_views=request.sends_views)
        request.reservation.add(encoded.size - reserved)
        return encoded
