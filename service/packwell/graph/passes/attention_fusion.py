"""The pass that finds attention: a Softmax between two products, whatever modifies its scores.

The original nodes stay for whatever else reads them, which is often only their shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.graph.ir import INT64, Graph, Node, Value
from packwell.graph.operations.formulas import with_first
from packwell.graph.operations.properties import lacks_kernel
from packwell_kernels.attention.scores import MOST_MASKS

_LONGEST_CHAIN = 16

# The arguments in which each function is monotonic, whatever the others are.
_MONOTONIC = {name: [0] for name in ("cast", "clamp", "div", "neg", "tanh")}
_MONOTONIC |= {name: [0, 1] for name in ("add", "max", "min", "mul", "sub")}
_MONOTONIC |= {"affine": [0, 1, 2], "where": [1, 2]}
_IS_NAN = [["equal", 0, 0], ["equal", 2, 1]]


class _Stage(NamedTuple):
    kind: str
    node: Node
    changed: Value


def fuse_attention(graph: Graph) -> None:
    matcher, nodes = _Matcher(graph), []
    for node in graph.nodes:
        nodes += matcher.attention(node) or [node]
    graph.nodes = nodes
    graph.prune()


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers()
        self._readers = {
            value: [node for node in nodes if not node or node.op != "Shape"]
            for value, nodes in graph.consumers().items()
        }
        self._of_sizes: set[Value] = set()  # what follows from shapes and constants alone
        for node in graph.nodes:
            if node.op == "Shape" or all(map(self._is_of_sizes, node.operands)):
                self._of_sizes.update(node.outputs)

    def attention(self, last: Node) -> list[Node] | None:
        if not _is_product(last) or not (after := self._weights(last.operands[0])):
            return None
        later, softmax, empty_rows = after
        if not (before := self._scores(softmax.operands[0], _LONGEST_CHAIN)):
            return None
        first, earlier = before
        (q, on_q), (k, on_k) = map(self._unscaled, first.operands, ("query", "key"))
        stages = [*on_q, *on_k, *earlier, _Stage("softmax", softmax, softmax.operands[0]), *later]
        shapes, operands, listed = [], list[Value](), []
        for kind, node, changed in stages:
            entry: dict[str, Any] = {"kind": kind}
            given: Sequence[Value] = []
            if kind == "reshape":
                given = [Value(INT64, 1)]
                shapes.append(Node("Shape", [node.output], [*given], {}, node.label))
            elif kind != "softmax":
                entry["formula"], given = with_first(
                    node.attributes["formula"], node.operands, changed
                )
            listed.append(entry | {"operands": [*range(len(operands), len(operands) + len(given))]})
            operands += given
        masks = (
            operands[n]
            for s in listed
            if s["kind"] not in ("reshape", "weights")
            for n in s["operands"]
        )
        if sum(not value.is_one_number for value in masks) > MOST_MASKS:
            return None
        attributes = {
            "stages": listed,
            "axis": softmax.attributes["axis"],
            "flatten": softmax.attributes.get("flatten", 0),
            "empty_rows": empty_rows,
            "dtype": last.output.dtype.name,
        }
        inputs: list[Value | None] = [q, k, last.operands[1], *operands]
        return [*shapes, Node("Attention", inputs, last.outputs, attributes, softmax.label)]

    def _is_of_sizes(self, value: Value) -> bool:
        return value.is_constant or value in self._of_sizes

    def _only_read_once(self, value: Value, times: int = 1) -> Node | None:
        """The node that makes `value`, if nothing else would need it computed."""
        maker = self._producers.get(value)
        return (
            maker
            if maker and len(self._readers[value]) == times and not lacks_kernel(maker)
            else None
        )

    def _weights(self, value: Value) -> tuple[list[_Stage], Node, str] | None:
        """Follow the weights back to their Softmax."""
        stages, empty_rows, readers = list[_Stage](), "nan", 1
        while len(stages) < _LONGEST_CHAIN and (node := self._only_read_once(value, readers)):
            if node.op == "Softmax" and not node.attributes.get("log"):
                masked = "zero_if_masked" if node.attributes.get("masked_zero") else "nan"
                return stages[::-1], node, empty_rows if readers == 2 else masked
            value = node.operands[2 if node.function == "where" else 0]
            if readers == 2:
                return None
            if node.op == "Reshape":
                stages.append(_Stage("reshape", node, value))
            elif node.function == "where" and _is_zero(node.operands[1]):
                test = self._producers.get(node.operands[0])
                if (
                    test
                    and test.attributes.get("formula") == _IS_NAN
                    and test.operands[0] is value
                    and _is_zero(test.operands[1])
                ):
                    empty_rows, readers = "zero_if_nan", 2
                else:
                    stages.append(_Stage("weights", node, value))
            elif node.function != "cast" or value.dtype.kind != "f":
                return None
        return None

    def _scores(self, value: Value, depth: int) -> tuple[Node, list[_Stage]] | None:
        """Follow the scores back to their product, along any operand that has no other reader."""
        if not depth or value.dtype.kind != "f" or not (node := self._only_read_once(value)):
            return None
        if _is_product(node):
            return node, []
        candidates = node.operands[:1] if node.op == "Reshape" else _monotonic_operands(node)
        for operand in candidates:
            if found := self._scores(operand, depth - 1):
                kind = "reshape" if node.op == "Reshape" else "scores"
                return found[0], [*found[1], _Stage(kind, node, operand)]
        return None

    def _unscaled(self, value: Value, kind: str) -> tuple[Value, list[_Stage]]:
        """Take a factor off the queries or the keys, if it is probably one number."""
        node = self._only_read_once(value)
        if node and node.function in ("mul", "div") and node.output.dtype == node.operands[0].dtype:
            for x, factor in [node.operands, node.operands[::-1]][: 1 + (node.function == "mul")]:
                is_number = not factor.is_constant or (factor.size == 1 and factor.is_moderate())
                if (
                    self._is_of_sizes(factor)
                    and is_number
                    and not self._is_of_sizes(x)
                    and factor.rank in (None, 0, 1)
                ):
                    return x, [_Stage(kind, node, x)]
        return value, []


def _is_product(node: Node) -> bool:
    return (
        node.op == "MatMul"
        and not any(node.attributes.values())
        and node.output.dtype.name in ("float16", "float32")
    )


def _is_zero(value: Value) -> bool:
    return value.is_one_number and not np.asarray(value.data).any()


def _monotonic_operands(node: Node) -> list[Value]:
    """Those that reach a Map's result along one path, through monotonic functions."""
    if node.op != "Map":
        return []
    formula, count = node.attributes["formula"], len(node.operands)
    uses = [argument for _, *arguments in formula for argument in arguments]
    reaching = {count + len(formula) - 1}
    for term, (name, *arguments) in reversed(list(enumerate(formula, count))):
        if term in reaching:
            reaching.update(
                arguments[n] for n in _MONOTONIC.get(name, ()) if uses.count(arguments[n]) == 1
            )
    return [node.operands[n] for n in sorted(reaching) if n < count]
