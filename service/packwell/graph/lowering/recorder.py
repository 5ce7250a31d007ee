"""The builder that records a run's kernel steps, for the planner."""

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
    without_unread,
)
from packwell.graph.lowering.builder import Builder, IndexCheck
from packwell.graph.lowering.views import Buffer, Shape, View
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


class _Upsampling(NamedTuple):
    """A `result` that is `source` with each element repeated."""

    source: View
    repeats: Shape
    result: View


class Recorder(Builder):
    """Turns each primitive into actions, and charges for their work."""

    def __init__(self, meter: Meter, target: Target, pool: ThreadPool) -> None:
        super().__init__(meter)
        self.target, self.pool, self.threads = target, pool, pool.threads
        self.actions: list[Action] = []
        self.label = ""  # of the node being lowered
        self._upsamplings: dict[Buffer, _Upsampling] = {}
        self.destination: View | None = None  # where its output should lie, to need no copy later
        self._copies: dict[Buffer, View] = {}
        self.surveys: dict[Hashable, tuple[View, ...]] = {}  # of masks, which layers often share
        self.status = View.dense([STATUS_WORDS], INT64)  # where kernels report a bad index
        self.checks: list[tuple[str, IndexCheck]] = []  # with their nodes' labels

    def native(
        self,
        tensors: Sequence[View],
        steps: Callable[[], Iterable[Step]],
        access: Access | None = None,
    ) -> None:
        self.actions.append(NativeAction(self.label, tensors, steps, access))

    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        self.actions.append(PythonAction(self.label, tensors, function))

    def finish(self, outputs: Sequence[View] = ()) -> list[Action]:
        """Return the actions that are needed, and forget them: a cycle would delay an unload."""
        actions, self.actions = without_unread(self.actions, outputs), []
        return actions

    def result(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        if self.destination and (self.destination.shape, self.destination.dtype) == (
            tuple(shape),
            dtype,
        ):
            return self.destination
        return self.new(shape, dtype, order)

    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        self.meter.charge(0, result.size * len(formula))
        given = list(map(as_number, operands))
        given, result = self._broadcast_upsampled(given, result)
        tensors = [operand for operand in given if isinstance(operand, View)]
        self.native(
            [*tensors, result],
            lambda: [elementwise.map_step(self.target, formula, given, result, self.threads)],
            Access([result], tensors, None, None, *conditional_inputs(formula, given)),
        )

    def _broadcast_upsampled(
        self, operands: list[View | float], result: View
    ) -> tuple[list[View | float], View]:
        """Read an upsampled operand from its source instead, as a broadcast over split axes."""
        found = [self._upsampling_of(o) if isinstance(o, View) else None for o in operands]
        repeats = next((each.repeats for each in found if each), ())
        if not repeats or repeats[result.order[-1]] > 1:
            return operands, result
        shape = [n for size, k in zip(result.shape, repeats, strict=True) for n in (size // k, k)]

        def split(operand: View, upsampled: _Upsampling | None = None) -> View:
            if upsampled and upsampled.repeats == repeats:
                operand = upsampled.source
                spaced = operand.reshaped(tuple(n for size in operand.shape for n in (size, 1)))
            else:
                spaced = operand.reshaped(tuple(shape))
            assert spaced  # splitting an axis never needs a copy
            return spaced.broadcast(tuple(shape))

        pairs = zip(operands, found, strict=True)
        return [split(o, each) if isinstance(o, View) else o for o, each in pairs], split(result)

    def _upsampling_of(self, view: View) -> _Upsampling | None:
        found = self._upsamplings.get(view.buffer)
        return found if found and found.result == view else None

    def copy(self, source: View, result: View) -> None:
        if source != result:
            self.meter.charge(0, result.size)
            self.native(
                [source, result],
                lambda: [elementwise.copy_step(self.target, source, result, self.threads)],
                Access([result], [source]),
            )

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        result = super().reshaped(source, shape)
        if result.buffer is not source.buffer:
            self._copies[result.buffer] = source
        return result

    def before_reshaping(self, x: View) -> View:
        """If `x` only transposes the copy that a Reshape made, give the same of the original."""
        if x.buffer not in self._copies or x.rank != (source := self._copies[x.buffer]).rank:
            return x
        ordered = x.transposed(order := x.order)
        facts = (x.offset == 0, *(a == b for a, b in zip(ordered.shape, source.shape, strict=True)))
        if not (holds(functools.reduce(both, facts)) and ordered.is_dense()):
            return x
        return source.transposed([order.index(axis) for axis in range(x.rank)])

    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        axes = sorted(positions, key=lambda n: hint(result.shape[n]) > hint(source.shape[n]))
        if len(axes) > MAX_TABLES:
            first, *rest = axes
            shape = (*source.shape[:first], result.shape[first], *source.shape[first + 1 :])
            between = self.new(shape, source.dtype, source.order)
            self.gather(source, {first: positions[first]}, between, fill)
            self.gather(between, {axis: positions[axis] for axis in rest}, result, fill)
        elif not axes:
            self.copy(source, result)
        else:
            self.meter.charge(0, result.size)
            arguments = (self.target, source, positions, result, fill, self.threads)
            self.native(
                [source, result], lambda: [elementwise.gather_step(*arguments)], Access([result])
            )

    def take(self, source: View, indices: View, result: View, along: IndexCheck) -> None:
        self._index(source, indices, result, along, puts=False)

    def put(
        self, result: View, indices: View, values: View, along: IndexCheck, reduction: str = "none"
    ) -> None:
        assert reduction == "none"
        self._index(result, indices, values, along, puts=True)

    def indexed_axis(self, label: str, x: View, along: IndexCheck) -> IndexedAxis:
        """Describe an axis to a kernel that checks indices, and note how to word its report."""
        self.checks.append((label, along))
        size, stride = x.shape[along.axis], x.strides[along.axis]
        return IndexedAxis(size, stride, -size * along.from_end, len(self.checks))

    def _index(self, x: View, indices: View, values: View, along: IndexCheck, puts: bool) -> None:
        self.meter.charge(0, 4 * values.size)
        axis = self.indexed_axis(self.label, x, along)
        tensors = [x.sliced(along.axis, 0, 1).broadcast(values.shape), indices, values]
        self.native(
            [*tensors, self.status],
            lambda: [elementwise.indexing_step(self.target, tensors, axis, puts, self.threads)],
        )

    def matmul(self, left: View, right: View, result: View) -> None:
        self.meter.charge(0, result.size * maximum(left.shape[-1], 1))
        tensors = [left, right, result]
        self.native(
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
        shape, last = tuple(source.shape[axis] for axis in kept), len(kept)
        length = prod(source.shape[n] for n in axes)
        source = self.reshaped(source.transposed(moved), (*shape, length))
        result = self.reshaped(result.transposed(moved), (*shape, 1))
        total = result if result.dtype == FLOAT32 else self.new(result.shape, FLOAT32, result.order)

        def add_step(when: int, given: View, made: View, chunk: int, *more: int) -> None:
            arguments = self.target, function, given, last, made, chunk, self.threads
            if not is_static(when) or when:
                self.native([given, made], lambda: [reduce_step(*arguments, *more).only_if(when)])

        # Other types pass through f32 at any length, so that no length needs a kernel of its own.
        chunk = elementwise.chunk_length(source, last)
        twice = either(source.dtype != FLOAT32, length > chunk)
        add_step(1 - twice, source, total, chunk, divisor)
        # A sum keeps what rounding lost from each chunk, in a second half.
        chunks, is_sum = divide_up(length, chunk), function == "add"
        partial = self.new((*shape, chunks * (1 + is_sum)), FLOAT32, source.order)
        partial.buffer.nbytes = select(twice, partial.buffer.nbytes, 0)
        remainders = is_sum * chunks * partial.strides[-1]
        add_step(twice, source, partial.sliced(last, 0, chunks), chunk, 1, remainders)
        add_step(twice, partial, total, partial.shape[-1], divisor)
        if total is not result:
            self.map([["cast", 0]], [total], result)


def as_number(operand: View | float) -> View | float:
    """Turn a constant of one element into a number, which the kernel keeps in a register."""
    if isinstance(operand, View) and operand.buffer.is_number:
        number: float = np.asarray(operand.buffer.data).view(operand.dtype).item()
        return number
    return operand
