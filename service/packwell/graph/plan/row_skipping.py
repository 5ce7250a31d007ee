"""Restricts a plan's actions to the rows that can reach an output, such as a batch's real tokens.

It goes through the actions backwards. A buffer is seen as equal rows, of which its readers need
all, or those that some tensors of flags mark: the keys that a mask leaves, the tokens that a pool
keeps, or every sequence's first. What a restricted action skips stays unwritten.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from packwell.graph.ir import BOOL, INT64
from packwell.graph.lowering.actions import Access, Action, NativeAction, access_of, after_writers
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Buffer, View, dense_strides
from packwell_kernels.rows.selection import list_words, selection_step
from packwell_kernels.runtime.program import MAX_OPERANDS, Table
from packwell_kernels.runtime.symbols import (
    both,
    hint,
    holds,
    identity,
    is_one,
    is_static,
    maximum,
    minimum,
)


class _Flags(NamedTuple):
    """A matrix with a flag for each row, and the first place among the actions that has it."""

    view: View
    ready: int


class _Demand(NamedTuple):
    """Of so many rows, those that any of the `flags` mark. Their keys tell equal flags."""

    rows: int
    flags: dict[object, _Flags]


def skip_rows(b: Recorder, actions: Sequence[Action], outputs: Iterable[View]) -> list[Action]:
    # For each buffer, what its readers need: a demand, the view that is read, or None for all.
    reads: dict[Buffer, list[_Demand | View | None]] = defaultdict(list)
    for view in outputs:
        reads[view.buffer].append(None)
    lists, inserted = dict[frozenset[object], View](), defaultdict[int, list[Action]](list)
    made = list(actions)
    for time in reversed(range(len(actions))):
        action, needed = actions[time], dict[int, _Demand]()
        if access := access_of(action):
            demand, axes = _demand_on(access, reads[access.results[0].buffer]) or (None, ())
            ready = max((each.ready for each in demand.flags.values()), default=0) if demand else 0
            if demand and ready <= time:
                needed = {id(x): demand for x in access.aligned if _has_rows(x, axes, demand.rows)}
                if access.with_list:
                    if (key := frozenset(demand.flags)) not in lists:
                        lists[key] = b.new([list_words(demand.rows)], INT64)
                        inserted[ready].append(_selection(b, action.label, lists[key], demand))
                    made[time] = access.with_list(lists[key])
            needed = _conditional(access, actions[:time]) | needed
        for view in action.tensors:
            if not access or not any(view is result for result in access.results):
                reads[view.buffer].append(needed.get(id(view), view) if access else None)
    return [each for time, action in enumerate(made) for each in (*inserted[time], action)]


def _selection(b: Recorder, label: str, listed: View, demand: _Demand) -> NativeAction:
    flags = [each.view for each in demand.flags.values()]
    return NativeAction(
        label, [listed, *flags], lambda: [selection_step(b.target, flags, demand.rows)]
    )


def _demand_on(
    access: Access, reads: Sequence[_Demand | View | None]
) -> tuple[_Demand, Sequence[int]] | None:
    """What is needed of an action's result, with the axes that count its rows; None is all."""
    result, counts = access.results[0], [read.rows for read in reads if isinstance(read, _Demand)]
    if not reads or not (access.aligned or access.with_list) or not result.rank:
        return None
    axes = access.row_axes
    if axes is None:
        *axes, _ = result.order
        while counts and axes and hint(prod(result.shape[n] for n in axes)) > hint(counts[0]):
            axes.pop()
    count, flags = prod(result.shape[axis] for axis in axes), dict[object, _Flags]()
    for read in reads:
        demand = _periodic(read, count) if isinstance(read, View) else read
        if not demand or not holds(demand.rows == count):
            return None
        flags |= demand.flags
    fits = len(flags) < MAX_OPERANDS and _has_rows(result, axes, count)
    return (_Demand(count, flags), axes) if fits else None


def _pitch(view: View, count: int) -> int | None:
    """The elements in each of `count` equal rows of the view's buffer."""
    elements = view.buffer.nbytes // view.dtype.itemsize
    if (
        not view.buffer.is_computed
        or not hint(count)
        or not hint(elements)
        or hint(elements) % hint(count)
    ):
        return None
    return pitch if holds((pitch := elements // count) * count == elements) else None


def _stays_within(view: View, axes: Iterable[int], start: int, pitch: int) -> bool:
    """Whether the axes that are not among `axes`, from `start`, stay within one row."""
    spans = [(view.shape[n] - 1) * view.strides[n] for n in range(view.rank) if n not in axes]
    low, high = (start + sum(side(span, 0) for span in spans) for side in (minimum, maximum))
    return holds(both(low >= 0, high < pitch))


def _has_rows(view: View, axes: Sequence[int], count: int) -> bool:
    """Whether these axes of the view, in this order, go through its buffer's rows one by one."""
    rows = view.transposed(axes)
    if (pitch := _pitch(view, count)) is None or not holds(rows.size == count):
        return False
    strides = tuple(stride * pitch for stride in dense_strides(rows.shape))
    return rows.has_strides(strides) and _stays_within(view, axes, view.offset, pitch)


def _periodic(view: View, count: int) -> _Demand | None:
    """The demand of a view that reads one row in so many, such as each sequence's first."""
    if hint(view.size) * 2 * view.dtype.itemsize > hint(view.buffer.nbytes):
        return None
    if (pitch := _pitch(view, count)) is None:
        return None
    outer = [
        n
        for n in range(view.rank)
        if not is_one(view.shape[n]) and hint(view.strides[n]) >= hint(pitch)
    ]
    # A slice of the last token has a computed length, which is one for every sequence but an empty.
    outer[1:] = [n for n in outer[1:] if hint(view.shape[n]) != 1 or not holds(view.shape[n] == 1)]
    period = view.strides[outer[0]] // pitch if outer else count
    if (
        len(outer) > 1
        or hint(period) < 2
        or (outer and not holds(both(period > 0, period * pitch == view.strides[outer[0]])))
    ):
        return None
    if not _stays_within(view, outer, view.offset % pitch, pitch):
        return None
    phase = view.offset // pitch % period
    flags = View.of_table(Table(count, BOOL, lambda row: row % period == phase)).unsqueezed(0)
    return _Demand(count, {(identity(count), identity(period), identity(phase)): _Flags(flags, 0)})


def _conditional(access: Access, earlier: Sequence[Action]) -> dict[int, _Demand]:
    """The demands on the inputs that count only where the action's flags are set."""
    found = {}
    for x in access.chosen:
        assert access.flags
        flags = access.flags.broadcast(x.shape)
        axes = [
            n
            for n in x.order
            if not is_one(x.shape[n]) and not (is_static(flags.strides[n]) and not flags.strides[n])
        ]
        matrix, count = flags.transposed(axes), prod(x.shape[axis] for axis in axes)
        if 0 < len(axes) <= 2 and len(axes) < x.rank and _has_rows(x, axes, count):
            matrix = matrix if matrix.rank == 2 else matrix.unsqueezed(0)
            key = (matrix.buffer, *map(identity, (matrix.offset, *matrix.shape, *matrix.strides)))
            found[id(x)] = _Demand(count, {key: _Flags(matrix, after_writers(earlier, [matrix]))})
    return found
