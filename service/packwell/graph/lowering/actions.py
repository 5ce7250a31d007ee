"""Defines the actions that the recorder lists for a run: kernel steps, Python calls and loops."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from packwell.graph.lowering.views import Buffer, View
from packwell_kernels.elementwise import Formula
from packwell_kernels.runtime.program import Step


class Access(NamedTuple):
    """Describes how an action uses its tensors, so that unneeded work can be dropped.

    The action writes only its `results`, and touches only the elements that the views show.
    """

    results: Sequence[View]
    aligned: Sequence[View] = ()
    """Inputs that have the first result's leading axes, and are read only where it is written."""
    row_axes: Sequence[int] | None = None
    """The first result's axes that count its rows, or None if its readers may choose them."""
    for_listed_rows: Callable[[View], "NativeAction"] | None = None
    """Makes the same action for only the rows in a list."""
    conditional: Sequence[View] = ()
    """Inputs whose elements matter only where `flags`, which broadcasts to them, is set."""
    flags: View | None = None


class NativeAction(NamedTuple):
    """Runs kernel steps on `tensors`. `steps` is called only once the run is within its budget."""

    label: str
    tensors: Sequence[View]
    steps: Callable[[], Iterable[Step]]
    access: Access | None = None


class PythonAction(NamedTuple):
    """Calls a function between two native programs, and passes it `tensors` as arrays."""

    label: str
    tensors: Sequence[View]
    function: Callable[..., None]


class LoopAction(NamedTuple):
    """Repeats native actions. `advances` has the bytes by which each one's tensors move a turn."""

    label: str
    turns: int
    actions: Sequence[NativeAction]
    advances: Sequence[Sequence[int]]

    @property
    def tensors(self) -> list[View]:
        return [view for action in self.actions for view in action.tensors]


Action = NativeAction | PythonAction | LoopAction


def access_of(action: Action) -> Access | None:
    """Return how an action uses its tensors, or None if it may read and write them all."""
    return action.access if isinstance(action, NativeAction) else None


def written(action: Action) -> Sequence[View]:
    """Return the tensors that an action may write."""
    access = access_of(action)
    return access.results if access else action.tensors


def position_after_writers(actions: Sequence[Action], tensors: Iterable[View]) -> int:
    """Return the earliest position among `actions` at which these tensors are complete."""
    buffers = {view.buffer for view in tensors if view.buffer.is_computed}
    for position in reversed(range(len(actions))):
        if any(view.buffer in buffers for view in written(actions[position])):
            return position + 1
    return 0


def remove_dead_actions(actions: Sequence[Action], outputs: Iterable[View]) -> list[Action]:
    """Drop the actions whose results nothing reads, such as a copy that its reader bypassed."""
    read: set[Buffer] = {view.buffer for view in outputs}
    kept = []
    for action in reversed(actions):
        if not access_of(action) or any(view.buffer in read for view in written(action)):
            read.update(view.buffer for view in action.tensors)
            kept.append(action)
    return kept[::-1]


def conditional_inputs(
    formula: Formula, operands: Sequence[View | float]
) -> tuple[list[View], View | None]:
    """Return the other tensors and the flags of a formula that is where(flags, ..., otherwise).

    Those tensors matter only where a flag is set. For any other formula, return ([], None).
    """
    name, *arguments = formula[-1]
    if name != "where" or max(arguments[0], arguments[2]) >= len(operands):
        return [], None
    flags, otherwise = operands[arguments[0]], operands[arguments[2]]
    if not isinstance(flags, View):
        return [], None
    tensors = (operand for operand in operands if isinstance(operand, View))
    return [x for x in tensors if x is not flags and x is not otherwise], flags
