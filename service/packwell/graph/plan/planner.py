"""Lowers a region for symbolic shapes: it folds what they determine, and records the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.lowering.actions import Action
from packwell.graph.lowering.builder import IndexCheck
from packwell.graph.lowering.dispatch import lower
from packwell.graph.lowering.numpy.constant_folder import ConstantFolder
from packwell.graph.lowering.ops.movement import places_in
from packwell.graph.lowering.ops.scan import native_scan
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View
from packwell.graph.operations.properties import is_foldable
from packwell.graph.plan.row_skipping import skip_rows
from packwell.graph.plan.shape_folding import fold_symbols
from packwell.operators.budget import Budget, Meter
from packwell.operators.parameters import error_context
from packwell_kernels.runtime.symbols import holds


class Lowered(NamedTuple):
    """A graph's actions. Each input and output is the whole of its own buffer, in C order.

    If there are `checks`, the last output is the status in which they report.
    """

    actions: Sequence[Action]
    inputs: Sequence[View]
    outputs: Sequence[View]
    meter: Meter
    checks: Sequence[tuple[str, IndexCheck]]


def lower_graph(
    graph: Graph,
    inputs: Sequence[View],
    folded: Collection[Value],
    new_recorder: Callable[[], Recorder],
) -> Lowered:
    """Lower every node.

    The values in `folded` must not wait for the run, even if that takes guards on what they read.
    """
    lowering = _Lowering(new_recorder(), folded, {})
    made = lowering.graph(graph, inputs)
    # Once the shapes are known, a second pass lets nodes write straight into concatenations.
    if destinations := _concat_destinations(graph, lowering.views):
        lowering.recorder.finish()
        lowering = _Lowering(new_recorder(), folded, destinations)
        made = lowering.graph(graph, inputs)

    recorder, outputs, taken = lowering.recorder, [], {view.buffer for view in inputs}
    for port, view in zip(graph.outputs, made, strict=True):
        whole = view.is_dense() and holds(view.size * view.dtype.itemsize == view.buffer.nbytes)
        if not whole or not view.buffer.is_computed or view.buffer in taken:
            recorder.label = port.name
            view = recorder.copied(view)
        taken.add(view.buffer)
        outputs.append(view)
    outputs += [recorder.status] * bool(recorder.checks)
    actions = recorder.finish(outputs)
    if any(node.op == "Attention" for node in graph.nodes):
        actions = skip_rows(recorder, actions, outputs)
    return Lowered(actions, inputs, outputs, recorder.meter, recorder.checks)


class _Lowering:
    """One pass over a region's nodes. `views` gains each value that they make."""

    def __init__(
        self, recorder: Recorder, folded: Collection[Value], destinations: Mapping[Value, View]
    ) -> None:
        self.recorder, self._folded, self._destinations = recorder, folded, destinations
        self._folder = ConstantFolder(recorder.meter)
        self.views: dict[Value, View] = {}

    def graph(self, graph: Graph, inputs: Sequence[View]) -> list[View]:
        views = self.views
        views.update((value, View.of_constant(data)) for value, data in graph.constants().items())
        views.update((v, View.of_weight(v.weight, v.dtype)) for v in graph.consumers() if v.weight)
        views.update(zip((port.value for port in graph.inputs), inputs, strict=True))
        computed = set(graph.needed_for([port.value for port in graph.outputs], but="Shape"))
        recorder = self.recorder
        unread = Recorder(Meter(Budget()), recorder.target, recorder.pool)
        for node in graph.nodes:
            recorder.meter.budget.check_cancelled()
            # Of some nodes only the shape is wanted, as of scores that an Attention never stores.
            self.recorder = recorder if node in computed else unread
            self.recorder.label = node.label
            self.recorder.destination = self._destinations.get(node.output)
            made = self._control_flow(node) if node.bodies else self._operation(node)
            views.update(zip(node.outputs, map(_as_tensor, made), strict=True))
        unread.finish()
        self.recorder = recorder
        return [views[port.value] for port in graph.outputs]

    def _operation(self, node: Node) -> Sequence[View]:
        views = self.views
        inputs = [None if value is None else views[value] for value in node.inputs]
        reads_values = node.op != "Shape"  # Folding that would put guards on them.
        if reads_values and is_foldable(node) and all(views[v].determined for v in node.operands):
            is_known = all(views[value].known for value in node.operands)
            if not is_known and (made := fold_symbols(self._folder, node, inputs)) is not None:
                return made
            if is_known or any(value in self._folded for value in node.outputs):
                return lower(self._folder, node, [view and view.specialized() for view in inputs])
        if node.op in ("Conv", "ConvTranspose"):  # It is no layer, so every run plans it again.
            self.recorder.meter.charge_plan()
        return lower(self.recorder, node, inputs)

    def _control_flow(self, node: Node) -> Sequence[View]:
        given = [self.views[value] for value in node.operands]
        with error_context(node.label):
            if node.op == "If":
                branch = "then_branch" if scalar(given[0]) else "else_branch"
                return self.graph(node.bodies[branch], given[1:])
            attributes = node.attributes.copy()
            body = partial(self.graph, attributes.pop("body"))
            return native_scan(self.recorder, *given, body=body, **attributes)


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
