"""A model before its look-ups: an architecture, and where each of its weights comes from."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import NamedTuple

import numpy as np

from packwell.cache import Entry, EntrySource
from packwell.cache.records import Request
from packwell.cache.sessions import acquire_all
from packwell.formats.peft.adapter import AdapterSource
from packwell.graph.ir import TABLE_BYTES, Value, Weight
from packwell.graph.learnt_constants import learnt_constants, planned_values
from packwell.graph.lowering.layer import LOW_RANK_WEIGHTS, Layer, layer_filter
from packwell.graph.plan import Weights
from packwell.graph.serialization import Unpacked, bytes_of, read_table
from packwell.models.architecture import Architecture
from packwell.operators import Source, TensorSpec, ThreadPool
from packwell.operators.filters.filter_kernels import FilterKernels, cache_key
from packwell.operators.parameters import error_context
from packwell_kernels.runtime.program import aligned_empty
from packwell_kernels.targets import Target

Constant = np.ndarray | Source
"""A small constant's values, or the source of a table's bytes."""

_TABLE_LAYOUT = "table"
_NOTHING = np.empty(0, np.uint8)

_constants: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


class LayerWeights(NamedTuple):
    """One model's own part of a layer."""

    label: str
    kind: str
    kernels: FilterKernels
    constants: list[np.ndarray]
    sources: Mapping[str, Source]
    key: str = ""

    def with_sources(self, changes: Mapping[str, Source]) -> "LayerWeights":
        sources = {**self.sources, **changes}
        return self._replace(
            sources=sources, key=cache_key(self.kind, self.kernels.filter, sources)
        )


class Loaded(NamedTuple):
    weights: Weights
    entries: tuple[Entry, ...]
    tables: tuple[Entry, ...]


@dataclass(frozen=True)
class Checkpoint:
    """Its mappings go by the numbers of the blueprint's values: for a layer, that of its output."""

    architecture: Architecture
    constants: Mapping[int, Constant]
    layers: Mapping[int, LayerWeights]
    low_rank: Request | None = None
    adapter: AdapterSource | None = None
    absent_modules: tuple[str, ...] = ()
    defaults: tuple[TensorSpec, ...] = ()
    onnx_file: Callable[[], str | PathLike[str] | bytes] | None = None
    read: Callable[[Source], np.ndarray] = lambda source: source.load()
    map_table: Callable[[Source], np.ndarray] | None = None
    """Maps a table from where it is kept for good, so that the cache need not copy it."""

    @classmethod
    def of(cls, unpacked: Unpacked, target: Target, pool: ThreadPool) -> "Checkpoint":
        """Take the weights out of a graph. What is left of it becomes the architecture."""
        graph, numbers = unpacked.graph, {value: n for n, value in enumerate(unpacked.values)}
        constants, layers = _take_constants(unpacked, numbers), {}
        place = LOW_RANK_WEIGHTS + 1 + len(constants)
        for node in graph.all_nodes():
            if node.op == "Layer":
                given, low_rank = node.attributes, node.attributes.pop("low_rank", None)
                with error_context(node.label):
                    checked = layer_filter(**given)
                layer = Layer(checked, target, given["window"], place, low_rank)
                node.attributes = {"layer": layer}
                tables = list(map(_shared, layer.constants(checked.stages)))
                own = LayerWeights(node.label, given["kind"], layer.whole, tables, {})
                layers[numbers[node.output]] = own.with_sources(checked.sources)
                place += 1 + len(tables)
        return cls(Architecture.shared(graph, target, pool), constants, layers)

    def replaced(
        self, constants: Mapping[int, Constant], layers: Mapping[int, Mapping[str, Source]]
    ) -> "Checkpoint":
        """The same architecture, with other tensors of the same shapes and types."""
        own = {
            number: new if isinstance(new, Source) else _constant(new)
            for number, new in constants.items()
            if number in self.constants  # An adapter may have taken its only reader away.
        }
        changed = {n: self.layers[n].with_sources(sources) for n, sources in layers.items()}
        return replace(self, constants={**self.constants, **own}, layers={**self.layers, **changed})

    def load(self, cache: EntrySource) -> Loaded:
        """Make the look-ups: one for each layer and table, and one for an adapter's factors."""
        requests = [
            each.kernels.request(each.key, each.sources, each.label, self.read)
            for each in self.layers.values()
        ]
        requests += filter(None, [self.low_rank])
        tables = [self._table(each) for each in self.constants.values() if isinstance(each, Source)]
        found = acquire_all(cache, requests + tables)
        entries, mapped = found[: len(requests)], iter(found[len(requests) :])
        arrays = [entries[-1].data if self.low_rank else _NOTHING]
        arrays += [
            next(mapped).data if isinstance(c, Source) else c for c in self.constants.values()
        ]
        for entry, layer in zip(entries, self.layers.values(), strict=False):
            arrays += entry.data, *layer.constants
        return Loaded(Weights(arrays), tuple(entries), tuple(found[len(requests) :]))

    def _table(self, source: Source) -> Request:
        def copy(packed: np.ndarray) -> None:
            packed[:] = self.read(source)

        durable = partial(self.map_table, source) if self.map_table else None
        label = f"a table of {(nbytes := source.shape[0])} bytes"
        return Request(source.digest, _TABLE_LAYOUT, nbytes, copy, label, True, durable)


def _take_constants(unpacked: Unpacked, numbers: Mapping[Value, int]) -> dict[int, Constant]:
    """Put a `Weight` in place of each learnt constant, unless a plan depends on its values."""
    (graph, _, tables), taken = unpacked, dict[int, Constant]()
    for value in planned_values(graph):
        if value.weight:
            read_table(value, tables[numbers[value]])
    for value in learnt_constants(graph):
        if value.weight:
            taken[numbers[value]], shape = tables[numbers[value]], value.weight.shape
        else:
            data = np.asarray(value.data)
            taken[numbers[value]], shape = _constant(data), data.shape
        value.data, value.weight = None, Weight(LOW_RANK_WEIGHTS + len(taken), shape)
    return taken


def _constant(array: np.ndarray) -> Constant:
    return bytes_of(array) if array.nbytes >= TABLE_BYTES else _shared(array)


def _shared(array: np.ndarray) -> np.ndarray:
    """The process's one read-only copy of these bytes."""
    source = bytes_of(array)
    if (found := _constants.get(source.digest)) is None:
        found = aligned_empty(source.shape, source.dtype)
        found[:] = source.load()
        found.flags.writeable = False
    return _constants.setdefault(source.digest, found)
