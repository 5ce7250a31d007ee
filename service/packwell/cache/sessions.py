"""The one implementation of `EntrySource`, through which operators and models get their weights.

A session wraps one way to acquire entries: look-ups, restores, or no cache at all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from packwell.cache.database import deferring
from packwell.cache.mapping import freeze, map_zeros
from packwell.cache.records import Entry, EntrySource, Pack, Request


@dataclass(frozen=True)
class Session:
    """Acquires entries. `discard` removes the keys that a failed transaction added."""

    acquire_all: Callable[[Sequence[Request]], list[Entry]]
    discard: Callable[[set[str]], None] = lambda _: None

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        return self.acquire_all([Request(key, layout, nbytes, pack)])[0]

    @contextmanager
    def transaction(self) -> Iterator["Session"]:
        """Yield a session whose entries are released, and removed if new, when the block raises."""
        acquired: list[Entry] = []

        def acquire_all(requests: Sequence[Request]) -> list[Entry]:
            acquired.extend(entries := self.acquire_all(requests))
            return entries

        try:
            yield Session(acquire_all, self.discard)
        except BaseException:
            release_all(acquired)
            if added := {entry.key for entry in acquired if not entry.hit}:
                self.discard(added)
            raise
        finally:
            acquired.clear()  # A session that is kept must not keep references alive.


def acquire_all(source: EntrySource, requests: Sequence[Request]) -> list[Entry]:
    """Acquire a model's entries: together, unless the source is a program's own."""
    if isinstance(source, Session):
        return source.acquire_all(requests)
    return [source.acquire(*request[:4]) for request in requests]


def release_all(entries: Iterable[Entry]) -> None:
    """Release entries in one transaction."""
    with deferring():
        for entry in entries:
            entry.release()


def pack_in_memory(request: Request) -> np.ndarray:
    """Pack into private, read-only pages."""
    data = map_zeros(request.nbytes)
    request.pack(data)
    return freeze(data)


def _unindexed(make: Callable[[Request], np.ndarray]) -> Session:
    return Session(lambda requests: [Entry(r.key, False, make(r), lambda: None) for r in requests])


def borrowing(entries: Iterable[Entry]) -> Session:
    """A session that lends these entries' bytes, and packs any others privately."""
    held = {entry.key: entry.data for entry in entries}
    return _unindexed(lambda each: held[each.key] if each.key in held else pack_in_memory(each))


UNCACHED = _unindexed(pack_in_memory)
"""Packs every time, and keeps nothing."""

DRY_RUN = _unindexed(lambda request: np.zeros(request.nbytes, np.uint8))
"""Packs nothing. What is built with it can be described, but not run."""
