"""Computes once what a graph spells out several times, such as an attention mask."""

from collections.abc import Hashable

import numpy as np

from packwell.graph.ir import Graph, Node, Value

_LARGEST_COMPARED = 256  # bytes of a constant
_NEVER_MERGED = ("Layer", "Multinomial", "Random")  # Each layer is a look-up of its own.


def merge_common_subexpressions(graph: Graph) -> None:
    """Replace each node by the first one that has its operation, attributes and inputs."""
    first_nodes: dict[Hashable, Node] = {}
    replacements: dict[Value | None, Value] = {}
    for node in graph.nodes:
        node.inputs = [replacements.get(value, value) for value in node.inputs]
        if node.op not in _NEVER_MERGED and not node.bodies:
            key = node.op, repr(node.attributes), len(node.outputs), *map(_identity, node.inputs)
            first = first_nodes.setdefault(key, node)
            replacements.update(zip(node.outputs, first.outputs, strict=True))
    for port in graph.outputs:
        port.value = replacements.get(port.value, port.value)
    graph.prune()


def _identity(value: Value | None) -> Hashable:
    """Return what identifies an input: a small constant's contents, or else the value itself.

    A learnt constant is not read, since two that are equal here may differ in another model.
    """
    if not value or not value.is_constant or value.is_learnt or value.nbytes > _LARGEST_COMPARED:
        return value
    return value.dtype, value.shape, np.asarray(value.data).tobytes()
