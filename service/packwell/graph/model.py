"""`Model`, which ties the stages together: a graph, its layers' cache entries, and its plans."""

from collections.abc import Mapping, Sequence
from os import PathLike

import numpy as np

from packwell.cache import Entry, EntrySource, WeightsCache
from packwell.cache.mapping import trim_heap
from packwell.cache.sessions import borrowing
from packwell.errors import InvalidParameter, InvalidState
from packwell.graph.ir import Graph, Port
from packwell.graph.lowering.layer import Layer
from packwell.graph.lowering.precompilation import precompile
from packwell.graph.plan import ArenaPool, GraphRunner, Plan, RunState, rare_nodes
from packwell.graph.serialization import Blueprint
from packwell.operators import Budget, ThreadPool, default_pool, find_target
from packwell.operators.parameters import error_context
from packwell.operators.plan_cache import PlanCache
from packwell.operators.process import planned_runs
from packwell_kernels.runtime import direct_call

_KEPT_RUNNERS = 16  # for requests that name only some of the outputs
_KEPT_OVERRIDES = 4  # for requests that name inputs with defaults
_NO_LIMIT = Budget()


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
        self._partial_runners: PlanCache[GraphRunner] = PlanCache(_KEPT_RUNNERS)
        self._overrides: PlanCache[Model] = PlanCache(_KEPT_OVERRIDES)
        blueprint = source if isinstance(source, Blueprint) else Blueprint.from_onnx(source)
        self._graph, self.defaults = blueprint.graph(), blueprint.defaults
        self._onnx_file = blueprint.onnx_file
        del blueprint  # and with it the file's bytes, once the layers are packed
        self.inputs = tuple(port.spec for port in self._graph.inputs)
        self.outputs = tuple(port.spec for port in self._graph.outputs)
        self._names = tuple(port.name for port in self._graph.outputs)
        with (WeightsCache() if cache is None else cache).transaction() as entries:
            self.entries = self._load_layers(entries)
            self._runner = GraphRunner(self._graph, self._target)
            if region := self._runner.only_region:
                region.check_fixed_shapes(pool or default_pool())
        if self._target.runs_here:
            self.precompile()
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
        if self.defaults and (model := self._overridden_by(inputs)) is not self:
            return model.run(inputs, outputs, budget=budget)
        arrays, names = self._checked(inputs), self._output_names(outputs)
        runner, state = self._runner_for(names), self._new_run(budget or _NO_LIMIT)
        try:
            return dict(zip(names, runner.run_for_caller(arrays, state), strict=True))
        finally:
            if state.planned:
                planned_runs["planned"] += 1

    def plan(self, inputs: Mapping[str, np.ndarray]) -> Plan | None:
        """Plan for such inputs, ahead of their first run.

        A model whose sizes or branches depend on its data has no one plan, and is run instead.
        """
        if self.defaults and (model := self._overridden_by(inputs)) is not self:
            return model.plan(inputs)
        if not (region := self._runner.only_region):
            self.run(inputs)
            return None
        arrays = dict(
            zip((p.value for p in self._graph.inputs), self._checked(inputs), strict=True)
        )
        return region.plan([arrays[p.value] for p in region.graph.inputs], self._new_run(_NO_LIMIT))

    @property
    def rare_path(self) -> tuple[str, ...]:
        """The nodes that NumPy computes, for want of a kernel."""
        return tuple(rare_nodes(self._graph))

    def precompile(self) -> None:
        """Compile every kernel, as loading does unless this CPU lacks the target."""
        direct_call.prepare()
        regions = self._runner.regions
        nodes = (
            n for each in regions for n in each.graph.all_nodes() if n.output not in each.folded
        )
        precompile(nodes, self._target, self._pool or default_pool())

    def _load_layers(self, cache: EntrySource) -> tuple[Entry, ...]:
        entries = []
        for node in self._graph.all_nodes():
            if node.op == "Layer":
                with error_context(node.label):
                    layer = Layer(cache, self._target, **node.attributes)
                node.attributes = {"layer": layer}
                entries.append(layer.packed.entry)
        return tuple(entries)

    def _overridden_by(self, inputs: Mapping[str, np.ndarray]) -> "Model":
        """The model in which the defaults that `inputs` name are inputs. It makes no look-up."""

        def build() -> Model:
            if self._onnx_file is None:
                raise InvalidState(f"the input {names[0]!r} needs the model's ONNX file")
            cache = borrowing(self.entries)
            blueprint = Blueprint.from_onnx(self._onnx_file(), overridden=names)
            return Model(blueprint, cache=cache, pool=self._pool, target=self._target.name)

        names = tuple(spec.name for spec in self.defaults if spec.name in inputs)
        return self._overrides.get(self, names, build) if names else self

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        names = [port.name for port in self._graph.inputs]
        if not isinstance(inputs, Mapping):
            raise InvalidParameter(f"the inputs must be a dict of arrays, with the keys {names}")
        if inputs.keys() != set(names):
            raise InvalidParameter(f"the inputs are {list(inputs)}, and the model takes {names}")
        return [_checked_input(np.asarray(inputs[port.name]), port) for port in self._graph.inputs]

    def _output_names(self, asked: Sequence[str] | None) -> tuple[str, ...]:
        asked = [asked] if isinstance(asked, str) else asked or self._names
        if unknown := [name for name in asked if name not in self._names]:
            names = list(self._names)
            raise InvalidParameter(f"the model has no output {unknown[0]!r}: it has {names}")
        return tuple(dict.fromkeys(asked))

    def _runner_for(self, outputs: tuple[str, ...]) -> GraphRunner:
        def build() -> GraphRunner:
            ports = [self._graph.outputs[self._names.index(name)] for name in outputs]
            graph = Graph(self._graph.inputs, ports, self._graph.nodes)
            graph.prune()
            return GraphRunner(graph, self._target)

        is_whole = outputs == self._names
        return self._runner if is_whole else self._partial_runners.get(self, outputs, build)

    def _new_run(self, budget: Budget) -> RunState:
        if not self._target.runs_here:
            raise InvalidState(f"the model is packed for {self._target.name}, which this CPU lacks")
        return RunState(budget, self._pool or default_pool(), self._arenas)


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
