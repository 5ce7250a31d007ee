"""Who uses a cache's entries: processes under their leases, and registrations that outlive them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from packwell.cache.index import Index
from packwell.cache.leases import Leases
from packwell.cache.records import EntryInfo


def bytes_saved(nbytes: int, references: int) -> int:
    """Return what sharing saves on one entry: each reference but the first would hold a copy."""
    return nbytes * max(references - 1, 0)


class Counts(NamedTuple):
    """A sum over the users that are loaded, and the same over all."""

    live: int = 0
    total: int = 0


class Registrations(Protocol):
    """The users that outlive processes. A store keeps their sums, so as never to list them."""

    def references(self, keys: Collection[str]) -> Mapping[str, Counts]:
        """Count the references to each key. Keys without a user may be left out."""

    def names(self, keys: Collection[str]) -> Mapping[str, Collection[str]]:
        """Name the users of each key."""

    def bytes_saved(self) -> Counts:
        """Return what the registrations save among themselves."""


class NoRegistrations:
    """The `Registrations` of a cache that belongs to no store."""

    def references(self, keys: Collection[str]) -> Mapping[str, Counts]:
        return {}

    def names(self, keys: Collection[str]) -> Mapping[str, Collection[str]]:
        return {}

    def bytes_saved(self) -> Counts:
        return Counts()


@dataclass(frozen=True)
class Usage:
    """Joins both kinds of user. Every method needs the index in a write transaction."""

    leases: Leases
    registrations: Registrations

    def unused(self, index: Index, keys: Collection[str]) -> list[str]:
        """Return those of `keys` that neither a process nor a registration uses."""
        held, named = index.held(self.leases.active(), keys), self.registrations.references(keys)
        return [key for key in keys if key not in held and key not in named]

    def describe(self, index: Index, sizes: Mapping[str, int]) -> list[EntryInfo]:
        """Return these entries with their live references and the names of their users."""
        held = index.references(self.leases.active())
        named, names = self.registrations.references(sizes), self.registrations.names(sizes)
        return [
            EntryInfo(key, size, held[key] + named.get(key, Counts()).live, (*names.get(key, ()),))
            for key, size in sizes.items()
        ]

    def bytes_saved(self, index: Index) -> Counts:
        """Return the registrations' own sums, with what the processes' references add to them."""
        held = index.references(self.leases.active())
        named = self.registrations.references(held)
        live, total = self.registrations.bytes_saved()
        for key, nbytes in index.sizes(held).items():
            before, more = named.get(key, Counts()), held[key]
            live += bytes_saved(nbytes, before.live + more) - bytes_saved(nbytes, before.live)
            total += bytes_saved(nbytes, before.total + more) - bytes_saved(nbytes, before.total)
        return Counts(live, total)
