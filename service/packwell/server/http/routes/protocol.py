"""Serves the Open Inference Protocol's routes, with Triton's configuration and statistics."""

from collections.abc import Callable
from typing import Annotated, Any, NotRequired

from fastapi import Depends, Response
from typing_extensions import TypedDict

from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.inference_codec import HttpCodec
from packwell.server.http.listing import listing
from packwell.server.http.parameters import (
    After,
    Limit,
    Name,
    Version,
    next_page,
    one_more,
    run_options,
)
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import InferRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import CurrentRequest, CurrentWorker, Handler, Routes

routes = Routes("Open Inference Protocol", example_name="upsample", takes_keys=True)

_RUN_OPTIONS = ("adjustment", "output_size", "output")


class Live(TypedDict):
    live: bool


class Ready(TypedDict):
    ready: bool


class ModelReady(Ready):
    name: str


class Statistics(TypedDict):
    model_stats: list[dict[str, Any]]
    next: NotRequired[str | None]


def _model_route(line: str, role: Role, **details: Any) -> Callable[[Handler], Handler]:
    """Register a handler for a model's default version, and for one named in the path."""

    def register(handler: Handler) -> Handler:
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.add(line.replace("MODEL", model), role, **details)(handler)
        return handler

    return register


@routes.add("GET /v2/health/live", Role.OPEN)
async def live() -> Live:
    """Say that the server answers at all."""
    return {"live": True}


@routes.add("GET /v2/health/ready", Role.OPEN, responses={503: {"model": Ready}})
async def ready(worker: CurrentWorker, response: Response) -> Ready:
    """Say whether the stored models have been restored, and the server is not shutting down."""
    is_ready = worker.ready
    response.status_code = 200 if is_ready else 503
    return {"ready": is_ready}


@routes.add("GET /v2/", Role.READ, include_in_schema=False)
@routes.add("GET /v2", Role.READ)
async def server_metadata() -> protocol.ServerMetadata:
    """Return the server's version and its protocol extensions."""
    return protocol.server_metadata()


# This comes before /v2/models/{name}, which would take "stats" for a name.
@routes.add("GET /v2/models/stats", Role.READ, name="statistics", response_model=Statistics)
async def all_statistics(
    request: CurrentRequest, limit: Limit = None, after: After = ""
) -> Response:
    """Return every model's counts and times since the server started, over all workers."""
    worker = request.worker
    counts = await worker.reads.call(
        request.repository.statistics, after=after, limit=one_more(limit)
    )
    page = next_page(dict.fromkeys(registration.name for registration, _ in counts), limit)
    # Where another page follows, its first name was fetched too.
    left_out = counts[-1][0].name if page.get("next") else None
    rows = (
        protocol.statistics(registration, series)
        for registration, series in counts
        if registration.name != left_out
    )
    return await listing(request, "model_stats", rows, page)


@_model_route("GET MODEL/stats", Role.READ)
async def statistics(
    request: CurrentRequest, name: Name, version: Version | None = None
) -> Statistics:
    """Return the counts and times of one model or operator."""
    counts = await request.worker.reads.call(request.repository.statistics, name, version)
    return {
        "model_stats": [
            protocol.statistics(registration, series) for registration, series in counts
        ]
    }


@_model_route("GET MODEL", Role.READ)
async def model_metadata(
    request: CurrentRequest, name: Name, version: Version | None = None
) -> protocol.ModelMetadata:
    """Return the inputs and outputs of a model or an operator; -1 is a free axis."""
    model = await request.worker.reads.call(request.repository.describe_served, name, version)
    return protocol.model_metadata(*model)


@_model_route("GET MODEL/ready", Role.READ)
async def model_ready(
    request: CurrentRequest, name: Name, version: Version | None = None
) -> ModelReady:
    """Answer 200 if a model or an operator can run, and otherwise an error that says why not."""
    await request.worker.reads.call(request.repository.check_ready, name, version)
    return {"name": name, "ready": True}


@_model_route("GET MODEL/config", Role.READ)
async def model_config(
    request: CurrentRequest, name: Name, version: Version | None = None
) -> dict[str, Any]:
    """Return the metadata of a model or an operator as Triton's ModelConfig."""
    model = await request.worker.reads.call(request.repository.describe_served, name, version)
    return protocol.model_config(model.registration)


def _infer_signature(
    name: Name,
    body: InferRequest,
    _: Annotated[None, Depends(run_options)],
    version: Version | None = None,
) -> None:
    """Declare the parameters of `infer` for the OpenAPI document."""


@_model_route(
    "POST MODEL/infer", Role.RUN, raw=_infer_signature, response_model=schemas.InferResult
)
async def infer(request: HttpRequest) -> HttpResponse:
    """Run a model or an operator on JSON, on binary tensors, or on a .npy file."""
    version_text = request.path_params.get("version", request.query.get("version"))
    version = None if version_text is None else protocol.parse_version(version_text)
    # Clients and proxies of this protocol put their own things in the query.
    request.query = {name: value for name, value in request.query.items() if name in _RUN_OPTIONS}
    codec = HttpCodec(request, InferRequest)
    return await request.worker.inference.infer(request.path_params["name"], codec, version)
