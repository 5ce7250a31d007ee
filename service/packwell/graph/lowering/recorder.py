"""Defines `Recorder`, the builder that lists a run's kernel steps for the planner."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from packwell.graph.ir import FLOAT32, INT64
from packwell.graph.lowering.actions import (
    Access,
    Action,
    NativeAction,
    PythonAction,
    conditional_inputs,
    remove_dead_actions,
)
from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.views import Buffer, Shape, View, with_size
from packwell.operators.budget import Meter
from packwell_kernels import elementwise
from packwell_kernels.elementwise import (
    MAX_TABLES,
    STATUS_WORDS,
    Formula,
    IndexedAxis,
    Positions,
    reduce_step,
)
from packwell_kernels.runtime.program import Step, divide_up
from packwell_kernels.runtime.symbols import (
    both,
    either,
    hint,
    holds,
    is_static,
    maximum,
    select,
)
from packwell_kernels.runtime.thread_pool import ThreadPool
from packwell_kernels.targets import Target

ADAPTER_TABLE = View.dense([1], INT64)
"""Stands for the table of a run's adapters, which each run brings like an input."""


class PlanOptions(NamedTuple):
    """What a plan depends on, besides its graph and its inputs."""

    most_rank: int = 0
    """The highest rank that the run's adapters may have, or 0 for a run without adapters."""
    is_batch_invariant: bool = False
    """Whether a row must get the same bits whichever others share its run."""
    shifts_norms: bool = False
    """Whether an adapter of the run may have trained the bias of a normalization."""


PLAIN = PlanOptions()


class _Upsampling(NamedTuple):
    """Notes that `result` is `source` with each element repeated along each axis."""

    source: View
    repeats: Shape
    result: View


class Recorder(Builder):
    """Turns each primitive into actions, and charges for their work. It computes nothing."""

    def __init__(
        self, meter: Meter, target: Target, pool: ThreadPool, options: PlanOptions = PLAIN
    ) -> None:
        super().__init__(meter)
        self.options = options
        self.target = target
        self.pool = pool
        self.threads = pool.threads
        self.actions: list[Action] = []
        self.label = ""
        """The label of the node that is being lowered."""
        self.destination: View | None = None
        """Where that node's output should lie, so that a later Concat need not copy it."""
        self.mask_summaries: dict[Hashable, tuple[View, ...]] = {}
        """What was computed of each attention mask. The layers of a model often share one."""
        self.status = View.dense([STATUS_WORDS], INT64)
        """Where kernels report a bad index: the number of its check, the index and the size."""
        self.index_checks: list[tuple[str, IndexCheck]] = []  # with their nodes' labels
        self._upsamplings: dict[Buffer, _Upsampling] = {}
        self._reshape_sources: dict[Buffer, View] = {}  # of the copies that `reshaped` made

    def add_steps(
        self,
        tensors: Sequence[View],
        steps: Callable[[], Iterable[Step]],
        access: Access | None = None,
    ) -> None:
        """Record kernel steps on these tensors, for the node that is being lowered."""
        self.actions.append(NativeAction(self.label, tensors, steps, access))

    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        self.actions.append(PythonAction(self.label, tensors, function))

    def finish(self, outputs: Sequence[View] = ()) -> list[Action]:
        """Return the actions that are needed, and forget them: a cycle would delay an unload."""
        actions, self.actions = remove_dead_actions(self.actions, outputs), []
        return actions

    def new_output(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        destination = self.destination
        if destination and destination.shape == tuple(shape) and destination.dtype == dtype:
            return destination
        return self.new(shape, dtype, order)

    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        self.meter.charge(0, result.size * len(formula))
        inputs, result = self._broadcast_upsampled(list(map(as_number, operands)), result)
        tensors = [operand for operand in inputs if isinstance(operand, View)]
        conditional, flags = conditional_inputs(formula, inputs)
        self.add_steps(
            [*tensors, result],
            lambda: [elementwise.map_step(self.target, formula, inputs, result, self.threads)],
            Access([result], aligned=tensors, conditional=conditional, flags=flags),
        )

    def _broadcast_upsampled(
        self, operands: list[View | float], result: View
    ) -> tuple[list[View | float], View]:
        """Read an upsampled operand from its source instead, as a broadcast over split axes."""
        upsamplings = [self._upsampling_of(x) if isinstance(x, View) else None for x in operands]
        repeats = next((upsampling.repeats for upsampling in upsamplings if upsampling), ())
        if not repeats or repeats[result.order[-1]] > 1:
            return operands, result
        shape = [
            n
            for size, times in zip(result.shape, repeats, strict=True)
            for n in (size // times, times)
        ]

        def split(operand: View, upsampled: _Upsampling | None = None) -> View:
            if upsampled and upsampled.repeats == repeats:
                operand = upsampled.source
                spaced = operand.reshaped(tuple(n for size in operand.shape for n in (size, 1)))
            else:
                spaced = operand.reshaped(tuple(shape))
            assert spaced  # splitting an axis never needs a copy
            return spaced.broadcast(tuple(shape))

        pairs = zip(operands, upsamplings, strict=True)
        return [
            split(x, upsampling) if isinstance(x, View) else x for x, upsampling in pairs
        ], split(result)

    def _upsampling_of(self, view: View) -> _Upsampling | None:
        upsampling = self._upsamplings.get(view.buffer)
        return upsampling if upsampling and upsampling.result == view else None

    def copy(self, source: View, result: View) -> None:
        if source != result:
            self.meter.charge(0, result.size)
            self.add_steps(
                [source, result],
                lambda: [elementwise.copy_step(self.target, source, result, self.threads)],
                Access([result], [source]),
            )

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        result = super().reshaped(source, shape)
        if result.buffer is not source.buffer:
            self._reshape_sources[result.buffer] = source
        return result

    def undo_reshape_copy(self, x: View) -> View:
        """Return `x` as a view of the tensor that a Reshape copied, if the copy changed no shape.

        That holds if `x` only transposes the whole copy. Otherwise return `x` itself.
        """
        source = self._reshape_sources.get(x.buffer)
        if source is None or x.rank != source.rank:
            return x
        order = x.order
        ordered = x.transposed(order)
        same_sizes = (a == b for a, b in zip(ordered.shape, source.shape, strict=True))
        if not (holds(functools.reduce(both, (x.offset == 0, *same_sizes))) and ordered.is_dense()):
            return x
        return source.transposed([order.index(axis) for axis in range(x.rank)])

    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        # Axes that shrink go first, which keeps an intermediate tensor small.
        axes = sorted(positions, key=lambda n: hint(result.shape[n]) > hint(source.shape[n]))
        if len(axes) > MAX_TABLES:
            first, *rest = axes
            shape = with_size(source.shape, first, result.shape[first])
            between = self.new(shape, source.dtype, source.order)
            self.gather(source, {first: positions[first]}, between, fill)
            self.gather(between, {axis: positions[axis] for axis in rest}, result, fill)
        elif not axes:
            self.copy(source, result)
        else:
            self.meter.charge(0, result.size)
            arguments = (self.target, source, positions, result, fill, self.threads)
            self.add_steps(
                [source, result], lambda: [elementwise.gather_step(*arguments)], Access([result])
            )

    def take(self, source: View, indices: View, result: View, check: IndexCheck) -> None:
        self._index(source, indices, result, check, puts=False)

    def put(
        self, result: View, indices: View, values: View, check: IndexCheck, reduction: str = "none"
    ) -> None:
        assert reduction == "none"
        self._index(result, indices, values, check, puts=True)

    def indexed_axis(self, label: str, x: View, check: IndexCheck) -> IndexedAxis:
        """Describe an axis to a kernel that checks indices, and keep the wording of its error."""
        self.index_checks.append((label, check))
        size, stride = x.shape[check.axis], x.strides[check.axis]
        return IndexedAxis(size, stride, check.lowest(size), len(self.index_checks))

    def _index(self, x: View, indices: View, values: View, check: IndexCheck, puts: bool) -> None:
        """Record a step that takes `values` from `x` at `indices`, or that puts them there."""
        self.meter.charge(0, 4 * values.size)
        axis = self.indexed_axis(self.label, x, check)
        tensors = [x.sliced(check.axis, 0, 1).broadcast(values.shape), indices, values]
        self.add_steps(
            [*tensors, self.status],
            lambda: [elementwise.indexing_step(self.target, tensors, axis, puts, self.threads)],
        )

    def matmul(self, left: View, right: View, result: View) -> None:
        self.meter.charge(0, result.size * maximum(left.shape[-1], 1))
        tensors = [left, right, result]
        self.add_steps(
            tensors,
            lambda: [elementwise.matmul_step(self.target, left, right, result, self.threads)],
        )

    def mark_upsampled(self, source: View, repeats: Shape, result: View) -> None:
        """Note that `result` only repeats each element, so that a map can do without it."""
        self._upsamplings[result.buffer] = _Upsampling(source, repeats, result)

    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: int = 1
    ) -> None:
        self.meter.charge(0, source.size)
        # The reduced axes become one, the last.
        kept = [axis for axis in range(source.rank) if axis not in axes]
        moved = [*kept, *(axis for axis in source.order if axis in axes)]
        shape = tuple(source.shape[axis] for axis in kept)
        last = len(kept)
        length = prod(source.shape[n] for n in axes)
        source = self.reshaped(source.transposed(moved), (*shape, length))
        result = self.reshaped(result.transposed(moved), (*shape, 1))
        total = result if result.dtype == FLOAT32 else self.new(result.shape, FLOAT32, result.order)

        def add_pass(condition: int, x: View, y: View, chunk: int, *more: int) -> None:
            if is_static(condition) and not condition:
                return
            arguments = self.target, function, x, last, y, chunk, self.threads
            self.add_steps([x, y], lambda: [reduce_step(*arguments, *more).only_if(condition)])

        # A long axis takes two passes: over each chunk, and then over the chunks' results. So do
        # types other than f32 at any length, so that no length needs a kernel of its own.
        chunk = elementwise.chunk_length(source, last)
        two_passes = either(source.dtype != FLOAT32, length > chunk)
        add_pass(1 - two_passes, source, total, chunk, divisor)
        chunks = divide_up(length, chunk)
        # A sum keeps what rounding lost from each chunk, in a second half.
        is_sum = function == "add"
        partials = self.new((*shape, 2 * chunks if is_sum else chunks), FLOAT32, source.order)
        partials.buffer.nbytes = select(two_passes, partials.buffer.nbytes, 0)
        remainders_offset = chunks * partials.strides[-1] if is_sum else 0
        add_pass(two_passes, source, partials.sliced(last, 0, chunks), chunk, 1, remainders_offset)
        add_pass(two_passes, partials, total, partials.shape[-1], divisor)
        if total is not result:
            self.map([["cast", 0]], [total], result)


def as_number(operand: View | float) -> View | float:
    """Turn a constant of one element into a number, which the kernel keeps in a register."""
    if isinstance(operand, View) and operand.buffer.is_number:
        number: float = np.asarray(operand.buffer.data).view(operand.dtype).item()
        return number
    return operand
