"""A model before its look-ups: an architecture, and where each of its weights comes from."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from packwell.cache import Entry, EntrySource
from packwell.cache.records import Request
from packwell.cache.sessions import acquire_all
from packwell.formats.peft.adapter import AdapterSource
from packwell.graph.ir import TABLE_BYTES, Graph, Node, Weight
from packwell.graph.learnt_constants import learnt_constants, planned_values
from packwell.graph.lowering.layer import Layer, layer_filter
from packwell.graph.operations.layers import ADAPTER_SLOT
from packwell.graph.plan import Weights
from packwell.graph.serialization import Reimport, bytes_of
from packwell.models.architecture import Architecture
from packwell.models.precision import NarrowTable, Precision, layer_format, narrow_tables
from packwell.models.terms import TermSources
from packwell.operators import Source, TensorSpec, ThreadPool
from packwell.operators.filters.filter_kernels import FilterKernels, cache_key
from packwell.operators.parameters import error_context
from packwell_kernels.gemm.formats.table import PRECISION_FORMATS
from packwell_kernels.runtime.program import aligned_empty
from packwell_kernels.targets import Target

Constant = np.ndarray | Source
"""A small constant's values, or the source of a table's bytes."""

_TABLE_LAYOUT = "table"

_constants: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


class LayerWeights(NamedTuple):
    """What one model has for itself in a layer: its tensors, their cache key, and its constants."""

    label: str
    kind: str
    kernels: FilterKernels
    constants: list[np.ndarray]
    sources: Mapping[str, Source]
    key: str = ""

    def with_sources(self, changes: Mapping[str, Source]) -> "LayerWeights":
        """Return it with other "weights" or another "bias", and the key that they give."""
        sources = {**self.sources, **changes}
        key = cache_key(self.kind, self.kernels.filter, sources)
        return self._replace(sources=sources, key=key)


@dataclass(frozen=True)
class Checkpoint:
    """An architecture, with the source of each of one model's weights.

    `constants` and `layers` go by the numbers of the serialized graph's values. A layer has the
    number of its output.
    """

    architecture: Architecture
    constants: Mapping[int, Constant]
    layers: Mapping[int, LayerWeights]
    precision: Precision | None = None
    narrow_tables: Mapping[int, NarrowTable] = field(default_factory=dict)
    """The tables among the constants that are packed in its precision."""
    own_layers: frozenset[int] = frozenset()
    """The layers that its adapter brings, or in which it differs from the import that it shares."""
    terms: TermSources | None = None
    """What its adapter adds to the layers."""
    adapter: AdapterSource | None = None
    absent_modules: tuple[str, ...] = ()
    defaults: tuple[TensorSpec, ...] = ()
    reimport: Reimport | None = None
    read: Callable[[Source], np.ndarray] = lambda source: source.load()
    """Reads a tensor that the cache lacks."""
    map_table: Callable[[Source], np.ndarray] | None = None
    """Maps a table from where it is kept for good, so that the cache need not copy it."""

    @classmethod
    def of(
        cls, graph: Graph, target: Target, pool: ThreadPool, precision: Precision | None
    ) -> "Checkpoint":
        """Take the weights out of a deserialized graph. What is left becomes the architecture."""
        constants, tables = _take_constants(graph, precision)
        layers = {}
        place = len(constants) + sum(table.scales is not None for table in tables.values())
        for node in graph.all_nodes():
            if node.op == "Layer":
                weights = layers[node.output.number] = _take_layer(node, target, place, precision)
                place += 1 + len(weights.constants)
        return cls(Architecture.shared(graph, target, pool), constants, layers, precision, tables)

    @property
    def narrowed(self) -> int:
        """The number of layers and tables that its precision changes."""
        if not self.precision:
            return 0
        formats = [layer.kernels.filter.weight_format for layer in self.layers.values()]
        return formats.count(PRECISION_FORMATS[self.precision]) + len(self.narrow_tables)

    @property
    def packed_terms(self) -> TermSources | None:
        """Its `terms` as they are packed. Under a precision, their factors are narrow too."""
        return self.terms.narrowed() if self.terms and self.precision else self.terms

    def replaced(
        self, constants: Mapping[int, Constant], layers: Mapping[int, Mapping[str, Source]]
    ) -> "Checkpoint":
        """Return the same architecture with other tensors, of the same shapes and types."""
        new_constants = {
            number: new if isinstance(new, Source) else _constant(new)
            for number, new in constants.items()
            if number in self.constants  # An adapter may have taken its only reader away.
        }
        new_layers = {
            number: self.layers[number].with_sources(sources) for number, sources in layers.items()
        }
        return replace(
            self,
            constants={**self.constants, **new_constants},
            layers={**self.layers, **new_layers},
            own_layers=self.own_layers.union(new_layers),
        )

    def look_up(self, cache: EntrySource) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
        """Return the packed entries, and those of the tables that are kept as they are.

        The first are those of the layers, then of the narrow tables, and then that of any terms.
        """
        requests = [
            layer.kernels.request(layer.key, layer.sources, layer.label, self.read)
            for layer in self.layers.values()
        ]
        tables = []
        for number, constant in self.constants.items():
            if isinstance(constant, Source) and number in self.narrow_tables:
                requests.append(self.narrow_tables[number].request(constant, self.read))
            elif isinstance(constant, Source):
                tables.append(self._table(constant))
        if terms := self.packed_terms:
            requests.append(terms.request())
        entries = tuple(acquire_all(cache, requests + tables))
        return entries[: len(requests)], entries[len(requests) :]

    def weights(self, entries: Sequence[Entry], tables: Sequence[Entry]) -> Weights:
        """Arrange what `look_up` returned, and the small constants, as a run takes them."""
        arrays = []
        plain, narrow = iter(tables), iter(entries[len(self.layers) :])
        for number, constant in self.constants.items():
            if number in self.narrow_tables:
                arrays += self.narrow_tables[number].arrays(next(narrow).data)
            else:
                arrays.append(next(plain).data if isinstance(constant, Source) else constant)
        for entry, layer in zip(entries, self.layers.values(), strict=False):
            arrays += entry.data, *layer.constants
        return Weights.of(arrays)

    def _table(self, source: Source) -> Request:
        def copy(packed: np.ndarray) -> None:
            packed[:] = self.read(source)

        (nbytes,) = source.shape
        durable = partial(self.map_table, source) if self.map_table else None
        label = f"a table of {nbytes} bytes"
        return Request(source.digest, _TABLE_LAYOUT, nbytes, copy, label, True, durable)


def _take_constants(
    graph: Graph, precision: Precision | None
) -> tuple[dict[int, Constant], dict[int, NarrowTable]]:
    """Put a `Weight` in place of each learnt constant, unless a plan depends on its values."""
    for value in planned_values(graph):
        if value.table:
            value.read_table()
    learnt = learnt_constants(graph)
    tables, places = narrow_tables(graph, precision), count()
    constants: dict[int, Constant] = {}
    for value in learnt:
        value.weight = Weight(next(places), value.shape)
        constants[value.number] = value.table or _constant(np.asarray(value.data))
        value.data = value.table = None
        if scales := value in tables and tables[value].scales:
            scales.weight = Weight(next(places), scales.shape)
    return constants, {value.number: table for value, table in tables.items()}


def _take_layer(
    node: Node, target: Target, place: int, precision: Precision | None
) -> LayerWeights:
    """Leave a node only what models share. A run finds the rest at `place` among its weights."""
    attributes = node.attributes
    adapter_slot = attributes.pop(ADAPTER_SLOT, None)
    with error_context(node.label):
        checked = layer_filter(
            node.operands[0].dtype, layer_format(attributes, precision), **attributes
        )
    layer = Layer(checked, target, attributes["window"], place, adapter_slot)
    node.attributes = {"layer": layer}
    constants = list(map(_shared, layer.constants(checked.stages)))
    weights = LayerWeights(node.label, attributes["kind"], layer.whole, constants, {})
    return weights.with_sources(checked.sources)


def _constant(array: np.ndarray) -> Constant:
    return bytes_of(array) if array.nbytes >= TABLE_BYTES else _shared(array)


def _shared(array: np.ndarray) -> np.ndarray:
    """Return the process's one read-only copy of an array's bytes."""
    source = bytes_of(array)
    if (copy := _constants.get(source.digest)) is None:
        copy = aligned_empty(source.shape, source.dtype)
        copy[:] = source.load()
        copy.flags.writeable = False
    return _constants.setdefault(source.digest, copy)
