"""Builds a store's models: by an import, from a stored model like them, or from their definitions.

A model's definition has the digests of its file's `parts`, and a blueprint's JSON: as `blueprint`,
or in the blob store as `template`. If that is another file's, `replaced` has the digests of the
tensors in which this one differs, by their offsets. An adapted model also has an `adapter`,
whose `digests` give its entries' keys without a read of its weights.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter, InvalidState, UnsupportedParameter
from packwell.formats.onnx.reader import import_onnx
from packwell.formats.peft.adapter import Adapter, AdapterSource
from packwell.graph.serialization import IMPORTER, SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models import Model
from packwell.models.shared_import import SharedImport
from packwell.operators import Source, ThreadPool, default_pool, find_target
from packwell.store.blobs import BlobStore, DamagedSource
from packwell.store.loading.definitions import Built, Definition
from packwell.store.loading.model_parts import ModelParts

_FILE = {"parts", "skeleton", "pieces"}
_LONGEST_COPIED = 8192  # A longer blueprint is stored once, for all that follow from it.
_KEPT_TEMPLATES = 8  # with their plans, even while none of their models is loaded
_FIRST_IMPORTER_WITH_KNOWN_FAULTS = 3


class AdapterFiles(NamedTuple):
    """An adapter's options and weights, the base that it was put on, and the modules to ignore."""

    options: dict[str, Any]
    weights: Source
    base: str
    base_version: int
    ignore_modules: tuple[str, ...] = ()

    @classmethod
    def stored(cls, blobs: BlobStore, definition: Definition) -> "AdapterFiles | None":
        if not (own := definition.get("adapter")):
            return None
        weights = blobs.source(own["weights"], (), np.dtype(np.uint8))
        ignored = tuple(own.get("ignore_modules", ()))
        return cls(own["options"], weights, own["base"], own["base_version"], ignored)

    def parse(self) -> Adapter:
        return Adapter.parse(self.options, self.weights.load().tobytes(), self.ignore_modules)

    @property
    def definition(self) -> Definition:
        return self._asdict() | {"weights": self.weights.digest}


class _Outdated(InvalidState):
    """This release folds the model differently from the one that stored its blueprint."""


def is_current(definition: Definition) -> bool:
    return "parts" in definition and bool(definition.get("importer", 1) >= IMPORTER)


@dataclass(frozen=True)
class ModelLoader:
    """Builds on one blob store, for one pool and CPU target."""

    blobs: BlobStore
    pool: ThreadPool | None
    target: str | None
    store_table: Callable[[Source], None] | None = None
    """Adds a blob, during a change. Without it, a table that has none is held in private memory."""
    templates: LruCache[SharedImport] = field(default_factory=lambda: LruCache(_KEPT_TEMPLATES))

    def imported(
        self, file: ModelParts, adapter: AdapterFiles | None, entries: EntrySource, limited: bool
    ) -> Built:
        if file.content is None:
            file = ModelParts.of(self.blobs, file.whole(), limited)
        blueprint = import_onnx(file.whole(), limited=limited)
        definition = {"parts": file.digests, "blueprint": blueprint.to_json(), "importer": IMPORTER}
        built = self._build(definition, self._new_template(blueprint), {}, file, adapter, entries)
        # Layer weights are not stored a second time in their imported form: they are only read to
        # be packed again, and importing the file gives them back.
        constants = [blueprint.tensors[digest] for digest in blueprint.constants]
        return replace(built, sources=[*built.sources, *constants])

    def derived(
        self,
        file: ModelParts,
        others: Iterable[Definition],
        adapter: AdapterFiles | None,
        entries: EntrySource,
    ) -> Built | None:
        """Build from the nearest of `others`, if the file differs only in plain weights."""
        alike = [
            each for each in others if is_current(each) and each["parts"][0] == file.digests[0]
        ]
        if not alike:
            return None
        other = max(alike, key=lambda each: len({*each["parts"]} & {*file.digests}))
        with suppress(DamagedSource, _Outdated):
            template, source = self._template(other)
            is_short = len(other.get("blueprint", "")) in range(1, _LONGEST_COPIED)
            is_stored = is_short or self.blobs.has(source.digest)
            unstored = [] if is_stored else [Source.of(source.load())]
            tensors = self._replaced(template, other, file)
            for offset in _differences(file, other["parts"]):
                if not (tensor := template.tensor(offset, partial(file.tensor, offset))):
                    return None
                tensors[offset] = tensor
            definition = {
                "parts": file.digests,
                **({"blueprint": other["blueprint"]} if is_short else {"template": source.digest}),
                "replaced": {offset: tensor.digest for offset, tensor in tensors.items()},
                "importer": IMPORTER,
            }
            built = self._build(definition, template, tensors, file, adapter, entries)
            blueprint = template.blueprint
            kept = {*file.digests, *built.kept, *blueprint.constants - blueprint.tables}
            kept.update([] if is_short else [source.digest])
            return replace(built, sources=[*built.sources, *unstored], kept=kept)
        return None

    def restore(
        self,
        definition: Definition,
        entries: EntrySource,
        models_like: Callable[[ModelParts], Iterable[Definition]] = lambda _: (),
    ) -> Built:
        """Build from stored data, reading weights only for entries that must be packed.

        What an older importer stored is imported again, or shares the import of a model like it.
        """
        adapter = AdapterFiles.stored(self.blobs, definition)
        file = ModelParts.stored(self.blobs, definition)
        if not is_current(definition):
            try:
                derived = self.derived(file, models_like(file), adapter, entries)
                return derived or self.imported(file, adapter, entries, limited=False)
            except (InvalidParameter, UnsupportedParameter):
                # The first importers only checked less, so their graphs still serve. A file that
                # a later one accepted is refused now because it was answered wrongly.
                if definition.get("importer", 1) >= _FIRST_IMPORTER_WITH_KNOWN_FAULTS:
                    raise
        with suppress(DamagedSource, _Outdated):
            template, _ = self._template(definition)
            tensors = self._replaced(template, definition, file)
            return Built(
                self._build(definition, template, tensors, file, adapter, entries).runner,
                definition,
            )
        return self.imported(file, adapter, entries, limited=False)

    def _new_template(self, blueprint: SerializedGraph) -> SharedImport:
        return SharedImport(blueprint, find_target(self.target), self.pool or default_pool())

    def _template(self, definition: Definition) -> tuple[SharedImport, Source]:
        def parse() -> SharedImport:
            return self._new_template(
                SerializedGraph.from_json(source.load().tobytes().decode(), self.blobs.source)
            )

        if "template" in definition:
            source = self.blobs.source(definition["template"], (), np.dtype(np.uint8))
        else:
            source = Source.of(np.frombuffer(definition["blueprint"].encode(), np.uint8))
        return self.templates.get(
            self.blobs, (source.digest, find_target(self.target)), parse
        ), source

    def _replaced(
        self, template: SharedImport, definition: Definition, file: ModelParts
    ) -> dict[int, Source]:
        digests = {int(offset): digest for offset, digest in definition.get("replaced", {}).items()}
        found = {at: template.tensor(at, partial(file.tensor, at), digests[at]) for at in digests}
        return {offset: tensor for offset, tensor in found.items() if tensor}

    def _build(
        self,
        definition: Definition,
        template: SharedImport,
        tensors: Mapping[int, Source],
        file: ModelParts,
        adapter: AdapterFiles | None,
        entries: EntrySource,
    ) -> Built:
        digests = definition.get("adapter", {}).get("digests", {})
        source = AdapterSource(cache(adapter.parse), digests) if adapter else None
        reader = _Reader(file, template, self.store_table)
        checkpoint = replace(
            template.checkpoint(tensors, source),
            read=reader.read,
            map_table=reader.map_table,
            onnx_file=partial(
                _whole, self.blobs, {k: definition[k] for k in _FILE & definition.keys()}
            ),
        )
        model = Model(checkpoint, cache=entries, pool=self.pool)
        parameters: dict[str, object] = {"rare_path": [*model.rare_path]} if model.rare_path else {}
        sources = [*file.given.values(), *reader.unstored]
        if adapter and checkpoint.adapter:
            base = {"base": adapter.base, "base_version": adapter.base_version}
            parameters["adapter"] = base | {"absent_modules": [*model.absent_modules]}
            own = adapter.definition | {"digests": checkpoint.adapter.digests}
            definition, sources = definition | {"adapter": own}, [*sources, adapter.weights]
        return Built(
            model, definition | {"parameters": parameters}, sources, [e.key for e in model.tables]
        )


class _Reader:
    """Finds a model's tensors: in its request, in the blob store, in its file, or by an import."""

    def __init__(
        self, file: ModelParts, template: SharedImport, store_table: Callable[[Source], None] | None
    ) -> None:
        self._file, self._template, self._store_table = file, template, store_table
        self._imported: SerializedGraph | None = None
        self.unstored: list[Source] = []

    def read(self, source: Source) -> np.ndarray:
        with suppress(DamagedSource):
            return self._file.given.get(source.digest, source).load()
        for offset in self._template.offsets_of(source.digest):
            found = self._template.tensor(offset, partial(self._file.tensor, offset))
            if found and found.digest == source.digest:
                return found.load()
        self._imported = self._imported or import_onnx(self._file.whole(), limited=False)
        if source.digest not in self._imported.tensors:
            raise _Outdated("the model was imported by another release; load it again")
        return self._imported.tensors[source.digest].load()

    def map_table(self, source: Source) -> np.ndarray:
        with suppress(DamagedSource):
            return self._file.blobs.map(source.digest)
        table = self.read(source)
        if self._store_table:
            self._store_table(replace(source, load=lambda: table))
            return self._file.blobs.map(source.digest)
        table = table.copy()  # It may be an unaligned part of the whole file.
        self.unstored.append(replace(source, load=lambda: table))
        return table


def _whole(blobs: BlobStore, definition: Definition) -> bytes:
    return ModelParts.stored(blobs, definition).whole()


def _differences(file: ModelParts, others: Sequence[str]) -> Sequence[int]:
    """The offsets of the tensors in which it differs from a stored file with the same frame."""
    changed = {n for n, digest in enumerate(file.digests) if digest != others[n]}
    ours, theirs = cache(file.part), cache(lambda number: file.blobs.load(others[number]))
    return [
        hole.offset
        for hole in file.holes.values()
        if hole.part in changed
        and (
            hole.nbytes == file.sizes[hole.part - 1]
            or not np.array_equal(hole.within(ours(hole.part)), hole.within(theirs(hole.part)))
        )
    ]
