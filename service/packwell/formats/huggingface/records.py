"""Records which named tensors and linear modules a graph was written from, and where they went."""

from collections.abc import Callable

import numpy as np

from packwell.formats.tensor_records import tensor_records
from packwell.graph.ir import Graph, Value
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
            self.constants[name] = Value.of(read())
        return self.constants[name]

    def add_linear(self, path: str, weight: Value, has_bias: bool) -> None:
        self._modules[weight] = path, has_bias

    def finish(self, graph: Graph) -> Origins[Value]:
        """Give each linear module's layer in the simplified graph a slot. Return the records."""
        linears: list[LinearRecord] = []
        for node in graph.nodes:
            if node.op != "Layer" or (weight := node.origin.given_weights) not in self._modules:
                continue
            assert not any(
                shift.any() for _, _, shift in node.origin.affines
            )  # DoRA would scale it.
            node.attributes[ADAPTER_SLOT] = len(linears)
            (path, has_bias), (outputs, inputs) = self._modules[weight], weight.shape
            scale = np.ones(1) if node.origin.scale is None else node.origin.scale
            linears.append(
                LinearRecord(
                    path=path, inputs=inputs, outputs=outputs, has_bias=has_bias, folded_scale=scale
                )
            )
        names = {value: name for name, value in self.constants.items()}
        tensors = list(tensor_records(graph, names))
        return Origins(
            tensors=tensors, modules={}, namesakes=[], has_unnamed_layers=False, linears=linears
        )
