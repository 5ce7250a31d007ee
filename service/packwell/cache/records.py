"""The cache's public records, and the interface that operators and models use."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

Pack = Callable[[np.ndarray], None]
"""A callback that fills a zeroed, writable, 64-byte-aligned uint8 array with packed weights."""

REBUILD_REASONS = ("missing", "damaged", "layout")
"""An entry is packed again if its file is gone, fails its checksum, or has another layout."""


class Entry:
    """Holds one reference to packed weights, until it is released or collected.

    `hit` says whether the cache had the weights already. `data` is read-only and stays mapped for
    as long as anything holds it, released or not.
    """

    def __init__(self, key: str, hit: bool, data: np.ndarray, release: Callable[[], None]) -> None:
        self.key = key
        self.hit = hit
        self.data = data
        self.nbytes: int = data.nbytes
        self._release = weakref.finalize(self, release)
        self._release.atexit = False  # The references of a process end with it.

    def release(self) -> None:
        """End the reference, so that the cache may evict the weights. It may be called twice."""
        self._release()

    def __repr__(self) -> str:
        return f"Entry(key={self.key!r}, hit={self.hit}, nbytes={self.nbytes})"


class Request(NamedTuple):
    """Asks for one entry. It holds the arguments of `acquire`, so that a model can ask for many."""

    key: str
    layout: str
    nbytes: int
    pack: Pack
    label: str = ""  # names the model's node in messages
    is_table: bool = False  # whether it is a large constant, and not a layer's weights
    durable: Callable[[], np.ndarray] | None = None
    """If given, it maps the bytes from a file that outlives the entry, so no copy is stored."""


class EntrySource(Protocol):
    """Gives operators and models their packed weights. It is a cache, or a session on one."""

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        """Return the weights of `key` in `layout`, calling `pack` only if they are not there."""

    def transaction(self) -> AbstractContextManager["EntrySource"]:
        """Yield a source whose entries are given back if the block raises."""


@dataclass(frozen=True)
class CacheStats:
    """A cache's state, sizes and counters."""

    state: str
    hits: int
    misses: int
    rejected: int
    entries: int
    bytes: int
    bytes_saved: int
    max_bytes: int | None
    restored: int
    rebuilt: dict[str, int]
    """How many entries were packed again, for each of `REBUILD_REASONS`."""
    bytes_saved_total: int
    """What `bytes_saved` would be if every registration were loaded."""


@dataclass(frozen=True)
class EntryInfo:
    """An entry's size and users."""

    key: str
    bytes: int
    references: int
    """How many live operators and layers use it."""
    users: tuple[str, ...]
    """In a store, the operators and model versions (`name:version`) that use it."""


@dataclass(frozen=True)
class Damage:
    """A packed file that failed verification."""

    key: str
    layout: str
    reason: str
