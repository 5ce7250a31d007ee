"""The memory for activations. A run borrows it, so it grows with the runs and not the models."""

import mmap
import threading
import weakref
from bisect import insort
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from packwell.errors import TooLarge
from packwell.graph.lowering.views import Buffer
from packwell_kernels.runtime.program import address_of, round_up

_HUGE_PAGE = 2 << 20
_MOST_KEPT = 512 << 20  # bytes between runs, so that one huge request does not leave its mark


def assign_offsets(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the size of the whole, from their first and last steps.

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


class Arena(NamedTuple):
    memory: np.ndarray
    address: int


class ArenaPool:
    """The arenas that no run is using. They are freed with the last model."""

    _shared: ClassVar["weakref.WeakValueDictionary[None, ArenaPool]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "ArenaPool":
        return cls._shared.setdefault(None, cls())

    def acquire(self, nbytes: int) -> Arena:
        with self._lock:
            arena = self._idle.pop() if self._idle else None
        return arena if arena and len(arena.memory) >= nbytes else _new_arena(nbytes)

    def release(self, arena: Arena) -> None:
        with self._lock:
            if sum(len(each.memory) for each in (arena, *self._idle)) <= _MOST_KEPT:
                self._idle.append(arena)


def _new_arena(nbytes: int) -> Arena:
    """Aligned for huge pages, with which the rows of a large image stay within the TLB."""
    size = round_up(nbytes, _HUGE_PAGE)
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise TooLarge(f"there is no memory for {nbytes} bytes of activations") from error
    with suppress(OSError):  # a kernel without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    memory = memory[-address_of(memory) % _HUGE_PAGE :][:size]
    return Arena(memory, address_of(memory))
