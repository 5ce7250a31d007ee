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
from packwell.graph.lowering.actions import (
    Access,
    Action,
    NativeAction,
    access_of,
    position_after_writers,
)
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Buffer, View, dense_strides, table_view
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
    """Holds a matrix with a flag for each row, and the first action before which it is ready."""

    view: View
    ready: int


class _Demand(NamedTuple):
    """Says that of a buffer's `rows`, only those are needed that any of the `flags` mark.

    Equal flags have equal keys, so that one list of rows serves every action that needs it.
    """

    rows: int
    flags: dict[object, _Flags]

    @property
    def ready(self) -> int:
        """The position of the first action before which all of the flags are computed."""
        return max((flags.ready for flags in self.flags.values()), default=0)


def skip_rows(b: Recorder, actions: Sequence[Action], outputs: Iterable[View]) -> list[Action]:
    """Return the actions restricted to the rows that are needed, with steps that list those."""
    # For each buffer, what its readers need: a demand, the view that is read, or None for all.
    reads: dict[Buffer, list[_Demand | View | None]] = defaultdict(list)
    for view in outputs:
        reads[view.buffer].append(None)
    row_lists: dict[frozenset[object], View] = {}
    inserted: dict[int, list[Action]] = defaultdict(list)  # before the action at each position
    restricted = list(actions)
    for time in reversed(range(len(actions))):
        action = actions[time]
        access = access_of(action)
        if not access:
            for view in action.tensors:
                reads[view.buffer].append(None)
            continue
        demands: dict[int, _Demand] = {}  # by the id of an input's view
        demand, axes = _demand_on(access, reads[access.results[0].buffer]) or (None, ())
        if demand and demand.ready <= time:
            demands = {id(x): demand for x in access.aligned if _has_rows(x, axes, demand.rows)}
            if access.for_listed_rows:
                key = frozenset(demand.flags)
                if key not in row_lists:
                    row_lists[key] = b.new([list_words(demand.rows)], INT64)
                    listing = _list_rows(b, action.label, row_lists[key], demand)
                    inserted[demand.ready].append(listing)
                restricted[time] = access.for_listed_rows(row_lists[key])
        demands = _conditional_demands(access, actions[:time]) | demands
        for view in action.tensors:
            if not any(view is result for result in access.results):
                reads[view.buffer].append(demands.get(id(view), view))
    return [action for time, last in enumerate(restricted) for action in (*inserted[time], last)]


def _list_rows(b: Recorder, label: str, row_list: View, demand: _Demand) -> NativeAction:
    """Make the action that writes the numbers of the demanded rows into `row_list`."""
    flags = [source.view for source in demand.flags.values()]
    return NativeAction(
        label, [row_list, *flags], lambda: [selection_step(b.target, flags, demand.rows)]
    )


def _demand_on(
    access: Access, reads: Sequence[_Demand | View | None]
) -> tuple[_Demand, Sequence[int]] | None:
    """Return the demand on an action's result and the axes that count its rows, or None for all."""
    result = access.results[0]
    counts = [read.rows for read in reads if isinstance(read, _Demand)]
    if not reads or not (access.aligned or access.for_listed_rows) or not result.rank:
        return None
    axes = access.row_axes
    if axes is None:
        *axes, _ = result.order
        while counts and axes and hint(prod(result.shape[n] for n in axes)) > hint(counts[0]):
            axes.pop()
    count = prod(result.shape[axis] for axis in axes)
    flags: dict[object, _Flags] = {}
    for read in reads:
        demand = _periodic_demand(read, count) if isinstance(read, View) else read
        if not demand or not holds(demand.rows == count):
            return None
        flags |= demand.flags
    fits = len(flags) < MAX_OPERANDS and _has_rows(result, axes, count)
    return (_Demand(count, flags), axes) if fits else None


def _pitch(view: View, count: int) -> int | None:
    """Return the elements in each of `count` equal rows of the view's buffer, or None."""
    elements = view.buffer.nbytes // view.dtype.itemsize
    if not view.buffer.is_computed or not hint(count) or not hint(elements):
        return None
    if hint(elements) % hint(count):
        return None
    pitch = elements // count
    return pitch if holds(pitch * count == elements) else None


def _stays_within(view: View, axes: Iterable[int], start: int, pitch: int) -> bool:
    """Return whether the view's other axes than `axes`, from `start`, stay within one row."""
    spans = [(view.shape[n] - 1) * view.strides[n] for n in range(view.rank) if n not in axes]
    low, high = (start + sum(side(span, 0) for span in spans) for side in (minimum, maximum))
    return holds(both(low >= 0, high < pitch))


def _has_rows(view: View, axes: Sequence[int], count: int) -> bool:
    """Return whether these axes of the view, in this order, go through its buffer row by row."""
    rows = view.transposed(axes)
    if (pitch := _pitch(view, count)) is None or not holds(rows.size == count):
        return False
    strides = tuple(stride * pitch for stride in dense_strides(rows.shape))
    return rows.has_strides(strides) and _stays_within(view, axes, view.offset, pitch)


def _periodic_demand(view: View, count: int) -> _Demand | None:
    """Return the demand of a view that reads one row in so many, such as each sequence's first.

    Return None for any other view of a buffer that has `count` rows.
    """
    if hint(view.size) * 2 * view.dtype.itemsize > hint(view.buffer.nbytes):
        return None
    if (pitch := _pitch(view, count)) is None:
        return None
    long_axes = (n for n in range(view.rank) if not is_one(view.shape[n]))
    outer = [n for n in long_axes if hint(view.strides[n]) >= hint(pitch)]
    # A slice of the last token has a computed length, which is 1 unless the sequence is empty.
    outer[1:] = [n for n in outer[1:] if hint(view.shape[n]) != 1 or not holds(view.shape[n] == 1)]
    period = view.strides[outer[0]] // pitch if outer else count
    if len(outer) > 1 or hint(period) < 2:
        return None
    if outer and not holds(both(period > 0, period * pitch == view.strides[outer[0]])):
        return None
    if not _stays_within(view, outer, view.offset % pitch, pitch):
        return None
    phase = view.offset // pitch % period
    flags = table_view(Table(count, BOOL, lambda row: row % period == phase)).unsqueezed(0)
    return _Demand(count, {(identity(count), identity(period), identity(phase)): _Flags(flags, 0)})


def _conditional_demands(access: Access, earlier: Sequence[Action]) -> dict[int, _Demand]:
    """Return the demand on each input that matters only where the action's flags are set."""
    demands = {}
    for x in access.conditional:
        assert access.flags
        flags = access.flags.broadcast(x.shape)
        repeated = [is_static(stride) and not stride for stride in flags.strides]
        axes = [n for n in x.order if not is_one(x.shape[n]) and not repeated[n]]
        count = prod(x.shape[axis] for axis in axes)
        if 0 < len(axes) <= 2 and len(axes) < x.rank and _has_rows(x, axes, count):
            matrix = flags.transposed(axes)
            if matrix.rank == 1:
                matrix = matrix.unsqueezed(0)
            key = (matrix.buffer, *map(identity, (matrix.offset, *matrix.shape, *matrix.strides)))
            ready = position_after_writers(earlier, [matrix])
            demands[id(x)] = _Demand(count, {key: _Flags(matrix, ready)})
    return demands
