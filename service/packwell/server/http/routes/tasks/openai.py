"""Serves embeddings and the list of models as OpenAI's API does."""

import base64
from functools import partial
from typing import Any, Literal

from fastapi import Response
from pydantic import Field, PositiveInt

from packwell.errors import Error
from packwell.server.access import Role
from packwell.server.http.listing import listing
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routes.tasks import codec
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.tasks.calls import Embed
from packwell.wire.results import Embeddings
from packwell.wire.statuses import status_of


def _error_body(message: str, error: Error) -> object:
    kind = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": error.code}}


routes = Routes("OpenAI's API", example_name="encoder", error_body=_error_body, takes_keys=True)


class EmbeddingRequest(codec.TaskDocument):
    model_config = codec.example(model="encoder", input="A first sentence.")

    model: str = Field(description="`NAME` or `NAME:VERSION`.")
    input: Any = Field(description='A string, `{"text", "text_pair"}`, `{"image"}`, or a list.')
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    user: str | None = Field(None, description="It has no effect.")


def _signature(body: EmbeddingRequest) -> None:
    """Declare the body of `embeddings` for the OpenAPI document."""


@routes.add("POST /v1/embeddings", Role.RUN, raw=_signature)
async def embeddings(request: HttpRequest) -> HttpResponse:
    """Return a vector for each text or picture."""
    body = await codec.parsed(request, EmbeddingRequest)
    call = Embed(codec.listed_inputs(body.input), body.truncates, body.prompt_name, body.dimensions)
    return await codec.run(request, body.model, call, partial(_answer, body))


@routes.add("GET /v1/models", Role.READ)
async def list_task_models(request: CurrentRequest) -> Response:
    """List the models that take texts or pictures."""
    stored = await request.worker.reads.call(request.repository.registrations, "model")
    names = dict.fromkeys(each.name for each in stored if each.ready and each.task)
    return await listing(request, "data", map(_model, names), {"object": "list"})


@routes.add("GET /v1/models/{name}", Role.READ)
async def describe_task_model(request: CurrentRequest, name: str) -> dict[str, Any]:
    """Describe one model as the list does."""
    await request.worker.reads.call(request.repository.check_ready, *codec.name_and_version(name))
    return _model(name)


def _model(name: str) -> dict[str, Any]:
    # Clients require a time, and the store keeps none.
    return {"id": name, "object": "model", "created": 0, "owned_by": "packwell"}


def _answer(body: EmbeddingRequest, result: Embeddings) -> object:
    is_packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if is_packed else vector,
            "tokens": result.tokens[index],
            "truncated": result.truncated[index],
        }
        for index, vector in enumerate(result.vectors)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens))
    return {"object": "list", "model": body.model, "data": data, "usage": usage}
