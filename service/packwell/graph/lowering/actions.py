"""What a run does, as the recorder lists it: kernel steps, calls of Python, and loops."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from packwell.graph.lowering.views import Buffer, View
from packwell_kernels.elementwise import Formula
from packwell_kernels.runtime.program import Step


class Access(NamedTuple):
    """What is known of how an action uses its tensors. It writes only its `results`.

    It touches only the elements that the tensors' views show.
    """

    results: Sequence[View]
    aligned: Sequence[View] = ()
    """Inputs that have the first result's leading axes, and are read only where it is written."""
    row_axes: Sequence[int] | None = None  # of that result, if rows are not up to its readers
    with_list: Callable[[View], "NativeAction"] | None = None
    """Makes the same action for only the rows in a list."""
    chosen: Sequence[View] = ()
    """Inputs of which only those elements count where `flags`, which broadcasts to them, is set."""
    flags: View | None = None


class NativeAction(NamedTuple):
    """Kernel steps on these tensors. They are planned only once the run is within its budget."""

    label: str
    tensors: Sequence[View]
    steps: Callable[[], Iterable[Step]]
    access: Access | None = None


class PythonAction(NamedTuple):
    """A function that runs between two native calls, and gets these tensors as arrays."""

    label: str
    tensors: Sequence[View]
    function: Callable[..., None]


class LoopAction(NamedTuple):
    """Native actions that repeat. `advances` has the bytes that each one's tensors move a turn."""

    label: str
    turns: int
    actions: Sequence[NativeAction]
    advances: Sequence[Sequence[int]]

    @property
    def tensors(self) -> list[View]:
        return [view for action in self.actions for view in action.tensors]


Action = NativeAction | PythonAction | LoopAction


def access_of(action: Action) -> Access | None:
    return action.access if isinstance(action, NativeAction) else None


def written(action: Action) -> Sequence[View]:
    """The tensors that it may write."""
    return access.results if (access := access_of(action)) else action.tensors


def after_writers(actions: Sequence[Action], tensors: Iterable[View]) -> int:
    """The earliest place among `actions` at which these tensors are complete."""
    buffers = {view.buffer for view in tensors if view.buffer.is_computed}
    writes = (buffers.intersection(view.buffer for view in written(each)) for each in actions[::-1])
    return len(actions) - next((n for n, found in enumerate(writes) if found), len(actions))


def without_unread(actions: Sequence[Action], outputs: Iterable[View]) -> list[Action]:
    """Drop the actions whose results nothing reads, such as a copy that its reader saw through."""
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
    """If it is where(flags, ..., otherwise): the other tensors, which count only where flagged."""
    name, *arguments = formula[-1]
    if name != "where" or max(arguments[0], arguments[2]) >= len(operands):
        return [], None
    flags, otherwise = operands[arguments[0]], operands[arguments[2]]
    others = [o for o in operands if isinstance(o, View) and o is not flags and o is not otherwise]
    return (others, flags) if isinstance(flags, View) else ([], None)
