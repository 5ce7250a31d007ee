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
from packwell.graph.lowering.ops.movement import slices_for_parts
from packwell.graph.lowering.ops.scan import native_scan
from packwell.graph.lowering.ops.shapes import scalar
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, constant_view, weight_view
from packwell.graph.operations.properties import is_foldable
from packwell.graph.plan.row_skipping import skip_rows
from packwell.graph.plan.shape_folding import fold_symbols
from packwell.operators.budget import Budget, Meter
from packwell.operators.parameters import error_context
from packwell_kernels.runtime.symbols import holds


class LoweredRegion(NamedTuple):
    """Holds a region's actions. Each input and output is the whole of its own buffer, in C order.

    If there are `index_checks`, the last output is the status in which kernels report a bad index.
    """

    actions: Sequence[Action]
    inputs: Sequence[View]
    outputs: Sequence[View]
    meter: Meter
    index_checks: Sequence[tuple[str, IndexCheck]]


def lower_graph(
    graph: Graph,
    inputs: Sequence[View],
    folded: Collection[Value],
    new_recorder: Callable[[], Recorder],
) -> LoweredRegion:
    """Lower every node of a region, for inputs whose sizes may be symbols.

    The values in `folded` must not wait for the run, even if that takes guards on what they read.
    """
    lowering = _Lowering(new_recorder(), folded, {})
    results = lowering.lower_nodes(graph, inputs)
    # Once the shapes are known, a second pass lets nodes write straight into concatenations.
    if destinations := _concat_destinations(graph, lowering.views):
        lowering.recorder.finish()
        lowering = _Lowering(new_recorder(), folded, destinations)
        results = lowering.lower_nodes(graph, inputs)

    recorder = lowering.recorder
    outputs = []
    taken = {view.buffer for view in inputs}
    for port, view in zip(graph.outputs, results, strict=True):
        fills_buffer = view.is_dense() and holds(
            view.size * view.dtype.itemsize == view.buffer.nbytes
        )
        if not fills_buffer or not view.buffer.is_computed or view.buffer in taken:
            recorder.label = port.name
            view = recorder.copied(view)
        taken.add(view.buffer)
        outputs.append(view)
    if recorder.index_checks:
        outputs.append(recorder.status)
    actions = recorder.finish(outputs)
    if any(node.op == "Attention" for node in graph.nodes):
        actions = skip_rows(recorder, actions, outputs)
    return LoweredRegion(actions, inputs, outputs, recorder.meter, recorder.index_checks)


class _Lowering:
    """Makes one pass over a region's nodes, and collects the view of each value in `views`."""

    def __init__(
        self, recorder: Recorder, folded: Collection[Value], destinations: Mapping[Value, View]
    ) -> None:
        self.recorder = recorder
        self._folded = folded
        self._destinations = destinations
        self._folder = ConstantFolder(recorder.meter)
        self.views: dict[Value, View] = {}

    def lower_nodes(self, graph: Graph, inputs: Sequence[View]) -> list[View]:
        """Lower the nodes of a region or of a body, and return the views of its outputs."""
        views = self.views
        views.update((value, constant_view(data)) for value, data in graph.constants().items())
        views.update((v, weight_view(v.weight, v.dtype)) for v in graph.consumers() if v.weight)
        views.update(zip((port.value for port in graph.inputs), inputs, strict=True))
        computed = set(graph.needed_for([port.value for port in graph.outputs], but="Shape"))
        recorder = self.recorder
        discarded = Recorder(Meter(Budget()), recorder.target, recorder.pool)
        for node in graph.nodes:
            recorder.meter.budget.check_cancelled()
            # Of some nodes only the shape is wanted, as of scores that an Attention never stores.
            self.recorder = recorder if node in computed else discarded
            self.recorder.label = node.label
            self.recorder.destination = self._destinations.get(node.output)
            outputs = self._control_flow(node) if node.bodies else self._operation(node)
            views.update(zip(node.outputs, map(_as_tensor, outputs), strict=True))
        discarded.finish()
        self.recorder = recorder
        return [views[port.value] for port in graph.outputs]

    def _operation(self, node: Node) -> Sequence[View]:
        """Fold a node if the plan knows its inputs, and otherwise record it."""
        inputs = [None if value is None else self.views[value] for value in node.inputs]
        present = [view for view in inputs if view]
        # Folding a Shape would put guards on values that it does not read.
        if node.op != "Shape" and is_foldable(node) and all(x.is_determined for x in present):
            is_known = all(x.is_known for x in present)
            if not is_known and (outputs := fold_symbols(self._folder, node, inputs)) is not None:
                return outputs
            if is_known or any(value in self._folded for value in node.outputs):
                return lower(self._folder, node, [view and view.specialized() for view in inputs])
        if node.op in ("Conv", "ConvTranspose"):  # It is no layer, so every run plans it again.
            self.recorder.meter.charge_plan()
        return lower(self.recorder, node, inputs)

    def _control_flow(self, node: Node) -> Sequence[View]:
        """Lower an If as the branch that it takes, under a guard, and a Scan as a native loop."""
        inputs = [self.views[value] for value in node.operands]
        with error_context(node.label):
            if node.op == "If":
                branch = "then_branch" if scalar(inputs[0]) else "else_branch"
                return self.lower_nodes(node.bodies[branch], inputs[1:])
            attributes = node.attributes.copy()
            body = partial(self.lower_nodes, attributes.pop("body"))
            return native_scan(self.recorder, *inputs, body=body, **attributes)


def _as_tensor(view: View) -> View:
    """Return a node's output as a tensor that no kernel takes as a number.

    Kernels were compiled at load to take only the graph's own constants as numbers.
    """
    if view.buffer.is_number:
        return view._replace(buffer=replace(view.buffer, is_number=False))
    return view


def _concat_destinations(graph: Graph, views: Mapping[Value, View]) -> dict[Value, View]:
    """Return, for each value that is concatenated, its slice of the outermost concatenation."""
    first_values = {views[node.output].buffer: node.output for node in reversed(graph.nodes)}
    destinations: dict[Value, View] = {}
    for node in reversed(graph.nodes):
        if node.op != "Concat" or not views[node.output].buffer.is_computed:
            continue
        whole = destinations.setdefault(node.output, views[node.output])
        axis = whole.axis(node.attributes["axis"])
        start = 0
        # Parts that were split from one tensor, and stand in their old order, move as that tensor.
        for buffer, group in groupby((views[value] for value in node.operands), lambda v: v.buffer):
            parts = list(group)
            size = sum(part.shape[axis] for part in parts)
            destination = whole.sliced(axis, start, size)
            start += size
            produced = views[first_values[buffer]] if buffer in first_values else None
            if (
                produced
                and produced.shape == destination.shape
                and slices_for_parts(produced, parts, axis) == parts
            ):
                destinations.setdefault(first_values[buffer], destination)
    return destinations
