"""Builds the Open Inference Protocol's descriptions, as plain data that both transports send."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell import __version__
from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.server.inference.signature import served_specs
from packwell.server.management.repository import IndexEntry
from packwell.server.monitoring.recorder import Series
from packwell.store import ModelConfig, Registration, ServedTensor
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief
from packwell.wire.tensors import describe

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
]
_MOST_VERSION_DIGITS = 18


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    name: str
    shape: list[int]
    datatype: str


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexRow(TypedDict):
    name: str
    version: str
    state: str
    reason: str


def parse_version(text: str) -> int:
    """Return the version that a request names, or raise unless it is a positive integer."""
    is_number = text.isascii() and text.isdigit() and len(text) <= _MOST_VERSION_DIGITS
    if not is_number or int(text) == 0:
        raise InvalidParameter(f"version is {brief(text)}: it must be a positive integer")
    return int(text)


def server_metadata() -> ServerMetadata:
    return {"name": "packwell", "version": __version__, "extensions": EXTENSIONS}


def tensors(specs: Iterable[TensorSpec]) -> list[TensorMetadata]:
    """Return the name, the shape and the datatype of each tensor."""
    return [cast(TensorMetadata, describe(spec.name, spec.shape, spec.dtype)) for spec in specs]


def model_metadata(registration: Registration, versions: Iterable[int]) -> ModelMetadata:
    """Describe the inputs and outputs of a model or an operator, as clients see them."""
    return {
        "name": registration.name,
        "versions": [str(number) for number in versions],
        "platform": _platform(registration),
        "inputs": tensors(served_specs(registration, "input")),
        "outputs": tensors(served_specs(registration, "output")),
    }


def model_config(registration: Registration) -> dict[str, Any]:
    """Return the fields of Triton's ModelConfig for a model or an operator."""
    config = registration.config or ModelConfig()
    signature = registration.signature
    described = {
        "name": registration.name,
        "platform": config.platform or _platform(registration),
        "backend": "packwell",
        "version_policy": config.policy.to_triton(),
        "max_batch_size": signature.max_batch_size,
        "input": list(map(_tensor_config, signature.inputs.values())),
        "output": list(map(_tensor_config, signature.outputs.values())),
    }
    if config.max_queue_delay is not None:
        described["dynamic_batching"] = {"max_queue_delay_microseconds": config.max_queue_delay}
    if config.default_model_filename:
        described["default_model_filename"] = config.default_model_filename
    return described


def index(entries: Iterable[IndexEntry], only_ready: bool) -> Iterator[IndexRow]:
    """Yield the rows of the repository index: all, or only those that are ready."""
    for name, version, ready, reason in entries:
        if ready or not only_ready:
            state = "READY" if ready else "UNAVAILABLE"
            yield {"name": name, "version": str(version), "state": state, "reason": reason}


def statistics(registration: Registration, series: Series) -> dict[str, Any]:
    """Return the fields of Triton's ModelStatistics for one version."""
    phases = series.phases._asdict()
    return {
        "name": registration.name,
        "version": str(registration.version),
        "last_inference": series.last_ms,
        "inference_count": series.batch_rows,
        "execution_count": series.executions,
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
        "memory_usage": [{"type": "CPU", "id": 0, "byte_size": registration.bytes}],
    }


def _platform(registration: Registration) -> str:
    if registration.type == "huggingface":
        return "packwell_huggingface"
    return "onnx_onnxv1" if registration.kind == "model" else "packwell_operator"


def _tensor_config(tensor: ServedTensor) -> dict[str, Any]:
    """Describe an input or an output as a configuration does, without the batch axis."""
    first_dim = 1 if tensor.has_batch else 0
    described: dict[str, Any] = {
        "name": tensor.name,
        "data_type": f"TYPE_{datatype_of(tensor.dtype)}",
        "dims": tensor.shape[first_dim:],
    }
    if tensor.model_shape:
        described["reshape"] = {"shape": tensor.model_shape[first_dim:]}
    for field in ("format", "optional", "label_filename"):
        if tensor.listed and (value := getattr(tensor.listed, field)):
            described[field] = value
    return described
