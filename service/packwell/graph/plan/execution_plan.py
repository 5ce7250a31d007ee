"""Defines a region's variant, for all shapes that its guards admit, and its plan for one shape."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple, cast

import numpy as np

from packwell.graph.lowering import overheads
from packwell.graph.lowering.actions import LoopAction, NativeAction, PythonAction
from packwell.graph.lowering.recorder import ADAPTER_TABLE
from packwell.graph.lowering.views import Buffer, View
from packwell.graph.plan.planner import LoweredRegion
from packwell.graph.plan.run_state import RunState
from packwell.operators.parameters import error_context
from packwell.operators.variants import Variant
from packwell_kernels.runtime.program import (
    ABSOLUTE,
    ARENA,
    Block,
    Location,
    Parameter,
    Program,
    Table,
    address_of,
    aligned_empty,
    loop_step,
)
from packwell_kernels.runtime.reshape import BoundStep, Frame, Reshaper, Template
from packwell_kernels.runtime.symbols import Trace, is_static

# A run's buffers are the arena, the inputs and the outputs. After them, kernels find its adapters,
# and calls find the plan's tables.
_TABLES = -1
_COST_RESULTS = 4  # A frame's results start with the parts of its `Cost` that depend on the shape.

_Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides, in bytes


class _Operand(NamedTuple):
    """Describes a tensor of a Python call. Its offset, shape and strides are a frame's results."""

    memory: int | np.ndarray | Parameter  # one of the run's buffers, a constant or a weight
    block: int | None  # its block of the arena, if it lies there
    dtype: np.dtype
    rank: int


class _Call(NamedTuple):
    """Describes a call of Python between two native programs."""

    label: str
    function: Callable[..., None]
    operands: Sequence[_Operand]


class RegionVariant(Variant):
    """Holds a region's lowered steps, bound to their locations. It keeps no symbol."""

    def __init__(self, trace: Trace, lowered: LoweredRegion) -> None:
        meter = lowered.meter
        self.index_checks = lowered.index_checks
        self.outputs = [(view.dtype, view.rank) for view in lowered.outputs]
        self.labels: list[str] = []  # the node that each step works for
        self.segments: list[_Call | None] = []  # None stands for the next program
        binder = _Binder(trace, lowered)
        # A frame computes these for its shape: the cost, the outputs' sizes and the calls' layouts.
        nbytes = meter.bytes + sum(view.buffer.nbytes for view in lowered.outputs)
        results = [nbytes, meter.multiply_adds, meter.largest_tensor, meter.turns]
        results += [size for view in lowered.outputs for size in view.shape]
        for in_python, actions in groupby(lowered.actions, lambda a: isinstance(a, PythonAction)):
            if not in_python:
                self._add_program(binder, cast(Iterator[NativeAction | LoopAction], actions))
                continue
            for label, tensors, function in cast(Iterator[PythonAction], actions):
                operands = [binder.operand(view, results) for view in tensors]
                self.segments.append(_Call(label, function, operands))
        super().__init__(Reshaper(binder.template, results))
        self.plans_per_run = meter.plans
        self.overhead = (
            overheads.STEP * len(self.labels)
            + overheads.CALL * len(self.segments)
            + overheads.PACKING * meter.plans
        )

    def _add_program(self, binder: "_Binder", actions: Iterator[NativeAction | LoopAction]) -> None:
        """Plan the steps of consecutive native actions, and add them as one program."""

        def bound(action: NativeAction) -> list[BoundStep]:
            locations = list(map(binder.location, action.tensors))
            with error_context(action.label):
                planned = [
                    step for step in action.steps() if not is_static(step.tasks) or step.tasks
                ]
            self.labels += [action.label] * len(planned)
            return [(step, locations) for step in planned]

        steps: list[BoundStep] = []
        for action in actions:
            if isinstance(action, NativeAction):
                steps += bound(action)
                continue
            self.labels.append(action.label)
            body = list(map(bound, action.actions))
            advances = [
                advance
                for action_steps, advance in zip(body, action.advances, strict=True)
                for _ in action_steps
            ]
            steps += [(loop_step(action.turns, advances), []), *chain.from_iterable(body)]
        if steps:
            binder.template.add_program(steps)
            self.segments.append(None)


class _Binder:
    """Decides where each buffer lies: in a slot of its own, a block of the arena, or a table.

    A block lives from the first action that uses it to the last, and may share memory with others.
    """

    def __init__(self, trace: Trace, lowered: LoweredRegion) -> None:
        ports = (*lowered.inputs, *lowered.outputs, ADAPTER_TABLE)
        self._slots = {view.buffer: slot for slot, view in enumerate(ports, ARENA + 1)}
        self._blocks: dict[Buffer, Block] = {}
        for time, action in enumerate(lowered.actions):
            for buffer in (view.buffer for view in action.tensors):
                if buffer.is_computed and buffer not in self._slots:
                    self._blocks.setdefault(buffer, Block(buffer.nbytes, time, time)).last = time
        self.template = Template(trace, list(self._blocks.values()))

    def location(self, view: View) -> Location:
        """Return where a native step finds the first element of a view."""
        buffer, offset = view.buffer, view.offset * view.dtype.itemsize
        if buffer in self._slots:
            return Location(self._slots[buffer], offset)
        if buffer.weight is not None:
            return Location(Parameter(buffer.weight), offset)
        if buffer.data is not None:
            self.template.arrays.append(buffer.data)
            return Location(ABSOLUTE, address_of(buffer.data) + offset)
        return Location(buffer.table or self._blocks[buffer], offset)

    def operand(self, view: View, results: list[int]) -> _Operand:
        """Describe a tensor of a call, and add its sizes to `results`."""
        memory: int | np.ndarray | Parameter
        base, offset = self.location(view)
        width = view.dtype.itemsize
        block = None
        if isinstance(base, Block):
            memory, block = ARENA, self.template.blocks[base]
        elif isinstance(base, Table):
            memory, offset = _TABLES, offset + self.template.table_offset(base)
        elif base == ABSOLUTE and view.buffer.data is not None:
            memory, offset = view.buffer.data, view.offset * width
        else:
            memory = base
        results += [offset, *view.shape, *(stride * width for stride in view.strides)]
        return _Operand(memory, block, view.dtype, view.rank)


class Cost(NamedTuple):
    """Holds what a run at one shape needs, which is known before any of that memory is taken."""

    nbytes: int
    multiply_adds: int
    largest_tensor: int
    turns: int
    plans: int  # that its nodes make while they run
    overhead: int  # in multiply-adds, as `overheads` prices it
    kept_bytes: int  # of tables and constants, which stay with the plan after the run

    @classmethod
    def of(cls, variant: RegionVariant, frame: Frame, threads: int) -> "Cost":
        nbytes, multiply_adds, largest, turns = frame.results[:_COST_RESULTS]
        kept = frame.table_bytes + variant.reshaper.constant_bytes
        nbytes += frame.arena_bytes + frame.table_bytes + threads * frame.scratch_bytes
        overhead = variant.overhead + overheads.BYTE * nbytes
        return cls(nbytes, multiply_adds, largest, turns, variant.plans_per_run, overhead, kept)


class RegionPlan:
    """Runs a region at one shape, on one model's weights, which it does not keep alive.

    It is immutable, so any number of threads may run it at once.
    """

    def __init__(self, variant: RegionVariant, frame: Frame, cost: Cost, state: RunState) -> None:
        self.labels = variant.labels
        self.arena_bytes = frame.arena_bytes
        self.cost = cost
        self.nbytes, self.multiply_adds, *_ = self.cost
        self._index_checks = variant.index_checks
        programs, self._tables = frame.programs(state.weights.addresses)
        sizes = iter(frame.results[_COST_RESULTS:])
        remaining_programs = iter(programs)
        self._outputs = [(tuple(islice(sizes, rank)), dtype) for dtype, rank in variant.outputs]

        def layout(operand: _Operand) -> _Layout:
            offset = next(sizes)
            if operand.block is not None:
                offset += frame.block_offsets.item(operand.block)
            return offset, tuple(islice(sizes, operand.rank)), tuple(islice(sizes, operand.rank))

        self.segments: list[Program | tuple[_Call, list[_Layout]]] = [
            (call, list(map(layout, call.operands))) if call else next(remaining_programs)
            for call in variant.segments
        ]

    def run(self, inputs: Sequence[np.ndarray], state: RunState) -> list[np.ndarray]:
        """Run on inputs in C order, with the shapes, types and weights that it was made for."""
        outputs = [aligned_empty(shape, dtype) for shape, dtype in self._outputs]
        if self._index_checks:
            outputs[-1].fill(0)  # the status, in which kernels report a bad index
        arena = state.arenas.acquire(self.arena_bytes)
        try:
            ports = (*inputs, *outputs)
            addresses = [arena.address, *map(address_of, ports), state.adapter_table]
            for segment in self.segments:
                if isinstance(segment, Program):
                    state.pool.run(segment, addresses, state.budget.stop_flag)
                    state.budget.check_cancelled()
                    if self._index_checks and outputs[-1].item(0):
                        self._raise_bad_index(outputs[-1])
                else:
                    _call(*segment, [arena.memory, *ports, self._tables], state.weights.arrays)
                    state.budget.check_cancelled()
        finally:
            state.arenas.release(arena)
        return outputs[:-1] if self._index_checks else outputs

    def _raise_bad_index(self, status: np.ndarray) -> None:
        number, index, size = status.tolist()
        label, check = self._index_checks[number - 1]
        with error_context(label):
            raise check.error(index, size)


def _call(
    call: _Call,
    layouts: Sequence[_Layout],
    buffers: Sequence[np.ndarray | None],
    weights: np.ndarray,
) -> None:
    """View a call's operands as arrays, and call its function on them."""
    arrays = []
    for operand, (offset, shape, strides) in zip(call.operands, layouts, strict=True):
        memory = buffers[operand.memory] if isinstance(operand.memory, int) else operand.memory
        if isinstance(memory, Parameter):
            memory = weights[memory.number]
        if 0 in shape:
            arrays.append(np.empty(shape, operand.dtype))
        else:
            arrays.append(np.ndarray(shape, operand.dtype, memory, offset, strides))
    with error_context(call.label):
        call.function(*arrays)
