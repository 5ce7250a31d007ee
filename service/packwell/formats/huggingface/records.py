"""Records which named tensors and linear modules a graph was written from, and where they went."""

from collections.abc import Callable

import numpy as np

from packwell.formats.tensor_records import tensor_records
from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.layers import ADAPTER_SLOT
from packwell.graph.origins import LinearRecord, Origins

ADAPTERS_OWN = "adapter:"
"""This starts the name of a tensor that an adapter has for itself."""


class ImportRecords:
    """Holds the constant of each named tensor, and the module of each weight that adapters take."""

    def __init__(self) -> None:
        self.constants: dict[str, Value] = {}
        self._modules: dict[Value, tuple[str, bool]] = {}

    def constant(self, name: str, read: Callable[[], np.ndarray]) -> Value:
        """Return the one constant of a named tensor, however many nodes read that."""
        if name not in self.constants:
            self.constants[name] = Value.widened(read())
        return self.constants[name]

    def add_linear(self, path: str, weight: Value, has_bias: bool) -> None:
        self._modules[weight] = path, has_bias

    def finish(self, graph: Graph) -> Origins[Value]:
        """Give a slot to each node of the simplified graph that takes terms. Return the records."""
        linears: list[LinearRecord] = []
        for node in graph.nodes:
            if record := self._record_of(node):
                kept = node.attributes if node.op == "Layer" else {}
                node.attributes = kept | {ADAPTER_SLOT: len(linears)}
                linears.append(record)
        names = {value: name for name, value in self.constants.items()}
        tensors = list(tensor_records(graph, names))
        return Origins(
            tensors=tensors, modules={}, namesakes=[], has_unnamed_layers=False, linears=linears
        )

    def _record_of(self, node: Node) -> LinearRecord | None:
        """Describe a linear module's layer, or a normalization's shift as one without inputs."""
        scale, has_bias = np.ones(1), True
        if node.op == "AdapterShift":
            path, inputs, outputs = node.attributes["path"], 0, node.attributes["width"]
        elif node.op == "Layer" and (weight := node.origin.given_weights) in self._modules:
            # DoRA would scale a shift that was folded into the layer.
            assert not any(shift.any() for _, _, shift in node.origin.affines)
            (path, has_bias), (outputs, inputs) = self._modules[weight], weight.shape
            scale = scale if node.origin.scale is None else node.origin.scale
        else:
            return None
        return LinearRecord(
            path=path, inputs=inputs, outputs=outputs, has_bias=has_bias, folded_scale=scale
        )
