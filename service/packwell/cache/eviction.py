"""Decides which of a cache's entries are unused, and removes them for `weights_cache`."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from packwell.cache.backends import Backend, Variant
from packwell.cache.index import Index
from packwell.cache.leases import Leases
from packwell.cache.records import EntryInfo, User


@dataclass(frozen=True)
class Evictor:
    """An entry is in use while an active lease refers to it, or one of `users` names it.

    Every method needs the index in a write transaction, and may read all of its entries.
    """

    backend: Backend
    leases: Leases
    users: Callable[[], Iterable[User]]

    def entries(self, index: Index) -> list[EntryInfo]:
        return index.entries(self.leases.active(), self.users())

    def shortfall(self, index: Index, nbytes: int) -> int:
        """How far `nbytes` more would exceed `max_bytes` with every unused entry evicted."""
        return max(0, self._candidates(index, nbytes)[1])

    def make_room(self, index: Index, nbytes: int) -> None:
        """Evict unused entries until `nbytes` more fit within `max_bytes`, or none is left."""
        self._remove(index, self._candidates(index, nbytes)[0])

    def remove_unused(self, index: Index, among: Collection[str] | None = None) -> None:
        index.drop_expired_leases(but=self.leases.active())
        self._remove(index, (e for e in self._unused(index) if among is None or e.key in among))

    def _unused(self, index: Index) -> list[EntryInfo]:
        return [entry for entry in self.entries(index) if not (entry.references or entry.users)]

    def _candidates(self, index: Index, nbytes: int) -> tuple[list[EntryInfo], int]:
        """The least recently used entries that make room, and the bytes still lacking."""
        excess = 0 if index.max_bytes is None else index.total_bytes() + nbytes - index.max_bytes
        candidates = []
        for entry in self._unused(index) if excess > 0 else ():
            candidates.append(entry)
            excess -= entry.bytes
            if excess <= 0:
                break
        return candidates, excess

    def _remove(self, index: Index, entries: Iterable[EntryInfo]) -> None:
        # Files go before the commit: after it, another process may pack the same key anew.
        for entry in entries:
            for layout in index.layouts(entry.key):
                self.backend.remove(Variant(entry.key, layout))
            index.remove(entry.key)
