"""The Open Inference Protocol, with Triton's configuration and statistics extensions."""

from collections.abc import Callable
from typing import Any

from typing_extensions import TypedDict

from packwell import __version__
from packwell.errors import InvalidState
from packwell.server import inference
from packwell.server.access import Role
from packwell.server.http import response_schemas as views
from packwell.server.http.request import Call
from packwell.server.http.request_schemas import InferRequest
from packwell.server.http.response import Answer
from packwell.server.http.routes.models import choose
from packwell.server.http.routes.operators import RUN_QUERY
from packwell.server.http.routing import Handler, Routes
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
    inputs: list[views.TensorMetadata]
    outputs: list[views.TensorMetadata]


class Statistics(TypedDict):
    model_stats: list[dict[str, Any]]


def _model_route(line: str, role: Role, **details: Any) -> Callable[[Handler], Handler]:
    """Register a handler for a model's highest version, and for one named in the path."""

    def register(handler: Handler) -> Handler:
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.add(line.replace("MODEL", model), role, **details)(handler)
        return handler

    return register


@routes.add("GET /v2/health/live", Role.OPEN)
async def live(call: Call) -> Live:
    """Whether the server answers at all."""
    return {"live": True}


@routes.add("GET /v2/health/ready", Role.OPEN, answer=Ready, statuses=(200, 503))
async def ready(call: Call) -> Answer:
    """Whether what is stored has been restored, and the server is not shutting down."""
    is_ready = call.service.ready
    return Answer.of({"ready": is_ready}, 200 if is_ready else 503)


@routes.add("GET /v2/", Role.READ)
@routes.add("GET /v2", Role.READ)
async def server_metadata(call: Call) -> ServerMetadata:
    """The server's version and protocol extensions."""
    return {"name": "packwell", "version": __version__, "extensions": EXTENSIONS}


# Before /v2/models/{name}, which would take "stats" for a name.
@_model_route("GET MODEL/stats", Role.READ)
@routes.add("GET /v2/models/stats", Role.READ)
def statistics(call: Call) -> Statistics:
    """Counts and times since the server started, over all workers."""
    records = call.service.store.registrations(name=call.path.get("name"))
    if "version" in call.path:
        records = [choose(records, call.version)]
    counted = call.service.report().served
    return {"model_stats": [_statistics(r, counted[r.name, r.version]) for r in records]}


@_model_route("GET MODEL", Role.READ)
def model_metadata(call: Call) -> ModelMetadata:
    """The inputs and outputs of a model or an operator; -1 is a free axis."""
    versions = call.service.versions(call.name)
    record = choose(versions, call.version)
    return {
        "name": record.name,
        "versions": [str(other.version) for other in versions],
        "platform": _platform(record),
        "inputs": views.tensors(record.inputs),
        "outputs": views.tensors(record.outputs),
    }


@_model_route("GET MODEL/ready", Role.READ)
def model_ready(call: Call) -> ModelReady:
    """200 if a model or an operator can answer; otherwise an error that says why not."""
    if not call.service.scanned:
        raise InvalidState("the server is still reading --models")
    record = choose(call.service.versions(call.name), call.version)
    if not record.ready:
        raise InvalidState(record.failure or f"{record.kind} {record.name!r} is unloaded")
    return {"name": record.name, "ready": True}


@_model_route("GET MODEL/config", Role.READ)
def model_config(call: Call) -> dict[str, Any]:
    """The metadata again, as Triton's ModelConfig."""
    record = choose(call.service.versions(call.name), call.version)
    batched = views.is_batched(record)
    described = {
        side: [
            {"name": t["name"], "data_type": f"TYPE_{t['datatype']}", "dims": t["shape"][batched:]}
            for t in views.tensors(specs)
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


@_model_route(
    "POST MODEL/infer", Role.RUN, body=InferRequest, answer=views.InferResult, query=RUN_QUERY
)
def infer(call: Call) -> Answer:
    """Run a model or an operator on JSON, on binary tensors, or on a .npy file."""
    served = call.service.served(call.name, call.version)
    # Clients and proxies of this protocol put their own things in the query.
    call.query = {name: value for name, value in call.query.items() if name in RUN_QUERY}
    fields = {"model_name": served.name, "model_version": str(served.version)}
    return inference.infer(call, served, InferRequest, fields)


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
