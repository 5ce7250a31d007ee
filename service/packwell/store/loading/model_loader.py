"""Loads a store's models: by an import, by sharing another model's, or as they are stored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter, InvalidState, UnsupportedParameter
from packwell.formats.huggingface.archive import FolderArchive
from packwell.formats.huggingface.records import ADAPTERS_OWN
from packwell.formats.peft.adapter import AdapterSource
from packwell.graph.serialization import IMPORTER, SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models import Model
from packwell.models.precision import Precision
from packwell.models.shared_import import SharedImport
from packwell.models.terms import TermSources
from packwell.operators import Source, ThreadPool, default_pool, find_target
from packwell.store.blobs import BlobStore, DamagedSource, PendingBlobs
from packwell.store.loading.definitions import ModelDefinition, ModelSource
from packwell.store.loading.sources import OpenSource, has_adapted_graph, has_folder, read_adapter
from packwell.store.loading.upgrades.model_definitions import outlasts_refusal
from packwell.tasks.folder_model import FolderModel

_LONGEST_COPIED_GRAPH = 8192  # A longer one is stored once, for all that share its import.
_KEPT_IMPORTS = 32  # with their plans, even while none of their models is loaded


class _OutdatedGraph(InvalidState):
    """This release simplifies a model differently from the one that stored its graph."""


class _Template(NamedTuple):
    """The graph for one kind of adapter on a folder, if it has one, and the constants it reads."""

    graph: Source | None = None
    constants: Sequence[Source] = ()

    @classmethod
    def of(cls, opened: OpenSource) -> "_Template":
        if not (graph := opened.import_template()):
            return cls()
        constants = [graph.tensors[digest] for digest in graph.constants - graph.tables]
        return cls(_text_source(graph.to_json().encode()), constants)


def is_current(definition: ModelDefinition) -> bool:
    """Return whether the importer that made a model's graph is still trusted."""
    return definition.importer >= IMPORTER


@dataclass(frozen=True)
class ModelLoader:
    """Loads models from one blob store, for one pool and CPU target.

    Each method returns the model with its definition, whose new blobs it has left pending.
    """

    blobs: BlobStore
    pool: ThreadPool | None
    target: str | None
    store_table: Callable[[Source], None] | None = None
    """Adds a blob, during a change. Without it, a table that has none is held in private memory."""
    imports: LruCache[SharedImport] = field(default_factory=lambda: LruCache(_KEPT_IMPORTS))
    templates: LruCache[_Template] = field(default_factory=lambda: LruCache(_KEPT_IMPORTS))

    def imported(
        self, opened: OpenSource, entries: EntrySource, limited: bool
    ) -> tuple[Model, ModelDefinition]:
        """Import a model's files."""
        opened = opened.in_memory(limited)
        graph = opened.import_graph(limited)
        # The weights of layers are not stored a second time in their imported form: they are only
        # read to be packed again, and the files give them back.
        constants = [opened.blobs.keep(graph.tensors[digest]) for digest in graph.constants]
        definition = ModelDefinition(
            opened.source, IMPORTER, graph.to_json(), constants=tuple(constants)
        )
        shared = self._new_import(graph, opened.source.precision)
        return self._load(opened, definition, shared, {}, entries)

    def derived(
        self, opened: OpenSource, others: Iterable[ModelDefinition], entries: EntrySource
    ) -> tuple[Model, ModelDefinition] | None:
        """Share the import of the nearest of `others`, or return None if none of them will do.

        An adapter on a folder shares the template of its kind instead.
        """
        with suppress(DamagedSource, _OutdatedGraph):
            if has_adapted_graph(opened.source):
                return self._from_template(opened, entries)
            if not (other := _nearest(opened.source, others)):
                return None
            if (changed := opened.files.changed_tensors(other.source.parts)) is not None:
                return self._sharing(
                    opened, self._graph_text(other), other.tensors, changed, entries
                )
        return None

    def restored(
        self,
        opened: OpenSource,
        definition: ModelDefinition,
        others: Iterable[ModelDefinition],
        entries: EntrySource,
    ) -> tuple[Model, ModelDefinition]:
        """Load a stored model, and read its weights only for entries that must be packed.

        It is imported again if its graph is damaged or outdated, unless one of `others` has been.
        """
        if not is_current(definition):
            try:
                derived = self.derived(opened, others, entries)
                return derived or self.imported(opened, entries, limited=False)
            except (InvalidParameter, UnsupportedParameter):
                if not outlasts_refusal(definition):
                    raise
        with suppress(DamagedSource, _OutdatedGraph):
            shared = self._stored_import(self._graph_text(definition), opened.source.precision)
            weights = _recorded_weights(opened, shared, definition.tensors)
            model, _ = self._load(opened, definition, shared, weights, entries)
            return model, definition
        return self.imported(opened, entries, limited=False)

    def _from_template(
        self, opened: OpenSource, entries: EntrySource
    ) -> tuple[Model, ModelDefinition] | None:
        key = opened.source.parts, opened.folder_importer.template_key
        graph, constants = self.templates.get(self.blobs, key, partial(_Template.of, opened))
        if not graph:
            return None
        if self.store_table:
            for constant in constants:
                self.store_table(constant)
        records = self._stored_import(graph, opened.source.precision).graph.origins["tensors"]
        own = [record["name"] for record in records if record["name"].startswith(ADAPTERS_OWN)]
        return self._sharing(opened, graph, {}, own, entries)

    def _sharing(
        self,
        opened: OpenSource,
        graph: Source,
        recorded: Mapping[str, str],
        changed: Iterable[str],
        entries: EntrySource,
    ) -> tuple[Model, ModelDefinition] | None:
        """Load a model on another's graph, with `recorded` weights and `changed` tensors."""
        shared = self._stored_import(graph, opened.source.precision)
        weights = _recorded_weights(opened, shared, recorded)
        for name in changed:
            if not (weight := shared.weight_from(name, partial(opened.tensor, name))):
                return None
            weights[name] = weight
        definition = ModelDefinition(
            opened.source,
            IMPORTER,
            constants=tuple(shared.graph.constants - shared.graph.tables),
            tensors={name: weight.digest for name, weight in weights.items()},
        )
        if graph.shape and graph.shape[0] < _LONGEST_COPIED_GRAPH:
            definition = replace(definition, graph=graph.load().tobytes().decode())
        else:
            definition = replace(definition, graph_blob=graph.digest)
            if not self.blobs.has(graph.digest):
                opened.blobs.keep(Source.of(graph.load()))
        return self._load(opened, definition, shared, weights, entries)

    def _new_import(self, graph: SerializedGraph, precision: Precision | None) -> SharedImport:
        return SharedImport(graph, find_target(self.target), self.pool or default_pool(), precision)

    def _graph_text(self, definition: ModelDefinition) -> Source:
        """Return the bytes of a model's serialized graph, wherever they are kept."""
        if definition.graph_blob:
            return self.blobs.source(definition.graph_blob, (), np.dtype(np.uint8))
        return _text_source(definition.graph.encode())

    def _stored_import(self, graph: Source, precision: Precision | None) -> SharedImport:
        def parse() -> SharedImport:
            text = graph.load().tobytes().decode()
            return self._new_import(SerializedGraph.from_json(text, self.blobs.source), precision)

        key = graph.digest, find_target(self.target), precision
        return self.imports.get(self.blobs, key, parse)

    def _load(
        self,
        opened: OpenSource,
        definition: ModelDefinition,
        shared: SharedImport,
        weights: Mapping[str, Source],
        entries: EntrySource,
    ) -> tuple[Model, ModelDefinition]:
        """Make the model, and add its own tables and its adapter's digests to its definition."""
        source, blobs, known = opened.source, opened.blobs, definition.adapter_digests
        if source.format == FolderArchive.format:
            importer = opened.folder_importer
            task, terms = importer.task, importer.terms(shared.graph)
            sources = TermSources.of(terms, known.get("factors")) if terms else None
            checkpoint = replace(shared.checkpoint(weights), terms=sources)
            digests: Mapping[str, str] = {"factors": sources.key} if sources else {}
        else:
            read = cache(partial(read_adapter, source, blobs))
            adapter = AdapterSource(read, known) if source.adapter else None
            checkpoint = shared.checkpoint(weights, adapter)
            task, digests = None, checkpoint.adapter.digests if checkpoint.adapter else {}
        reader = _TensorReader(opened, shared, self.store_table)
        checkpoint = replace(
            checkpoint,
            read=reader.read,
            map_table=reader.map_table,
            reimport=partial(_reimport, source, blobs),
        )
        if has_folder(source):
            model: Model = FolderModel(
                checkpoint,
                opened.folder,
                task,
                beside=opened.beside_adapter,
                may_lack_reader=True,
                cache=entries,
                pool=self.pool,
            )
        else:
            model = Model(checkpoint, cache=entries, pool=self.pool)
        constants = {*definition.constants, *(table.key for table in model.tables)}
        return model, replace(
            definition, constants=tuple(sorted(constants)), adapter_digests=digests
        )


class _TensorReader:
    """Finds a tensor that must be packed: among the blobs, in the files, or by an import."""

    def __init__(
        self, opened: OpenSource, shared: SharedImport, store_table: Callable[[Source], None] | None
    ) -> None:
        self._opened, self._blobs = opened, opened.blobs
        self._shared, self._store_table = shared, store_table
        self._imported: SerializedGraph | None = None

    def read(self, source: Source) -> np.ndarray:
        with suppress(DamagedSource):
            return self._blobs.sources.get(source.digest, source).load()
        for name in self._shared.tensors_behind(source.digest):
            weight = self._shared.weight_from(name, partial(self._opened.tensor, name))
            if weight and weight.digest == source.digest:
                return weight.load()
        self._imported = self._imported or self._opened.import_graph(limited=False)
        if source.digest not in self._imported.tensors:
            raise _OutdatedGraph("the model was imported by another release; load it again")
        return self._imported.tensors[source.digest].load()

    def map_table(self, source: Source) -> np.ndarray:
        """Map a table from the blob store, which gains it first if a change is under way."""
        with suppress(DamagedSource):
            return self._blobs.stored.map(source.digest)
        table = self.read(source)
        if self._store_table:
            self._store_table(replace(source, load=lambda: table))
            return self._blobs.stored.map(source.digest)
        table = table.copy()  # It may be an unaligned part of the whole file.
        self._blobs.keep(replace(source, load=lambda: table))
        return table


def _text_source(text: bytes) -> Source:
    return Source.of(np.frombuffer(text, np.uint8))


def _nearest(source: ModelSource, others: Iterable[ModelDefinition]) -> ModelDefinition | None:
    """Of the models with the same frame, return the one that has most parts in common."""
    alike = (
        other
        for other in filter(is_current, others)
        if (other.source.format, other.source.parts[0]) == (source.format, source.parts[0])
        and not has_adapted_graph(other.source)
    )
    parts = set(source.parts)
    return max(alike, key=lambda other: len(parts.intersection(other.source.parts)), default=None)


def _recorded_weights(
    opened: OpenSource, shared: SharedImport, digests: Mapping[str, str]
) -> dict[str, Source]:
    """Return the weights of a definition's `tensors`, which read the files only when loaded."""
    weights = {
        name: shared.weight_from(name, partial(opened.tensor, name), digest)
        for name, digest in digests.items()
    }
    return {name: weight for name, weight in weights.items() if weight}


def _reimport(source: ModelSource, blobs: PendingBlobs, inputs: Collection[str]) -> SerializedGraph:
    return OpenSource.of(source, blobs).files.import_graph(limited=False, overridden=inputs)
