"""Lowers a region for symbolic shapes: it folds what they determine, and records the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from packwell.graph.ir import Graph, Value
from packwell.graph.lowering.constant_folder import ConstantFolder
from packwell.graph.lowering.movement import places_in
from packwell.graph.lowering.operations import folds, lower
from packwell.graph.lowering.recorder import NativeAction, PythonAction, Recorder
from packwell.graph.lowering.shape_folder import fold_symbols
from packwell.graph.lowering.views import View
from packwell.operators.budget import Meter
from packwell_kernels.runtime.symbols import (
    holds,
)


class Lowered(NamedTuple):
    """A graph's actions. Each input and output is the whole of its own buffer, in C order."""

    actions: Sequence[NativeAction | PythonAction]
    inputs: Sequence[View]
    outputs: Sequence[View]
    meter: Meter


def lower_graph(
    graph: Graph,
    given: Mapping[Value, View],
    folded: Collection[Value],
    new_recorder: Callable[[], Recorder],
) -> Lowered:
    """Lower every node. `given` has the views of the inputs and the constants.

    The values in `folded` must not wait for the run, even if that takes guards on what they read.
    """
    recorder = new_recorder()
    views = _lower_nodes(graph, given, folded, recorder, {})
    # Once the shapes are known, a second pass lets nodes write straight into concatenations.
    if destinations := _concat_destinations(graph, views):
        recorder.finish()
        recorder = new_recorder()
        views = _lower_nodes(graph, given, folded, recorder, destinations)

    inputs, outputs = [given[port.value] for port in graph.inputs], []
    taken = {view.buffer for view in inputs}
    for port in graph.outputs:
        view = views[port.value]
        whole = view.is_dense() and holds(view.size * view.dtype.itemsize == view.buffer.nbytes)
        if not whole or not view.buffer.is_computed or view.buffer in taken:
            recorder.label = port.name
            view = recorder.copied(view)
        taken.add(view.buffer)
        outputs.append(view)
    return Lowered(recorder.finish(outputs), inputs, outputs, recorder.meter)


def _lower_nodes(
    graph: Graph,
    given: Mapping[Value, View],
    folded: Collection[Value],
    recorder: Recorder,
    destinations: Mapping[Value, View],
) -> dict[Value, View]:
    views, folder = dict(given), ConstantFolder(recorder.meter)
    for node in graph.nodes:
        recorder.label, recorder.destination = node.label, destinations.get(node.output)
        inputs, made = [None if value is None else views[value] for value in node.inputs], None
        if folds(node) and all(views[value].determined for value in node.operands):
            is_known = all(views[value].known for value in node.operands)
            made = None if is_known else fold_symbols(folder, node, inputs)
            if made is None and (is_known or any(value in folded for value in node.outputs)):
                made = lower(folder, node, [view and view.specialized() for view in inputs])
        made = lower(recorder, node, inputs) if made is None else made
        views.update(zip(node.outputs, map(_as_tensor, made), strict=True))
    return views


def _as_tensor(view: View) -> View:
    """Only the graph's own constants are numbers to a kernel, as they were when it was compiled."""
    if view.buffer.is_number:
        return view._replace(buffer=replace(view.buffer, is_number=False))
    return view


def _concat_destinations(graph: Graph, views: Mapping[Value, View]) -> dict[Value, View]:
    """Find, for each value that is concatenated, its place in the outermost concatenation."""
    makers = {views[node.output].buffer: node.output for node in reversed(graph.nodes)}
    destinations: dict[Value, View] = {}
    for node in reversed(graph.nodes):
        if node.op != "Concat" or not views[node.output].buffer.is_computed:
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
