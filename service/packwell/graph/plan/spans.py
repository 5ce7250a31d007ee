"""Cuts a graph into stages, and plans any run of consecutive stages as a graph of its own.

A cut is a value through which everything passes that has been computed of the graph's first input.
Any span may read the inputs, and computes again what it needs of the others, such as a bias.
"""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from packwell.graph.ir import Graph, Node, Port, Value
from packwell.graph.lowering.layer import adapter_slot
from packwell.graph.plan.runner import GraphRunner
from packwell.graph.serialization import digest_of
from packwell_kernels.targets import Target

HIDDEN = "hidden"
"""The name of the input at which a span takes the result of the stage before it."""

_ATTENTIONS = ("Attention", "RaggedAttention")
_IN_A_HEAD = ("Layer", "ReduceSegments")

_runners: "weakref.WeakValueDictionary[object, GraphRunner]" = weakref.WeakValueDictionary()


class Span:
    """Consecutive stages of a graph. Equal spans of any graphs have one `digest`, and one runner.

    It numbers its weights from 0 on, and `weights` has their positions among the whole graph's.
    """

    def __init__(self, graph: Graph, start: Value | None, end: Value, target: Target) -> None:
        maker = next((node for node in graph.nodes if start in node.outputs), None)
        nodes = Graph([], [], [node for node in graph.nodes if node is not maker]).needed_for([end])
        read = {value for node in nodes for value in node.operands}
        inputs = [Port(HIDDEN, start, None)] if start else []
        inputs += (port for port in graph.inputs if port.value in read)
        self.input_names = [port.name for port in inputs]
        self.layers = [node for node in nodes if node.op == "Layer"]
        self.adaptable = [node for node in nodes if adapter_slot(node) is not None]
        nodes, numbers = _renumbered(nodes)
        self.weights = np.array(numbers, np.intp)
        self._graph, self._target = Graph(inputs, [Port("output", end, None)], nodes), target
        self.digest = digest_of(self._graph)

    @cached_property
    def runner(self) -> GraphRunner:
        key = self.digest, self._target
        return _runners.get(key) or _runners.setdefault(key, GraphRunner(self._graph, self._target))


class Spans:
    """The `stages` of a graph with one output, and the longer spans that runs have needed.

    The first stage ends before the first attention, and each later attention starts one. After the
    last, and in a graph without any, each layer and each pooling starts a stage where it can.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        varying = _varying_values(graph)
        starts = dict(_stage_starts(graph, varying))
        self._cuts = [None, *starts, graph.outputs[0].value]
        self._spans: dict[tuple[int, int], Span] = {}
        self.stages = [self.span(stage, stage + 1) for stage in range(len(starts) + 1)]
        self.first_in_head = 1 + sum(node.op in _ATTENTIONS for node in starts.values())
        """The first stage after the last attention's."""
        self.slots = [_slots(stage.adaptable) for stage in self.stages]
        """The slots for adapters in each stage."""
        self.shared_slots = [
            _slots([node for node in stage.adaptable if node.inputs[0] not in varying])
            for stage in self.stages
        ]
        """Those of layers whose rows belong to no one sequence, as DeBERTa's positions do."""

    def span(self, start: int, end: int) -> Span:
        """Return the stages from `start` up to `end`."""
        if (span := self._spans.get((start, end))) is None:
            last = self._cuts[end]
            assert last
            span = self._spans[start, end] = Span(
                self._graph, self._cuts[start], last, self._target
            )
        return span


def _varying_values(graph: Graph) -> set[Value]:
    """Return the values that depend on the first input's elements, and not only on its shape."""
    first = graph.inputs[0].value
    varying = {first}
    for node in graph.nodes:
        if varying.intersection(node.operands) and not _reads_only_shape(node, first):
            varying.update(node.outputs)
    return varying


def _reads_only_shape(node: Node, first_input: Value) -> bool:
    return node.op == "Shape" and node.inputs[0] is first_input


def _stage_starts(graph: Graph, varying: set[Value]) -> Iterator[tuple[Value, Node]]:
    """Yield each cut that starts a stage, with the node for whose sake it does."""
    nodes = [node for node in graph.nodes if node.output in varying]
    last_reader = {value: node for node in nodes for value in node.operands}
    attentions = sum(node.op in _ATTENTIONS for node in nodes)
    live: set[Value] = set()
    cut = None
    for node in nodes:
        if cut and node.op in (_ATTENTIONS if attentions else _IN_A_HEAD):
            yield cut, node
            cut = None
        attentions -= node.op in _ATTENTIONS
        live = {value for value in live if last_reader.get(value, node) is not node}
        live.update(node.outputs)
        if len(live) == 1:
            cut = node.output


def _slots(nodes: list[Node]) -> np.ndarray:
    return np.array(list(map(adapter_slot, nodes)), np.intp)


def _renumbered(nodes: list[Node]) -> tuple[list[Node], list[int]]:
    """Copy nodes with their weights numbered in order of use, and list the former numbers."""
    numbers: list[int] = []
    weights: dict[Value | None, Value] = {}
    copies = []
    for node in nodes:
        for value in node.operands:
            if value.weight and value not in weights:
                weight = value.weight._replace(number=len(numbers))
                weights[value] = Value(value.dtype, value.rank, weight=weight)
                numbers.append(value.weight.number)
        copies.append(replace(node, inputs=[weights.get(value, value) for value in node.inputs]))
        if node.op == "Layer":
            layer = copy.copy(node.attributes["layer"])
            first, layer.number = layer.number, len(numbers)
            numbers += range(first, first + layer.arrays)
            copies[-1].attributes = {"layer": layer}
    return copies, numbers
