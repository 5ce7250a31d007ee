"""Lowers a Scan, which is also what a recurrent layer is, as a loop in the native program."""

from collections.abc import Callable, Sequence
from itertools import repeat

from packwell.errors import InvalidParameter
from packwell.graph.lowering import overheads
from packwell.graph.lowering.actions import LoopAction, NativeAction
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Buffer, View


def native_scan(
    b: Recorder,
    *inputs: View,
    body: Callable[[Sequence[View]], Sequence[View]],
    captured: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[View]:
    """`body` lowers one turn. The last `captured` inputs are the outer values that it reads."""
    label, end, zeros = b.label, len(inputs) - captured, repeat(0)
    given = zip(inputs[end - num_scan_inputs : end], scan_input_axes or zeros, strict=False)
    sequences = [x.moved(x.axis(axis), 0) for x, axis in given]
    turns, *others = lengths = [x.shape[0] for x in sequences]
    if any(length != turns for length in others):
        raise InvalidParameter(f"the scanned inputs have the lengths {lengths}, which must agree")
    b.meter.charge_turns(turns)
    states = [b.copied(x) for x in inputs[: end - num_scan_inputs]]
    slices, work, outer = _Slices(), b.meter.multiply_adds, (b.actions, b.surveys)
    b.actions, b.surveys = [], {}

    made = body(
        [*states, *map(slices.of, sequences, scan_input_directions or zeros), *inputs[end:]]
    )
    b.label, carried, collected = label, made[: len(states)], made[len(states) :]
    stacks = [b.new((turns, *each.shape), each.dtype) for each in collected]
    for each, stack, backwards in zip(
        collected, stacks, scan_output_directions or zeros, strict=False
    ):
        b.copy(each, slices.of(stack, backwards))
    _carry(b, carried, states)

    b.meter.charge(
        0, turns * (b.meter.multiply_adds - work + overheads.STEP * (1 + len(b.actions)))
    )
    loop = slices.loop(label, turns, b.actions)
    b.actions, b.surveys = outer
    b.actions.append(loop)
    axes = zip(stacks, scan_output_axes or zeros, strict=False)
    return [*states, *(stack.moved(0, stack.axis(axis)) for stack, axis in axes)]


def _carry(b: Recorder, carried: Sequence[View], states: Sequence[View]) -> None:
    buffers = {state.buffer for state in states}
    # One state may become another, or a transposition of itself.
    apart = [b.copied(x) if x.buffer in buffers else x for x in carried]
    for x, state in zip(apart, states, strict=True):
        if x.shape != state.shape:
            shapes = f"{list(state.shape)} and then {list(x.shape)}"
            raise InvalidParameter(f"a state has the shapes {shapes}, which must agree")
        b.copy(x, state)


class _Slices:
    """Views of a turn's slice. Each has a stand-in buffer, which tells that it moves."""

    def __init__(self) -> None:
        self._real: dict[Buffer, tuple[Buffer, int]] = {}

    def of(self, x: View, backwards: int) -> View:
        stand_in = Buffer(x.buffer.nbytes)
        self._real[stand_in] = x.buffer, x.strides[0] * x.dtype.itemsize * (-1 if backwards else 1)
        first = x.sliced(0, x.shape[0] - 1 if backwards else 0, 1)
        return first.transposed(range(1, x.rank))._replace(buffer=stand_in)

    def loop(self, label: str, turns: int, actions: Sequence[object]) -> LoopAction:
        bound, advances = [], []
        for action in actions:
            assert isinstance(action, NativeAction)
            found = [self._real.get(view.buffer, (view.buffer, 0)) for view in action.tensors]
            views = zip(action.tensors, found, strict=True)
            bound.append(
                action._replace(tensors=[v._replace(buffer=real) for v, (real, _) in views])
            )
            advances.append([advance for _, advance in found])
        return LoopAction(label, turns, bound, advances)
