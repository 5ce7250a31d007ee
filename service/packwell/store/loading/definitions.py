"""What the registry keeps of an operator or a model, and what a registrar builds from that.

A definition is JSON, which names its tensors by their digests in the blob store.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packwell.cache import Entry, EntrySource
from packwell.cache.sessions import release_all
from packwell.models import Model
from packwell.operators import Operator, Source, TensorSpec, create
from packwell.store.blobs import BlobStore
from packwell.store.records import EntryUse

Definition = dict[str, Any]


@dataclass(frozen=True)
class Built:
    """An operator or a model in memory, with the definition that restores it."""

    runner: Operator | Model
    definition: Definition
    sources: Sequence[Source] = ()
    """What the blob store must gain, if the definition is new."""
    kept: Collection[str] = ()
    """The other blobs that a new definition needs."""

    @property
    def tables(self) -> tuple[Entry, ...]:
        return self.runner.tables if isinstance(self.runner, Model) else ()

    @property
    def defaults(self) -> tuple[TensorSpec, ...]:
        return self.runner.defaults if isinstance(self.runner, Model) else ()

    @property
    def uses(self) -> dict[str, tuple[EntryUse, ...]]:
        """As a registration's fields."""
        kinds = {"entries": self.runner.entries, "tables": self.tables}
        return {k: tuple(EntryUse(e.key, e.nbytes, e.hit) for e in own) for k, own in kinds.items()}

    def release(self) -> None:
        """Drop this process's references, so that only the registration counts as a user."""
        release_all((*self.runner.entries, *self.tables))


def build_operator(
    type: str,
    parameters: Mapping[str, object],
    sources: Mapping[str, Source],
    entries: EntrySource,
    target: str | None,
) -> Built:
    operator = create(type, sources, parameters, cache=entries, target=target)
    definition = {
        "type": type,
        "parameters": dict(operator.parameters),
        "tensors": describe_tensors(sources),
    }
    return Built(operator, definition, list(sources.values()))


def restore_operator(
    definition: Definition, blobs: BlobStore, entries: EntrySource, target: str | None
) -> Built:
    sources = {
        name: blobs.source(digest, tuple(shape), np.dtype(dtype))
        for name, (digest, shape, dtype) in definition["tensors"].items()
    }
    built = build_operator(definition["type"], definition["parameters"], sources, entries, target)
    return Built(built.runner, definition)


def describe_tensors(sources: Mapping[str, Source]) -> dict[str, object]:
    return {
        name: [source.digest, list(source.shape), source.dtype.name]
        for name, source in sources.items()
    }
