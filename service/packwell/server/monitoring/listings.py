"""Searches, sorts and pages a server's registrations and their families, for the console.

A family is a group of registrations that have cache entries in common.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.errors import Forbidden, NotFound
from packwell.server.monitoring.overview import Traffic, traffic
from packwell.server.monitoring.recorder import BUCKET_SECONDS, MetricsRecorder, Series
from packwell.store import (
    Family,
    Key,
    Listed,
    Listing,
    Location,
    Principal,
    Registration,
    Share,
    Store,
)

Item = TypeVar("Item")
Order = Literal["state", "name", "newest", "own_bytes", "runs", "failures", "latency", "waiting"]

_MOST_BLOCKS = 32  # The smaller ones of a family count only in its sums.
_UNCALLED = Series()
_NO_SHARE = Share((), 0, 0)
_STATES = {"failed": 2, "ready": 1, "unloaded": 0}
# The greatest goes first, and equals stay in the order of their names.
_ORDERS: Mapping[Order, Callable[[Listed, Series], float | tuple[int, int]]] = {
    "state": lambda item, series: (_STATES[item.state], series.count + series.failures),
    "name": lambda item, series: 0,
    "newest": lambda item, series: item.serial,
    "runs": lambda item, series: series.count + series.failures,
    "failures": lambda item, series: series.failures,
    "latency": lambda item, series: series.ns / (series.count or 1),
    "waiting": lambda item, series: series.phases.queue / (series.count or 1),
}


class Selection(NamedTuple):
    """Selects a page of those whose label contains `search`, or whose cache it is, in any case."""

    search: str
    offset: int
    limit: int

    def matching(self, items: Iterable[Listed]) -> list[Listed]:
        text = self.search.strip().lower()
        if not text:
            return list(items)
        return [item for item in items if text in item.label.lower() or text == item.cache.lower()]

    def page(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.offset : self.offset + self.limit]


class Member(TypedDict):
    """A registration. `own_bytes` counts the entries, tables included, that no other one reads."""

    name: str
    version: int
    kind: str
    own_bytes: int
    shared_bytes: int


class BriefTask(TypedDict):
    """What a model does with texts or pictures. Its labels may be too many for a list."""

    kind: str
    label_count: int
    takes_pictures: bool


class Row(TypedDict):
    """A registration. A key is not told what other tenants have a part in, which is None here."""

    name: str
    version: int
    kind: str
    type: str
    task: BriefTask | None
    precision: str | None
    is_default: bool
    cache: str
    state: str
    reason: str | None
    own_bytes: int | None
    shared_bytes: int | None
    location: Location | None
    traffic: Traffic | None


class Registrations(TypedDict):
    """A page of registrations. `states` counts all that the reader sees, whatever the search."""

    total: int
    states: dict[str, int]
    latency_bounds: list[float]
    registrations: list[Row]


class FamilySums(TypedDict):
    """A family, whose oldest member is `base`. It stores `shared_bytes` plus `own_bytes`."""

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
    """A family and a page of its members, whose `blocks` are indices into the family's."""

    blocks: list[Block]
    total: int
    members: list[PlacedMember]


def search_registrations(
    store: Store,
    metrics: MetricsRecorder,
    by: Principal,
    selection: Selection,
    order: Order,
    only_bases: bool,
) -> Registrations:
    """Return a page of the matching registrations that `by` sees, with their bytes and traffic."""
    all_series = {model: each for model, each in metrics.all_series().items() if by.owns(model[0])}

    def series_of(item: Listed | Registration) -> Series:
        return all_series.get((item.name, item.version), _UNCALLED)

    listing = [item for item in store.catalogue.listing().values() if by.sees(item.name)]
    matches = selection.matching(listing)
    if only_bases:
        matches = [item for item in matches if item.kind == "model" and not item.is_adapter]
    if order == "own_bytes":  # No other order has to wait for the families.
        if isinstance(by, Key):
            raise Forbidden("own_bytes depend on other tenants, and are closed to a tenant's key")
        _, by_serial = store.catalogue.families()
        shares = {serial: family.members[serial] for serial, family in by_serial.items()}
        matches.sort(key=lambda item: -shares.get(item.serial, _NO_SHARE).own_bytes)
    else:
        key = _ORDERS[order]
        matches.sort(key=lambda item: key(item, series_of(item)), reverse=True)
    rows = []
    for item in selection.page(matches):
        # It may have been deleted since the listing was made.
        if registration := store.catalogue.find(item.name, item.version):
            rows.append(_row(store, by, registration, series_of(registration)))
    states = Counter(item.state for item in listing)
    return {
        "total": len(matches),
        "states": {state: states[state] for state in _STATES},
        "latency_bounds": list(BUCKET_SECONDS),
        "registrations": rows,
    }


def search_families(store: Store, selection: Selection) -> Families:
    """Return a page of the families with several members and a match, the greatest saving first."""
    listing, by_serial = store.catalogue.families()
    matches = selection.matching(listing.values())
    families = dict.fromkeys(by_serial.get(item.serial) for item in matches)
    shared = [family for family in families if family and len(family.members) > 1]
    shared.sort(key=lambda family: -family.bytes_saved)
    page = [_sums(family, listing) for family in selection.page(shared)]
    return {"total": len(shared), "families": page}


def describe_family(
    store: Store, name: str, version: int | None, selection: Selection
) -> FamilyPage:
    """Describe a registration's family, with a page of its members: those that add most first."""
    version = version or max(store.catalogue.versions(name), default=None)
    registration = store.registration(name, version)
    listing, by_serial = store.catalogue.families()
    if not (family := by_serial.get(registration.serial)):
        raise NotFound(
            f"{registration.kind} {registration.label!r} has no weights, and so no family"
        )
    blocks = sorted(family.blocks, key=lambda block: -block.bytes)[:_MOST_BLOCKS]
    blocks.sort(key=lambda block: -block.users)
    positions = {block: position for position, block in enumerate(blocks)}
    shares = family.members
    members = selection.matching(item for item in listing.values() if item.serial in shares)
    members.sort(key=lambda item: -shares[item.serial].own_bytes)

    def placed(item: Listed) -> PlacedMember:
        share = shares[item.serial]
        used = sorted(positions[block] for block in share.blocks if block in positions)
        return {**_member(item, share), "blocks": used}

    return {
        **_sums(family, listing),
        "blocks": [
            {"users": block.users, "entries": block.entries, "bytes": block.bytes}
            for block in blocks
        ],
        "total": len(members),
        "members": list(map(placed, selection.page(members))),
    }


def _row(store: Store, by: Principal, registration: Registration, series: Series) -> Row:
    catalogue, name, version = store.catalogue, registration.name, registration.version
    location = None if isinstance(by, Key) else catalogue.location(registration)
    share = catalogue.share(registration) if location in ("memory", "disk") else None
    return {
        "name": name,
        "version": version,
        "kind": registration.kind,
        "type": registration.type,
        "task": _task(registration),
        "precision": registration.precision,
        "is_default": version == catalogue.promoted_or_highest(name),
        "cache": registration.cache,
        "state": registration.state,
        "reason": _reason(registration),
        "own_bytes": share.own_bytes if share else None,
        "shared_bytes": share.shared_bytes if share else None,
        "location": location,
        "traffic": traffic([series]) if by.owns(name) else None,
    }


def _task(registration: Registration) -> BriefTask | None:
    if not (task := registration.task):
        return None
    takes_pictures = task["max_tokens"] is None
    return {
        "kind": task["kind"],
        "label_count": len(task["labels"]),
        "takes_pictures": takes_pictures,
    }


def _reason(registration: Registration) -> str | None:
    """Return why a registration is not ready, or None if its state says that already."""
    return registration.reason if registration.reason not in ("", registration.state) else None


def _member(item: Listed, share: Share) -> Member:
    return {
        "name": item.name,
        "version": item.version,
        "kind": item.kind,
        "own_bytes": share.own_bytes,
        "shared_bytes": share.shared_bytes,
    }


def _sums(family: Family, listing: Listing) -> FamilySums:
    oldest = listing[min(family.members)]
    return {
        "base": _member(oldest, family.members[oldest.serial]),
        "cache": oldest.cache,
        "size": len(family.members),
        "shared_bytes": family.shared_bytes,
        "own_bytes": family.own_bytes,
        "bytes_saved": family.bytes_saved,
    }
