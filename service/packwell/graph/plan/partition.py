"""Cuts a graph into stages: regions, and the nodes that Python runs between them."""

from collections.abc import Iterator
from enum import IntEnum
from math import prod

from packwell.graph.ir import Graph, Node, Port, Value
from packwell.graph.lowering.operations import (
    BETWEEN_REGIONS,
    folds,
    planned_inputs,
    planning_values,
    type_without_kernel,
)
from packwell.graph.lowering.shape_folder import MOST_SYMBOLS, has_symbolic_form

# Their output has at least as many elements as each input that it is made of.
_NEVER_SHRINK = ("Concat", "Flatten", "Map", "Reshape", "Squeeze", "Unsqueeze")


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
            v for n in nodes for v in n.operands if v.data is None and v not in made
        )
        outputs = [port(value) for value in made if value in later]
        found.append(Graph(list(map(port, read)), outputs, nodes) if nodes is group else nodes[0])
        later.update(read)
    return found[::-1]


def _groups(graph: Graph) -> Iterator[list[Node] | Node]:
    needed, region = planning_values(graph), list[Node]()
    inside: dict[Value, _Origin] = {}
    small = {port.value for port in graph.inputs if _is_small(port)}

    def origin(value: Value) -> _Origin:
        if value.data is not None:
            return _Origin.SHAPE
        return inside.get(value, _Origin.DERIVED if value in small else _Origin.INPUT)

    for node in graph.nodes:
        own = _origin(node, [origin(value) for value in node.operands])
        is_folded = own is _Origin.SHAPE or (own is _Origin.DERIVED and node.output in needed)
        in_python = node.op in BETWEEN_REGIONS or (type_without_kernel(node) and not is_folded)
        if in_python or _Origin.DATA in map(origin, planned_inputs(node)):
            yield from [region] * bool(region)
            small.update(value for value, kind in inside.items() if kind is _Origin.SHAPE)
            region, inside = [], {}
        if in_python:
            yield node
        else:
            region.append(node)
            inside |= dict.fromkeys(node.outputs, _origin(node, list(map(origin, node.operands))))
    yield from [region] * bool(region)


def _origin(node: Node, operands: list[_Origin]) -> _Origin:
    if node.op == "Shape":
        return _Origin.SHAPE
    least = min(operands, default=_Origin.SHAPE) if folds(node) else _Origin.DATA
    if least is _Origin.INPUT and node.op not in _NEVER_SHRINK:
        return _Origin.DATA
    has_fixed_size = all(value.data is not None for value in planned_inputs(node))
    origin = least if has_fixed_size else min(least, _Origin.DERIVED)
    # Folding what symbols cannot express would take a plan for each value.
    return origin if origin is _Origin.SHAPE or has_symbolic_form(node) else _Origin.DATA


def _is_small(port: Port) -> bool:
    return port.shape is not None and -1 not in port.shape and prod(port.shape) <= MOST_SYMBOLS
