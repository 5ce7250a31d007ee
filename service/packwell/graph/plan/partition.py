"""Cuts a graph into stages: regions, and the nodes that Python runs between them.

A region ends where the next node's plan needs a value that only running the region can give.
"""

from collections.abc import Iterator
from enum import IntEnum
from math import prod

from packwell.graph.ir import Graph, Node, Port, Value
from packwell.graph.operations.properties import (
    OPERATIONS,
    is_foldable,
    lacks_kernel,
    planned_inputs,
)
from packwell.graph.plan.shape_folding import MAX_SYMBOLS, has_symbolic_form

# Their output has at least as many elements as each input that it is made of.
_NEVER_SHRINK = ("Concat", "Flatten", "Map", "Reshape", "Squeeze", "Unsqueeze")
_MAX_CONDITIONS = 4  # on inputs' values in a region, each of which doubles its variants


class _Knowledge(IntEnum):
    """Says how much a region's plan can know of a value."""

    DATA = 0  # Nothing, until the region has run.
    INPUT = 1  # All, if it is small: it is made of the region's inputs, and none is larger.
    DERIVED = 2  # All: it follows from shapes, constants and small inputs.
    SHAPE = 3  # All, from shapes and constants alone, and its own size is fixed.


def stages(graph: Graph) -> list[Graph | Node]:
    """Return the stages in order. A region is a graph whose ports are what crosses its border."""
    inputs = {port.value: port for port in graph.inputs}
    names = {port.value: f"output {port.name!r}" for port in graph.outputs}
    names |= {value: f"input {port.name!r}" for value, port in inputs.items()}
    producers = graph.producers()

    def port(value: Value) -> Port:
        name = names.get(value) or f"the output of {producers[value].label}"
        return Port(name, value, inputs[value].shape if value in inputs else None)

    backwards: list[Graph | Node] = []
    read_later = {port.value for port in graph.outputs}
    for group in reversed(list(_groups(graph))):
        nodes = group if isinstance(group, list) else [group]
        written = dict.fromkeys(value for node in nodes for value in node.outputs)
        operands = (value for node in nodes for value in node.operands if value not in written)
        read = dict.fromkeys(value for value in operands if value.data is None and not value.weight)
        if isinstance(group, list):
            outputs = [port(value) for value in written if value in read_later]
            backwards.append(Graph(list(map(port, read)), outputs, nodes))
        else:
            backwards.append(group)
        read_later.update(read)
    return backwards[::-1]


def rare_nodes(graph: Graph) -> list[str]:
    """Return the labels of the nodes that take the rare path.

    Arithmetic on sizes is not among them even if it has no kernel, because the plan computes it.
    """
    tracker = _RegionTracker(graph)
    labels = []
    for node in graph.nodes:
        tracker.admit(node)
        is_planned = all(tracker.of(value) >= _Knowledge.DERIVED for value in node.outputs)
        if lacks_kernel(node) and not (is_planned and has_symbolic_form(node)):
            labels.append(node.label)
        for body in node.bodies.values():
            labels += rare_nodes(body)
    return list(dict.fromkeys(labels))


def _groups(graph: Graph) -> Iterator[list[Node] | Node]:
    """Yield the nodes of each region as a list, and each node between regions on its own."""
    tracker = _RegionTracker(graph)
    region: list[Node] = []
    for node in graph.nodes:
        if not tracker.admit(node):
            if region:
                yield region
            tracker.start_region()
            region = []
            if node.op not in OPERATIONS or not tracker.admit(node):
                yield node
                continue
        region.append(node)
    if region:
        yield region


class _RegionTracker:
    """Tracks what the plan can know of each value, as nodes join a region one by one."""

    def __init__(self, graph: Graph) -> None:
        self._small = {port.value for port in graph.inputs if _is_small(port)}
        self._inside: dict[Value, _Knowledge] = {}
        self._conditions = 0

    def of(self, value: Value) -> _Knowledge:
        """Return what the current region's plan can know of a value."""
        if value.data is not None:
            return _Knowledge.SHAPE
        if value.weight:
            return _Knowledge.DATA
        if value in self._inside:
            return self._inside[value]
        return _Knowledge.DERIVED if value in self._small else _Knowledge.INPUT

    def start_region(self) -> None:
        """Begin a new region, to which all values so far are inputs."""
        self._small.update(
            value for value, kind in self._inside.items() if kind is _Knowledge.SHAPE
        )
        self._inside = {}
        self._conditions = 0

    def admit(self, node: Node) -> bool:
        """Add the node to the region and return True, unless its plan needs the run's data."""
        if _Knowledge.DATA in map(self.of, planned_inputs(node)):
            return False
        if node.op in OPERATIONS:
            knowledge = _knowledge_of_outputs(node, list(map(self.of, node.operands)))
            self._inside.update(dict.fromkeys(node.outputs, knowledge))
            return True
        outputs = self._admit_bodies(node)
        if outputs is None:
            return False
        self._inside.update(zip(node.outputs, outputs, strict=True))
        return True

    def _admit_bodies(self, node: Node) -> list[_Knowledge] | None:
        """Return what is known of a node's outputs, or None if it must run between regions.

        An If can become a guard, and a Scan a native loop, if their bodies need no other region.
        """
        arguments = list(map(self.of, node.operands))
        if node.op == "If":
            condition = arguments.pop(0)
            if condition is _Knowledge.DERIVED:
                self._conditions += 1
            if condition < _Knowledge.DERIVED or self._conditions > _MAX_CONDITIONS:
                return None
            outputs = [_Knowledge.SHAPE] * len(node.outputs)
        elif node.op == "Scan":
            if any(map(_needs_python, node.bodies["body"].all_nodes())):
                return None
            changing = len(arguments) - node.attributes["captured"]
            arguments[:changing] = [_Knowledge.DATA] * changing
            outputs = [_Knowledge.DATA] * len(node.outputs)
        else:
            return None
        if any(value.dtype.kind == "O" for value in (*node.operands, *node.outputs)):  # sequences
            return None
        for body in node.bodies.values():
            self._inside.update(zip((port.value for port in body.inputs), arguments, strict=True))
            if not all(map(self.admit, body.nodes)):
                return None
            results = [self.of(port.value) for port in body.outputs]
            outputs = [min(pair) for pair in zip(outputs, results, strict=True)]
        return outputs


def _needs_python(node: Node) -> bool:
    """Return whether a node cannot be in a native loop. A Conv packs its weights in each run."""
    return lacks_kernel(node) or node.op in ("Conv", "ConvTranspose", "Scan")


def _knowledge_of_outputs(node: Node, operands: list[_Knowledge]) -> _Knowledge:
    """Return what a plan can know of a node's outputs, given what it can of its operands."""
    if node.op == "Shape":
        return _Knowledge.SHAPE
    least = min(operands, default=_Knowledge.SHAPE) if is_foldable(node) else _Knowledge.DATA
    if least is _Knowledge.INPUT and node.op not in _NEVER_SHRINK:
        return _Knowledge.DATA
    has_fixed_size = all(value.data is not None for value in planned_inputs(node))
    knowledge = least if has_fixed_size else min(least, _Knowledge.DERIVED)
    # Folding what symbols cannot express would take a plan for each value.
    return (
        knowledge if knowledge is _Knowledge.SHAPE or has_symbolic_form(node) else _Knowledge.DATA
    )


def _is_small(port: Port) -> bool:
    """Return whether an input has a fixed size, so small that its values can be symbols."""
    return port.shape is not None and -1 not in port.shape and prod(port.shape) <= MAX_SYMBOLS
