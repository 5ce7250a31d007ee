"""Lowers a whole graph for given shapes: it folds what they determine, and records the rest."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from packwell.graph.ir import Graph, Value
from packwell.graph.lowering.constant_folder import ConstantFolder
from packwell.graph.lowering.movement import places_in
from packwell.graph.lowering.operations import folds, lower
from packwell.graph.lowering.recorder import NativeAction, PythonAction, Recorder
from packwell.graph.lowering.views import View
from packwell.operators.budget import Meter


class Lowered(NamedTuple):
    """A graph's actions. Each input and output is the whole of its own buffer, in C order."""

    actions: Sequence[NativeAction | PythonAction]
    inputs: Sequence[View]
    outputs: Sequence[View]
    meter: Meter


def lower_graph(
    graph: Graph, given: Mapping[Value, View], new_recorder: Callable[[], Recorder]
) -> Lowered:
    """Lower every node. `given` has the views of the inputs and the constants."""
    recorder = new_recorder()
    views = _lower_nodes(graph, given, recorder, {})
    # Once the shapes are known, a second pass lets nodes write straight into concatenations.
    if destinations := _concat_destinations(graph, views):
        recorder.finish()
        recorder = new_recorder()
        views = _lower_nodes(graph, given, recorder, destinations)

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
    return Lowered(recorder.finish(outputs), inputs, outputs, recorder.meter)


def _lower_nodes(
    graph: Graph,
    given: Mapping[Value, View],
    recorder: Recorder,
    destinations: Mapping[Value, View],
) -> dict[Value, View]:
    views, folder = dict(given), ConstantFolder(recorder.meter)
    for node in graph.nodes:
        known = all(views[value].known for value in node.operands) and folds(node)
        recorder.label, recorder.destination = node.label, destinations.get(node.output)
        inputs = [None if value is None else views[value] for value in node.inputs]
        made = lower(folder if known else recorder, node, inputs)
        views.update(zip(node.outputs, made, strict=True))
    return views


def _concat_destinations(graph: Graph, views: Mapping[Value, View]) -> dict[Value, View]:
    """Find, for each value that is concatenated, its place in the outermost concatenation."""
    makers = {views[node.output].buffer: node.output for node in reversed(graph.nodes)}
    destinations: dict[Value, View] = {}
    for node in reversed(graph.nodes):
        if node.op != "Concat" or views[node.output].known:
            continue
        whole = destinations.setdefault(node.output, views[node.output])
        axis, start = whole.axis(node.attributes["axis"]), 0
        # Parts that were split from one tensor, and stand in their old order, move as that tensor.
        for buffer, group in groupby((views[value] for value in node.operands), lambda v: v.buffer):
            parts = list(group)
            size = sum(part.shape[axis] for part in parts)
            place, start = whole.sliced(axis, start, size), start + size
            made = views[makers[buffer]] if buffer in makers else None
            if made and made.shape == place.shape and places_in(made, parts, axis) == parts:
                destinations.setdefault(makers[buffer], place)
    return destinations
