"""Defines `Region`: nodes whose sizes all follow from its inputs' shapes and a few values."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import TooLarge
from packwell.graph.ir import Graph, Port
from packwell.graph.lowering import overheads
from packwell.graph.lowering.recorder import PLAIN, PlanOptions, Recorder
from packwell.graph.lowering.views import MAX_SHAPE_ELEMENTS, View
from packwell.graph.operations.properties import values_needed_to_plan
from packwell.graph.plan.execution_plan import Cost, RegionPlan, RegionVariant
from packwell.graph.plan.planner import LoweredRegion, lower_graph
from packwell.graph.plan.run_state import RunState
from packwell.operators import Budget, ThreadPool
from packwell.operators.budget import Meter
from packwell.operators.variants import VariantCache
from packwell_kernels.runtime.reshape import Frame
from packwell_kernels.runtime.symbols import Trace
from packwell_kernels.targets import Target

_LOAD_CHECK_BUDGET = Budget(1 << 28, 1 << 36)
_NEVER_SYMBOLS = ("float16", "uint64")  # A register cannot hold them as they are.
_EMPTY_PLAN_SIZE = 100  # in the units of `Budget.replanning`
_FEW_KEPT_BYTES = 4096  # about what a plan's own objects take
_FEW_ELEMENTS = 160  # in the inputs of a text of about 40 tokens
_KEPT_SHAPES = 15  # beside the last. A plan of twelve blocks takes over half a megabyte.


class _Sized(NamedTuple):
    """What a region keeps of a run, for the next one with these inputs, or these weights too."""

    variant: RegionVariant
    frame: Frame
    weights_key: bytes
    plan: RegionPlan


class Region:
    """Plans its nodes once for symbolic sizes, and sizes that variant natively for each shape."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self._target = target
        self.folded = values_needed_to_plan(graph)
        """The values that the plan computes itself, so that they need no kernel."""
        # A plan depends on the values of these inputs, and only on the shapes of the others.
        self._by_value = [port.value in self.folded for port in graph.inputs]
        self._variants: VariantCache[RegionVariant] = VariantCache()
        self._recent: dict[Hashable, _Sized] = {}

    def run(self, arrays: Sequence[np.ndarray], state: RunState) -> list[np.ndarray]:
        """Plan for these inputs unless a recent run's plan fits them, and run."""
        return self.plan(arrays, state).run(arrays, state)

    def plan(self, arrays: Sequence[np.ndarray], state: RunState) -> RegionPlan:
        """Return the plan for these inputs, and charge the run for it."""
        key: list[Hashable] = [state.pool, state.options]
        for port, array, by_value in zip(self.graph.inputs, arrays, self._by_value, strict=True):
            if by_value and array.size > MAX_SHAPE_ELEMENTS:
                rule = f"shapes depend on its values, so the limit is {MAX_SHAPE_ELEMENTS}"
                raise TooLarge(f"{port.name} has {array.size} elements: {rule}")
            key += array.shape, by_value and array.tobytes()
        if last := self._recent.get(shapes := tuple(key)):
            variant, frame, cost = last.variant, last.frame, last.plan.cost
            self._charge(cost, state)
            if last.weights_key == state.weights.key:
                return last.plan
        else:
            variant, frame, cost = self._reshape(arrays, state)
        plan = RegionPlan(variant, frame, cost, state)
        # A reshape is a large part of a short text's run, and such texts have few lengths.
        is_short = state.options.is_batch_invariant and sum(x.size for x in arrays) <= _FEW_ELEMENTS
        kept = list(self._recent.items())[-_KEPT_SHAPES:] if is_short else ()
        self._recent = {**dict(kept), shapes: _Sized(variant, frame, state.weights.key, plan)}
        return plan

    def check_fixed_shapes(self, pool: ThreadPool) -> None:
        """Raise if the region takes only one set of shapes, and could not run on them."""
        shapes = [port.shape for port in self.graph.inputs]
        if not any(self._by_value) and all(s is not None and -1 not in s for s in shapes):
            views = [View.dense(p.shape or (), p.value.dtype) for p in self.graph.inputs]
            with suppress(TooLarge):  # That is for a run's own budget to say.
                self._lower(views, _LOAD_CHECK_BUDGET, pool, PLAIN)

    def _reshape(
        self, arrays: Sequence[np.ndarray], state: RunState
    ) -> tuple[RegionVariant, Frame, Cost]:
        """Size a variant for new inputs, and plan one first if none fits."""
        key: list[Hashable] = [state.pool, state.options]
        numbers: list[Any] = []
        inputs = list(zip(self.graph.inputs, arrays, self._by_value, strict=True))
        for _, array, by_value in inputs:
            if not by_value:
                key.append(array.ndim)
                numbers += array.shape
            elif array.dtype.name in _NEVER_SYMBOLS:
                key.append((array.shape, array.tobytes()))
            else:
                key.append(array.shape)
                numbers += array.ravel().astype(float if array.dtype.kind == "f" else int).tolist()

        def make_variant(trace: Trace) -> RegionVariant:
            state.planned = True
            symbols = iter(trace.inputs)
            views = [
                _input_view(port, array, by_value, symbols) for port, array, by_value in inputs
            ]
            lowered = self._lower(views, state.budget, state.pool, state.options)
            variant = RegionVariant(trace, lowered)
            state.charge_replanning(self, self._size_of_plan(trace, variant))
            return variant

        variant, frame = self._variants.reshape(tuple(key), numbers, make_variant, state)
        cost = Cost.of(variant, frame, state.pool.threads)
        self._charge(cost, state)
        words = variant.reshaper.size + frame.table_bytes
        state.overhead += overheads.RESHAPE + overheads.RESHAPED_WORD * words
        return variant, frame, cost

    def _size_of_plan(self, trace: Trace, variant: RegionVariant) -> int:
        """Count what planning handled, in units that each take 10 to 20 microseconds."""
        tensors = sum(len(node.inputs) + len(node.outputs) for node in self.graph.all_nodes())
        steps = len(variant.labels) + len(variant.segments)
        return _EMPTY_PLAN_SIZE + 2 * tensors + len(trace.symbols) + 10 * steps

    def _charge(self, cost: Cost, state: RunState) -> None:
        """Charge a run for one use of a plan, and raise if that passes its budget."""
        state.budget.check(cost.largest_tensor)
        state.charge(cost.nbytes, cost.multiply_adds)
        state.overhead += cost.overhead
        if cost.turns:
            state.charge_turns(cost.turns)
        if cost.plans:
            state.charge_plan(cost.plans)
        if cost.kept_bytes > _FEW_KEPT_BYTES:
            state.charge_kept(self, cost.kept_bytes)

    def _lower(
        self, inputs: Sequence[View], budget: Budget, pool: ThreadPool, options: PlanOptions
    ) -> LoweredRegion:
        def new_recorder() -> Recorder:
            return Recorder(Meter(budget), self._target, pool, options)

        return lower_graph(self.graph, inputs, self.folded, new_recorder)


def _input_view(port: Port, array: np.ndarray, by_value: bool, symbols: Iterator[Any]) -> View:
    """Make an input's view, with the next `symbols` as its values if `by_value`, or its sizes."""
    if not by_value:
        declared = port.shape or [-1] * array.ndim
        shape = [
            symbol if size < 0 else size for size, symbol in zip(declared, symbols, strict=False)
        ]
        return View.dense(shape, array.dtype)
    if array.dtype.name in _NEVER_SYMBOLS:
        return View.of(array.copy())
    view = View.dense(array.shape, array.dtype)
    view.buffer.symbols = np.array([next(symbols) for _ in range(array.size)], object)
    return view
