"""Finds attention: a Softmax between two matrix products, whatever modifies its scores.

The original nodes stay for whatever else reads them, which is often only their shape.
"""

from typing import Any, NamedTuple

import numpy as np

from packwell.graph.ir import INT64, Graph, Node, Value
from packwell.graph.operations.formulas import move_operand_first
from packwell.graph.operations.properties import lacks_kernel
from packwell_kernels.attention.scores import MOST_MASKS

_MAX_CHAIN = 16

# The arguments in which each function is monotonic, whatever the others are.
_MONOTONIC = {name: [0] for name in ("cast", "clamp", "div", "neg", "tanh")}
_MONOTONIC |= {name: [0, 1] for name in ("add", "max", "min", "mul", "sub")}
_MONOTONIC |= {"affine": [0, 1, 2], "where": [1, 2]}
_IS_NAN_FORMULA = [["equal", 0, 0], ["equal", 2, 1]]


class _Stage(NamedTuple):
    """Names a node between the two products, and the operand that it changes.

    `lowering.ops.attention` describes the kinds.
    """

    kind: str
    node: Node
    changed: Value


def fuse_attention(graph: Graph) -> None:
    """Replace the second product of each attention by an Attention node."""
    matcher = _Matcher(graph)
    nodes = []
    for node in graph.nodes:
        nodes += matcher.attention(node) or [node]
    graph.nodes = nodes
    graph.prune()


class _Matcher:
    """Matches attention backwards from its second product."""

    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers()
        self._readers = {
            value: [node for node in nodes if not node or node.op != "Shape"]
            for value, nodes in graph.consumers().items()
        }
        self._from_shapes: set[Value] = set()  # what follows from shapes and constants alone
        for node in graph.nodes:
            if node.op == "Shape" or all(map(self._follows_from_shapes, node.operands)):
                self._from_shapes.update(node.outputs)

    def attention(self, last: Node) -> list[Node] | None:
        """Return the nodes that replace `last` if it ends an attention, or else None."""
        if not _is_product(last) or not (weights := self._weights(last.operands[0])):
            return None
        after_softmax, softmax, empty_rows = weights
        if not (scores := self._scores(softmax.operands[0], _MAX_CHAIN)):
            return None
        first, before_softmax = scores
        q, query_stages = self._unscaled(first.operands[0], "query")
        k, key_stages = self._unscaled(first.operands[1], "key")
        stages = [*query_stages, *key_stages, *before_softmax]
        stages += [_Stage("softmax", softmax, softmax.operands[0]), *after_softmax]

        shape_nodes, entries = [], []
        operands: list[Value] = []
        mask_count = 0
        for kind, node, changed in stages:
            entry: dict[str, Any] = {"kind": kind}
            stage_operands: list[Value] = []
            if kind == "reshape":
                stage_operands = [Value(INT64, 1)]
                shape_nodes.append(Node("Shape", [node.output], [*stage_operands], {}, node.label))
            elif kind != "softmax":
                formula = node.attributes["formula"]
                entry["formula"], stage_operands = move_operand_first(
                    formula, node.operands, changed
                )
                if kind != "weights":
                    mask_count += sum(not value.is_one_number for value in stage_operands)
            entry["operands"] = list(range(len(operands), len(operands) + len(stage_operands)))
            entries.append(entry)
            operands += stage_operands
        if mask_count > MOST_MASKS:
            return None
        attributes = {
            "stages": entries,
            "axis": softmax.attributes["axis"],
            "flatten": softmax.attributes.get("flatten", 0),
            "empty_rows": empty_rows,
            "dtype": last.output.dtype.name,
        }
        inputs: list[Value | None] = [q, k, last.operands[1], *operands]
        return [*shape_nodes, Node("Attention", inputs, last.outputs, attributes, softmax.label)]

    def _follows_from_shapes(self, value: Value) -> bool:
        return value.is_constant or value in self._from_shapes

    def _fusable_producer(self, value: Value, reads: int = 1) -> Node | None:
        """Return the node that makes `value`, if it has a kernel and only the pattern reads it."""
        producer = self._producers.get(value)
        if producer and len(self._readers[value]) == reads and not lacks_kernel(producer):
            return producer
        return None

    def _weights(self, value: Value) -> tuple[list[_Stage], Node, str] | None:
        """Follow the attention weights back to their Softmax, or return None if there is none.

        Return the stages after it, the Softmax, and what a row whose keys are all masked becomes.
        """
        stages: list[_Stage] = []
        zeroes_nans = False
        while len(stages) < _MAX_CHAIN:
            # In where(isnan(weights), 0, weights), the test reads the weights too.
            node = self._fusable_producer(value, reads=2 if zeroes_nans else 1)
            if not node:
                return None
            if node.op == "Softmax" and not node.attributes.get("log"):
                if zeroes_nans:
                    return stages[::-1], node, "zero_if_nan"
                empty_rows = "zero_if_masked" if node.attributes.get("masked_zero") else "nan"
                return stages[::-1], node, empty_rows
            if zeroes_nans:
                return None
            value = node.operands[2 if node.function == "where" else 0]
            if node.op == "Reshape":
                stages.append(_Stage("reshape", node, value))
            elif node.function == "where" and _is_zero(node.operands[1]):
                zeroes_nans = self._tests_for_nan(node.operands[0], value)
                if not zeroes_nans:
                    stages.append(_Stage("weights", node, value))
            elif node.function != "cast" or value.dtype.kind != "f":
                return None
        return None

    def _tests_for_nan(self, condition: Value, value: Value) -> bool:
        """Return whether `condition` is isnan(value)."""
        test = self._producers.get(condition)
        if not test or test.attributes.get("formula") != _IS_NAN_FORMULA:
            return False
        return test.operands[0] is value and _is_zero(test.operands[1])

    def _scores(self, value: Value, depth: int) -> tuple[Node, list[_Stage]] | None:
        """Follow the scores back to their product, along any operand that has no other reader.

        Return the product and the stages after it, or None if there is none within `depth` nodes.
        """
        if not depth or value.dtype.kind != "f" or not (node := self._fusable_producer(value)):
            return None
        if _is_product(node):
            return node, []
        candidates = node.operands[:1] if node.op == "Reshape" else _monotonic_operands(node)
        for operand in candidates:
            if match := self._scores(operand, depth - 1):
                product, stages = match
                kind = "reshape" if node.op == "Reshape" else "scores"
                return product, [*stages, _Stage(kind, node, operand)]
        return None

    def _unscaled(self, value: Value, kind: str) -> tuple[Value, list[_Stage]]:
        """Take a factor off the queries or the keys. Return them, and the stage that applies it."""
        node = self._fusable_producer(value)
        if not node or node.function not in ("mul", "div"):
            return value, []
        if node.output.dtype != node.operands[0].dtype:
            return value, []
        orders = [node.operands, node.operands[::-1]] if node.function == "mul" else [node.operands]
        for x, factor in orders:
            if self._is_probably_scalar(factor) and not self._follows_from_shapes(x):
                return x, [_Stage(kind, node, x)]
        return value, []

    def _is_probably_scalar(self, factor: Value) -> bool:
        """Return whether a factor is one moderate number, or is computed from shapes like one."""
        if factor.is_constant and not (factor.size == 1 and factor.is_moderate()):
            return False
        return self._follows_from_shapes(factor) and factor.rank in (None, 0, 1)


def _is_product(node: Node) -> bool:
    """Return whether a node is a MatMul of f16 or f32 with no transposed operand."""
    return (
        node.op == "MatMul"
        and not any(node.attributes.values())
        and node.output.dtype.name in ("float16", "float32")
    )


def _is_zero(value: Value) -> bool:
    return value.is_one_number and not np.asarray(value.data).any()


def _monotonic_operands(node: Node) -> list[Value]:
    """Return the operands that reach a Map's result along one path of monotonic functions."""
    if node.op != "Map":
        return []
    formula = node.attributes["formula"]
    count = len(node.operands)
    uses = [argument for _, *arguments in formula for argument in arguments]
    reaching = {count + len(formula) - 1}
    for term, (name, *arguments) in reversed(list(enumerate(formula, count))):
        if term in reaching:
            reaching.update(
                arguments[n] for n in _MONOTONIC.get(name, ()) if uses.count(arguments[n]) == 1
            )
    return [node.operands[n] for n in sorted(reaching) if n < count]
