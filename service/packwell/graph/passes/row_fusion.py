"""Makes RowMap nodes: first of Softmax and the normalizations, and then of tables' Gathers.

Between the two passes, `elementwise_fusion` merges into them the formulas on either side.
"""

from typing import Any

import numpy as np

from packwell.graph.ir import FLOAT32, Graph, Node, Value
from packwell.graph.operations.formulas import flattened
from packwell.graph.operations.properties import lacks_kernel
from packwell_kernels.runtime.program import MAX_OPERANDS

_FLOATS = ("float16", "float32")

_RowFunction = tuple[list[Any], int, int]  # an expression, and a RowMap's `axis` and `flatten`


def make_row_maps(graph: Graph) -> None:
    """Turn each softmax and normalization, whole or decomposed, into a RowMap."""
    producers, consumers = graph.producers(), graph.consumers()
    matcher = _NormalizationMatcher(producers)
    for position, node in enumerate(graph.nodes):
        if not _has_float_kernel(node) or any(consumers[value] for value in node.outputs[1:]):
            continue
        if match := _as_row_function(node) or matcher.match(node):
            expression, axis, flatten = match
            formula, leaves = flattened(expression)
            attributes = {
                "formula": formula,
                "dtype": node.output.dtype.name,
                "axis": axis,
                "flatten": flatten,
            }
            graph.nodes[position] = Node("RowMap", leaves, node.outputs[:1], attributes, node.label)
    graph.prune()


def _has_float_kernel(node: Node) -> bool:
    return node.output.dtype.name in _FLOATS and not lacks_kernel(node)


def _as_row_function(node: Node) -> _RowFunction | None:
    """Return a Softmax or a normalization node as a row function, or None for other nodes."""
    attributes = node.attributes
    if node.op == "Softmax" and not attributes.get("log") and not attributes.get("masked_zero"):
        return ["softmax", node.operands[0]], attributes["axis"], attributes.get("flatten", 0)
    if node.op not in ("LayerNormalization", "RMSNormalization"):
        return None
    x, scale, *bias = node.operands
    function = "standardize" if node.op == "LayerNormalization" else "unit_rms"
    unit = [function, x, Value.of(attributes.get("epsilon", 1e-5), FLOAT32)]
    return ["affine" if bias else "mul", unit, scale, *bias], attributes.get("axis", -1), 1


class _NormalizationMatcher:
    """Finds x / sqrt(mean(x * x) + epsilon), where x may be a tensor less its own mean."""

    def __init__(self, producers: dict[Value, Node]) -> None:
        self._producers = producers

    def match(self, node: Node) -> _RowFunction | None:
        """Return the normalization that ends in this node, as x / root or x * (1 / root)."""
        if node.function == "div":
            return self._divided(*node.operands)
        if node.function == "mul":
            for x, other in (node.operands, node.operands[::-1]):
                one, root = self._operands(other, "div")
                if root and _number(one) == 1:
                    return self._divided(x, root)
        return None

    def _divided(self, x: Value, root: Value) -> _RowFunction | None:
        """Return x / root as a row function, if `root` is sqrt(mean(x * x) + epsilon)."""
        terms = self._operands(self._operands(root, "sqrt")[0], "add")
        for variance, epsilon in (terms, terms[::-1]):
            squares, axis = self._mean(variance)
            if _number(epsilon) is not None and self._operands(squares, "mul") == [x, x]:
                uncentred, mean = self._operands(x, "sub")
                if uncentred and self._mean(mean) == (uncentred, axis):
                    return ["standardize", uncentred, epsilon], axis, 0
                return ["unit_rms", x, epsilon], axis, 0
        return None

    def _operands(self, value: Value | None, function: str) -> list[Value | None]:
        """Return the inputs of `function` if it produces `value`, or else [None, None]."""
        node = self._producers.get(value) if value else None
        return node.inputs if node and node.function == function else [None, None]

    def _mean(self, value: Value | None) -> tuple[Value | None, int]:
        """Return (x, axis) if `value` is the mean of x along one kept axis, or else (None, 0)."""
        node = self._producers.get(value) if value else None
        if not node or node.op != "Reduce" or node.attributes["function"] != "mean":
            return None, 0
        axes = node.constant(1)
        if axes is None or axes.size != 1 or not node.attributes.get("keepdims", 1):
            return None, 0
        return node.operands[0], axes.item()


def _number(value: Value | None) -> float | None:
    if value and value.is_constant and not value.shape:
        return float(np.asarray(value.data))
    return None


def fuse_lookups(graph: Graph) -> None:
    """Let a formula read the rows of a constant table itself, in place of a Gather before it."""
    producers, consumers = graph.producers(), graph.consumers()
    for node in graph.nodes:
        if node.op not in ("Map", "RowMap") or not _has_float_kernel(node):
            continue
        tables = []
        indices: list[Value] = []
        tensors = sum(not value.is_one_number for value in node.operands)
        for position, value in enumerate(node.operands):
            gather = producers.get(value)
            if not gather or not _looks_up_rows(gather) or consumers[value] != [node]:
                continue
            # The step also needs operands for these indices, its result and its status.
            if tensors + len(indices) + 3 <= MAX_OPERANDS:
                table, rows = gather.operands
                node.inputs[position] = table
                tables.append([position, gather.label])
                indices.append(rows)
        if tables:
            node.op = "RowMap"
            node.attributes["tables"] = tables
            node.inputs += indices
    graph.prune()


def unfuse_lookups(graph: Graph) -> None:
    """Undo `fuse_lookups`."""
    nodes = []
    for node in graph.nodes:
        tables = node.attributes.pop("tables", ()) if node.op == "RowMap" else ()
        count = len(node.inputs) - len(tables)
        for (position, label), indices in zip(tables, node.inputs[count:], strict=True):
            table = node.operands[position]
            nodes.append(Node("Gather", [table, indices], [table.blank()], {}, label))
            node.inputs[position] = nodes[-1].output
        del node.inputs[count:]
        nodes.append(node)
    graph.nodes = nodes


def _looks_up_rows(node: Node) -> bool:
    """Return whether a node gathers rows of a constant matrix."""
    if node.op != "Gather" or node.attributes.get("axis", 0):
        return False
    table = node.operands[0]
    return table.is_constant and len(table.shape) == 2 and table.size > 1
