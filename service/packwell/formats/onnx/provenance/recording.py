"""Records what an import made of a file's initializers and of its PyTorch modules."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from packwell.formats.onnx.importer import Importer
from packwell.formats.onnx.provenance.constant_uses import ConstantUse
from packwell.formats.onnx.provenance.module_uses import ModuleUses
from packwell.formats.tensor_records import tensor_records
from packwell.graph.ir import Graph, Node, Value
from packwell.graph.learnt_constants import learnt_constants
from packwell.graph.origins import LayerRecord, Origins
from packwell.graph.passes.fused_layer import FusedLayer


class Provenance:
    """Follows an import through the passes: make it before them, and ask for `records` after."""

    def __init__(self, graph: Graph, importer: Importer) -> None:
        self._graph, self._scopes, self._names = graph, importer.scopes, importer.tensor_names
        self._uses = ModuleUses(graph, importer)
        self._modules, self._namesakes = self._uses.records()
        readers = Counter(value for node in graph.all_nodes() for value in node.operands)
        self._parameters = {
            path: _separated(uses, readers)
            for path, uses in self._uses.parameters.items()
            if not uses[0].is_product_weights
        }

    def records(self) -> Origins[Value]:
        """Return where the initializers and the modules have ended up."""
        layers = [node for node in self._graph.all_nodes() if node.op == "Layer"]
        self._add_layers(layers)
        self._add_parameters(set(learnt_constants(self._graph)))
        return {
            # Last, since the records of the modules read values too.
            "tensors": list(tensor_records(self._graph, self._names)),
            "modules": self._modules,
            "namesakes": self._namesakes,
            "has_unnamed_layers": any(self._path_of(node) is None for node in layers),
        }

    def _add_parameters(self, learnt: set[Value]) -> None:
        """Record the constants that an adapter's saved modules can replace."""
        for path, parameters in self._parameters.items():
            self._modules[path]["parameters"] = {
                role: values
                for role, values in parameters.items()
                if all(value in learnt and not value.was_read for value in values)
            }

    def _add_layers(self, layers: Sequence[Node]) -> None:
        """Record the layers of each module whose every use of its weight became a layer."""
        made_from = {node.origin.original: node for node in layers}
        for path, uses in self._uses.parameters.items():
            weights = [use for use in uses if use.role == "weight"]
            if all(use.is_product_weights and use.node in made_from for use in weights):
                records = [self._layer(made_from[use.node], use) for use in weights]
                self._modules[path]["layers"] = records

    def _layer(self, node: Node, weight: ConstantUse) -> LayerRecord[Value]:
        fused: FusedLayer = node.origin
        path = self._path_of(node)
        bias_nodes = [fused.plain_bias.node] if fused.plain_bias else []
        paths = [self._path_of(each) for each in (*bias_nodes, *(n for n, *_ in fused.affines))]
        # A bias that was not fused, or whose node has lost its module, is not told from the rest.
        unfused = [self._path_of(each) for each in fused.readers if each and each.op == "Map"]
        is_bounded = None not in paths and path not in unfused
        return {
            "value": node.output,
            "rank": 2 if node.label.startswith("Gemm") else node.output.rank,
            "folded_scale": np.ones(1) if fused.scale is None else fused.scale,
            "after": self._affine_outside(fused, path) if is_bounded else None,
            "has_bias": path in paths,
            "inputs_first": self._keeps_inputs_first(weight),
        }

    def _affine_outside(self, fused: FusedLayer, path: str | None) -> list[np.ndarray]:
        """Return the scale and the shift that a layer has taken in from outside its module."""
        scale, shift = np.ones(1), np.zeros(1)
        if (bias := fused.plain_bias) and self._path_of(bias.node) != path:
            shift = fused.exact(bias.value).reshape(-1)
        for node, factor, addend in fused.affines:
            if self._path_of(node) != path:
                scale, shift = scale * factor, shift * factor + addend
        return [scale, shift]

    def _keeps_inputs_first(self, weight: ConstantUse) -> bool:
        """Return whether the weight's module keeps it as [inputs, outputs], unlike nn.Linear."""
        if weight.name.is_computed:
            return False  # The exporter has folded nn.Linear's transposition into it.
        if weight.node.op == "MatMulInteger" and "Gemm" in weight.node.label:
            # The quantizer may transpose a Gemm's weight and keep its name. Only Conv1D reshapes.
            own_nodes = self._uses.nodes[self._path_of(weight.node) or ""]
            return any(node.op == "Reshape" for node in own_nodes)
        is_parameter = weight.name.name.endswith(".weight") or weight.node.label.startswith("Gemm")
        return is_parameter and weight.inputs_first

    def _path_of(self, node: Node) -> str | None:
        scope = self._scopes.get(node.label)
        return scope.path if scope else None


def _separated(uses: Sequence[ConstantUse], readers: Counter[Value]) -> dict[str, list[Value]]:
    """Return a module's weights and biases, as constants that no other module reads.

    Exporters merge equal parameters, which an adapter may part again.
    """
    own: dict[tuple[str, Value], list[ConstantUse]] = defaultdict(list)
    for use in uses:
        own[use.role or "", use.constant].append(use)
    # What an exporter or the graph has computed from a parameter is not that parameter.
    changed = {
        use.role
        for use in uses
        if use.name.is_computed or use.node.inputs[use.position] is not use.constant
    }
    parameters = defaultdict(list)
    for (role, constant), same in own.items():
        if role in changed or not constant.is_learnt:
            continue
        if readers[constant] > len(same):
            shared, constant = constant, constant.blank()
            constant.take_data_of(shared)
            for use in same:
                use.node.inputs[use.position] = constant
        parameters[role].append(constant)
    return parameters
