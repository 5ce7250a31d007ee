"""Runs If, Loop and Scan in Python, where they cannot be part of a region.

A node's last `captured` inputs are the outer values that its bodies read.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.graph.ir import Port
from packwell.graph.lowering.builder import MAX_RANK
from packwell.graph.lowering.views import checked_axis, one_value
from packwell.graph.plan.run_state import ARRAY_OVERHEAD_BYTES, Arrays, RunState


class Body(NamedTuple):
    """Holds the function that runs a subgraph, and the outputs that the subgraph declares."""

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
    """Run a Loop until `trips` turns have passed or its condition is false."""
    first_captured = len(inputs) - captured
    carried = [np.array(True) if condition is None else condition, *inputs[:first_captured]]
    turns = _Turns(state, body, len(carried))
    for turn in count() if trips is None else range(one_value(trips, "the trip count")):
        if not one_value(carried[0], "the condition"):
            break
        carried = turns.take([np.array(turn, np.int64), *carried, *inputs[first_captured:]])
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
    """Run a Scan, with one turn for each slice of its scanned inputs."""
    first_captured = len(inputs) - captured
    state_count = first_captured - num_scan_inputs
    carried = list(inputs[:state_count])
    scanned = inputs[state_count:first_captured]
    zeros = repeat(0)
    sequences = [
        np.moveaxis(x, checked_axis(axis, x.ndim), 0)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(
            scanned, scan_input_axes or zeros, scan_input_directions or zeros, strict=False
        )
    ]
    lengths = [len(sequence) for sequence in sequences]
    if len(set(lengths)) > 1:
        raise InvalidParameter(f"the scanned inputs have the lengths {lengths}, which must agree")
    turns = _Turns(state, body, state_count)
    for turn in range(lengths[0]):
        slices = [np.asarray(sequence[turn, ...], order="C") for sequence in sequences]
        state.charge(0, sum(array.size for array in slices))
        carried = turns.take([*carried, *slices, *inputs[first_captured:]])
    stacked = turns.stacked(scan_output_axes or zeros, scan_output_directions or zeros)
    return [*carried, *stacked]


class _Turns:
    """Runs a body again and again. It collects the outputs that follow the `carried` ones."""

    def __init__(self, state: RunState, body: Body, carried: int) -> None:
        self._state = state
        self._body = body
        self._carried = carried
        self._held = state.bytes  # with the collected outputs, but without a turn's own memory
        self._collected: list[list[np.ndarray]] = [[] for _ in body.outputs[carried:]]

    def take(self, inputs: Arrays) -> list[np.ndarray]:
        """Run one turn, and return what it carries to the next."""
        state = self._state
        state.charge_turns(1)
        results = self._body.run(inputs, state)
        state.charge_overhead()
        for collected, array in zip(self._collected, results[self._carried :], strict=True):
            if collected and array.shape != collected[0].shape:
                shapes = f"{list(collected[0].shape)} and then {list(array.shape)}"
                raise InvalidParameter(f"a scan output has the shapes {shapes}, which must agree")
            collected.append(array)
            self._held += array.nbytes + ARRAY_OVERHEAD_BYTES
        state.bytes = self._held
        state.charge(sum([array.nbytes for array in results[: self._carried]]))
        return results[: self._carried]

    def stacked(self, axes: Iterable[int], directions: Iterable[int]) -> Arrays:
        """Return each collected output, with its turns stacked along one of `axes`."""
        results = []
        ports = self._body.outputs[self._carried :]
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
