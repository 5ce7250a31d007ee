"""A plan: steps bound to places in memory. It is immutable, so any threads may run it at once."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from packwell.graph.lowering.recorder import Call, Native
from packwell.graph.lowering.views import Buffer, View
from packwell.graph.plan.arenas import Arenas, lay_out
from packwell.graph.plan.planner import Lowered
from packwell.operators import Budget, ThreadPool
from packwell.operators.parameters import naming
from packwell_kernels.runtime.program import Place, Program, address_of, aligned_empty


class Plan:
    """Its slots are the arena, the inputs, the outputs, and then the constants."""

    def __init__(self, lowered: Lowered, pool: ThreadPool, budget: Budget) -> None:
        actions, inputs, self._outputs, self.multiply_adds = lowered
        self._pool = pool
        ports = [view.buffer for view in (*inputs, *self._outputs)]
        self._places = {buffer: Place(slot) for slot, buffer in enumerate(ports, 1)}
        self._constants: list[np.ndarray] = []
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for time, action in enumerate(actions):
            for buffer in (view.buffer for view in action.tensors):
                if buffer.data is not None and buffer not in self._places:
                    self._constants.append(buffer.data)
                    self._places[buffer] = Place(len(ports) + len(self._constants))
                elif buffer not in self._places:
                    lifetimes[buffer] = lifetimes.get(buffer, (time,))[0], time
        offsets, self.arena_bytes = lay_out(lifetimes)
        self._places |= {buffer: Place(0, offset) for buffer, offset in offsets.items()}
        self._constant_addresses = [address_of(constant) for constant in self._constants]

        self.nbytes = self.arena_bytes + sum(view.buffer.nbytes for view in self._outputs)
        budget.check(self.nbytes, self.multiply_adds)
        self.labels: list[str] = []  # the node that each step works for
        self.segments: list[Program | Call] = []
        for _, alike in groupby(actions, type):
            self._add_segments(list(alike))
        scratch = [each.scratch_bytes for each in self.segments if isinstance(each, Program)]
        self.nbytes += max(scratch, default=0) * pool.threads

    def run(self, inputs: Sequence[np.ndarray], arenas: Arenas) -> list[np.ndarray]:
        """The inputs must be in C order, with the shapes and types that the plan was made for."""
        outputs = [aligned_empty(view.shape, view.dtype) for view in self._outputs]
        arena = arenas.borrow(self.arena_bytes)
        try:
            ports = (*inputs, *outputs)
            addresses = [arena.address, *map(address_of, ports), *self._constant_addresses]
            for segment in self.segments:
                if isinstance(segment, Program):
                    self._pool.run(segment, addresses)
                else:
                    self._call(segment, [arena.memory, *ports, *self._constants])
        finally:
            arenas.give_back(arena)
        return outputs

    def _add_segments(self, actions: Sequence[Native | Call]) -> None:
        steps = []
        for action in actions:
            if isinstance(action, Call):
                self.segments.append(action)
                continue
            places = [self._place(view) for view in action.tensors]
            with naming(action.label):
                made = [(step, places) for step in action.steps() if step.tasks]
            steps += made
            self.labels += [action.label] * len(made)
        if steps:
            self.segments.append(Program(steps))

    def _place(self, view: View) -> Place:
        slot, offset = self._places[view.buffer]
        return Place(slot, offset + view.offset * view.dtype.itemsize)

    def _call(self, call: Call, slots: Sequence[np.ndarray]) -> None:
        arrays = []
        for view in call.tensors:
            slot, offset = self._places[view.buffer]
            arrays.append(view.array(slots[slot].reshape(-1).view(np.uint8)[offset:]))
        with naming(call.label):
            call.function(*arrays)
