"""`Model` runs an architecture on its own weights, which a cache holds."""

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
from packwell.graph.lowering.recorder import PlanOptions
from packwell.graph.plan import ArenaPool, RegionPlan, RunState
from packwell.graph.serialization import SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models.checkpoint import Checkpoint
from packwell.models.precision import Precision, checked_precision
from packwell.models.shared_import import SharedImport
from packwell.models.terms import PackedTerms
from packwell.operators import Budget, ThreadPool, default_pool, find_target
from packwell.operators.budget import Meter
from packwell.operators.process import planned_runs
from packwell_kernels.runtime.program import address_of

_KEPT_OVERRIDES = 4  # for requests that name inputs with defaults
_NO_LIMIT = Budget()


class Model:
    """An ONNX model, from a path or from bytes. Any number of threads may run it at once.

    It makes one look-up in `cache` for each layer with weights and for each table, and is loaded
    whole or not at all. `adapter` is the folder of a LoRA adapter, all of whose modules the graph
    must have but for the `ignore_modules`. For a `target` that this CPU lacks, it only packs.
    `precision` narrows the weights of its matrix products and its tables. Without `fuse`, no nodes
    are fused. Without `limited`, the limits on loading are lifted.
    """

    def __init__(
        self,
        source: str | PathLike[str] | bytes | SerializedGraph | Checkpoint,
        *,
        cache: EntrySource | None = None,
        pool: ThreadPool | None = None,
        target: str | None = None,
        adapter: str | PathLike[str] | None = None,
        ignore_modules: Collection[str] = (),
        precision: Precision | None = None,
        fuse: bool = True,
        limited: bool = True,
    ) -> None:
        self._pool, self._arenas = pool, ArenaPool.shared()
        if isinstance(source, Checkpoint):
            self._load(source, cache)
            return
        row, lora = find_target(target), _read_adapter(adapter, ignore_modules)
        precision = checked_precision(precision)
        if not isinstance(source, SerializedGraph):
            source = import_onnx(source, fuse=fuse, limited=limited)
        self._load(
            SharedImport(source, row, pool or default_pool(), precision).checkpoint(adapter=lora),
            cache,
        )
        del source  # It holds the file's bytes.
        trim_heap()

    def run(
        self,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        *,
        budget: Budget | None = None,
        is_batch_invariant: bool = False,
    ) -> dict[str, np.ndarray]:
        """Compute the named outputs, or all. Tensors are in the model's own layout.

        With `is_batch_invariant`, a layer gives a single row the bits that it would among others.
        """
        state = self._new_run(budget or _NO_LIMIT, is_batch_invariant)
        if self.defaults and (model := self._overridden_by(inputs, state)) is not self:
            return model.run(inputs, outputs, budget=budget, is_batch_invariant=is_batch_invariant)
        arrays, names = self._checked(inputs), self._output_names(outputs)
        runner = self._architecture.runner_for(names, state)
        try:
            return dict(zip(names, runner.run_for_caller(arrays, state), strict=True))
        finally:
            if state.planned:
                planned_runs["planned"] += 1

    def plan(self, inputs: Mapping[str, np.ndarray]) -> RegionPlan | None:
        """Plan for such inputs, ahead of their first run.

        A model whose sizes or branches depend on its data has no one plan, and is run instead.
        """
        if self.defaults and (model := self._overridden_by(inputs, Meter(_NO_LIMIT))) is not self:
            return model.plan(inputs)
        if not (region := self._architecture.runner.only_region):
            self.run(inputs)
            return None
        values = [port.value for port in self._architecture.graph.inputs]
        arrays = dict(zip(values, self._checked(inputs), strict=True))
        given = [arrays[port.value] for port in region.graph.inputs]
        return region.plan(given, self._new_run(_NO_LIMIT))

    @property
    def rare_path(self) -> tuple[str, ...]:
        """The nodes that NumPy computes, for want of a kernel."""
        return self._architecture.rare_path

    @property
    def mixes_rows(self) -> bool:
        """Whether one row of a batch may change another's result, as dynamic quantization does."""
        return self._architecture.mixes_rows

    def precompile(self) -> None:
        """Compile every kernel, as loading does unless this CPU lacks the target."""
        self._architecture.precompile(self._pool or default_pool())
        if self._terms:
            self._architecture.precompile_for_adapters()

    def _load(self, checkpoint: Checkpoint, cache: EntrySource | None) -> None:
        """Look the weights up. The checkpoint is not kept, since its sources may hold a file."""
        self._architecture = checkpoint.architecture
        self.inputs, self.outputs = self._architecture.inputs, self._architecture.outputs
        self.defaults, self.absent_modules = checkpoint.defaults, checkpoint.absent_modules
        self.precision, self.narrowed = checkpoint.precision, checkpoint.narrowed
        if self.defaults:
            self._reimport, self._adapter = checkpoint.reimport, checkpoint.adapter
        with (WeightsCache() if cache is None else cache).transaction() as transaction:
            self.entries, self.tables = checkpoint.look_up(transaction)
            self._weights = checkpoint.weights(self.entries, self.tables)
        self._terms = None
        if terms := checkpoint.packed_terms:
            slots = self._architecture.adapter_slots
            self._terms = PackedTerms(terms, self.entries[-1].data, slots)
            if self._architecture.target.runs_here:
                self._architecture.precompile_for_adapters()

    @cached_property
    def _overrides(self) -> LruCache["Model"]:
        return LruCache(_KEPT_OVERRIDES)

    def _overridden_by(self, inputs: Mapping[str, np.ndarray], meter: Meter) -> "Model":
        """Return a model that takes as inputs those of the `defaults` that `inputs` name.

        It borrows this model's entries, and makes no look-up of its own.
        """
        names = tuple(spec.name for spec in self.defaults if spec.name in inputs)

        def build() -> Model:
            meter.charge_plan()
            if self._reimport is None:
                raise InvalidState(f"the input {names[0]!r} needs the model's ONNX file")
            target, pool = self._architecture.target, self._pool or default_pool()
            # The adapter's digests were computed for another graph.
            adapter = self._adapter and self._adapter._replace(digests={})
            shared = SharedImport(self._reimport(names), target, pool, self.precision)
            checkpoint = shared.checkpoint({}, adapter)
            return Model(checkpoint, cache=borrowing(self.entries + self.tables), pool=self._pool)

        return self._overrides.get(self, names, build) if names else self

    def _checked(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Check the inputs' names, types and shapes, and return them in the graph's order."""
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

    def _new_run(self, budget: Budget, is_batch_invariant: bool = False) -> RunState:
        if not (target := self._architecture.target).runs_here:
            raise InvalidState(f"the model is packed for {target.name}, which this CPU lacks")
        state = RunState(budget, self._pool or default_pool(), self._arenas, self._weights)
        if terms := self._terms:
            state.adapter_table = address_of(terms.table)
            state.options = PlanOptions(terms.most_rank, is_batch_invariant, terms.shifts_norms)
        elif is_batch_invariant:
            state.options = PlanOptions(is_batch_invariant=True)
        return state


def _read_adapter(
    folder: str | PathLike[str] | None, ignore_modules: Collection[str]
) -> AdapterSource | None:
    if folder is None:
        if ignore_modules:
            raise InvalidParameter("ignore_modules names modules of an adapter, and there is none")
        return None
    adapter = Adapter.read(folder, ignore_modules)
    return AdapterSource(lambda: adapter, {})


def _checked_input(array: np.ndarray, port: Port) -> np.ndarray:
    """Check an input against its port, and return it in C order and native byte order."""
    dtype, shape = port.value.dtype, port.shape
    if array.dtype != dtype and array.dtype.name != dtype.name:
        raise InvalidParameter(f"input {port.name!r} has dtype {array.dtype}, and must be {dtype}")
    if shape is not None and (
        len(shape) != array.ndim
        or any(wanted not in (-1, size) for wanted, size in zip(shape, array.shape, strict=True))
    ):
        hint = " (-1 is any size)" if -1 in shape else ""
        raise InvalidParameter(
            f"input {port.name!r} has shape {list(array.shape)}, and must be {list(shape)}{hint}"
        )
    return np.asarray(array, dtype, order="C")
