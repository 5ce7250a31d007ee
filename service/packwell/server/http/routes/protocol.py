"""The routes of the Open Inference Protocol, with Triton's configuration and statistics."""

from collections.abc import Callable
from typing import Annotated, Any, NotRequired, cast

from fastapi import Depends, Response
from typing_extensions import TypedDict

from packwell import __version__
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.inference_codec import HttpCodec
from packwell.server.http.parameters import (
    After,
    Limit,
    Name,
    Version,
    next_page,
    parse_version,
    run_options,
)
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import InferRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import Handler, Routes, Service
from packwell.server.inference import is_batched
from packwell.server.metrics.recorder import Series
from packwell.store import Registration

routes = Routes("Open Inference Protocol", example_name="upsample")

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
]
# The limits on bytes and work bound a batch. This is the protocol's largest value, an int32.
_ANY_BATCH = (1 << 31) - 1
_RUN_OPTIONS = ("adjustment", "output_size", "output")


class Live(TypedDict):
    live: bool


class Ready(TypedDict):
    ready: bool


class ModelReady(Ready):
    name: str


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[schemas.TensorMetadata]
    outputs: list[schemas.TensorMetadata]


class Statistics(TypedDict):
    model_stats: list[dict[str, Any]]
    next: NotRequired[str | None]


def _model_route(line: str, role: Role, **details: Any) -> Callable[[Handler], Handler]:
    """Register a handler for a model's highest version, and for one named in the path."""

    def register(handler: Handler) -> Handler:
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.add(line.replace("MODEL", model), role, **details)(handler)
        return handler

    return register


@routes.add("GET /v2/health/live", Role.OPEN)
async def live() -> Live:
    """Whether the server answers at all."""
    return {"live": True}


@routes.add("GET /v2/health/ready", Role.OPEN, responses={503: {"model": Ready}})
async def ready(service: Service, response: Response) -> Ready:
    """Whether what is stored has been restored, and the server is not shutting down."""
    response.status_code = 200 if (is_ready := service.ready) else 503
    return {"ready": is_ready}


@routes.add("GET /v2/", Role.READ, include_in_schema=False)
@routes.add("GET /v2", Role.READ)
async def server_metadata() -> ServerMetadata:
    """The server's version and protocol extensions."""
    return {"name": "packwell", "version": __version__, "extensions": EXTENSIONS}


# Before /v2/models/{name}, which would take "stats" for a name.
@routes.add("GET /v2/models/stats", Role.READ, name="statistics")
async def all_statistics(service: Service, limit: Limit = None, after: After = "") -> Statistics:
    """Counts and times since the server started, over all workers."""
    found = await service.statistics(None, None, after, limit and limit + 1)
    names = list(dict.fromkeys(record.name for record, _ in found))
    listed = [
        _statistics(record, series)
        for record, series in found
        if [record.name] != names[limit or len(names) :]
    ]
    return cast(Statistics, {"model_stats": listed, **next_page(names, limit)})


@_model_route("GET MODEL/stats", Role.READ)
async def statistics(service: Service, name: Name, version: Version | None = None) -> Statistics:
    """The counts and times of one model or operator."""
    return {"model_stats": [_statistics(*each) for each in await service.statistics(name, version)]}


@_model_route("GET MODEL", Role.READ)
async def model_metadata(
    service: Service, name: Name, version: Version | None = None
) -> ModelMetadata:
    """The inputs and outputs of a model or an operator; -1 is a free axis."""
    record, versions = await service.metadata(name, version)
    return {
        "name": record.name,
        "versions": [str(number) for number in versions],
        "platform": _platform(record),
        "inputs": schemas.tensors(record.inputs),
        "outputs": schemas.tensors(record.outputs),
    }


@_model_route("GET MODEL/ready", Role.READ)
async def model_ready(service: Service, name: Name, version: Version | None = None) -> ModelReady:
    """200 if a model or an operator can answer; otherwise an error that says why not."""
    await service.check_model_ready(name, version)
    return {"name": name, "ready": True}


@_model_route("GET MODEL/config", Role.READ)
async def model_config(
    service: Service, name: Name, version: Version | None = None
) -> dict[str, Any]:
    """The metadata again, as Triton's ModelConfig."""
    record = (await service.metadata(name, version)).registration
    batched = is_batched(record)
    described = {
        side: [
            {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"][batched:]}
            for t in schemas.tensors(specs)
        ]
        for side, specs in (("input", record.inputs), ("output", record.outputs))
    }
    return {
        "name": record.name,
        "platform": _platform(record),
        "backend": "packwell",
        "version_policy": {"all": {}},
        "max_batch_size": _ANY_BATCH if batched else 0,
        **described,
    }


def _infer_signature(
    name: Name,
    body: InferRequest,
    _: Annotated[None, Depends(run_options)],
    version: Version | None = None,
) -> None: ...


@_model_route(
    "POST MODEL/infer", Role.RUN, raw=_infer_signature, response_model=schemas.InferResult
)
async def infer(request: HttpRequest) -> HttpResponse:
    """Run a model or an operator on JSON, on binary tensors, or on a .npy file."""
    version = parse_version(request.path.get("version", request.query.get("version")))
    # Clients and proxies of this protocol put their own things in the query.
    request.query = {name: value for name, value in request.query.items() if name in _RUN_OPTIONS}
    codec = HttpCodec(request, InferRequest)
    return await request.service.infer(request.path["name"], codec, version)


def _platform(record: Registration) -> str:
    return "onnx_onnxv1" if record.kind == "model" else "packwell_operator"


def _statistics(record: Registration, series: Series) -> dict[str, Any]:
    phases = series.phases._asdict()
    return {
        "name": record.name,
        "version": str(record.version),
        "last_inference": series.last_ms,
        "inference_count": series.batch_rows,
        "execution_count": series.count,
        "inference_stats": {
            "success": {"count": series.count, "ns": series.ns},
            "fail": {"count": series.failures, "ns": series.failure_ns},
            **{phase: {"count": series.count, "ns": ns} for phase, ns in phases.items()},
            # Triton's cache of responses, which packwell does not have.
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "response_stats": {},
        "batch_stats": [],
        "memory_usage": [{"type": "CPU", "id": 0, "byte_size": record.bytes}],
    }
