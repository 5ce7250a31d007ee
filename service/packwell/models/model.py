"""`Model`, which ties the stages together: an architecture, and its own weights in a cache."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from os import PathLike

import numpy as np

from packwell.cache import EntrySource, WeightsCache
from packwell.cache.mapping import trim_heap
from packwell.cache.sessions import borrowing
from packwell.errors import InvalidParameter, InvalidState
from packwell.formats.onnx.reader import import_onnx
from packwell.formats.peft.adapter import Adapter, AdapterSource
from packwell.graph.ir import Port
from packwell.graph.plan import ArenaPool, Plan, RunState
from packwell.graph.serialization import SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models.checkpoint import Checkpoint
from packwell.models.shared_import import SharedImport
from packwell.operators import Budget, ThreadPool, default_pool, find_target
from packwell.operators.budget import Meter
from packwell.operators.process import planned_runs

_KEPT_OVERRIDES = 4  # for requests that name inputs with defaults
_NO_LIMIT = Budget()


class Model:
    """An ONNX model, from a path or from bytes. Any number of threads may run it at once.

    It makes one look-up in `cache` for each layer with weights and for each table, and is loaded
    whole or not at all. `adapter` is the folder of a LoRA adapter, all of whose modules the graph
    must have but for the `ignore_modules`. For a `target` that this CPU lacks, it only packs.
    """

    def __init__(
        self,
        source: str | PathLike[str] | bytes | SerializedGraph | Checkpoint,
        *,
        cache: EntrySource | None = None,
        pool: ThreadPool | None = None,
        target: str | None = None,
        adapter: str | PathLike[str] | Adapter | None = None,
        ignore_modules: Collection[str] = (),
        fuse: bool = True,
        limited: bool = True,
    ) -> None:
        self._pool, self._arenas = pool, ArenaPool.shared()
        if adapter is None and ignore_modules:
            raise InvalidParameter("ignore_modules names modules of an adapter, and there is none")
        if adapter is not None and not isinstance(adapter, Adapter):
            adapter = Adapter.read(adapter, ignore_modules)
        if isinstance(source, Checkpoint):
            found = source
        elif isinstance(source, SerializedGraph):
            found = _checkpoint(source, target, pool, adapter)
        else:
            found = _checkpoint(
                import_onnx(source, fuse=fuse, limited=limited), target, pool, adapter
            )
        self._architecture = architecture = found.architecture
        self.inputs, self.outputs = architecture.inputs, architecture.outputs
        self.defaults, self.absent_modules = found.defaults, found.absent_modules
        self._origin = (found.onnx_file, found.adapter) if self.defaults else (None, None)
        with (WeightsCache() if cache is None else cache).transaction() as entries:
            self._weights, self.entries, self.tables = found.load(entries)
        del found  # and with it the file's bytes
        if not isinstance(source, SerializedGraph | Checkpoint):
            trim_heap()

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        *,
        budget: Budget | None = None,
    ) -> dict[str, np.ndarray]:
        """Compute the named outputs, or all. Tensors are in the model's own layout."""
        state = self._new_run(budget or _NO_LIMIT)
        if self.defaults and (model := self._overridden_by(inputs, state)) is not self:
            return model.run(inputs, outputs, budget=budget)
        arrays, names = self._checked(inputs), self._output_names(outputs)
        runner = self._architecture.runner_for(names, state)
        try:
            return dict(zip(names, runner.run_for_caller(arrays, state), strict=True))
        finally:
            if state.planned:
                planned_runs["planned"] += 1

    def plan(self, inputs: Mapping[str, np.ndarray]) -> Plan | None:
        """Plan for such inputs, ahead of their first run.

        A model whose sizes or branches depend on its data has no one plan, and is run instead.
        """
        if self.defaults and (model := self._overridden_by(inputs, Meter(_NO_LIMIT))) is not self:
            return model.plan(inputs)
        if not (region := self._architecture.runner.only_region):
            self.run(inputs)
            return None
        arrays = dict(
            zip(
                (p.value for p in self._architecture.graph.inputs),
                self._checked(inputs),
                strict=True,
            )
        )
        return region.plan([arrays[p.value] for p in region.graph.inputs], self._new_run(_NO_LIMIT))

    @property
    def rare_path(self) -> tuple[str, ...]:
        """The nodes that NumPy computes, for want of a kernel."""
        return self._architecture.rare_path

    def precompile(self) -> None:
        """Compile every kernel, as loading does unless this CPU lacks the target."""
        self._architecture.precompile(self._pool or default_pool())

    @cached_property
    def _overrides(self) -> LruCache["Model"]:
        return LruCache(_KEPT_OVERRIDES)

    def _overridden_by(self, inputs: Mapping[str, np.ndarray], meter: Meter) -> "Model":
        """The model in which the defaults that `inputs` name are inputs. It makes no look-up."""

        def build() -> Model:
            meter.charge_plan()
            onnx_file, adapter = self._origin
            if onnx_file is None:
                raise InvalidState(f"the input {names[0]!r} needs the model's ONNX file")
            cache, target = borrowing((*self.entries, *self.tables)), self._architecture.target.name
            blueprint = import_onnx(onnx_file(), overridden=names)
            parsed = adapter.read() if adapter else None
            return Model(blueprint, cache=cache, pool=self._pool, target=target, adapter=parsed)

        names = tuple(spec.name for spec in self.defaults if spec.name in inputs)
        return self._overrides.get(self, names, build) if names else self

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        names = [port.name for port in self._architecture.graph.inputs]
        if not isinstance(inputs, Mapping):
            raise InvalidParameter(f"the inputs must be a dict of arrays, with the keys {names}")
        if inputs.keys() != set(names):
            raise InvalidParameter(f"the inputs are {list(inputs)}, and the model takes {names}")
        return [
            _checked_input(np.asarray(inputs[port.name]), port)
            for port in self._architecture.graph.inputs
        ]

    def _output_names(self, asked: Sequence[str] | None) -> tuple[str, ...]:
        asked = [asked] if isinstance(asked, str) else asked or self._architecture.output_names
        if unknown := [name for name in asked if name not in self._architecture.output_names]:
            names = list(self._architecture.output_names)
            raise InvalidParameter(f"the model has no output {unknown[0]!r}: it has {names}")
        return tuple(dict.fromkeys(asked))

    def _new_run(self, budget: Budget) -> RunState:
        if not (target := self._architecture.target).runs_here:
            raise InvalidState(f"the model is packed for {target.name}, which this CPU lacks")
        return RunState(budget, self._pool or default_pool(), self._arenas, self._weights)


def _checkpoint(
    blueprint: SerializedGraph,
    target: str | None,
    pool: ThreadPool | None,
    adapter: Adapter | None,
) -> Checkpoint:
    row = find_target(target)
    given = AdapterSource(lambda: adapter, {}) if adapter else None
    return SharedImport(blueprint, row, pool or default_pool()).checkpoint(adapter=given)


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
