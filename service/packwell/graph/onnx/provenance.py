"""Records what an import made of a file's initializers and of its PyTorch modules.

With that, a model that differs only in weights, or by an adapter, needs no import of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.onnx.importer import Importer
from packwell.graph.passes.fused_layer import FusedLayer
from packwell.operators import Source

# The inputs that are a module's parameters, by their names in PyTorch.
_PARAMETERS = {
    "Gather": {0: "weight"},
    "LayerNormalization": {1: "weight", 2: "bias"},
    "RMSNormalization": {1: "weight"},
}


class Provenance:
    """Make it before the graph is simplified, and ask for its `records` afterwards."""

    def __init__(self, graph: Graph, importer: Importer) -> None:
        self._graph, self._modules = graph, importer.modules
        self._parameters: dict[str, list[Value]] = defaultdict(list)
        uses = _uses(graph)
        for node in graph.all_nodes():
            for place, name in _PARAMETERS.get(node.op, {}).items():
                value, module = node.input(place), self._modules.get(node.label)
                if module and value and value.is_learnt:
                    if (
                        uses[value] > 1
                    ):  # Exporters merge equal parameters, which an adapter may part.
                        node.inputs[place] = value = replace(value)
                    self._parameters[f"{module}.{name}"].append(value)
        self._offsets = {v: offset for v, offset in importer.offsets.items() if uses[v] == 1}
        self._present = {self._modules.get(node.label) for node in graph.all_nodes()}
        unnamed = (node for node in graph.all_nodes() if self._modules.get(node.label) is None)
        self._has_unnamed_weights = any(v.is_learnt for node in unnamed for v in node.operands)

    def records(self) -> dict[str, Any]:
        layers = [node for node in self._graph.all_nodes() if node.op == "Layer"]
        kept = {value for value in _uses(self._graph) if value.is_learnt}
        initializers = [each for node in layers for each in self._of_layer(node)]
        initializers += [self._initializer(v, v, "constant") for v in self._offsets if v in kept]
        return {
            "initializers": initializers,
            "layers": list(map(self._layer, layers)),
            "parameters": {name: v for name, v in self._parameters.items() if kept.issuperset(v)},
            "modules": sorted(filter(None, self._present)),
            "has_unnamed_weights": self._has_unnamed_weights,
        }

    def _initializer(self, given: Value, made: Value, role: str, **more: Any) -> dict[str, Any]:
        assert given.data is not None
        where = {"offset": self._offsets[given], "value": made, "role": role}
        return where | {"dtype": given.dtype.name, "shape": given.data.shape} | more

    def _of_layer(self, node: Node) -> Iterator[dict[str, Any]]:
        """The initializers that are a layer's weights or bias, with nothing folded into them."""
        fused: FusedLayer = node.origin
        original, bias = fused.original, node.attributes["bias"]
        if node.attributes["weights"].dtype.kind != "f" or fused.scale is not None:
            return
        if (weights := original.operands[1]) in self._offsets:
            order = {k: v for k, v in original.attributes.items() if k in ("group", "transpose_b")}
            yield self._initializer(
                weights,
                node.output,
                "weights",
                op=original.op,
                order=order,
                digest=node.attributes["weights"].digest,
            )
        addends = [*original.operands[2:]]
        addends += [v for each, *_ in fused.affines for v in each.operands if v.data is not None]
        if (
            len(addends) == 1
            and all(each.function == "add" for each, *_ in fused.affines)
            and addends[0] in self._offsets
            and bias == Source.of(np.asarray(addends[0].data))
        ):
            yield self._initializer(addends[0], node.output, "bias", digest=bias.digest)

    def _layer(self, node: Node) -> dict[str, Any]:
        """`after` is the scale and the shift that were fused from outside the layer's module."""
        fused: FusedLayer = node.origin
        module, is_flipped = (
            self._modules.get(node.label),
            fused.original.attributes.get("transpose_b"),
        )
        record = {"module": module, "value": node.output}
        if module is None or fused.window:
            return record
        scale, shift, has_bias = np.ones(1), np.zeros(1), False
        # A bias that was not fused, or whose node has lost its module, is not told from the rest.
        readers = (each for each in fused.readers if each and each.op == "Map")
        is_bounded = all(self._modules.get(each.label) != module for each in readers)
        for each, factor, addend in fused.affines:
            own = self._modules.get(each.label)
            is_bounded, has_bias = is_bounded and own is not None, has_bias or own == module
            if own != module:
                scale, shift = scale * factor, shift * factor + addend
        return record | {
            "folded_scale": np.ones(1) if fused.scale is None else fused.scale,
            "after": [scale, shift] if is_bounded else None,
            "has_bias": has_bias,
            "inputs_first": node.label.startswith("Gemm") and not is_flipped,
        }


def _uses(graph: Graph) -> Counter[Value]:
    return Counter(
        v for each in graph.all_graphs() for v, own in each.consumers().items() for _ in own
    )
