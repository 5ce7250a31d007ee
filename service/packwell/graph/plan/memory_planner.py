"""Gives each activation of a plan an offset in the arena, reusing those of dead ones."""

from bisect import bisect
from collections.abc import Mapping
from heapq import heappop, heappush

from packwell.graph.lowering.views import Buffer
from packwell_kernels.runtime.program import round_up

_ENDLESS = 1 << 127


def assign_offsets(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, from the buffers' first and last steps.

    Buffers come in order of first use. Each takes the lowest gap that fits, which is the memory
    most likely to be in cache.
    """
    offsets, size = {}, 0
    gaps = [(0, _ENDLESS)]  # start and end, in order
    live: list[tuple[int, int, int]] = []  # a heap of last step, start and end
    for buffer, (first, last) in lifetimes.items():
        while live and live[0][0] < first:
            _free(gaps, *heappop(live)[1:])
        nbytes = round_up(buffer.nbytes)
        place = next(n for n, (start, end) in enumerate(gaps) if end - start >= nbytes)
        start, end = gaps[place]
        offsets[buffer], size = start, max(size, start + nbytes)
        if nbytes:
            gaps[place : place + 1] = [(start + nbytes, end)] * (start + nbytes < end)
            heappush(live, (last, start, start + nbytes))
    return offsets, size


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a gap, joined with its neighbours."""
    place = bisect(gaps, (start, end))
    if gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, end))
