"""Builds the JSON that the routes and the command line give, from the store's records."""

from collections.abc import Sequence
from typing import Any, NotRequired, cast

from pydantic import with_config
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.cache import CacheStats
from packwell.models.precision import Precision
from packwell.server.protocol import TensorMetadata, tensors
from packwell.store import Followers, Registration, Task


class Failure(TypedDict):
    error: str
    code: str


class OutputTensor(TensorMetadata):
    data: NotRequired[list[Any]]
    parameters: NotRequired[dict[str, Any]]


class RunResult(TypedDict):
    id: NotRequired[str]
    outputs: list[OutputTensor]


class InferResult(RunResult):
    model_name: str
    model_version: str


class SetupResult(TypedDict):
    outputs: list[TensorMetadata]
    path: str


class _CommonFields(TypedDict):
    name: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    ready: bool


class OperatorEntry(TypedDict):
    name: str
    key: str
    hit: bool
    bytes: int


@with_config(ser_json_inf_nan="strings")
class Operator(_CommonFields):
    type: str
    parameters: dict[str, Any]
    cache: OperatorEntry | None


class ModelEntries(TypedDict):
    name: str
    hits: int
    misses: int
    bytes: int
    bytes_shared: int


class Adapter(TypedDict):
    """A key is not told of a base that it does not have."""

    base: str | None
    base_version: int | None
    absent_modules: list[str]


class ChangedAdapters(TypedDict):
    """Those on a replaced version that had another precision. The reasons go by their names."""

    followed: int
    left_behind: dict[str, str]


class Model(_CommonFields):
    version: int
    versions: list[int]
    promoted: int | None
    cache: ModelEntries
    rare_path: list[str]
    precision: Precision | None
    narrowed: NotRequired[int]
    task: NotRequired[Task]
    only_tensors: NotRequired[str]
    adapter: NotRequired[Adapter]
    adapters: NotRequired[ChangedAdapters]


class Cache(TypedDict):
    name: str
    state: str
    hits: int
    misses: int
    rejected: int
    entries: int
    bytes: int
    bytes_saved: int
    bytes_saved_total: int
    max_bytes: int | None
    restored: int
    rebuilt: int


def operator(registration: Registration) -> Operator:
    """Describe an operator. Its `cache` is None if it has no packed weights."""
    cache: OperatorEntry | None = None
    for entry in registration.entries:
        cache = {
            "name": registration.cache,
            "key": entry.key,
            "hit": entry.hit,
            "bytes": entry.bytes,
        }
    return {
        **_common_fields(registration),
        "type": registration.type,
        "parameters": dict(registration.parameters),
        "cache": cache,
    }


def model(
    registration: Registration, versions: Sequence[int], adapters: Followers | None = None
) -> Model:
    """Describe one version of a model, with the numbers of all its `versions`."""
    described: Model = {
        **_common_fields(registration),  # type: ignore[typeddict-item]
        "version": registration.version,
        "versions": list(versions),
        "promoted": registration.promoted,
        "rare_path": cast(list[str], registration.parameters.get("rare_path", [])),
        "precision": registration.precision,
        "cache": {
            "name": registration.cache,
            "hits": registration.hits,
            "misses": registration.misses,
            "bytes": registration.bytes,
            "bytes_shared": registration.bytes_shared,
        },
    }
    if registration.precision:
        described["narrowed"] = cast(int, registration.parameters["narrowed"])
    if adapters:
        described["adapters"] = {
            "followed": adapters.followed,
            "left_behind": {**adapters.left_behind},
        }
    if task := registration.task:
        described["task"] = task
    if reason := registration.parameters.get("only_tensors"):
        described["only_tensors"] = str(reason)
    if "adapter" in registration.parameters:
        described["adapter"] = cast(Adapter, registration.parameters["adapter"])
    return described


def cache(name: str, stats: CacheStats) -> Cache:
    """Describe a cache's state and counters."""
    return cast(Cache, {"name": name, **vars(stats), "rebuilt": sum(stats.rebuilt.values())})


def _common_fields(registration: Registration) -> _CommonFields:
    return {
        "name": registration.name,
        "inputs": tensors(registration.inputs),
        "outputs": tensors(registration.outputs),
        "ready": registration.ready,
    }
