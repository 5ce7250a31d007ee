"""If, Loop and Scan. A node's last `captured` inputs are the outer values that its bodies read."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.graph.ir import Port
from packwell.graph.lowering.builder import MAX_RANK
from packwell.graph.lowering.views import checked_axis, one_value
from packwell.graph.plan.run_state import RunState

_ARRAY_BYTES = 256  # what NumPy takes for an array beside its elements

Arrays = Sequence[np.ndarray]


class Body(NamedTuple):
    run: Callable[[Arrays, RunState], list[np.ndarray]]
    outputs: Sequence[Port]


def _if(
    state: RunState, condition: np.ndarray, *outer: np.ndarray, captured: int, **branches: Body
) -> Arrays:
    name = "then_branch" if one_value(condition, "the condition") else "else_branch"
    return branches[name].run(outer, state)


def _loop(
    state: RunState,
    trips: np.ndarray | None,
    condition: np.ndarray | None,
    *inputs: np.ndarray,
    body: Body,
    captured: int,
) -> Arrays:
    split = len(inputs) - captured
    carried = [np.array(True) if condition is None else condition, *inputs[:split]]
    turns = _Turns(state, body, len(carried))
    for turn in count() if trips is None else range(one_value(trips, "the trip count")):
        if not one_value(carried[0], "the condition"):
            break
        carried = turns.take([np.array(turn, np.int64), *carried, *inputs[split:]])
    return [*carried[1:], *turns.stacked(repeat(0), repeat(0))]


def _scan(
    state: RunState,
    *inputs: np.ndarray,
    body: Body,
    captured: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Arrays:
    split = len(inputs) - captured
    carried, scanned = inputs[: split - num_scan_inputs], inputs[split - num_scan_inputs : split]
    zeros = repeat(0)
    sequences = [
        np.moveaxis(x, checked_axis(axis, x.ndim), 0)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(
            scanned, scan_input_axes or zeros, scan_input_directions or zeros, strict=False
        )
    ]
    if len(set(lengths := [len(each) for each in sequences])) > 1:
        raise InvalidParameter(f"the scanned inputs have the lengths {lengths}, which must agree")
    turns, state_values = _Turns(state, body, len(carried)), list(carried)
    for turn in range(lengths[0]):
        slices = [np.asarray(each[turn, ...], order="C") for each in sequences]
        state.charge(0, sum(each.size for each in slices))
        state_values = turns.take([*state_values, *slices, *inputs[split:]])
    stacked = turns.stacked(scan_output_axes or zeros, scan_output_directions or zeros)
    return [*state_values, *stacked]


class _Turns:
    """Runs a body again and again. It collects the outputs that follow the `carried` ones."""

    def __init__(self, state: RunState, body: Body, carried: int) -> None:
        self._state, self._body, self._carried, self._held = state, body, carried, state.bytes
        self._collected: list[list[np.ndarray]] = [[] for _ in body.outputs[carried:]]

    def take(self, inputs: Arrays) -> list[np.ndarray]:
        """Run one turn, and return what it carries to the next."""
        state = self._state
        state.charge_turns(1)
        made = self._body.run(inputs, state)
        state.charge_overhead()
        for collected, array in zip(self._collected, made[self._carried :], strict=True):
            if collected and array.shape != collected[0].shape:
                shapes = f"{list(collected[0].shape)} and then {list(array.shape)}"
                raise InvalidParameter(f"a scan output has the shapes {shapes}, which must agree")
            collected.append(array)
            self._held += array.nbytes + _ARRAY_BYTES
        state.bytes = self._held
        state.charge(sum([array.nbytes for array in made[: self._carried]]))
        return made[: self._carried]

    def stacked(self, axes: Iterable[int], directions: Iterable[int]) -> Arrays:
        results, ports = [], self._body.outputs[self._carried :]
        for collected, port, axis, backwards in zip(
            self._collected, ports, axes, directions, strict=False
        ):
            if collected:
                self._state.charge(len(collected) * collected[0].nbytes)
                array = np.array(collected[:: -1 if backwards else 1])
            else:
                array = self._empty_stack(port)
            results.append(np.moveaxis(array, 0, checked_axis(axis, array.ndim)))
        return results

    def _empty_stack(self, port: Port) -> np.ndarray:
        """Make the output of no turns, whose other sizes only the body's declaration can give."""
        shape = [0, *(max(size, 0) for size in port.shape or ())]
        if len(shape) > MAX_RANK:
            raise TooLarge(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
        self._state.check_tensor(shape, port.value.dtype.itemsize)
        return np.empty(shape, port.value.dtype)


CONTROL_FLOW: dict[str, Callable[..., Arrays]] = {"If": _if, "Loop": _loop, "Scan": _scan}
