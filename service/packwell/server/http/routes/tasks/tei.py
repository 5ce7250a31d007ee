"""Serves each model at /tei/NAME, as a server of text-embeddings-inference would."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt

from packwell import __version__
from packwell.errors import Error, InvalidParameter, Overloaded
from packwell.server.access import Role
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routes.tasks import codec
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.server.inference.signature import required_task
from packwell.store import Registration, Task
from packwell.tasks.calls import Classify, Embed, Rerank
from packwell.tasks.scores import unit_vectors
from packwell.wire.documents import Document
from packwell.wire.results import Classification, Embeddings, Ranking, Tagging
from packwell.wire.statuses import status_of


def _error_body(message: str, error: Error) -> object:
    kind = "Backend" if status_of(error) >= 500 else "Validation"
    kind = "Overloaded" if isinstance(error, Overloaded) else kind
    return {"error": message, "error_type": kind, "code": error.code}


routes = Routes(
    "Text Embeddings Inference", example_name="encoder", error_body=_error_body, takes_keys=True
)


class _TeiDocument(codec.TaskDocument):
    truncation_direction: Literal["right", "Right"] | None = None


class TeiEmbedRequest(_TeiDocument):
    model_config = codec.example(inputs="A first sentence.")

    inputs: Any
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: PositiveInt | None = None


class TeiRerankRequest(_TeiDocument):
    model_config = codec.example(query="A fruit", texts=["Paris", "Pear"])

    query: str
    texts: list[Any]
    raw_scores: bool = False
    return_text: bool = False


class TeiPredictRequest(_TeiDocument):
    model_config = codec.example(inputs="A first sentence.")

    inputs: Any = Field(description='`["a", "b"]` is one pair, and `[["a"], ["b"]]` two texts.')
    raw_scores: bool = False


class _Sentences(Document):
    source_sentence: str
    sentences: list[str] = Field(min_length=1)


class _SimilarityParameters(_TeiDocument):
    prompt_name: str | None = None


class TeiSimilarityRequest(Document):
    model_config = codec.example(inputs={"source_sentence": "A fruit", "sentences": ["Pear"]})
    holds_files = True

    inputs: _Sentences
    parameters: _SimilarityParameters = _SimilarityParameters(truncate=None)


class _PipelineParameters(Document):
    top_k: PositiveInt | None = None
    function_to_apply: Literal["none"] | None = None


class _PipelineRequest(_TeiDocument):
    """What huggingface_hub's client sends for `text_classification`."""

    inputs: Any
    parameters: _PipelineParameters = _PipelineParameters()


class _AnyRequest(codec.TaskDocument):
    model_config = ConfigDict(extra="ignore")

    inputs: Any = None


def _embed_signature(name: str, body: TeiEmbedRequest) -> None:
    """Declare the parameters of `tei_embed` for the OpenAPI document."""


def _rerank_signature(name: str, body: TeiRerankRequest) -> None:
    """Declare the parameters of `tei_rerank` for the OpenAPI document."""


def _similarity_signature(name: str, body: TeiSimilarityRequest) -> None:
    """Declare the parameters of `tei_similarity` for the OpenAPI document."""


def _predict_signature(name: str, body: TeiPredictRequest) -> None:
    """Declare the parameters of `tei_predict` for the OpenAPI document."""


@routes.add("POST /tei/{name}/embed", Role.RUN, raw=_embed_signature)
async def tei_embed(request: HttpRequest) -> HttpResponse:
    """Return a vector for each text, of length 1 unless `normalize` is false."""
    body = await codec.parsed(request, TeiEmbedRequest)

    def answer(result: Embeddings) -> object:
        return unit_vectors(result.vectors) if body.normalize else result.vectors

    if body.dimensions and not body.normalize:
        raise InvalidParameter("dimensions always normalizes: cut the whole vectors yourself")
    call = Embed(
        codec.listed_inputs(body.inputs), body.truncates, body.prompt_name, body.dimensions
    )
    return await codec.run(request, request.path_params["name"], call, answer)


@routes.add("POST /tei/{name}/similarity", Role.RUN, raw=_similarity_signature)
async def tei_similarity(request: HttpRequest) -> HttpResponse:
    """Return the cosine of each sentence to the source sentence."""
    body = await codec.parsed(request, TeiSimilarityRequest)

    def answer(result: Embeddings) -> object:
        vectors = unit_vectors(result.vectors)
        return (vectors[1:] * vectors[0]).sum(1)

    texts, options = [body.inputs.source_sentence, *body.inputs.sentences], body.parameters
    call = Embed(texts, options.truncates, options.prompt_name)
    return await codec.run(request, request.path_params["name"], call, answer)


@routes.add("POST /tei/{name}/rerank", Role.RUN, raw=_rerank_signature)
async def tei_rerank(request: HttpRequest) -> HttpResponse:
    """Score each text for a query, best first."""
    body = await codec.parsed(request, TeiRerankRequest)

    def answer(ranking: Ranking) -> object:
        rows: list[dict[str, Any]] = [{"index": r.index, "score": r.score} for r in ranking]
        return (
            [row | {"text": body.texts[row["index"]]} for row in rows] if body.return_text else rows
        )

    call = Rerank(body.texts, body.truncates, query=body.query, raw_scores=body.raw_scores)
    return await codec.run(request, request.path_params["name"], call, answer)


@routes.add("POST /tei/{name}/predict", Role.RUN, raw=_predict_signature)
async def tei_predict(request: HttpRequest) -> HttpResponse:
    """Score each label, best first: for one input, or in a list for each of several."""
    body = await codec.parsed(request, TeiPredictRequest)
    given = body.inputs
    is_batch = isinstance(given, list) and all(isinstance(each, list) for each in given)
    inputs = [
        each[0] if isinstance(each, list) and len(each) == 1 else each
        for each in codec.listed_inputs(given if is_batch else [given])
    ]

    def answer(results: list[Classification | Tagging]) -> object:
        return list(map(_scores, results)) if is_batch else _scores(results[0])

    call = Classify(inputs, body.truncates, raw_scores=body.raw_scores)
    return await codec.run(request, request.path_params["name"], call, answer)


@routes.add("POST /tei/{name}", Role.RUN, raw=_embed_signature)
async def tei_call(request: HttpRequest) -> HttpResponse:
    """Embed, compare, rerank or classify, whichever the model is for."""
    model = request.path_params["name"]
    kind = _model_type((await _described(request, model))[1])
    if kind == "reranker":
        return await tei_rerank(request)
    if kind == "embedding":
        inputs = (await codec.parsed(request, _AnyRequest)).inputs
        is_similarity = isinstance(inputs, dict) and "source_sentence" in inputs
        return await (tei_similarity if is_similarity else tei_embed)(request)
    body = await codec.parsed(request, _PipelineRequest)
    top_k, is_raw = body.parameters.top_k, body.parameters.function_to_apply == "none"
    call = Classify(codec.listed_inputs(body.inputs), body.truncates, raw_scores=is_raw)
    return await codec.run(request, model, call, lambda rows: [_scores(r)[:top_k] for r in rows])


@routes.add("GET /tei/{name}/info", Role.READ)
async def tei_info(request: CurrentRequest, name: str) -> dict[str, Any]:
    """Describe the model and its limits."""
    registration, task = await _described(request, name)
    kind, labels = _model_type(task), task["labels"]
    details: dict[str, object] = {"pooling": "+".join(task["pooling"]) or None}
    if kind != "embedding":
        ids = {label: number for number, label in enumerate(labels)}
        details = {"id2label": dict(enumerate(labels)), "label2id": ids}
    return {
        "model_id": registration.name,
        "served_model_name": name,
        "model_sha": registration.digest,
        "model_type": {kind: details},
        "max_input_length": task["max_tokens"],
        "max_client_batch_size": request.worker.settings.max_inputs,
        "auto_truncate": True,
        "version": __version__,
    }


@routes.add("GET /tei/{name}/health", Role.READ)
async def tei_health(request: CurrentRequest, name: str) -> dict[str, bool]:
    """Answer 200 if the model can run."""
    await request.worker.reads.call(request.repository.check_ready, *codec.name_and_version(name))
    return {"ready": True}


async def _described(request: HttpRequest, model: str) -> tuple[Registration, Task]:
    describe = request.repository.describe_served
    registration, _ = await request.worker.reads.call(describe, *codec.name_and_version(model))
    return registration, required_task(registration)


def _model_type(task: Task) -> str:
    if task["kind"] == "embedding":
        return "embedding"
    return "reranker" if len(task["labels"]) == 1 else "classifier"


def _scores(result: Classification | Tagging) -> list[dict[str, object]]:
    if isinstance(result, Tagging):
        raise InvalidParameter("this model is a tagger: call it at /v1/classify")
    pairs = sorted(zip(result.labels, result.probs, strict=True), key=lambda pair: -pair[1])
    return [{"label": label, "score": score} for label, score in pairs]
