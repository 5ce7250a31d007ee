"""Removes a cache's unused entries: all of them, or enough to stay within `max_bytes`."""

from collections.abc import Collection, Iterable, Iterator

from packwell.cache.backends import Backend, EntryVariant
from packwell.cache.index import AgedEntry, Index
from packwell.cache.usage import Usage

_PAGE = 256  # entries whose users are looked up at once


class Evictor:
    """Finds and removes unused entries, least recently used first.

    Every method needs the index in a write transaction. Keys to `keep` count as used.

    A store's oldest entries tend to stay in use, and there may be millions. So a search starts
    where the last one found its first unused entry, and checks only one page of the older ones
    again.
    """

    def __init__(self, backend: Backend, usage: Usage) -> None:
        self.backend, self.usage = backend, usage
        self._used_until = 0  # Entries up to this age were in use when they were last seen.
        self._rechecked_until = 0  # The next page of those to check again starts after this age.

    def shortfall(self, index: Index, nbytes: int, keep: Collection[str]) -> int:
        """Return how far `nbytes` more would exceed `max_bytes` with every unused entry evicted."""
        _, excess = self._candidates(index, nbytes, keep)
        return max(0, excess)

    def make_room(self, index: Index, nbytes: int, keep: Collection[str] = ()) -> None:
        """Evict unused entries until `nbytes` more fit within `max_bytes`, or none is left."""
        keys, _ = self._candidates(index, nbytes, keep)
        self._remove(index, keys)

    def remove_unused(self, index: Index, among: Collection[str] | None = None) -> None:
        """Remove every unused entry, or only those whose keys are `among` the given ones."""
        index.drop_expired_leases(but=self.usage.leases.active())
        keys = index.by_age() if among is None else among
        self._remove(index, self.usage.unused(index, keys))

    def _candidates(
        self, index: Index, nbytes: int, keep: Collection[str]
    ) -> tuple[list[str], int]:
        """Return the least recently used entries that make room, and the bytes still lacking."""
        if index.max_bytes is None:
            return [], 0
        excess = index.totals().bytes + nbytes - index.max_bytes
        if excess <= 0:
            return [], excess
        self._recheck_a_page(index)
        candidates: list[AgedEntry] = []
        for entry in self._unused_by_age(index, self._used_until):
            if entry.key not in keep:
                candidates.append(entry)
                excess -= entry.nbytes
                if excess <= 0:
                    break
        if candidates:
            self._used_until = min(entry.age for entry in candidates) - 1
        return [entry.key for entry in candidates], excess

    def _recheck_a_page(self, index: Index) -> None:
        """Move the search's start back if the next page of older entries has an unused one."""
        page = index.aged(self._rechecked_until, self._used_until, _PAGE)
        if unused := self._unused(index, page):
            self._used_until = unused[0].age - 1
        self._rechecked_until = page[-1].age if len(page) == _PAGE else 0

    def _unused_by_age(self, index: Index, start: int) -> Iterator[AgedEntry]:
        """Yield the unused entries after the age `start`, and then those up to it."""
        for after, until in ((start, None), (0, start)):
            size = _PAGE
            while page := index.aged(after, until, size):
                yield from self._unused(index, page)
                after = page[-1].age
                size *= 2

    def _unused(self, index: Index, entries: list[AgedEntry]) -> list[AgedEntry]:
        keys = set(self.usage.unused(index, [entry.key for entry in entries]))
        return [entry for entry in entries if entry.key in keys]

    def _remove(self, index: Index, keys: Iterable[str]) -> None:
        # Files go before the commit: after it, another process may pack the same key anew.
        for key in keys:
            for layout in index.layouts(key):
                self.backend.remove(EntryVariant(key, layout))
            index.remove(key)
