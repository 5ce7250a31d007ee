"""The one implementation of `EntrySource`, through which operators and models get their weights.

A session wraps one way to acquire an entry: a look-up, a restore, or no cache at all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from packwell.cache.mapping import freeze, map_zeros
from packwell.cache.records import Entry, Pack


@dataclass(frozen=True)
class Session:
    """Acquires entries. `discard` removes the keys that a failed transaction added."""

    acquire_entry: Callable[[str, str, int, Pack], Entry]
    discard: Callable[[set[str]], None] = lambda _: None

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        return self.acquire_entry(key, layout, nbytes, pack)

    @contextmanager
    def transaction(self) -> Iterator["Session"]:
        """Yield a session whose entries are released, and removed if new, when the block raises."""
        acquired: list[Entry] = []

        def acquire(key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
            acquired.append(entry := self.acquire(key, layout, nbytes, pack))
            return entry

        try:
            yield Session(acquire, self.discard)
        except BaseException:
            for entry in acquired:
                entry.release()
            if added := {entry.key for entry in acquired if not entry.hit}:
                self.discard(added)
            raise
        finally:
            acquired.clear()  # A session that is kept must not keep references alive.


def pack_in_memory(nbytes: int, pack: Pack) -> np.ndarray:
    """Pack into private, read-only pages."""
    data = map_zeros(nbytes)
    pack(data)
    return freeze(data)


def borrowing(entries: Iterable[Entry]) -> Session:
    """A session that lends these entries' bytes, and packs any others privately."""
    held = {entry.key: entry.data for entry in entries}

    def acquire(key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        data = held[key] if key in held else pack_in_memory(nbytes, pack)
        return Entry(key, key in held, data, lambda: None)

    return Session(acquire)


UNCACHED = Session(lambda key, _, n, pack: Entry(key, False, pack_in_memory(n, pack), lambda: None))
"""Packs every time, and keeps nothing."""

DRY_RUN = Session(lambda key, _, n, __: Entry(key, False, np.zeros(n, np.uint8), lambda: None))
"""Packs nothing. What is built with it can be described, but not run."""
