"""Lists where a newly imported graph reads its constants, and in which PyTorch modules."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from packwell.formats.onnx.importer import Importer
from packwell.formats.onnx.module_names import ConstantName, ModuleScope, constant_name
from packwell.graph.ir import Graph, Node, Value
from packwell.operators import Source

PRODUCTS = ("MatMul", "MatMulInteger")

# The inputs that are a module's parameters, by their names in PyTorch.
_PARAMETERS = {
    "Gather": {0: "weight"},
    "LayerNormalization": {1: "weight", 2: "bias"},
    "RMSNormalization": {1: "weight"},
}
_TRANSPOSITIONS = ("Transpose", "MoveAxis")


@dataclass(frozen=True, eq=False)
class ConstantUse:
    """Records that a node reads a constant, perhaps through transpositions and changes of type."""

    node: Node
    position: int
    constant: Value
    name: ConstantName
    """The name by which this node reads it."""
    first_name: ConstantName
    """The constant's first name. An exporter that merges equal constants gives it more names."""
    scope: ModuleScope | None
    """The module that the node belongs to, if the file says."""
    is_transposed: bool

    @property
    def is_product_weights(self) -> bool:
        """Whether the constant is a matrix, and is the right factor of a matrix product."""
        return self.node.op in PRODUCTS and self.position == 1 and len(self.constant.shape) == 2

    @cached_property
    def role(self) -> str | None:
        """The parameter that the constant would be in its module: "weight", "bias" or None."""
        if self.is_product_weights:
            return "weight"
        if self.node.function == "mul" and self.name.name.endswith(".weight"):
            return "weight"
        if self.node.function == "add" and self.name.name.endswith(".bias"):
            return "bias"
        return _PARAMETERS.get(self.node.op, {}).get(self.position)

    @property
    def inputs_first(self) -> bool:
        """Whether a product's weights lie in the file as [inputs, outputs]."""
        return self.is_transposed == bool(self.node.attributes.get("transpose_b"))

    @property
    def width(self) -> int:
        """The number of output features of a module that has this weight."""
        outputs_first = self.is_product_weights and not self.inputs_first
        return self.constant.shape[0 if outputs_first else -1]

    @property
    def identities(self) -> list[Hashable]:
        """The constant and its names. Two uses that share one of them read the same tensor."""
        names = filter(None, [self.name.name, self.first_name.name, *self.name.parameters])
        return [self.constant, *names]

    @cached_property
    def content(self) -> str:
        """A digest of the values, which is the same for a matrix and its transposition."""
        values = np.asarray(self.constant.data)
        return min(Source.of(values).digest, Source.of(values.T).digest)


class _Origin(NamedTuple):
    """The constant that a value comes from, and the name by which it was first read on the way."""

    constant: Value
    name_in_file: str
    is_transposed: bool = False
    is_changed: bool = False
    """Whether the graph computes it from that constant and smaller ones, as `weight_norm` does."""


def constant_uses(graph: Graph, importer: Importer) -> Iterator[ConstantUse]:
    """Yield the uses of all constants that could be parameters, in the order of the nodes."""
    first_names = {value: name for name, value in reversed(importer.constants.items())}
    is_dynamo_export = any(scope and scope.is_exact for scope in importer.scopes.values())
    read_name = cache(
        lambda name_in_file: constant_name(name_in_file, importer.declared, is_dynamo_export)
    )
    constant_nodes = nodes_of_constants(graph)
    origins: dict[Value, _Origin] = {}

    def origin_of(node: Node, value: Value | None) -> _Origin | None:
        if value and _could_be_parameter(value):
            return _Origin(value, importer.constant_names.get((node.label, value), ""))
        return origins.get(value) if value else None

    for node in graph.all_nodes():
        input_origins = {
            position: origin
            for position, value in enumerate(node.inputs)
            if (origin := origin_of(node, value))
        }
        if node.op in (*_TRANSPOSITIONS, "Dequantize") or node.function == "cast":
            if first := input_origins.get(0):
                is_transposed = first.is_transposed ^ (node.op in _TRANSPOSITIONS)
                origins[node.output] = first._replace(is_transposed=is_transposed)
            continue
        if input_origins and node in constant_nodes and node.op != "Shape":
            largest = max(input_origins.values(), key=lambda origin: origin.constant.size)
            origins[node.output] = largest._replace(is_changed=True)
        for position, (constant, name_in_file, is_transposed, is_changed) in input_origins.items():
            name = read_name(name_in_file)
            if is_changed:
                name = name._replace(is_computed=True)
            first_name = read_name(first_names.get(constant, ""))
            scope = importer.scopes.get(node.label)
            use = ConstantUse(node, position, constant, name, first_name, scope, is_transposed)
            if node.op != "Shape" and (use.is_product_weights or not is_changed):
                yield use


def nodes_of_constants(graph: Graph) -> set[Node]:
    """Return the nodes that depend on constants alone, other than through a product or a body."""
    nodes: set[Node] = set()
    computed: set[Value] = set()
    for node in graph.all_nodes():
        is_known = all(value.is_constant or value in computed for value in node.operands)
        if is_known and node.op not in PRODUCTS and not node.bodies:
            nodes.add(node)
            computed.update(node.outputs)
    return nodes


def _could_be_parameter(value: Value) -> bool:
    """Return whether a value is a constant of floats or 8-bit integers, with axes and elements."""
    holds_reals = value.dtype.kind == "f" or value.dtype.name in ("int8", "uint8")
    return holds_reals and value.is_constant and bool(value.shape) and value.size > 0
