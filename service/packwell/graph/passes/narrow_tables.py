"""Lets a table of rows stay in a narrow type, by widening only the rows that a run looks up."""

from collections.abc import Callable, Mapping

import numpy as np

from packwell.graph.ir import TABLE_BYTES, Graph, Node, Value, pointwise

RowFinisher = Callable[[Node, Value], list[Node]]
"""Given a Gather of narrow rows, returns the nodes that make the original result from them."""


def keep_tables_narrow(graph: Graph) -> None:
    """Give each large table the type that its file holds it in."""
    tables = [
        table
        for table in row_tables(graph)
        if table.is_widened and table.size * table.stored_dtype.itemsize >= TABLE_BYTES
    ]
    retype_tables(graph, {table: table.stored_dtype for table in tables})


def row_tables(graph: Graph) -> list[Value]:
    """Return the constant matrices of which nothing but whole rows are looked up."""
    return [
        value
        for value, readers in graph.consumers().items()
        if (value.is_constant or value.weight)
        and len(value.shape) == 2
        and all(node and _gathers_rows(node, value) for node in readers)
    ]


def retype_tables(
    graph: Graph,
    dtypes: Mapping[Value, np.dtype],
    finish: RowFinisher = lambda gather, y: [pointwise("cast", gather.outputs, y, gather.label)],
) -> None:
    """Change the types of `row_tables`, and follow each of their Gathers with `finish`."""
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node.op == "Gather" and (table := node.operands[0]) in dtypes:
            result, table.dtype = node.output, dtypes[table]
            node.outputs = [Value(table.dtype, result.rank)]
            nodes += finish(node, result)
    graph.nodes = nodes


def _gathers_rows(node: Node, table: Value) -> bool:
    return node.op == "Gather" and not node.attributes.get("axis") and node.inputs[1] is not table
