"""Declares the JSON that the routes take. The examples work in the OpenAPI document's order."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from packwell.operators import OPERATORS
from packwell.store import MOST_PARTS, Digest
from packwell.wire.documents import Document
from packwell.wire.tensors import MAX_TENSORS, Tensor

_WEIGHTS = {"name": "weights", "shape": [1, 2, 2, 1], "datatype": "FP32", "data": [1, 2, 3, 4]}
_INPUT = {"name": "input", "shape": [1, 1, 2, 1], "datatype": "FP32"}


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


class OperatorDefinition(Document):
    model_config = _example(type="deconvolution2d", parameters={"stride": 2}, inputs=[_WEIGHTS])

    type: str = Field(max_length=128, json_schema_extra={"enum": [*OPERATORS]})
    cache: str | None = Field(None, description="The weights cache; by default, `default`.")
    parameters: dict[str, Any] | None = None
    inputs: list[Tensor] | None = Field(None, max_length=2, description="`weights` and `bias`.")


class SetupRequest(Document):
    model_config = _example(inputs=[_INPUT])

    inputs: list[Tensor] = Field(max_length=MAX_TENSORS)
    parameters: dict[str, Any] | None = Field(None, description="An operator's setup options.")


class RequestedOutput(Document):
    model_config = ConfigDict(extra="ignore")

    name: str
    parameters: dict[str, Any] | None = Field(
        None, description="`binary_data` (a boolean) and `classification` (a count)."
    )


class RunRequest(SetupRequest):
    model_config = _example(inputs=[_INPUT | {"data": [1, 10]}])

    id: str | None = Field(None, description="Echoed in the answer.")
    outputs: list[RequestedOutput] | None = Field(None, max_length=MAX_TENSORS)


class InferRequest(RunRequest):
    """A run request that ignores unknown fields, which the protocol's clients add."""

    model_config = ConfigDict(extra="ignore")


class CacheDefinition(Document):
    model_config = _example(max_bytes=1 << 30)

    max_bytes: int | None = Field(None, ge=0, lt=1 << 63)


class Finalization(Document):
    model_config = _example(kind="soft")

    kind: Literal["soft", "hard"]


class Promotion(Document):
    model_config = _example(version=1)

    version: int | None = Field(ge=1, lt=10**18, description="Null stands for the highest.")


class IndexRequest(Document):
    model_config = _example(ready=True) | ConfigDict(extra="ignore")

    ready: bool = False


class RepositoryRequest(Document):
    model_config = _example() | ConfigDict(extra="ignore")
    holds_files = True

    parameters: dict[str, Any] | None = None


class PartsQuery(Document):
    model_config = _example(parts=["0" * 64])

    parts: list[Digest] = Field(max_length=MOST_PARTS)
