"""What the registry keeps of an operator or a model, so that it can be loaded again.

A definition names all its bytes by their digests in the blob store.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from packwell.formats.peft.files import WEIGHTS
from packwell.models.precision import Precision
from packwell.operators import Source


class StoredTensor(NamedTuple):
    digest: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, source: Source) -> "StoredTensor":
        return cls(source.digest, source.shape, source.dtype.name)


@dataclass(frozen=True)
class OperatorDefinition:
    """An operator's type, its parameters in their normal form, and its named tensors."""

    type: str
    parameters: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    @property
    def blobs(self) -> set[str]:
        """The digests of all that it needs from the blob store."""
        return {tensor.digest for tensor in self.tensors.values()}


@dataclass(frozen=True)
class AdapterDefinition:
    """An adapter's options, and the base that it was put on. Its weights are a side file."""

    options: Mapping[str, Any]
    base: str
    base_version: int
    ignore_modules: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """The blob of each file that was pushed, by its name. Stores before format 7 lack these."""


@dataclass(frozen=True)
class ModelSource:
    """What a model was registered from. With the blobs that it names, all else can be derived."""

    format: str
    """The row of `FORMATS` that reads the `parts`."""
    parts: tuple[str, ...]
    """The blobs that make up the files with the model's graph and weights."""
    side_files: Mapping[str, str] = field(default_factory=dict)
    """The blob of each other file, by the file's name."""
    adapter: AdapterDefinition | None = None
    repository: str = ""
    """The name on the Hub of the model or of its base, if it came from there."""
    precision: Precision | None = None
    """What its weights are narrowed to when they are packed. An adapter has its base's."""

    @property
    def blobs(self) -> set[str]:
        """The digests of all its files."""
        return {*self.parts, *self.side_files.values(), *self.pushed_blobs}

    @property
    def pushed_blobs(self) -> set[str]:
        """The digests of the files that it came as. An adapter's leave out its base's."""
        if self.adapter:
            return {*self.adapter.files.values(), self.side_files[WEIGHTS]}
        return {*self.parts, *self.side_files.values()}


@dataclass(frozen=True)
class ModelDefinition:
    """A model's source, and what an import made of it. It is the same for every format."""

    source: ModelSource
    importer: int
    """The value of `IMPORTER` at that import."""
    graph: str = ""
    """The serialized graph, which may come from the import of a model like this one."""
    graph_blob: str = ""
    """In place of `graph`, the blob of a long one that several models share."""
    constants: tuple[str, ...] = ()
    """The blobs that the graph reads or maps at every load."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """For each named tensor in which it differs from that model, the digest of its own weight."""
    adapter_digests: Mapping[str, str] = field(default_factory=dict)
    """What gives an adapter's cache keys without a read of its weights."""

    @property
    def blobs(self) -> set[str]:
        """The digests of all that it needs from the blob store."""
        return {*self.source.blobs, *self.constants, self.graph_blob} - {""}


Definition = OperatorDefinition | ModelDefinition

_OPERATOR, _MODEL = TypeAdapter(OperatorDefinition), TypeAdapter(ModelDefinition)


def to_json(definition: Definition) -> str:
    """Write a definition. Unlike pydantic's own JSON, this keeps an infinite bound."""
    if isinstance(definition, OperatorDefinition):
        return json.dumps(_OPERATOR.dump_python(definition))
    return json.dumps(_MODEL.dump_python(definition, exclude_defaults=True))


def from_document(document: Mapping[str, Any]) -> Definition | None:
    """Read the JSON of a definition, or return None if an earlier release wrote it."""
    if "type" in document:
        return _OPERATOR.validate_python(document)
    return _MODEL.validate_python(document) if "source" in document else None
