"""Lends the arenas that hold activations, so that memory grows with runs and not with models."""

import mmap
import weakref
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from packwell.errors import TooLarge
from packwell.locks import fork_safe_lock
from packwell_kernels.runtime.program import address_of, round_up

_HUGE_PAGE = 2 << 20
_MAX_IDLE_BYTES = 512 << 20  # so that one huge request does not hold its memory for good


class Arena(NamedTuple):
    """Holds the memory for the activations of one run."""

    memory: np.ndarray
    address: int


class ArenaPool:
    """Keeps idle arenas for reuse by all models. They are freed with the last model."""

    _shared: ClassVar["weakref.WeakValueDictionary[None, ArenaPool]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self._lock = fork_safe_lock()

    @classmethod
    def shared(cls) -> "ArenaPool":
        """Return the process's pool, which lives for as long as a model refers to it."""
        return cls._shared.setdefault(None, cls())

    def acquire(self, nbytes: int) -> Arena:
        """Take the last idle arena if it has `nbytes`, and otherwise replace it by a new one."""
        with self._lock:
            arena = self._idle.pop() if self._idle else None
        return arena if arena and len(arena.memory) >= nbytes else _new_arena(nbytes)

    def release(self, arena: Arena) -> None:
        """Keep an arena for the next run, unless too much memory is idle already."""
        with self._lock:
            if sum(len(idle.memory) for idle in (arena, *self._idle)) <= _MAX_IDLE_BYTES:
                self._idle.append(arena)


def _new_arena(nbytes: int) -> Arena:
    """Map an arena on huge pages, with which the rows of a large image stay within the TLB."""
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
