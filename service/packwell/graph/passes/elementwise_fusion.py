"""Fuses neighbouring elementwise nodes into one formula, which crosses memory once."""

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.properties import lacks_kernel

_MAX_TERMS = 32
_MAX_TENSORS = 7  # Their tiles stay in L1, and a step has operands to spare for its reductions.
_FORMULAS = ("Map", "RowMap")


def fuse_elementwise(graph: Graph) -> None:
    """Inline each Map or RowMap into the formula of its only reader, where that is possible."""
    producers = graph.producers()
    readers = {value: set(nodes) for value, nodes in graph.consumers().items()}
    merged: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op not in _FORMULAS or node in merged:
            continue
        candidates = node.operands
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
    """Inline `source` into the formula of `node` if that keeps its meaning, and say if it did."""
    if source.op not in _FORMULAS or source.op == node.op == "RowMap":
        return False
    if source.function == "cast" and source.output.dtype.name != "float32":
        return False  # A narrowing cast rounds, and only its store does that.
    kept = [value for value in node.operands if value is not source.output]
    inputs = list(dict.fromkeys([*source.operands, *kept]))
    first, second = source.attributes["formula"], node.attributes["formula"]
    tensors = sum(not value.is_one_number for value in inputs)
    signatures = (
        [*source.operands, source.output],
        [*node.operands, node.output],
        [*inputs, node.output],
    )
    if tensors > _MAX_TENSORS or len(first) + len(second) > _MAX_TERMS:
        return False
    if not all(map(_computes_in_f32, signatures)) or lacks_kernel(source) or lacks_kernel(node):
        return False

    positions = {value: position for position, value in enumerate(inputs)}
    positions[source.output] = len(inputs) + len(first) - 1
    formula: list[list[object]] = []
    for part, terms in ((source, first), (node, second)):
        start = len(inputs) + len(formula)
        renumbered = [
            *(positions[value] for value in part.operands),
            *range(start, start + len(terms)),
        ]
        formula += [[name, *(renumbered[n] for n in arguments)] for name, *arguments in terms]
    node.inputs, node.attributes["formula"] = list(inputs), formula
    if source.op == "RowMap":
        node.op, node.attributes = source.op, source.attributes | node.attributes
    return True


def _computes_in_f32(values: list[Value]) -> bool:
    """Return whether a formula on these values computes in f32: its widest float is f16 or f32."""
    return max((v.dtype.itemsize for v in values if v.dtype.kind == "f"), default=0) in (2, 4)
