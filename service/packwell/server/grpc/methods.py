"""The methods of the inference service and of the standard health service, on their messages."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from tritonclient.grpc import service_pb2

from packwell.errors import InvalidParameter, InvalidState, NotFound
from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.grpc import messages
from packwell.server.grpc.codec import GrpcCodec
from packwell.server.grpc.messages import Message, Schema
from packwell.server.grpc.request import GrpcRequest
from packwell.wire.documents import brief
from packwell.wire.tensors import Chunk

INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
STREAM_INFER, WATCH = f"/{INFERENCE}/ModelStreamInfer", f"/{HEALTH}/Watch"
# A HealthCheckResponse, whose only field is its status.
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"

_INFER_RESPONSE = 2  # the field of a ModelStreamInferResponse
# Each request of a stream has just one answer. Protobuf merges this into the fields before it.
_FINAL_RESPONSE = service_pb2.ModelInferResponse(
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()

Answer = list[Chunk]
Handler = Callable[[GrpcRequest], Awaitable[Answer]]


class Method(NamedTuple):
    path: str
    role: Role
    schema: Schema
    handler: Handler


METHODS: dict[str, Method] = {}


def _method(
    name: str, role: Role, schema: Schema = messages.EMPTY, service: str = INFERENCE
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        path = f"/{service}/{name}"
        METHODS[path] = Method(path, role, schema, handler)
        return handler

    return register


@_method("Watch", Role.OPEN, messages.HEALTH_CHECK, HEALTH)
@_method("Check", Role.OPEN, messages.HEALTH_CHECK, HEALTH)
async def check_health(request: GrpcRequest) -> Answer:
    if (name := request.message.get("service", "")) not in ("", INFERENCE):
        raise NotFound(f"there is no service {brief(name)}")
    return [SERVING if request.service.ready else NOT_SERVING]


@_method("ServerLive", Role.OPEN)
async def live(request: GrpcRequest) -> Answer:
    return _answer(service_pb2.ServerLiveResponse, live=True)


@_method("ServerReady", Role.OPEN)
async def ready(request: GrpcRequest) -> Answer:
    return _answer(service_pb2.ServerReadyResponse, ready=request.service.ready)


@_method("ServerMetadata", Role.READ)
async def server_metadata(request: GrpcRequest) -> Answer:
    return _answer(service_pb2.ServerMetadataResponse, **protocol.server_metadata())


@_method("ModelReady", Role.READ, messages.MODEL)
async def model_ready(request: GrpcRequest) -> Answer:
    try:
        await request.service.check_model_ready(*_model(request.message))
    except (InvalidState, NotFound):
        return _answer(service_pb2.ModelReadyResponse, ready=False)
    return _answer(service_pb2.ModelReadyResponse, ready=True)


@_method("ModelMetadata", Role.READ, messages.MODEL)
async def model_metadata(request: GrpcRequest) -> Answer:
    described = await request.service.metadata(*_model(request.message))
    return _answer(service_pb2.ModelMetadataResponse, **protocol.model_metadata(*described))


@_method("ModelConfig", Role.READ, messages.MODEL)
async def model_config(request: GrpcRequest) -> Answer:
    record, _ = await request.service.metadata(*_model(request.message))
    return _answer(service_pb2.ModelConfigResponse, config=protocol.model_config(record))


@_method("ModelStatistics", Role.READ, messages.MODEL)
async def statistics(request: GrpcRequest) -> Answer:
    name, version = _model(request.message) if request.message.get("name") else (None, None)
    found = await request.service.statistics(name, version)
    return await _listing(
        request,
        service_pb2.ModelStatisticsResponse,
        "model_stats",
        lambda: (protocol.statistics(*each) for each in found),
    )


@_method("ModelInfer", Role.RUN, messages.INFER)
async def infer(request: GrpcRequest) -> Answer:
    service, message = request.service, request.message
    name, version = message.get("model_name", ""), _version(message.get("model_version", ""))
    request.reservation.move_to(name)
    codec = GrpcCodec(message, request.nbytes, service.settings.max_request_bytes, request.reserve)
    return await service.infer(name, codec, version)


@_method("ModelStreamInfer", Role.RUN, messages.INFER)
async def infer_in_stream(request: GrpcRequest) -> Answer:
    response = [*await infer(request), _FINAL_RESPONSE]
    return [messages.field_head(_INFER_RESPONSE, sum(map(len, response))), *response]


def stream_failure(request: GrpcRequest, reason: str) -> Answer:
    """Return a stream's answer to a request that has failed."""
    response = {"id": request.message.get("id", "")}
    return _answer(
        service_pb2.ModelStreamInferResponse, error_message=reason, infer_response=response
    )


@_method("RepositoryIndex", Role.READ, messages.INDEX)
async def index(request: GrpcRequest) -> Answer:
    entries, only_ready = await request.service.index(), request.message.get("ready", False)
    return await _listing(
        request,
        service_pb2.RepositoryIndexResponse,
        "models",
        lambda: protocol.index(entries, only_ready),
    )


@_method("RepositoryModelLoad", Role.CHANGE, messages.REPOSITORY_CHANGE)
async def load(request: GrpcRequest) -> Answer:
    def with_files_as_bytes() -> dict[str, Any]:
        parameters = messages.parameters_of(request.message)
        for key, value in parameters.items():
            if isinstance(value, memoryview):
                request.reserve(len(value))
                parameters[key] = bytes(value)
        return parameters

    name, answer = _changed_model(request.message)
    await request.service.load(name, await request.service.translate(with_files_as_bytes))
    return answer


@_method("RepositoryModelUnload", Role.CHANGE, messages.REPOSITORY_CHANGE)
async def unload(request: GrpcRequest) -> Answer:
    name, answer = _changed_model(request.message)
    await request.service.unload(name)
    return answer


def _changed_model(message: Message) -> tuple[str, Answer]:
    """Return the model that a load or an unload names, and the answer to a success.

    KServe puts the name in field 1, where Triton has the repository's. It expects the name back,
    and then true. Triton's answer is empty.
    """
    if name := message.get("model_name"):
        return name, []
    encoded = (name := message.get("repository_name", "")).encode()
    return name, [messages.field_head(1, len(encoded)), encoded, b"\x10\x01"]


def _answer(response_type: Any, /, **fields: Any) -> Answer:
    return [response_type(**fields).SerializeToString()]


async def _listing(
    request: GrpcRequest, response_type: Any, field: str, rows: Callable[[], Iterable[Any]]
) -> Answer:
    """Encode a list of any length on a thread, row by row. Protobuf merges what is concatenated."""

    def encode() -> Answer:
        encoded = bytearray()
        for row in rows():
            piece = response_type(**{field: [row]}).SerializeToString()
            request.reserve(len(piece))
            encoded += piece
        return [memoryview(encoded)]

    return await request.service.translate(encode)


def _model(message: Message) -> tuple[str, int | None]:
    return message.get("name", ""), _version(message.get("version", ""))


def _version(text: str) -> int | None:
    if text and not (text.isascii() and text.isdigit() and len(text) <= 18 and int(text)):
        raise InvalidParameter(f"version is {brief(text)}: it must be a positive integer")
    return int(text) if text else None
