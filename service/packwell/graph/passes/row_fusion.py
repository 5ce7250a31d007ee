"""The passes that make RowMap nodes: of Softmax and the normalizations, and of embeddings' Gathers.

Between the two, `elementwise_fusion` merges into them the formulas on either side.
"""

from typing import Any

import numpy as np

from packwell.graph.ir import FLOAT32, Graph, Node, Value
from packwell.graph.operations.formulas import flattened
from packwell.graph.operations.properties import lacks_kernel
from packwell_kernels.runtime.program import MAX_OPERANDS

_FLOATS = ("float16", "float32")


def make_row_maps(graph: Graph) -> None:
    producers, consumers = graph.producers(), graph.consumers()
    for position, node in enumerate(graph.nodes):
        if (
            node.output.dtype.name not in _FLOATS
            or lacks_kernel(node)
            or any(consumers[v] for v in node.outputs[1:])
        ):
            continue
        if found := _as_operator(node) or _Normalization(producers).found_at(node):
            expression, axis, flatten = found
            formula, leaves = flattened(expression)
            attributes = {
                "formula": formula,
                "dtype": node.output.dtype.name,
                "axis": axis,
                "flatten": flatten,
            }
            graph.nodes[position] = Node("RowMap", leaves, node.outputs[:1], attributes, node.label)
    graph.prune()


def _as_operator(node: Node) -> tuple[list[Any], int, int] | None:
    given = node.attributes
    if node.op == "Softmax" and not given.get("log") and not given.get("masked_zero"):
        return ["softmax", node.operands[0]], given["axis"], given.get("flatten", 0)
    if node.op not in ("LayerNormalization", "RMSNormalization"):
        return None
    x, scale, *bias = node.operands
    function = "standardize" if node.op == "LayerNormalization" else "unit_rms"
    unit = [function, x, Value.of(given.get("epsilon", 1e-5), FLOAT32)]
    return ["affine" if bias else "mul", unit, scale, *bias], given.get("axis", -1), 1


class _Normalization:
    """Finds x / sqrt(mean(x * x) + epsilon), where x may be a tensor less its own mean."""

    def __init__(self, producers: dict[Value, Node]) -> None:
        self._producers = producers

    def found_at(self, node: Node) -> tuple[list[Any], int, int] | None:
        if node.function == "div":
            return self._divided(*node.operands)
        for x, other in (node.operands, node.operands[::-1]) if node.function == "mul" else ():
            one, root = self._operands(other, "div")
            if root and _number(one) == 1:
                return self._divided(x, root)
        return None

    def _divided(self, x: Value, root: Value) -> tuple[list[Any], int, int] | None:
        terms = self._operands(self._operands(root, "sqrt")[0], "add")
        for variance, epsilon in (terms, terms[::-1]):
            squares, axis = self._mean(variance)
            if _number(epsilon) is not None and self._operands(squares, "mul") == [x, x]:
                given, mean = self._operands(x, "sub")
                if given and self._mean(mean) == (given, axis):
                    return ["standardize", given, epsilon], axis, 0
                return ["unit_rms", x, epsilon], axis, 0
        return None

    def _operands(self, value: Value | None, function: str) -> list[Value | None]:
        node = self._producers.get(value) if value else None
        return node.inputs if node and node.function == function else [None, None]

    def _mean(self, value: Value | None) -> tuple[Value | None, int]:
        """What `value` is the mean of, if along one axis that it keeps."""
        node = self._producers.get(value) if value else None
        if not node or node.op != "Reduce" or node.attributes["function"] != "mean":
            return None, 0
        axes = node.constant(1)
        fits = axes is not None and axes.size == 1 and node.attributes.get("keepdims", 1)
        return (node.operands[0], axes.item()) if fits and axes is not None else (None, 0)


def _number(value: Value | None) -> float | None:
    if value and value.is_constant and not value.shape:
        return float(np.asarray(value.data))
    return None


def fuse_lookups(graph: Graph) -> None:
    """Let a formula read the rows of a constant table itself, in place of a Gather before it."""
    producers, consumers = graph.producers(), graph.consumers()
    for node in graph.nodes:
        if (
            node.op not in ("Map", "RowMap")
            or node.output.dtype.name not in _FLOATS
            or lacks_kernel(node)
        ):
            continue
        tables, indices = [], list[Value]()
        tensors = sum(not value.is_one_number for value in node.operands)
        for position, value in enumerate(node.operands):
            maker = producers.get(value)
            if (
                not maker
                or maker.op != "Gather"
                or consumers[value] != [node]
                or maker.attributes.get("axis", 0)
            ):
                continue
            table, chosen = maker.operands
            is_table = table.is_constant and len(table.shape) == 2 and table.size > 1
            if is_table and tensors + len(indices) + 3 <= MAX_OPERANDS:
                node.inputs[position] = table
                tables.append([position, maker.label])
                indices.append(chosen)
        if tables:
            node.op, node.attributes["tables"] = "RowMap", tables
            node.inputs += indices
    graph.prune()
