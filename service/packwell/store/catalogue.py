"""Every registration and its family, for searching and sorting thousands of them.

Both are read at first use. After a change, only the entries of new registrations are read.
"""

import re
from collections import defaultdict
from sys import intern
from typing import NamedTuple

from packwell.locks import fork_safe_lock
from packwell.store.families import Family, families_of
from packwell.store.registry.registry import Registry

_NUMBER = re.compile(r"\d+")


class Listed(NamedTuple):
    serial: int
    name: str
    version: int
    kind: str
    cache: str
    state: str
    """By the registry and the memory budget. A process may know of further failures."""

    @property
    def label(self) -> str:
        return self.name if self.kind == "operator" else f"{self.name}:{self.version}"


Listing = dict[int, Listed]
"""By serial, in the order of their names, with "net-2" before "net-10"."""


class Catalogue:
    def __init__(self, registry: Registry, budget: int | None) -> None:
        self._registry, self._budget = registry, budget
        self._listing_lock, self._families_lock = fork_safe_lock(), fork_safe_lock()
        self._generation, self._listing = -1, Listing()
        self._too_large: set[int] = set()
        self._keys: dict[int, tuple[str, ...]] = {}
        self._families: tuple[Listing, dict[int, Family]] = {}, {}

    def listing(self) -> Listing:
        with self._listing_lock:
            if self._generation != self._registry.published[0]:
                generation, heads = self._registry.outline()
                if self._budget:  # A serial is the generation that added it.
                    self._too_large.update(
                        self._registry.larger_than(self._budget, self._generation)
                    )
                heads.sort(key=lambda head: (_NUMBER.sub(_padded, head[1].lower()), *head[1:3]))
                listing = {head[0]: Listed._make(head) for head in heads}
                for serial in self._too_large & listing.keys():
                    if listing[serial].state == "ready":
                        listing[serial] = listing[serial]._replace(state="failed")
                self._generation, self._listing = generation, listing
            return self._listing

    def families(self) -> tuple[Listing, dict[int, Family]]:
        """A listing, and the family of each of its serials that has weights. It takes longer."""
        with self._families_lock:
            if (listing := self.listing()) is not self._families[0]:
                self._families = listing, self._read_families(listing)
            return self._families

    def _read_families(self, listing: Listing) -> dict[int, Family]:
        # An entry has no size if its last user has just been deleted.
        sizes = defaultdict[str, dict[str, int]](lambda: defaultdict(int))
        for cache, key, nbytes in self._registry.entry_sizes():
            sizes[cache][key] = nbytes
        keys = {serial: self._keys.get(serial, ()) for serial in listing}
        for serial, found in self._registry.keys_of(sorted(keys.keys() - self._keys.keys())):
            keys[serial] = tuple(map(intern, found))
        self._keys = keys

        by_cache = defaultdict[str, dict[int, tuple[str, ...]]](dict)
        for serial, read in keys.items():
            if read:
                by_cache[listing[serial].cache][serial] = read
        return {
            serial: family
            for cache, members in by_cache.items()
            for family in families_of(members, sizes[cache])
            for serial in family.members
        }


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
