"""Imports a folder alone, or under an adapter, which may bring a task and labels of its own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.adapter_weights import AdapterWeights, ReadBase
from packwell.formats.huggingface.families.base import ImageFamily
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.reader import (
    CONFIG,
    read_family,
    read_task,
    saved_kind,
    simplified_graph,
)
from packwell.formats.huggingface.records import ADAPTERS_OWN
from packwell.formats.huggingface.sentence_modules import read_modules
from packwell.formats.huggingface.task import Kind
from packwell.formats.huggingface.tensors import Tensors
from packwell.formats.peft.adapter import Adapter
from packwell.formats.peft.beside import GIVEN, head_settings
from packwell.formats.peft.terms import TermSource
from packwell.graph.serialization import SerializedGraph

_KINDS: dict[str, Kind] = {
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
}


class FolderImporter:
    """Knows a folder's `task`, and builds its graph. Making it reads none of the folder's tensors.

    PEFT saves no labels, so `beside` has the settings of a config.json beside the adapter.
    `read_base` reads single tensors for the adapter's sake, if the folder does not hold them.
    """

    def __init__(
        self,
        folder: Folder,
        adapter: Adapter | None = None,
        beside: Mapping[str, Any] = {},
        read_base: ReadBase | None = None,
    ) -> None:
        tensors = cache(partial(Tensors, folder))
        self._read_base = read_base or (lambda name, shape: tensors().read(name, shape))
        self._folder, self._family = folder, read_family(folder)
        self._kind = saved_kind(folder, self._family)
        self._adapter = None
        if adapter:
            self._adapter = AdapterWeights(adapter, self._family.prefix, self._family.renames)
            self._take_head(self._adapter, beside)
        self.task = read_task(folder, self._family, self._kind)

    def graph(self) -> SerializedGraph:
        """Return the graph, which holds all of an adapter but its `terms`."""
        graph, records = simplified_graph(self._folder, self._family, self._kind, self._adapter)
        return SerializedGraph.from_graph(graph, (), records.finish(graph))

    @property
    def template_key(self) -> str:
        """Equal for two adapters on one base if they have the same `template`."""
        assert self._adapter
        task = replace(self.task, labels=("",) * len(self.task.labels), problem_type=None)
        return repr((task, read_modules(self._folder), self._adapter.structure))

    def template(self) -> SerializedGraph | None:
        """Return a graph in which each of an adapter's own tensors can be replaced, if one can be.

        It holds nothing of this adapter but its shapes.
        """
        graph, records = simplified_graph(
            self._folder, self._family, self._kind, self._adapter, is_template=True
        )
        origins = records.finish(graph)
        own = {name for name in records.constants if name.startswith(ADAPTERS_OWN)}
        if own <= {record["name"] for record in origins["tensors"]}:
            return SerializedGraph.from_graph(graph, (), origins)
        return None

    def own_tensor(self, name: str) -> np.ndarray:
        """Return the bytes of a tensor of the adapter's, by its name in the import's records."""
        assert self._adapter
        tensor = self._adapter.own_tensor(name.removeprefix(ADAPTERS_OWN), self._read_base)
        return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)

    def terms(self, graph: SerializedGraph) -> list[TermSource]:
        """Return what the adapter adds to the linear layers of `graph`."""
        if not self._adapter:
            return []
        return list(self._adapter.terms(graph.origins.get("linears", []), self._read_base))

    def _take_head(self, adapter: AdapterWeights, beside: Mapping[str, Any]) -> None:
        """Give the model the task and the labels of the adapter."""
        base_head, count = (self._kind, len(self._family.labels)), adapter.label_count
        if adapter.task == "FEATURE_EXTRACTION" and not count:
            self._kind = "embedding"
        elif not isinstance(self._family, ImageFamily):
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
