"""Tells which constants of a graph each model may have for itself."""

from packwell.graph.ir import Graph, Value
from packwell.graph.operations.properties import planned_inputs


def planned_values(graph: Graph) -> set[Value]:
    """Return the inputs whose values a plan reads, which all models of the graph must share."""
    return {value for node in graph.all_nodes() for value in planned_inputs(node)}


def learnt_constants(graph: Graph) -> list[Value]:
    """Return the constants that are arguments of a run, in the order of their first use."""
    planned = planned_values(graph)
    read = dict.fromkeys(value for each in graph.all_graphs() for value in each.consumers())
    return [value for value in read if value.is_learnt and value not in planned]
