"""Follows shapes through the graph. What they determine is folded, and the rest is recorded."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from packwell.graph.builder import Folder
from packwell.graph.nodes import Graph, Value
from packwell.graph.operations import folds, lower
from packwell.graph.operations.movement import places_in
from packwell.graph.recorder import Recorder
from packwell.graph.views import View


class Lowered(NamedTuple):
    """Each input and output is the whole of a buffer of its own, in C order."""

    recorder: Recorder
    inputs: Sequence[View]
    outputs: Sequence[View]


def lower_graph(
    graph: Graph, given: Mapping[Value, View], new_recorder: Callable[[], Recorder]
) -> Lowered:
    """`given` has the inputs and the constants."""
    recorder = new_recorder()
    views = _lower_nodes(graph, given, recorder, {})
    # Once the shapes are known, a second pass lets nodes write straight into concatenations.
    if homes := _homes(graph, views):
        recorder = new_recorder()
        views = _lower_nodes(graph, given, recorder, homes)

    inputs, outputs = [given[port.value] for port in graph.inputs], []
    taken = {view.buffer for view in inputs}
    for port in graph.outputs:
        view = views[port.value]
        whole = view.is_dense() and view.size * view.dtype.itemsize == view.buffer.nbytes
        if not whole or view.known or view.buffer in taken:
            recorder.label = f"output {port.name!r}"
            view = recorder.copied(view)
        taken.add(view.buffer)
        outputs.append(view)
    return Lowered(recorder, inputs, outputs)


def _lower_nodes(
    graph: Graph, given: Mapping[Value, View], recorder: Recorder, homes: Mapping[Value, View]
) -> dict[Value, View]:
    views, folder = dict(given), Folder(recorder.limit)
    for node in graph.nodes:
        known = all(views[value].known for value in node.operands) and folds(node)
        recorder.label, recorder.home = node.label, homes.get(node.output)
        inputs = [None if value is None else views[value] for value in node.inputs]
        made = lower(folder if known else recorder, node, inputs)
        views.update(zip(node.outputs, made, strict=True))
    return views


def _homes(graph: Graph, views: Mapping[Value, View]) -> dict[Value, View]:
    """For each value that is concatenated, its place in the outermost concatenation."""
    homes: dict[Value, View] = {}
    for node in reversed(graph.nodes):
        if node.op == "Concat" and not views[node.output].known:
            whole = homes.setdefault(node.output, views[node.output])
            parts = [views[value] for value in node.operands]
            places = places_in(whole, parts, whole.axis(node.attributes["axis"]))
            for value, place in zip(node.operands, places, strict=True):
                homes.setdefault(value, place)
    return homes
