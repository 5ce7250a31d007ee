"""A model's execution plan: its lowered steps, bound to locations in memory."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from packwell.graph.lowering.recorder import NativeAction, PythonAction
from packwell.graph.lowering.views import Buffer, View
from packwell.graph.plan.arenas import ArenaPool
from packwell.graph.plan.memory_planner import assign_offsets
from packwell.graph.plan.planner import Lowered
from packwell.operators import ThreadPool
from packwell.operators.parameters import error_context
from packwell_kernels.runtime.program import Location, Program, address_of, aligned_empty


class Plan:
    """An immutable plan, which any number of threads may run at once.

    Its buffers are the arena, the inputs, the outputs, and then the constants.
    """

    def __init__(self, lowered: Lowered, pool: ThreadPool) -> None:
        actions, inputs, self._outputs, meter = lowered
        self._pool = pool
        ports = [view.buffer for view in (*inputs, *self._outputs)]
        self._locations = {buffer: Location(slot) for slot, buffer in enumerate(ports, 1)}
        self._constants: list[np.ndarray] = []
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for time, action in enumerate(actions):
            for buffer in (view.buffer for view in action.tensors):
                if buffer.data is not None and buffer not in self._locations:
                    self._constants.append(buffer.data)
                    self._locations[buffer] = Location(len(ports) + len(self._constants))
                elif buffer not in self._locations:
                    lifetimes[buffer] = lifetimes.get(buffer, (time,))[0], time
        offsets, self.arena_bytes = assign_offsets(lifetimes)
        self._locations |= {buffer: Location(0, offset) for buffer, offset in offsets.items()}
        self._constant_addresses = [address_of(constant) for constant in self._constants]

        meter.charge(self.arena_bytes + sum(view.buffer.nbytes for view in self._outputs))
        self.labels: list[str] = []  # the node that each step works for
        self.segments: list[Program | PythonAction] = []
        for _, alike in groupby(actions, type):
            self._add_segments(list(alike))
        scratch = [each.scratch_bytes for each in self.segments if isinstance(each, Program)]
        meter.charge(max(scratch, default=0) * pool.threads)
        self.nbytes, self.multiply_adds = meter.bytes, meter.multiply_adds

    def run(self, inputs: Sequence[np.ndarray], arenas: ArenaPool) -> list[np.ndarray]:
        """Run on inputs in C order, of the shapes and types that the plan was made for."""
        outputs = [aligned_empty(view.shape, view.dtype) for view in self._outputs]
        arena = arenas.acquire(self.arena_bytes)
        try:
            ports = (*inputs, *outputs)
            addresses = [arena.address, *map(address_of, ports), *self._constant_addresses]
            for segment in self.segments:
                if isinstance(segment, Program):
                    self._pool.run(segment, addresses)
                else:
                    self._call(segment, [arena.memory, *ports, *self._constants])
        finally:
            arenas.release(arena)
        return outputs

    def _add_segments(self, actions: Sequence[NativeAction | PythonAction]) -> None:
        steps = []
        for action in actions:
            if isinstance(action, PythonAction):
                self.segments.append(action)
                continue
            places = [self._location(view) for view in action.tensors]
            with error_context(action.label):
                made = [(step, places) for step in action.steps() if step.tasks]
            steps += made
            self.labels += [action.label] * len(made)
        if steps:
            self.segments.append(Program(steps))

    def _location(self, view: View) -> Location:
        slot, offset = self._locations[view.buffer]
        return Location(slot, offset + view.offset * view.dtype.itemsize)

    def _call(self, call: PythonAction, slots: Sequence[np.ndarray]) -> None:
        arrays = []
        for view in call.tensors:
            slot, offset = self._locations[view.buffer]
            arrays.append(view.array(slots[slot].reshape(-1).view(np.uint8)[offset:]))
        with error_context(call.label):
            call.function(*arrays)
