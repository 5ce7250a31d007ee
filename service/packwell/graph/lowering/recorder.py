"""The builder that records a run's kernel steps, for the planner."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from packwell.graph.lowering.builder import FLOAT32, Builder, LazyTables
from packwell.graph.lowering.views import Shape, View
from packwell.operators.budget import Meter
from packwell_kernels import elementwise
from packwell_kernels.elementwise import MAX_TABLES, Formula
from packwell_kernels.runtime.program import Step, divide_up
from packwell_kernels.runtime.thread_pool import ThreadPool
from packwell_kernels.targets import Target


class NativeAction(NamedTuple):
    """Kernel steps on these tensors. They are planned only once the run is within its budget."""

    label: str
    tensors: Sequence[View]
    steps: Callable[[], Iterable[Step]]


class PythonAction(NamedTuple):
    """A function that runs between two native calls, and gets these tensors as arrays."""

    label: str
    tensors: Sequence[View]
    function: Callable[..., None]


class _Upsampling(NamedTuple):
    """A tensor that is `source` with each element repeated, and the action that makes it."""

    source: View
    repeats: Shape
    action: NativeAction | PythonAction


class Recorder(Builder):
    """Turns each primitive into actions, and charges for their work and their tables."""

    def __init__(self, meter: Meter, target: Target, pool: ThreadPool) -> None:
        super().__init__(meter)
        self.target, self.pool, self.threads = target, pool, pool.threads
        self.actions: list[NativeAction | PythonAction] = []
        self.label = ""  # of the node being lowered
        self._upsamplings: dict[View, _Upsampling] = {}
        self.destination: View | None = None  # where its output should lie, to need no copy later

    def native(self, tensors: Sequence[View], steps: Callable[[], Iterable[Step]]) -> None:
        self.actions.append(NativeAction(self.label, tensors, steps))

    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        self.actions.append(PythonAction(self.label, tensors, function))

    def finish(self, outputs: Sequence[View] = ()) -> list[NativeAction | PythonAction]:
        """Return the actions that are needed, and forget them: a cycle would delay an unload."""
        uses = Counter(view.buffer for action in self.actions for view in action.tensors)
        uses.update(view.buffer for view in outputs)
        unread = {id(e.action) for view, e in self._upsamplings.items() if uses[view.buffer] == 1}
        actions = [action for action in self.actions if id(action) not in unread]
        self.actions, self._upsamplings = [], {}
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
        given = [_number(operand) if isinstance(operand, View) else operand for operand in operands]
        given, result = self._broadcast_upsampled(given, result)
        self.native(
            [*(operand for operand in given if isinstance(operand, View)), result],
            lambda: [elementwise.map_step(self.target, formula, given, result, self.threads)],
        )

    def _broadcast_upsampled(
        self, operands: list[View | float], result: View
    ) -> tuple[list[View | float], View]:
        """Read an upsampled operand from its source instead, as a broadcast over split axes."""
        found = [self._upsamplings.get(o) if isinstance(o, View) else None for o in operands]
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

    def copy(self, source: View, result: View) -> None:
        if source != result:
            self.meter.charge(0, result.size)
            self.native(
                [source, result],
                lambda: [elementwise.copy_step(self.target, source, result, self.threads)],
            )

    def gather(
        self, source: View, positions: Mapping[int, np.ndarray], result: View, fill: np.ndarray
    ) -> None:
        axes = sorted(positions, key=lambda axis: result.shape[axis] > source.shape[axis])
        if len(axes) > MAX_TABLES:
            first, *rest = axes
            shape = (*source.shape[:first], result.shape[first], *source.shape[first + 1 :])
            between = self.new(shape, source.dtype, source.order)
            self.gather(source, LazyTables([first], positions.__getitem__), between, fill)
            self.gather(between, LazyTables(rest, positions.__getitem__), result, fill)
        elif not axes:
            self.copy(source, result)
        else:
            self.meter.charge(0, result.size)
            self.meter.charge_table(_table_entries(positions, result))
            arguments = (self.target, source, positions, result, fill, self.threads)
            self.native([source, result], lambda: [elementwise.gather_step(*arguments)])
            if not isinstance(positions, LazyTables) and (repeats := _repeats(source, positions)):
                self._upsamplings[result] = _Upsampling(source, repeats, self.actions[-1])

    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: float = 1
    ) -> None:
        self.meter.charge(0, source.size)
        # The reduced axes become one, the last.
        kept = [axis for axis in range(source.rank) if axis not in axes]
        moved = [*kept, *(axis for axis in source.order if axis in axes)]
        shape = tuple(source.shape[axis] for axis in kept)
        source = self.reshaped(
            source.transposed(moved), (*shape, prod(source.shape[n] for n in axes))
        )
        result = self.reshaped(result.transposed(moved), (*shape, 1))
        # Other types pass through f32 at any length, so that no length needs a kernel of its own.
        total = result if result.dtype == FLOAT32 else self.new(result.shape, FLOAT32, result.order)
        is_sum = function == "add"
        while True:
            chunks = divide_up(source.shape[-1], elementwise.chunk_length(source, len(shape)))
            if chunks == 1 and source.dtype == FLOAT32:
                break
            # A sum keeps what rounding lost from each chunk, in a second half.
            partial = self.new((*shape, chunks * (1 + is_sum)), FLOAT32, source.order)
            first_half = partial.sliced(len(shape), 0, chunks)
            self._reduce_chunks(
                function, source, first_half, 1, is_sum * chunks * partial.strides[-1]
            )
            source = partial
        self._reduce_chunks(function, source, total, divisor)
        if total is not result:
            self.map([["cast", 0]], [total], result)

    def _reduce_chunks(
        self, function: str, source: View, result: View, divisor: float, remainders: int = 0
    ) -> None:
        arguments = (self.target, function, source, source.rank - 1, result, divisor, self.threads)
        self.native([source, result], lambda: [elementwise.reduce_step(*arguments, remainders)])


def _table_entries(positions: Mapping[int, np.ndarray], result: View) -> int:
    """The gather kernel has tables for the given axes, and for one more of the others."""
    others = (size for axis, size in enumerate(result.shape) if axis not in positions)
    return sum(result.shape[axis] for axis in positions) + max(others, default=0)


def _repeats(source: View, positions: Mapping[int, np.ndarray]) -> Shape | None:
    """How often the positions repeat each element along each axis, if that is all that they do."""
    repeats = [1] * source.rank
    for axis, table in positions.items():
        repeats[axis] = len(table) // max(source.shape[axis], 1)
        if not np.array_equal(table, np.arange(source.shape[axis]).repeat(repeats[axis])):
            return None
    return tuple(repeats) if source.size and all(repeats) else None


def _number(operand: View) -> View | float:
    """Turn a constant of one element into a number, which the kernel keeps in a register."""
    data = operand.buffer.data
    if data is None or data.nbytes != operand.dtype.itemsize:
        return operand
    number: float = data.view(operand.dtype).item()
    return number
