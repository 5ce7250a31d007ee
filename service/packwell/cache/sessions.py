"""Implements `EntrySource`, through which operators and models get their weights.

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
    """Acquires entries through `acquire_all`. `discard` removes what a failed transaction added."""

    acquire_all: Callable[[Sequence[Request]], list[Entry]]
    discard: Callable[[set[str]], None] = lambda _: None

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        """Return the weights of `key` in `layout`, calling `pack` only if they are not there."""
        return self.acquire_all([Request(key, layout, nbytes, pack)])[0]

    @contextmanager
    def transaction(self) -> Iterator["Session"]:
        """Yield a session whose entries are released, and removed if new, when the block raises."""
        acquired: list[Entry] = []

        def acquire_all(requests: Sequence[Request]) -> list[Entry]:
            entries = self.acquire_all(requests)
            acquired.extend(entries)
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
    """Acquire a model's entries: together from a session, and one by one from any other source."""
    if isinstance(source, Session):
        return source.acquire_all(requests)
    return [source.acquire(*request[:4]) for request in requests]


def release_all(entries: Iterable[Entry]) -> None:
    """Release entries in one transaction."""
    with deferring():
        for entry in entries:
            entry.release()


def pack_in_memory(request: Request) -> np.ndarray:
    """Pack a request's weights into private pages, and return those read-only."""
    data = map_zeros(request.nbytes)
    request.pack(data)
    return freeze(data)


def _without_cache(bytes_for: Callable[[Request], np.ndarray]) -> Session:
    """Return a session whose entries no cache counts, and whose bytes come from `bytes_for`."""

    def entry_for(request: Request) -> Entry:
        return Entry(request.key, hit=False, data=bytes_for(request), release=lambda: None)

    return Session(lambda requests: [entry_for(request) for request in requests])


def borrowing(entries: Iterable[Entry]) -> Session:
    """Return a session that reuses these entries' bytes, and packs any other weights privately."""
    held = {entry.key: entry.data for entry in entries}

    def bytes_for(request: Request) -> np.ndarray:
        return held[request.key] if request.key in held else pack_in_memory(request)

    return _without_cache(bytes_for)


UNCACHED = _without_cache(pack_in_memory)
"""This session packs every time, and keeps nothing."""

DRY_RUN = _without_cache(lambda request: np.zeros(request.nbytes, np.uint8))
"""This session packs nothing. What is built with it can be described, but not run."""
