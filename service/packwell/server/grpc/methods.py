"""The methods of the inference service and of the standard health service, on their messages."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from packwell.errors import InvalidParameter, InvalidState, NotFound
from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.grpc.codec import GrpcCodec, values_of
from packwell.server.inference_service import InferenceService
from packwell.wire.documents import brief

INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"

Handler = Callable[[InferenceService, Any, int], Awaitable[Any]]
"""Takes a request and its size. It gives the answer, or the answer's fields."""


class Method(NamedTuple):
    path: str
    role: Role
    request_type: Any
    response_type: Any
    handler: Handler


METHODS: dict[str, Method] = {}


def _method(name: str, role: Role, service: str = INFERENCE) -> Callable[[Handler], Handler]:
    module = service_pb2 if service == INFERENCE else health_pb2
    described = module.DESCRIPTOR.pool.FindServiceByName(service).methods_by_name[name]
    types = [getattr(module, t.name) for t in (described.input_type, described.output_type)]

    def register(handler: Handler) -> Handler:
        METHODS[name] = Method(f"/{service}/{name}", role, types[0], types[1], handler)
        return handler

    return register


@_method("Watch", Role.OPEN, HEALTH)
@_method("Check", Role.OPEN, HEALTH)
async def check_health(service: InferenceService, request: Any, _: int) -> Any:
    if request.service not in ("", INFERENCE):
        raise NotFound(f"there is no service {brief(request.service)}")
    return {"status": "SERVING" if service.ready else "NOT_SERVING"}


@_method("ServerLive", Role.OPEN)
async def live(service: InferenceService, request: Any, _: int) -> Any:
    return {"live": True}


@_method("ServerReady", Role.OPEN)
async def ready(service: InferenceService, request: Any, _: int) -> Any:
    return {"ready": service.ready}


@_method("ServerMetadata", Role.READ)
async def server_metadata(service: InferenceService, request: Any, _: int) -> Any:
    return protocol.server_metadata()


@_method("ModelReady", Role.READ)
async def model_ready(service: InferenceService, request: Any, _: int) -> Any:
    try:
        await service.check_model_ready(request.name, _version(request.version))
    except (InvalidState, NotFound):
        return {"ready": False}
    return {"ready": True}


@_method("ModelMetadata", Role.READ)
async def model_metadata(service: InferenceService, request: Any, _: int) -> Any:
    return protocol.model_metadata(*await service.metadata(request.name, _version(request.version)))


@_method("ModelConfig", Role.READ)
async def model_config(service: InferenceService, request: Any, _: int) -> Any:
    record, _versions = await service.metadata(request.name, _version(request.version))
    return {"config": protocol.model_config(record)}


@_method("ModelStatistics", Role.READ)
async def statistics(service: InferenceService, request: Any, _: int) -> Any:
    version = _version(request.version) if request.name else None
    found = await service.statistics(request.name or None, version)
    return {"model_stats": [protocol.statistics(*each) for each in found]}


@_method("ModelInfer", Role.RUN)
async def infer(service: InferenceService, request: Any, nbytes: int) -> Any:
    codec = GrpcCodec(request, nbytes, service.settings.max_request_bytes)
    return await service.infer(request.model_name, codec, _version(request.model_version))


@_method("ModelStreamInfer", Role.RUN)
async def infer_in_stream(service: InferenceService, request: Any, nbytes: int) -> Any:
    response = await infer(service, request, nbytes)
    response.parameters["triton_final_response"].bool_param = True  # Each request has just one.
    return {"infer_response": response}


@_method("RepositoryIndex", Role.READ)
async def index(service: InferenceService, request: Any, _: int) -> Any:
    return {"models": protocol.index(await service.index(), request.ready)}


@_method("RepositoryModelLoad", Role.CHANGE)
async def load(service: InferenceService, request: Any, _: int) -> Any:
    await service.load(request.model_name, values_of(request.parameters))
    return {}


@_method("RepositoryModelUnload", Role.CHANGE)
async def unload(service: InferenceService, request: Any, _: int) -> Any:
    await service.unload(request.model_name)
    return {}


def _version(text: str) -> int | None:
    if text and not (text.isascii() and text.isdigit() and len(text) <= 18 and int(text)):
        raise InvalidParameter(f"version is {brief(text)}: it must be a positive integer")
    return int(text) if text else None
