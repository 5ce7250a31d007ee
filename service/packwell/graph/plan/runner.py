"""Runs a graph's stages in turn, and passes arrays between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.lowering import overheads
from packwell.graph.plan.control_flow import CONTROL_FLOW, Body
from packwell.graph.plan.data_dependent import DATA_DEPENDENT
from packwell.graph.plan.partition import stages
from packwell.graph.plan.region import Region
from packwell.graph.plan.roi_align import roi_align
from packwell.graph.plan.run_state import RunState
from packwell.graph.plan.sequences import SEQUENCES, TensorSequence
from packwell.operators.parameters import error_context
from packwell_kernels.targets import Target

_BETWEEN_REGIONS: dict[str, Callable[..., Any]] = {
    **CONTROL_FLOW,
    **DATA_DEPENDENT,
    **SEQUENCES,
    "RoiAlign": roi_align,
}


class _Stage(NamedTuple):
    """Holds the function that runs a region or a node, and the values that it reads and writes."""

    run: Callable[..., Sequence[np.ndarray]]
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    last_uses: list[Value]  # the intermediate values that can be freed after it


class GraphRunner:
    """Runs a graph, or the body of a branch or a loop, on any number of threads at once."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._inputs = [port.value for port in graph.inputs]
        self._outputs = [port.value for port in graph.outputs]
        self.regions: list[Region] = []  # with those of its bodies
        self._target = target
        parts = stages(graph)
        self._stages = list(map(self._stage, parts))
        read = (*self._outputs, *(value for stage in self._stages for value in stage.inputs))
        self._constants: dict[Value | None, Any] = {None: None}  # None is an absent input.
        self._constants |= {v: v.data for v in read if v and v.data is not None}
        self._weights = {v: v.weight for v in read if v and v.weight}
        last_user = {
            v: stage for stage in self._stages for v in (*stage.inputs, *stage.outputs) if v
        }
        never_freed = {*self._inputs, *self._outputs, *self._constants, *self._weights}
        for value in last_user.keys() - never_freed:
            last_user[value].last_uses.append(value)
        tensors = len(self._inputs) + len(read) + sum(len(stage.outputs) for stage in self._stages)
        self._overhead = overheads.CALL * len(self._stages) + overheads.TENSOR * tensors
        subgraphs = [part for part in parts if isinstance(part, Graph)]
        self._region_outputs = {port.value for part in subgraphs for port in part.outputs}
        self.only_region = self.regions[0] if len(parts) == len(subgraphs) == 1 else None
        """The region that is the whole graph, as it is for most models, or else None."""

    def run(self, arrays: Sequence[np.ndarray], state: RunState) -> list[np.ndarray]:
        """Run on arrays in C order. An output may be an input or a constant itself."""
        values = dict(self._constants)
        values.update(zip(self._inputs, arrays, strict=True))
        for value, weight in self._weights.items():
            values[value] = state.weights.tensor(weight, value.dtype)
        held = state.bytes
        state.overhead += self._overhead
        for run, inputs, outputs, last_uses in self._stages:
            results = run([values[value] for value in inputs], state)
            for value, array in zip(outputs, results, strict=True):
                values[value] = array
                held += array.nbytes
            del results
            for value in last_uses:
                held -= values.pop(value).nbytes
            state.bytes = held
        return [values[value] for value in self._outputs]

    def run_for_caller(self, arrays: Sequence[np.ndarray], state: RunState) -> list[np.ndarray]:
        """Run like `run`, but copy any output that is not a new array of its own."""
        results = self.run(arrays, state)
        fresh = set(self._region_outputs)
        for position, value in enumerate(self._outputs):
            if value not in fresh:
                state.charge(results[position].nbytes)
                results[position] = results[position].copy()
            fresh.discard(value)
        return results

    def _stage(self, stage: Graph | Node) -> _Stage:
        """Prepare a region, or a node that Python runs between regions."""
        if isinstance(stage, Graph):
            region = Region(stage, self._target)
            self.regions.append(region)
            inputs = [port.value for port in stage.inputs]
            outputs = [port.value for port in stage.outputs]
            return _Stage(region.run, inputs, outputs, [])
        bodies = {name: self._body(graph) for name, graph in stage.bodies.items()}
        function = partial(_BETWEEN_REGIONS[stage.op], **stage.attributes | bodies)
        return _Stage(partial(_call, stage.label, function), stage.inputs, stage.outputs, [])

    def _body(self, graph: Graph) -> Body:
        runner = GraphRunner(graph, self._target)
        self.regions += runner.regions
        return Body(runner.run, graph.outputs)


def _call(
    label: str,
    function: Callable[..., Sequence[np.ndarray]],
    arrays: Sequence[object],
    state: RunState,
) -> list[Any]:
    """Run a node between regions, and return its outputs as sequences or as arrays in C order."""
    with error_context(label):
        results = function(state, *arrays)
    return [x if isinstance(x, TensorSequence) else np.asarray(x, order="C") for x in results]
