"""Fills the memory that a run is given with NaNs, so that reading what nothing wrote shows."""

import ctypes

import pytest

from packwell.graph.plan.arenas import ArenaPool

_M_PERTURB = -6
_ALL_ONES = 0x100  # glibc then fills new blocks with the complement of this value's low byte.


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Arenas come from the pool. Scratch and outputs come from malloc."""
    acquire, mallopt = ArenaPool.acquire, ctypes.CDLL(None).mallopt

    def acquire_poisoned(pool, nbytes):
        arena = acquire(pool, nbytes)
        arena.memory[:nbytes] = 0xFF
        return arena

    monkeypatch.setattr(ArenaPool, "acquire", acquire_poisoned)
    mallopt(_M_PERTURB, _ALL_ONES)
    yield
    mallopt(_M_PERTURB, 0)
