"""Implements the methods of the inference service and of gRPC's standard health service."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from packwell.errors import InvalidState, NotFound
from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.grpc import messages
from packwell.server.grpc.codec import GrpcCodec
from packwell.server.grpc.messages import Message, Schema
from packwell.server.grpc.request import GrpcRequest
from packwell.server.management.repository import Description
from packwell.wire.documents import Reserve, brief
from packwell.wire.tensors import Chunk
from packwell.wire.triton import grpc_service

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
STREAM_INFER = f"/{INFERENCE}/ModelStreamInfer"
WATCH = f"/{HEALTH}/Watch"
# A HealthCheckResponse, whose only field is its status.
SERVING = b"\x08\x01"
NOT_SERVING = b"\x08\x02"
SERVICE_UNKNOWN = b"\x08\x03"

_KSERVE_SUCCEEDED = b"\x10\x01"  # field 2, true
_INFER_RESPONSE = 2  # the field of a ModelStreamInferResponse
# Each request of a stream has just one answer. Protobuf merges this into the fields before it.
_FINAL_RESPONSE = grpc_service.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()

Answer = list[Chunk]
Handler = Callable[[GrpcRequest], Awaitable[Answer]]


class Method(NamedTuple):
    """A gRPC method: the role that it needs, the schema of its request, and its handler."""

    path: str
    role: Role
    schema: Schema
    handler: Handler
    takes_keys: bool


METHODS: dict[str, Method] = {}


def _method(
    name: str,
    role: Role,
    schema: Schema = messages.EMPTY,
    service: str = INFERENCE,
    *,
    takes_keys: bool = False,
) -> Callable[[Handler], Handler]:
    """Return a decorator that adds a handler to `METHODS`. It is closed to keys by default."""

    def register(handler: Handler) -> Handler:
        path = f"/{service}/{name}"
        METHODS[path] = Method(path, role, schema, handler, takes_keys)
        return handler

    return register


@_method("Watch", Role.OPEN, messages.HEALTH_CHECK, HEALTH)
@_method("Check", Role.OPEN, messages.HEALTH_CHECK, HEALTH)
async def check_health(request: GrpcRequest) -> Answer:
    if (name := request.message.get("service", "")) not in ("", INFERENCE):
        raise NotFound(f"there is no service {brief(name)}")
    return [SERVING if request.worker.ready else NOT_SERVING]


@_method("ServerLive", Role.OPEN)
async def live(request: GrpcRequest) -> Answer:
    return _answer(grpc_service.ServerLiveResponse, live=True)


@_method("ServerReady", Role.OPEN)
async def ready(request: GrpcRequest) -> Answer:
    return _answer(grpc_service.ServerReadyResponse, ready=request.worker.ready)


@_method("ServerMetadata", Role.READ, takes_keys=True)
async def server_metadata(request: GrpcRequest) -> Answer:
    return _answer(grpc_service.ServerMetadataResponse, **protocol.server_metadata())


@_method("ModelReady", Role.READ, messages.MODEL, takes_keys=True)
async def model_ready(request: GrpcRequest) -> Answer:
    worker = request.worker
    try:
        await worker.reads.call(request.repository.check_ready, *_model(request.message))
    except (InvalidState, NotFound):
        return _answer(grpc_service.ModelReadyResponse, ready=False)
    return _answer(grpc_service.ModelReadyResponse, ready=True)


@_method("ModelMetadata", Role.READ, messages.MODEL, takes_keys=True)
async def model_metadata(request: GrpcRequest) -> Answer:
    model = await _describe(request)
    return _answer(grpc_service.ModelMetadataResponse, **protocol.model_metadata(*model))


@_method("ModelConfig", Role.READ, messages.MODEL, takes_keys=True)
async def model_config(request: GrpcRequest) -> Answer:
    model = await _describe(request)
    return _answer(
        grpc_service.ModelConfigResponse, config=protocol.model_config(model.registration)
    )


@_method("ModelStatistics", Role.READ, messages.MODEL, takes_keys=True)
async def statistics(request: GrpcRequest) -> Answer:
    name, version = _model(request.message) if request.message.get("name") else (None, None)
    worker = request.worker
    counts = await worker.reads.call(request.repository.statistics, name, version)
    rows = (protocol.statistics(registration, series) for registration, series in counts)
    return await worker.translations.call(
        _encode_rows, grpc_service.ModelStatisticsResponse, "model_stats", rows, request.reserve
    )


@_method("ModelInfer", Role.RUN, messages.INFER, takes_keys=True)
async def infer(request: GrpcRequest) -> Answer:
    """Run a model or an operator. Without a key, the request's bytes now count under its name."""
    worker = request.worker
    message = request.message
    name, version = message.get("model_name", ""), _version(message.get("model_version", ""))
    if not request.key_name:
        request.reservation.move_to(name)
    codec = GrpcCodec(message, request.nbytes, worker.settings.max_request_bytes, request.reserve)
    return await worker.inference.infer(name, codec, version)


@_method("ModelStreamInfer", Role.RUN, messages.INFER, takes_keys=True)
async def infer_in_stream(request: GrpcRequest) -> Answer:
    """Run one request of a stream, and wrap its answer in a ModelStreamInferResponse."""
    response = [*await infer(request), _FINAL_RESPONSE]
    return [messages.field_head(_INFER_RESPONSE, sum(map(len, response))), *response]


def stream_failure(request: GrpcRequest, reason: str) -> Answer:
    """Return a stream's answer to a request that has failed."""
    response = {"id": request.message.get("id", "")}
    return _answer(
        grpc_service.ModelStreamInferResponse, error_message=reason, infer_response=response
    )


@_method("RepositoryIndex", Role.READ, messages.INDEX, takes_keys=True)
async def index(request: GrpcRequest) -> Answer:
    worker = request.worker
    entries = await worker.reads.call(request.repository.index)
    rows = protocol.index(entries, only_ready=request.message.get("ready", False))
    return await worker.translations.call(
        _encode_rows, grpc_service.RepositoryIndexResponse, "models", rows, request.reserve
    )


@_method("RepositoryModelLoad", Role.CHANGE, messages.REPOSITORY_CHANGE)
async def load(request: GrpcRequest) -> Answer:
    worker = request.worker
    name, answer = _changed_model(request.message)
    parameters = await worker.translations.call(_load_parameters, request.message, request.reserve)
    await worker.changes.call(request.management.load, name, parameters)
    return answer


@_method("RepositoryModelUnload", Role.CHANGE, messages.REPOSITORY_CHANGE)
async def unload(request: GrpcRequest) -> Answer:
    name, answer = _changed_model(request.message)
    await request.worker.changes.call(request.management.unload, name)
    return answer


def _changed_model(message: Message) -> tuple[str, Answer]:
    """Return the model that a load or an unload names, and the answer to a success.

    KServe puts the name in field 1, where Triton has the repository's. It expects the name back,
    and then true. Triton's answer is empty.
    """
    if name := message.get("model_name"):
        return name, []
    name = message.get("repository_name", "")
    encoded = name.encode()
    return name, [messages.field_head(1, len(encoded)), encoded, _KSERVE_SUCCEEDED]


def _answer(response_type: Any, /, **fields: Any) -> Answer:
    return [response_type(**fields).SerializeToString()]


def _encode_rows(response_type: Any, field: str, rows: Iterable[Any], reserve: Reserve) -> Answer:
    """Encode a list of any length row by row. Protobuf merges messages that are concatenated."""
    encoded = bytearray()
    for row in rows:
        piece = response_type(**{field: [row]}).SerializeToString()
        reserve(len(piece))
        encoded += piece
    return [memoryview(encoded)]


def _load_parameters(message: Message, reserve: Reserve) -> dict[str, Any]:
    """Return the parameters of a load, with each file copied out of the message."""
    parameters = messages.parameters_of(message)
    for key, value in parameters.items():
        if isinstance(value, memoryview):
            reserve(len(value))
            parameters[key] = bytes(value)
    return parameters


async def _describe(request: GrpcRequest) -> Description:
    worker = request.worker
    return await worker.reads.call(request.repository.describe_served, *_model(request.message))


def _model(message: Message) -> tuple[str, int | None]:
    """Return the name in a message, and its version or None."""
    return message.get("name", ""), _version(message.get("version", ""))


def _version(text: str) -> int | None:
    return protocol.parse_version(text) if text else None
