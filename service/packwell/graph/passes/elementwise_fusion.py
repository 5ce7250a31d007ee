"""The pass that fuses neighbouring elementwise nodes into one formula, to cross memory once."""

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.properties import lacks_kernel

_MOST_TERMS = 32
_MOST_TENSORS = 7  # Their tiles stay in L1, and a step has operands to spare for its reductions.
_FORMULAS = ("Map", "RowMap")


def fuse_elementwise(graph: Graph) -> None:
    producers = graph.producers()
    readers = {value: set(nodes) for value, nodes in graph.consumers().items()}
    merged: set[Node] = set()
    for node in reversed(graph.nodes):
        candidates = node.operands if node.op in _FORMULAS and node not in merged else []
        while candidates:
            value = candidates.pop()
            source = producers.get(value)
            if source and readers[value] == {node} and _merge(source, node):
                merged.add(source)
                for operand in source.operands:
                    readers[operand].discard(source)
                    readers[operand].add(node)
                candidates = node.operands
    graph.prune()


def _merge(source: Node, node: Node) -> bool:
    """Inline `source` into the formula of `node`, if that keeps its meaning."""
    if source.op not in _FORMULAS or source.op == node.op == "RowMap":
        return False
    if source.function == "cast" and source.output.dtype.name != "float32":
        return False  # a narrowing cast rounds, and only its store does that
    kept = [value for value in node.operands if value is not source.output]
    inputs = list(dict.fromkeys([*source.operands, *kept]))
    first, second = source.attributes["formula"], node.attributes["formula"]
    tensors = sum(not value.is_one_number for value in inputs)
    groups = (
        [*source.operands, source.output],
        [*node.operands, node.output],
        [*inputs, node.output],
    )
    if tensors > _MOST_TENSORS or len(first) + len(second) > _MOST_TERMS:
        return False
    if not all(map(_computes_in_f32, groups)) or lacks_kernel(source) or lacks_kernel(node):
        return False

    places = {value: position for position, value in enumerate(inputs)}
    places[source.output] = len(inputs) + len(first) - 1
    formula: list[list[object]] = []
    for part, terms in ((source, first), (node, second)):
        start = len(inputs) + len(formula)
        moved = [*(places[value] for value in part.operands), *range(start, start + len(terms))]
        formula += [[name, *(moved[n] for n in arguments)] for name, *arguments in terms]
    node.inputs, node.attributes["formula"] = list(inputs), formula
    if source.op == "RowMap":
        node.op, node.attributes = source.op, source.attributes | node.attributes
    return True


def _computes_in_f32(values: list[Value]) -> bool:
    return max((v.dtype.itemsize for v in values if v.dtype.kind == "f"), default=0) in (2, 4)
