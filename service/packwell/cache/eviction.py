"""Removes a cache's unused entries: all of them, or enough to stay within `max_bytes`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from packwell.cache.backends import Backend, Variant
from packwell.cache.index import Index
from packwell.cache.usage import Usage


@dataclass(frozen=True)
class Evictor:
    """Every method needs the index in a write transaction. Keys to `keep` count as used."""

    backend: Backend
    usage: Usage

    def shortfall(self, index: Index, nbytes: int, keep: Collection[str]) -> int:
        """How far `nbytes` more would exceed `max_bytes` with every unused entry evicted."""
        return max(0, self._candidates(index, nbytes, keep)[1])

    def make_room(self, index: Index, nbytes: int, keep: Collection[str] = ()) -> None:
        """Evict unused entries until `nbytes` more fit within `max_bytes`, or none is left."""
        self._remove(index, self._candidates(index, nbytes, keep)[0])

    def remove_unused(self, index: Index, among: Collection[str] | None = None) -> None:
        index.drop_expired_leases(but=self.usage.leases.active())
        self._remove(index, self.usage.unused(index, index.by_age() if among is None else among))

    def _candidates(
        self, index: Index, nbytes: int, keep: Collection[str]
    ) -> tuple[list[str], int]:
        """The least recently used entries that make room, and the bytes still lacking."""
        excess = 0 if index.max_bytes is None else index.totals().bytes + nbytes - index.max_bytes
        if excess <= 0:
            return [], excess
        sizes, candidates = index.by_age(), []
        for key in self.usage.unused(index, [key for key in sizes if key not in keep]):
            candidates.append(key)
            excess -= sizes[key]
            if excess <= 0:
                break
        return candidates, excess

    def _remove(self, index: Index, keys: Iterable[str]) -> None:
        # Files go before the commit: after it, another process may pack the same key anew.
        for key in keys:
            for layout in index.layouts(key):
                self.backend.remove(Variant(key, layout))
            index.remove(key)
