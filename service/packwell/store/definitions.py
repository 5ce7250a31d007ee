"""Builds operators and models for the registrar, from a request or from a stored definition.

A definition is the JSON that the registry keeps. It names its tensors by their digests in the blob
store.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter, InvalidState, UnsupportedParameter
from packwell.graph import Blueprint, Model
from packwell.graph.serialization import IMPORTER
from packwell.operators import Operator, Source, ThreadPool, create
from packwell.store import onnx_bytes
from packwell.store.blobs import BlobStore, DamagedSource
from packwell.store.records import EntryUse


@dataclass(frozen=True)
class Built:
    """An operator or a model in memory, with the definition that restores it."""

    runner: Operator | Model
    definition: dict[str, Any]
    sources: list[Source] = field(default_factory=list)
    """The tensors that the definition needs in the blob store, if it is new."""

    @property
    def uses(self) -> tuple[EntryUse, ...]:
        return tuple(EntryUse(entry.key, entry.nbytes, entry.hit) for entry in self.runner.entries)

    def release(self) -> None:
        """Drop this process's references, so that only the registration counts as a user."""
        for entry in self.runner.entries:
            entry.release()


@dataclass(frozen=True)
class Loader:
    """Builds on one blob store, for one pool and CPU target."""

    blobs: BlobStore
    pool: ThreadPool | None
    target: str | None

    def operator(
        self,
        type: str,
        parameters: Mapping[str, object],
        sources: Mapping[str, Source],
        entries: EntrySource,
    ) -> Built:
        operator = create(type, sources, parameters, cache=entries, target=self.target)
        definition = {
            "type": type,
            "parameters": dict(operator.parameters),
            "tensors": describe_tensors(sources),
        }
        return Built(operator, definition, list(sources.values()))

    def model(self, content: bytes, blueprint: Blueprint, entries: EntrySource) -> Built:
        skeleton, pieces = onnx_bytes.split(content)
        parts = [
            Source.of(np.frombuffer(part, np.uint8))
            for part in (skeleton, *(piece for _, piece in pieces))
        ]
        definition: dict[str, Any] = {
            "skeleton": parts[0].digest,
            "pieces": [
                [offset, part.digest] for (offset, _), part in zip(pieces, parts[1:], strict=True)
            ],
            "blueprint": blueprint.to_json(),
            "importer": IMPORTER,
        }
        model = self._model(blueprint, definition, entries)
        definition["parameters"] = {"rare_path": labels} if (labels := [*model.rare_path]) else {}
        # Layer weights are not stored a second time in their imported form: they are only read to
        # be packed again, and importing the file gives them back.
        constants = [blueprint.tensors[digest] for digest in blueprint.constants]
        return Built(model, definition, [*parts, *constants])

    def restore(self, definition: dict[str, Any], entries: EntrySource) -> Built:
        """Build from stored data, reading weights only for entries that must be packed."""
        if "blueprint" in definition:
            return self._restore_model(definition, entries)
        sources = {
            name: self.blobs.source(digest, tuple(shape), np.dtype(dtype))
            for name, (digest, shape, dtype) in definition["tensors"].items()
        }
        built = self.operator(definition["type"], definition["parameters"], sources, entries)
        return Built(built.runner, definition)

    def onnx_file(self, definition: dict[str, Any]) -> bytes:
        return onnx_bytes.join(
            self.blobs.load(definition["skeleton"]).data,
            ((offset, self.blobs.load(digest).data) for offset, digest in definition["pieces"]),
        )

    def _model(
        self, blueprint: Blueprint, definition: dict[str, Any], entries: EntrySource
    ) -> Model:
        parts = {name: definition[name] for name in ("skeleton", "pieces")}
        blueprint.onnx_file = partial(self.onnx_file, parts)
        return Model(blueprint, cache=entries, pool=self.pool, target=self.target)

    def _restore_model(self, definition: dict[str, Any], entries: EntrySource) -> Built:
        @cache
        def imported() -> Blueprint:
            return Blueprint.from_onnx(self.onnx_file(definition), limited=False)

        def load(digest: str) -> np.ndarray:
            with suppress(DamagedSource):
                return self.blobs.load(digest)
            if digest not in imported().tensors:
                raise _Outdated("the model was imported by another release; load it again")
            return imported().tensors[digest].load()

        def tensor(digest: str, shape: tuple[int, ...], dtype: np.dtype) -> Source:
            return Source(shape, dtype, digest, partial(load, digest))

        try:
            if definition.get("importer", 1) < IMPORTER:
                # If today's importer refuses the file, the graph that was accepted still serves.
                with suppress(InvalidParameter, UnsupportedParameter):
                    return self.model(self.onnx_file(definition), imported(), entries)
            blueprint = Blueprint.from_json(definition["blueprint"], tensor)
            return Built(self._model(blueprint, definition, entries), definition)
        except _Outdated:
            return self.model(self.onnx_file(definition), imported(), entries)
        finally:
            imported.cache_clear()


class _Outdated(InvalidState):
    """This release folds the model differently from the one that stored its blueprint."""


def describe_tensors(sources: Mapping[str, Source]) -> dict[str, object]:
    return {
        name: [source.digest, list(source.shape), source.dtype.name]
        for name, source in sources.items()
    }
