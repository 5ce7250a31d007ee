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
    """Record a Scan as one loop action, and return its last states and its stacked outputs.

    The inputs are the first states, the scanned tensors, and the `captured` outer values that the
    body reads. `body` lowers one turn.
    """
    label = b.label
    zeros = repeat(0)
    first_captured = len(inputs) - captured
    state_count = first_captured - num_scan_inputs
    scanned = zip(inputs[state_count:first_captured], scan_input_axes or zeros, strict=False)
    sequences = [x.moved(x.axis(axis), 0) for x, axis in scanned]
    lengths = [x.shape[0] for x in sequences]
    turns = lengths[0]
    if any(length != turns for length in lengths[1:]):
        raise InvalidParameter(f"the scanned inputs have the lengths {lengths}, which must agree")
    b.meter.charge_turns(turns)
    states = [b.copied(x) for x in inputs[:state_count]]

    # The body's actions are recorded apart, and then become the loop.
    outer_actions, outer_summaries = b.actions, b.mask_summaries
    b.actions, b.mask_summaries = [], {}
    work_before = b.meter.multiply_adds
    slices = _TurnSlices()
    input_slices = map(slices.of, sequences, scan_input_directions or zeros)
    results = body([*states, *input_slices, *inputs[first_captured:]])
    b.label = label
    carried, collected = results[:state_count], results[state_count:]
    stacks = [b.new((turns, *x.shape), x.dtype) for x in collected]
    for x, stack, backwards in zip(
        collected, stacks, scan_output_directions or zeros, strict=False
    ):
        b.copy(x, slices.of(stack, backwards))
    _carry(b, carried, states)

    turn_work = b.meter.multiply_adds - work_before + overheads.STEP * (1 + len(b.actions))
    b.meter.charge(0, turns * turn_work)
    loop = slices.loop(label, turns, b.actions)
    b.actions, b.mask_summaries = outer_actions, outer_summaries
    b.actions.append(loop)
    axes = zip(stacks, scan_output_axes or zeros, strict=False)
    return [*states, *(stack.moved(0, stack.axis(axis)) for stack, axis in axes)]


def _carry(b: Recorder, carried: Sequence[View], states: Sequence[View]) -> None:
    """Copy a turn's new states over the old ones."""
    buffers = {state.buffer for state in states}
    # One state may become another, or a transposition of itself.
    apart = [b.copied(x) if x.buffer in buffers else x for x in carried]
    for x, state in zip(apart, states, strict=True):
        if x.shape != state.shape:
            shapes = f"{list(state.shape)} and then {list(x.shape)}"
            raise InvalidParameter(f"a state has the shapes {shapes}, which must agree")
        b.copy(x, state)


class _TurnSlices:
    """Makes views of the slice that a turn reads or writes, and then the loop that moves them.

    Each view has a stand-in buffer, by which `loop` recognizes whatever was derived from it.
    """

    def __init__(self) -> None:
        self._real: dict[Buffer, tuple[Buffer, int]] = {}  # with the bytes of each turn's advance

    def of(self, x: View, backwards: int) -> View:
        """Return the first turn's slice along axis 0."""
        stand_in = Buffer(x.buffer.nbytes)
        advance = x.strides[0] * x.dtype.itemsize
        self._real[stand_in] = x.buffer, -advance if backwards else advance
        first = x.sliced(0, x.shape[0] - 1 if backwards else 0, 1)
        return first.transposed(range(1, x.rank))._replace(buffer=stand_in)

    def loop(self, label: str, turns: int, actions: Sequence[object]) -> LoopAction:
        """Return the loop of one turn's actions, with real buffers in place of the stand-ins."""
        body, advances = [], []
        for action in actions:
            assert isinstance(action, NativeAction)
            real = [self._real.get(view.buffer, (view.buffer, 0)) for view in action.tensors]
            pairs = zip(action.tensors, real, strict=True)
            tensors = [view._replace(buffer=buffer) for view, (buffer, _) in pairs]
            body.append(action._replace(tensors=tensors))
            advances.append([advance for _, advance in real])
        return LoopAction(label, turns, body, advances)
