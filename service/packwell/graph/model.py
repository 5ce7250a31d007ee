"""`Model`, which ties the stages together: a graph, its layers' cache entries, and recent plans."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike

import numpy as np

from packwell.cache import Entry, EntrySource, WeightsCache
from packwell.cache.mapping import trim_heap
from packwell.errors import Error, InvalidParameter, InvalidState, TooLarge
from packwell.graph.ir import Graph, Port, Value
from packwell.graph.lowering.builder import FLOAT32
from packwell.graph.lowering.layer import Layer
from packwell.graph.lowering.operations import planning_values
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import MOST_SIZES, View
from packwell.graph.plan import ArenaPool, Lowered, Plan, lower_graph
from packwell.graph.serialization import Blueprint
from packwell.operators import Budget, ThreadPool, default_pool, find_target
from packwell.operators.budget import Meter
from packwell.operators.parameters import error_context
from packwell.operators.plan_cache import PlanCache
from packwell_kernels.elementwise import copy_kernel, gather_kernel

_KEPT_PLANS = 16
_TRIAL_SIZES = 64, 224, 3, 1, 512  # of a free axis other than the batch
_ANY_WORK = Budget(1 << 30)
_NO_LIMIT, _CHECK_AT_LOAD = Budget(), Budget(1 << 28, 1 << 36)


class Model:
    """An ONNX model, from a path or from bytes. Any number of threads may run it at once.

    It makes one look-up in `cache` for each layer with weights, and is loaded whole or not at all.
    For a `target` that this CPU lacks, it only packs.
    """

    def __init__(
        self,
        source: str | PathLike[str] | bytes | Blueprint,
        *,
        cache: EntrySource | None = None,
        pool: ThreadPool | None = None,
        target: str | None = None,
    ) -> None:
        self._target, self._pool = find_target(target), pool
        self._arenas = ArenaPool.shared()
        self._plans: PlanCache[Plan] = PlanCache(_KEPT_PLANS)
        self._graph = (
            source if isinstance(source, Blueprint) else Blueprint.from_onnx(source)
        ).graph()
        self.inputs = tuple(port.spec for port in self._graph.inputs)
        self.outputs = tuple(port.spec for port in self._graph.outputs)
        self._planning_values = planning_values(self._graph)
        self._constants = {value: View.of(data) for value, data in self._graph.constants().items()}
        with (WeightsCache() if cache is None else cache).transaction() as entries:
            self.entries = self._load_layers(entries)
            self._check_fixed_shapes()
        if self._target.runs_here:
            self._compile_moves()
        if not isinstance(source, Blueprint):
            trim_heap()

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        *,
        budget: Budget | None = None,
    ) -> dict[str, np.ndarray]:
        """Compute the named outputs, or all. Tensors are in the model's own layout."""
        arrays = self._checked(inputs)
        names = self._output_names(outputs)
        results = self._plan(arrays, names, budget or _NO_LIMIT).run(arrays, self._arenas)
        return dict(zip(names, results, strict=True))

    def plan(self, inputs: Mapping[str, np.ndarray]) -> Plan:
        """Plan and compile for inputs of these shapes, ahead of their first run."""
        return self._plan(self._checked(inputs), self._output_names(None), _NO_LIMIT)

    def precompile(self) -> bool:
        """Compile every kernel, by planning a made-up shape. Return whether the model took one.

        For a target that this CPU lacks, the code only goes to the code cache.
        """
        ports = self._graph.inputs
        if any(port.shape is None or port.value in self._planning_values for port in ports):
            return False
        self._compile_moves()
        for size in _TRIAL_SIZES:
            views = {}
            for port in ports:
                shape = [
                    n if n >= 0 else size if axis else 1 for axis, n in enumerate(port.spec.shape)
                ]
                views[port.value] = View.dense(shape, port.value.dtype)
            with suppress(Error):
                Plan(self._lower(self._graph, views, _ANY_WORK), self._pool or default_pool())
                return True
        return False

    def _load_layers(self, cache: EntrySource) -> tuple[Entry, ...]:
        entries = []
        for node in self._graph.nodes:
            if node.op == "Layer":
                with error_context(node.label):
                    layer = Layer(cache, self._target, **node.attributes)
                node.attributes = {"layer": layer}
                entries.append(layer.packed.entry)
        return tuple(entries)

    def _check_fixed_shapes(self) -> None:
        """Refuse a model that takes only one set of shapes, and could not run on them."""
        views = {}
        for port in self._graph.inputs:
            if port.shape is None or -1 in port.shape or port.value in self._planning_values:
                return
            views[port.value] = View.dense(port.shape, port.value.dtype)
        with suppress(TooLarge):  # that is for a run's own budget to say
            self._lower(self._graph, views, _CHECK_AT_LOAD)

    def _compile_moves(self) -> None:
        """Compile the copy and gather kernels, which only some shapes need."""
        moved = {
            value.dtype for node in self._graph.nodes for value in (*node.operands, node.output)
        }
        kernels = [copy_kernel(self._target, dtype) for dtype in {*moved, FLOAT32}]
        for node in self._graph.nodes:
            if node.op in ("Gather", "Pad", "Resize", "Tile"):
                kernels.append(gather_kernel(self._target, node.output.dtype))
        for kernel in kernels:
            _ = kernel.address

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        names = [port.name for port in self._graph.inputs]
        if not isinstance(inputs, Mapping):
            raise InvalidParameter(f"the inputs must be a dict of arrays, with the keys {names}")
        if inputs.keys() != set(names):
            raise InvalidParameter(f"the inputs are {list(inputs)}, and the model takes {names}")
        for port in self._graph.inputs:
            if (
                port.value in self._planning_values
                and (size := np.size(inputs[port.name])) > MOST_SIZES
            ):
                rule = f"shapes depend on its values, so the limit is {MOST_SIZES}"
                raise TooLarge(f"input {port.name!r} has {size} elements: {rule}")
        return [_checked_input(np.asarray(inputs[port.name]), port) for port in self._graph.inputs]

    def _output_names(self, asked: Sequence[str] | None) -> tuple[str, ...]:
        names = [port.name for port in self._graph.outputs]
        asked = [asked] if isinstance(asked, str) else asked or names
        if unknown := [name for name in asked if name not in names]:
            raise InvalidParameter(f"the model has no output {unknown[0]!r}: it has {names}")
        return tuple(dict.fromkeys(asked))

    def _plan(self, arrays: Sequence[np.ndarray], outputs: tuple[str, ...], budget: Budget) -> Plan:
        pool = self._pool or default_pool()
        ports = list(zip((port.value for port in self._graph.inputs), arrays, strict=True))
        key = (
            pool,
            outputs,
            *((x.shape, v in self._planning_values and x.tobytes()) for v, x in ports),
        )

        def build() -> Plan:
            if not self._target.runs_here:
                raise InvalidState(
                    f"the model is packed for {self._target.name}, which this CPU lacks"
                )
            by_name = {port.name: port for port in self._graph.outputs}
            graph = Graph(
                self._graph.inputs, [by_name[name] for name in outputs], self._graph.nodes
            )
            graph.prune()
            views = {
                v: View.of(x.copy()) if v in self._planning_values else View.dense(x.shape, x.dtype)
                for v, x in ports
            }
            return Plan(self._lower(graph, views, budget), pool)

        plan = self._plans.get(self, key, build)
        budget.check(plan.nbytes, plan.multiply_adds)
        return plan

    def _lower(self, graph: Graph, inputs: dict[Value, View], budget: Budget) -> Lowered:
        def recorder() -> Recorder:
            return Recorder(Meter(budget), self._target, self._pool or default_pool())

        return lower_graph(graph, self._constants | inputs, recorder)


def _checked_input(array: np.ndarray, port: Port) -> np.ndarray:
    """Check an input against its port, and return it in C order and native byte order."""
    dtype, shape = port.value.dtype, port.shape
    if array.dtype != dtype and array.dtype.name != dtype.name:
        raise InvalidParameter(f"input {port.name!r} has dtype {array.dtype}, and must be {dtype}")
    if shape is not None and (
        len(shape) != array.ndim
        or any(wanted not in (-1, size) for wanted, size in zip(shape, array.shape, strict=True))
    ):
        raise InvalidParameter(
            f"input {port.name!r} has shape {list(array.shape)}, and must be {list(shape)}"
            + " (-1 is any size)" * (-1 in shape)
        )
    return np.asarray(array, dtype, order="C")
