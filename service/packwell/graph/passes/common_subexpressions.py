"""The pass that computes once what a graph spells out several times, such as a mask."""

from collections.abc import Hashable

import numpy as np

from packwell.graph.ir import Graph, Node, Value

_LARGEST_COMPARED = 256  # bytes of a constant
_NEVER_MERGED = ("Layer", "Multinomial", "Random")  # Each layer is a look-up of its own.


def merge_common_subexpressions(graph: Graph) -> None:
    firsts: dict[Hashable, Node] = {}
    same: dict[Value | None, Value] = {}
    for node in graph.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        if node.op not in _NEVER_MERGED and not node.bodies:
            key = node.op, repr(node.attributes), len(node.outputs), *map(_identity, node.inputs)
            same.update(zip(node.outputs, firsts.setdefault(key, node).outputs, strict=True))
    for port in graph.outputs:
        port.value = same.get(port.value, port.value)
    graph.prune()


def _identity(value: Value | None) -> Hashable:
    if not value or not value.is_constant or value.is_learnt or value.nbytes > _LARGEST_COMPARED:
        return value
    return value.dtype, value.shape, np.asarray(value.data).tobytes()
