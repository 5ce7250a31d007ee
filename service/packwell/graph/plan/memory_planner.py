"""Gives each activation of a plan an offset in the arena, reusing those of dead ones."""

from bisect import insort
from collections.abc import Mapping

from packwell.graph.lowering.views import Buffer
from packwell_kernels.runtime.program import round_up


def assign_offsets(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, from the buffers' first and last steps.

    Buffers come in order of first use. Each takes the lowest gap that fits, which is the memory
    most likely to be in cache.
    """
    offsets, size = {}, 0
    live: list[tuple[int, int, int]] = []  # start, end and last step
    for buffer, (first, last) in lifetimes.items():
        live = [extent for extent in live if extent[2] >= first]
        nbytes, offset = round_up(buffer.nbytes), 0
        for start, end, _ in live:
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        insort(live, (offset, offset + nbytes, last))
        offsets[buffer], size = offset, max(size, offset + nbytes)
    return offsets, size
