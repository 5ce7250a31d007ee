"""Searched and sorted pages of a server's registrations and of their families."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.errors import NotFound
from packwell.server.inference.service import InferenceService
from packwell.server.monitoring.overview import Traffic, traffic
from packwell.server.monitoring.recorder import BUCKET_SECONDS, Series
from packwell.store import Family, Listed, Listing, Registration, Share, Store

Item = TypeVar("Item")
Order = Literal["state", "name", "newest", "own_bytes", "runs", "failures", "latency", "waiting"]

_MOST_BLOCKS = 32  # The smaller ones of a family count only in its sums.
_UNCALLED = Series()
_NO_SHARE = Share((), 0, 0)
_STATES = {"failed": 2, "ready": 1, "unloaded": 0}
# The greatest goes first, and equals stay in the order of their names.
_ORDERS: Mapping[Order, Callable[[Listed, Series], float | tuple[int, int]]] = {
    "state": lambda each, series: (_STATES[each.state], series.count + series.failures),
    "name": lambda each, series: 0,
    "newest": lambda each, series: each.serial,
    "runs": lambda each, series: series.count + series.failures,
    "failures": lambda each, series: series.failures,
    "latency": lambda each, series: series.ns / (series.count or 1),
    "waiting": lambda each, series: series.phases.queue / (series.count or 1),
}


class Selection(NamedTuple):
    """A page of those whose label holds `search`, in any case."""

    search: str
    offset: int
    limit: int

    def matching(self, every: Iterable[Listed]) -> list[Listed]:
        text = self.search.strip().lower()
        return [each for each in every if text in each.label.lower()] if text else list(every)

    def page(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.offset : self.offset + self.limit]


class Member(TypedDict):
    """`own_bytes` are of the entries that no other registration reads, tables included."""

    name: str
    version: int
    kind: str
    own_bytes: int
    shared_bytes: int


class Row(Member):
    type: str
    cache: str
    state: str
    reason: str | None
    traffic: Traffic


class Registrations(TypedDict):
    """`states` counts all, whatever the search."""

    total: int
    states: dict[str, int]
    latency_bounds: list[float]
    registrations: list[Row]


class FamilySums(TypedDict):
    """`base` is the oldest member. The family stores `shared_bytes` and `own_bytes`."""

    base: Member
    cache: str
    size: int
    shared_bytes: int
    own_bytes: int
    bytes_saved: int


class Families(TypedDict):
    total: int
    families: list[FamilySums]


class Block(TypedDict):
    users: int
    entries: int
    bytes: int


class PlacedMember(Member):
    blocks: list[int]


class FamilyPage(FamilySums):
    """A member's `blocks` are positions in the family's."""

    blocks: list[Block]
    total: int
    members: list[PlacedMember]


def registrations(service: InferenceService, selection: Selection, order: Order) -> Registrations:
    store, series = service.store, service.metrics.every_series()
    every = store.catalogue.listing().values()
    found = selection.matching(every)
    if order == "own_bytes":  # No other order has to wait for the families.
        _, by_serial = store.catalogue.families()
        shares = {serial: family.members[serial] for serial, family in by_serial.items()}
        found.sort(key=lambda each: -shares.get(each.serial, _NO_SHARE).own_bytes)
    else:
        key = _ORDERS[order]
        found.sort(key=lambda each: key(each, series.get(each[1:3], _UNCALLED)), reverse=True)
    # Unless one was deleted meanwhile.
    records = (store.catalogue.find(*each[1:3]) for each in selection.page(found))
    states = Counter(each.state for each in every)
    return {
        "total": len(found),
        "states": {state: states[state] for state in _STATES},
        "latency_bounds": list(BUCKET_SECONDS),
        "registrations": [
            _row(store, r, series.get((r.name, r.version), _UNCALLED))
            for r in filter(None, records)
        ],
    }


def families(store: Store, selection: Selection) -> Families:
    """Those of several members, the greatest saving first."""
    listing, by_serial = store.catalogue.families()
    found = dict.fromkeys(by_serial.get(e.serial) for e in selection.matching(listing.values()))
    shared = [family for family in found if family and len(family.members) > 1]
    shared.sort(key=lambda family: -family.bytes_saved)
    return {"total": len(shared), "families": [_sums(f, listing) for f in selection.page(shared)]}


def family(store: Store, name: str, version: int | None, selection: Selection) -> FamilyPage:
    """That of one registration. The members that add most come first."""
    record = store.registration(name, version or max(store.catalogue.versions(name), default=None))
    listing, by_serial = store.catalogue.families()
    if not (found := by_serial.get(record.serial)):
        raise NotFound(f"{record.kind} {record.label!r} has no weights, and so no family")
    largest = sorted(found.blocks, key=lambda block: -block.bytes)[:_MOST_BLOCKS]
    places = {block: n for n, block in enumerate(sorted(largest, key=lambda block: -block.users))}
    shares = found.members
    members = selection.matching(each for each in listing.values() if each.serial in shares)
    members.sort(key=lambda each: -shares[each.serial].own_bytes)

    def placed(each: Listed) -> PlacedMember:
        share = shares[each.serial]
        blocks = sorted(places[block] for block in share.blocks if block in places)
        return {**_member(each, share), "blocks": blocks}

    return {
        **_sums(found, listing),
        "blocks": [{"users": b.users, "entries": b.entries, "bytes": b.bytes} for b in places],
        "total": len(members),
        "members": list(map(placed, selection.page(members))),
    }


def _row(store: Store, record: Registration, series: Series) -> Row:
    return {
        **_member(record, store.catalogue.share(record)),
        "type": record.type,
        "cache": record.cache,
        "state": record.state,
        "reason": _reason(record),
        "traffic": traffic([series]),
    }


def _reason(record: Registration) -> str | None:
    """Return why it is not ready, unless its state says that already."""
    return record.reason if record.reason not in ("", record.state) else None


def _member(each: Listed | Registration, share: Share) -> Member:
    return {
        "name": each.name,
        "version": each.version,
        "kind": each.kind,
        "own_bytes": share.own_bytes,
        "shared_bytes": share.shared_bytes,
    }


def _sums(found: Family, listing: Listing) -> FamilySums:
    oldest = listing[min(found.members)]
    return {
        "base": _member(oldest, found.members[oldest.serial]),
        "cache": oldest.cache,
        "size": len(found.members),
        "shared_bytes": found.shared_bytes,
        "own_bytes": found.own_bytes,
        "bytes_saved": found.bytes_saved,
    }
