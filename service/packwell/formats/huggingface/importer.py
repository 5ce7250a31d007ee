"""Imports a folder alone, or under an adapter, which may bring a task and labels of its own."""

from collections.abc import Mapping
from typing import Any

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.adapter_weights import AdapterWeights
from packwell.formats.huggingface.families.base import ImageFamily
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.reader import (
    CONFIG,
    read_family,
    read_task,
    saved_kind,
    simplified_graph,
)
from packwell.formats.huggingface.task import Kind
from packwell.formats.peft.adapter import Adapter, AdapterSource
from packwell.formats.peft.beside import GIVEN, head_settings
from packwell.graph.serialization import SerializedGraph

_KINDS: dict[str, Kind] = {
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
}


class FolderImporter:
    """Knows a folder's `task`, and builds its graph. Only `graph` reads the folder's tensors.

    PEFT saves no labels, so `beside` has the settings of a config.json beside the adapter.
    """

    def __init__(
        self, folder: Folder, adapter: Adapter | None = None, beside: Mapping[str, Any] = {}
    ) -> None:
        self._folder, self._family = folder, read_family(folder)
        self._kind = saved_kind(folder, self._family)
        self._adapter = None
        if adapter:
            self._adapter = AdapterWeights(adapter, self._family.prefix, self._family.renames)
            self._take_head(self._adapter, beside)
        self.task = read_task(folder, self._family, self._kind)

    def graph(self) -> SerializedGraph:
        """Return the graph, which holds all of an adapter but its `low_rank_terms`."""
        graph = simplified_graph(self._folder, self._family, self._kind, self._adapter)
        origins = self._adapter.origins(graph) if self._adapter else None
        return SerializedGraph.from_graph(graph, (), origins)

    def low_rank_terms(
        self, graph: SerializedGraph, digests: Mapping[str, str] = {}
    ) -> AdapterSource | None:
        """Return the adapter's factors for the linear layers of `graph`, if it has any."""
        if not self._adapter or not (paths := graph.origins["modules"]):
            return None
        factors = self._adapter.factors(paths)
        return AdapterSource(lambda: factors, digests)

    def _take_head(self, adapter: AdapterWeights, beside: Mapping[str, Any]) -> None:
        """Give the model the task and the labels of the adapter."""
        base_head, count = (self._kind, len(self._family.labels)), adapter.label_count
        if not isinstance(self._family, ImageFamily):
            self._kind = _KINDS.get(adapter.task, self._kind)
        elif count:
            self._kind = "image_classification"
        if self._kind == "embedding" and beside.get(GIVEN):
            raise InvalidParameter(
                "labels and problem_type would have no effect, since the adapter has no head and "
                "gives embeddings: leave them out, or train it with the task_type SEQ_CLS"
            )
        settings = self._folder.settings(CONFIG)
        if count and (self._kind, count) != base_head:
            settings |= {"id2label": None, "num_labels": count, "problem_type": None}
        if adapter.vocab_size:  # Tokens may have been added.
            settings["vocab_size"] = adapter.vocab_size
        settings |= head_settings(beside)
        self._family = self._family.read(settings, f"the adapter's {CONFIG}")
        if count and self._kind != "embedding" and len(self._family.labels) != count:
            raise InvalidParameter(
                f"the {CONFIG} beside the adapter, or the option labels, names "
                f"{len(self._family.labels)} labels, and its head has {count}"
            )
