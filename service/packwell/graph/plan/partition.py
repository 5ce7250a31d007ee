"""Cuts a graph into stages: regions, and the nodes that Python runs between them."""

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
from packwell.graph.plan.shape_folding import MOST_SYMBOLS, has_symbolic_form

# Their output has at least as many elements as each input that it is made of.
_NEVER_SHRINK = ("Concat", "Flatten", "Map", "Reshape", "Squeeze", "Unsqueeze")
_MOST_FLAGS = 4  # conditions on inputs' values in a region, each of which doubles its variants


class _Origin(IntEnum):
    """How much a region's plan can know of a value."""

    DATA = 0  # Nothing, until the region has run.
    INPUT = 1  # All, if it is small: it is made of the region's inputs, and none is larger.
    DERIVED = 2  # All: it follows from shapes, constants and small inputs.
    SHAPE = 3  # All, from shapes and constants alone, and its own size is fixed.


def stages(graph: Graph) -> list[Graph | Node]:
    """The stages in order. A region's ports are the values that cross its border."""
    groups = list(_groups(graph))
    ports = {port.value: port for port in graph.inputs}
    names = {port.value: f"output {port.name!r}" for port in graph.outputs}
    names |= {value: f"input {port.name!r}" for value, port in ports.items()}
    makers = graph.producers()

    def port(value: Value) -> Port:
        name = names.get(value) or f"the output of {makers[value].label}"
        return Port(name, value, ports[value].shape if value in ports else None)

    found: list[Graph | Node] = []
    later = {port.value for port in graph.outputs}
    for group in reversed(groups):
        nodes = group if isinstance(group, list) else [group]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(
            v
            for n in nodes
            for v in n.operands
            if v.data is None and not v.weight and v not in made
        )
        outputs = [port(value) for value in made if value in later]
        found.append(Graph(list(map(port, read)), outputs, nodes) if nodes is group else nodes[0])
        later.update(read)
    return found[::-1]


def rare_nodes(graph: Graph) -> list[str]:
    """The labels of the nodes that take the rare path. Arithmetic on sizes is planned instead."""
    origins, labels = _Origins(graph), []
    for node in graph.nodes:
        origins.admit(node)
        is_planned = all(origins.of(value) >= _Origin.DERIVED for value in node.outputs)
        labels += [node.label] * (
            lacks_kernel(node) and not (is_planned and has_symbolic_form(node))
        )
        labels += [label for body in node.bodies.values() for label in rare_nodes(body)]
    return list(dict.fromkeys(labels))


def _groups(graph: Graph) -> Iterator[list[Node] | Node]:
    origins, region = _Origins(graph), list[Node]()
    for node in graph.nodes:
        if not origins.admit(node):
            yield from [region] * bool(region)
            origins.start_region()
            region = []
            if node.op not in OPERATIONS or not origins.admit(node):
                yield node
                continue
        region.append(node)
    yield from [region] * bool(region)


class _Origins:
    """The origin of each value, as nodes join a region."""

    def __init__(self, graph: Graph) -> None:
        self._small = {port.value for port in graph.inputs if _is_small(port)}
        self._inside: dict[Value, _Origin] = {}
        self._flags = 0

    def of(self, value: Value) -> _Origin:
        if value.data is not None:
            return _Origin.SHAPE
        if value.weight:
            return _Origin.DATA
        return self._inside.get(value, _Origin.DERIVED if value in self._small else _Origin.INPUT)

    def start_region(self) -> None:
        self._small.update(value for value, kind in self._inside.items() if kind is _Origin.SHAPE)
        self._inside, self._flags = {}, 0

    def admit(self, node: Node) -> bool:
        """Add the node to the region, if its plan needs nothing that only the run can tell."""
        if _Origin.DATA in map(self.of, planned_inputs(node)):
            return False
        if node.op in OPERATIONS:
            made = [_origin(node, list(map(self.of, node.operands)))] * len(node.outputs)
        elif (found := self._through_bodies(node)) is None:
            return False
        else:
            made = found
        self._inside.update(zip(node.outputs, made, strict=True))
        return True

    def _through_bodies(self, node: Node) -> list[_Origin] | None:
        """An If can be a guard, and a Scan a native loop, if their bodies need no other region."""
        given = list(map(self.of, node.operands))
        if node.op == "If":
            self._flags += given[0] is _Origin.DERIVED
            fits = given.pop(0) >= _Origin.DERIVED and self._flags <= _MOST_FLAGS
        else:
            own = len(given) - node.attributes.get("captured", 0)
            given[:own] = [_Origin.DATA] * own
            fits = node.op == "Scan" and not any(
                map(_needs_python, node.bodies["body"].all_nodes())
            )
        if not fits or any(value.dtype.kind == "O" for value in (*node.operands, *node.outputs)):
            return None
        made = [_Origin.SHAPE if node.op == "If" else _Origin.DATA] * len(node.outputs)
        for body in node.bodies.values():
            self._inside.update(zip((port.value for port in body.inputs), given, strict=True))
            if not all(map(self.admit, body.nodes)):
                return None
            made = [
                min(least, self.of(p.value)) for least, p in zip(made, body.outputs, strict=True)
            ]
        return made


def _needs_python(node: Node) -> bool:
    """Whether it cannot be part of a native loop. Such convolutions pack weights in each run."""
    return lacks_kernel(node) or node.op in ("Conv", "ConvTranspose", "Scan")


def _origin(node: Node, operands: list[_Origin]) -> _Origin:
    if node.op == "Shape":
        return _Origin.SHAPE
    least = min(operands, default=_Origin.SHAPE) if is_foldable(node) else _Origin.DATA
    if least is _Origin.INPUT and node.op not in _NEVER_SHRINK:
        return _Origin.DATA
    has_fixed_size = all(value.data is not None for value in planned_inputs(node))
    origin = least if has_fixed_size else min(least, _Origin.DERIVED)
    # Folding what symbols cannot express would take a plan for each value.
    return origin if origin is _Origin.SHAPE or has_symbolic_form(node) else _Origin.DATA


def _is_small(port: Port) -> bool:
    return port.shape is not None and -1 not in port.shape and prod(port.shape) <= MOST_SYMBOLS
