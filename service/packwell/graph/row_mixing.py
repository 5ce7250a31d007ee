"""Tells whether a graph lets one row of a batch change another's result."""

from packwell.graph.ir import Graph, Node, Value

_DEFAULT_AXES = {"ArgExtreme": 0, "RowMap": -1, "Softmax": -1, "TopK": -1}


def mixes_rows(graph: Graph) -> bool:
    """Return whether any node takes a range, a sum or an order over the first axis of its data."""
    from_shapes: set[Value] = set()  # what is computed of shapes and constants alone
    for node in graph.all_nodes():
        data = [v for v in node.operands if not (v in from_shapes or v.is_constant or v.weight)]
        if node.op == "Shape" or not data:
            from_shapes.update(node.outputs)
        elif _spans_first_axis(node):
            return True
    return False


def _spans_first_axis(node: Node) -> bool:
    if node.op in ("Accumulate", "Reduce"):
        axes = node.constant(1)
        return axes is None or not axes.size or 0 in axes
    if node.op == "BatchNormalization":
        return bool(node.attributes.get("training_mode"))
    if node.op in _DEFAULT_AXES:
        return bool(node.attributes.get("axis", _DEFAULT_AXES[node.op]) == 0)
    return node.op == "DynamicQuantize"
