"""Who uses a cache's entries: processes under their leases, and registrations that outlive them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from packwell.cache.index import Index
from packwell.cache.leases import Leases
from packwell.cache.records import EntryInfo, User

Sizes = Callable[[Collection[str]], Mapping[str, int]]


class Counts(NamedTuple):
    """A sum over the users that are loaded, and the same over all."""

    live: int = 0
    total: int = 0


@runtime_checkable
class Registrations(Protocol):
    """The users that outlive processes. A store keeps their sums, so as never to list them."""

    def references(self, keys: Collection[str]) -> Mapping[str, Counts]:
        """Keys without a user may be left out."""

    def names(self, keys: Collection[str]) -> Mapping[str, Collection[str]]: ...

    def bytes_saved(self, sizes: Sizes) -> Counts: ...


@dataclass(frozen=True)
class ListedUsers:
    """`Registrations` from a function that lists them."""

    users: Callable[[], Iterable[User]]

    def references(self, keys: Collection[str] = ()) -> dict[str, Counts]:
        users = list(self.users())
        live = Counter(user.key for user in users if user.live)
        return {key: Counts(live[key], n) for key, n in Counter(u.key for u in users).items()}

    def names(self, keys: Collection[str]) -> dict[str, dict[str, None]]:
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for user in self.users():
            names[user.key][user.name] = None
        return names

    def bytes_saved(self, sizes: Sizes) -> Counts:
        references = self.references()
        return _saved(references, sizes(references))


@dataclass(frozen=True)
class Usage:
    """Every method needs the index in a write transaction."""

    leases: Leases
    registrations: Registrations

    def unused(self, index: Index, keys: Collection[str]) -> list[str]:
        held, named = index.held(self.leases.active(), keys), self.registrations.references(keys)
        return [key for key in keys if key not in held and key not in named]

    def describe(self, index: Index, sizes: Mapping[str, int]) -> list[EntryInfo]:
        held = index.references(self.leases.active())
        named, names = self.registrations.references(sizes), self.registrations.names(sizes)
        return [
            EntryInfo(key, size, held[key] + named.get(key, Counts()).live, (*names.get(key, ()),))
            for key, size in sizes.items()
        ]

    def bytes_saved(self, index: Index) -> Counts:
        """The registrations' own sums, and what the leases' references add to them."""
        held = index.references(self.leases.active())
        sizes, named = index.sizes(held), self.registrations.references(held)
        joint = {key: Counts(*(n + held[key] for n in named.get(key, Counts()))) for key in held}
        sums = (
            self.registrations.bytes_saved(index.sizes),
            _saved(joint, sizes),
            _saved(named, sizes),
        )
        return Counts(*(own + both - twice for own, both, twice in zip(*sums, strict=True)))


def _saved(references: Mapping[str, Counts], sizes: Mapping[str, int]) -> Counts:
    shared = [(size, references[key]) for key, size in sizes.items() if key in references]
    return Counts(*(sum(size * max(n[side] - 1, 0) for size, n in shared) for side in range(2)))
