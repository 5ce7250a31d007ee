"""Serves the labels of texts and pictures, and the entities of texts."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from packwell.server.access import Role
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routes.tasks import codec
from packwell.server.http.routing import Routes
from packwell.tasks.calls import Classify
from packwell.wire.results import Classification, Tagging

routes = Routes("Classification", takes_keys=True)

_ONE_OR_MORE = BeforeValidator(
    lambda given: [given] if isinstance(given, str) else given, str | list[str]
)


class ClassifyRequest(codec.TaskDocument):
    model_config = codec.example(model="classifier", input="A first sentence.")

    model: Annotated[list[str], _ONE_OR_MORE] = Field(
        description="`NAME` or `NAME:VERSION`, or a list of them."
    )
    input: Any = Field(description='A string, `{"text", "text_pair"}`, `{"image"}`, or a list.')
    raw_scores: bool = Field(False, description="Give the logits as `probs`.")


def _signature(body: ClassifyRequest) -> None:
    """Declare the body of `classify` for the OpenAPI document."""


@routes.add("POST /v1/classify", Role.RUN, raw=_signature)
async def classify(request: HttpRequest) -> HttpResponse:
    """Return each input's likeliest label and all probabilities, or a tagger's entities.

    Several models answer in turn, and the layers that they have in common are computed once.
    """
    body = await codec.parsed(request, ClassifyRequest)

    def answer(results: Sequence[list[Classification | Tagging]]) -> object:
        data = [
            {"model": model, "index": index, **vars(each)}
            for model, own in zip(body.model, results, strict=True)
            for index, each in enumerate(own)
        ]
        tokens = sum(each.tokens for own in results for each in own)
        return {"data": data, "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)}

    call = Classify(codec.listed_inputs(body.input), body.truncates, raw_scores=body.raw_scores)
    return await codec.run_all(request, body.model, call, answer)
