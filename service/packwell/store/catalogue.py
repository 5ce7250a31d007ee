"""Answers questions about what is registered, without loading any of it.

The listing and the families serve to search and sort thousands of registrations. Both are read at
their first use. After a change, only the entries of new registrations are read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from sys import intern
from typing import Literal, NamedTuple

from packwell.locks import fork_safe_lock
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.families import Family, Share, families_of
from packwell.store.records import Registration
from packwell.store.registry.registry import Registry
from packwell.store.residency.loaded_models import LoadedModels
from packwell.store.residency.memory_budget import MemoryBudget

_NUMBER = re.compile(r"\d+")

Location = Literal["memory", "disk", "bucket"]


class Listed(NamedTuple):
    """The little that searching and sorting need of a registration."""

    serial: int
    name: str
    version: int
    kind: str
    cache: str
    state: str
    is_adapter: bool

    @property
    def label(self) -> str:
        return self.name if self.kind == "operator" else f"{self.name}:{self.version}"


Listing = dict[int, Listed]
"""By serial, in the order of their names, with "net-2" before "net-10"."""


class Catalogue:
    """Reads a store's registry, and adds the failures that this process knows of."""

    def __init__(
        self, registry: Registry, loaded: LoadedModels, budget: MemoryBudget | None
    ) -> None:
        self._registry, self._loaded, self._budget = registry, loaded, budget
        self._listing_lock, self._families_lock = fork_safe_lock(), fork_safe_lock()
        self._generation, self._position, self._listing = -1, 0, Listing()
        self._too_large: set[int] = set()
        self._keys: dict[int, tuple[str, ...]] = {}
        self._families: tuple[Listing, dict[int, Family]] = {}, {}

    @property
    def generation(self) -> int:
        """A number that grows with each change to the store."""
        return self._registry.published[0]

    def find(self, name: str, version: int) -> Registration | None:
        """Return one version of a name, or None if there is no such version."""
        found = self._registry.find(name, version)
        return found and self._loaded.with_failure(found)

    def versions(self, name: str, *, only_loaded: bool = False) -> list[int]:
        """Return the numbers of a name's versions, in order. An unknown name has none."""
        return self._registry.versions(name, only_loaded=only_loaded)

    def promoted_or_highest(self, name: str) -> int | None:
        """Return the number of the version that stands for a name, or None if it is unknown."""
        return self._registry.promoted_or_highest(name)

    def existing(self, versions: Collection[tuple[str, int]]) -> set[tuple[str, int]]:
        """Return those of these names and versions that are registered."""
        return self._registry.usage.existing(versions)

    def config(self, name: str) -> ModelConfig | None:
        """Return a name's configuration, if it has one."""
        return self._registry.name_record(name).config

    def on_disk(self) -> list[Registration]:
        """Return the versions that can be loaded without a bucket, which for most stores is all."""
        registry = self._registry
        if registry.database.is_replica:
            found = (registry.find(name, version) for name, version, _ in registry.mirror.fetched())
            return [self._loaded.with_failure(each) for each in found if each and each.version > 0]
        return list(map(self._loaded.with_failure, registry.registrations()))

    def share(self, registration: Registration) -> Share:
        """Return how many of its bytes another registration reads too, and how many none does."""
        sizes = {use.key: use.bytes for use in registration.uses}
        own_uses = Counter(use.key for use in registration.uses)
        references = self._registry.usage.references(registration.cache, sizes)
        shared = sum(sizes[key] for key, _, total in references if total > own_uses[key])
        return Share((), shared, sum(sizes.values()) - shared)

    def location(self, registration: Registration) -> Location:
        """Return the nearest place that has a version. Without a budget, that is for one worker."""
        if registration.is_stub:
            return "bucket"
        return "memory" if self._loaded.holds(registration.serial) else "disk"

    def listing(self) -> Listing:
        """Return a short row for every registration."""
        listing = self._stored_listing()
        failed = {each.serial for each in self._loaded.failed()} & listing.keys()
        return listing | {serial: listing[serial]._replace(state="failed") for serial in failed}

    def _stored_listing(self) -> Listing:
        with self._listing_lock:
            position = self._registry.mirror.position  # A deferred name changes no generation.
            if (self._generation, self._position) != (self._registry.published[0], position):
                generation, heads = self._registry.usage.short_rows()
                if self._budget:  # A serial is the generation that added it.
                    self._too_large.update(
                        self._registry.usage.larger_than(self._budget.limit, self._generation)
                    )
                heads.sort(key=lambda head: (_NUMBER.sub(_padded, head[1].lower()), *head[1:3]))
                listing = {head[0]: Listed._make(head) for head in heads}
                for serial in self._too_large & listing.keys():
                    if listing[serial].state == "ready":
                        listing[serial] = listing[serial]._replace(state="failed")
                self._generation, self._position, self._listing = generation, position, listing
            return self._listing

    def families(self) -> tuple[Listing, dict[int, Family]]:
        """Return a listing, and the family of each of its serials that has weights."""
        with self._families_lock:
            if (listing := self._stored_listing()) is not self._families[0]:
                self._families = listing, self._read_families(listing)
            return self._families

    def _read_families(self, listing: Listing) -> dict[int, Family]:
        # An entry has no size if its last user has just been deleted.
        sizes = defaultdict[str, dict[str, int]](lambda: defaultdict(int))
        for cache, key, nbytes in self._registry.usage.entry_sizes():
            sizes[cache][key] = nbytes
        keys = {serial: self._keys.get(serial, ()) for serial in listing}
        for serial, found in self._registry.usage.keys_of(sorted(keys.keys() - self._keys.keys())):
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
