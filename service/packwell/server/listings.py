"""Searched and sorted pages of a server's registrations and of their families."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.errors import NotFound
from packwell.server.inference_service import InferenceService
from packwell.server.metrics.recorder import BUCKET_SECONDS, Series
from packwell.server.overview import Traffic, traffic
from packwell.store import Store
from packwell.store.catalogue import Listed
from packwell.store.families import Family

Item = TypeVar("Item")
Order = Literal["state", "name", "newest", "own_bytes", "runs", "failures", "latency", "waiting"]

_MOST_BLOCKS = 32  # The smaller ones of a family count only in its sums.
_UNCALLED = Series()
_STATES = {"failed": 2, "ready": 1, "unloaded": 0}
# The greatest goes first, and equals stay in the order of their names.
_ORDERS: Mapping[Order, Callable[[Listed, Series], float | tuple[int, int]]] = {
    "state": lambda each, series: (_STATES[each.state], series.count + series.failures),
    "name": lambda each, series: 0,
    "newest": lambda each, series: each.serial,
    "own_bytes": lambda each, series: each.share.own_bytes,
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
    every, series = _with_failures(service.store), service.metrics.every_series()
    found, key = selection.matching(every), _ORDERS[order]
    found.sort(key=lambda each: key(each, series.get(each[1:3], _UNCALLED)), reverse=True)
    rows: list[Row] = []
    for each in selection.page(found):
        # Unless it was deleted meanwhile.
        if record := service.store.registrar.registry.find(each.name, each.version):
            record = service.store.registrar.loaded_models.with_failure(record)
            rows.append(
                {
                    **_member(each),
                    "type": record.type,
                    "cache": record.cache,
                    "state": record.state,
                    "reason": record.failure,
                    "traffic": traffic([series.get((each.name, each.version), _UNCALLED)]),
                }
            )
    states = Counter(each.state for each in every)
    return {
        "total": len(found),
        "states": {state: states[state] for state in _STATES},
        "latency_bounds": list(BUCKET_SECONDS),
        "registrations": rows,
    }


def families(store: Store, selection: Selection) -> Families:
    """Those of several members, the greatest saving first."""
    listed = store.catalogue.current()
    found = dict.fromkeys(each.family for each in selection.matching(listed.values()))
    shared = [family for family in found if family and len(family.members) > 1]
    shared.sort(key=lambda family: -family.bytes_saved)
    return {"total": len(shared), "families": [_sums(f, listed) for f in selection.page(shared)]}


def family(store: Store, name: str, version: int | None, selection: Selection) -> FamilyPage:
    """That of one registration. The members that add most come first."""
    record = store.registrar.registry.named(name, version=version)[-1]
    listed = store.catalogue.current()
    if not (own := listed.get(record.serial)) or not (found := own.family):
        raise NotFound(f"{record.kind} {record.label!r} has no weights, and so no family")
    largest = sorted(found.blocks, key=lambda block: -block.bytes)[:_MOST_BLOCKS]
    places = {block: n for n, block in enumerate(sorted(largest, key=lambda block: -block.users))}
    members = selection.matching(each for each in listed.values() if each.family is found)
    members.sort(key=lambda each: -each.share.own_bytes)
    return {
        **_sums(found, listed),
        "blocks": [{"users": b.users, "entries": b.entries, "bytes": b.bytes} for b in places],
        "total": len(members),
        "members": [
            {**_member(each), "blocks": sorted(places[b] for b in each.share.blocks if b in places)}
            for each in selection.page(members)
        ],
    }


def _with_failures(store: Store) -> list[Listed]:
    failed = {record.serial for record in store.registrar.loaded_models.failed()}
    limit = store.budget.limit if store.budget else float("inf")

    def has_failed(each: Listed) -> bool:
        return each.serial in failed or each.share.own_bytes + each.share.shared_bytes > limit

    return [
        each._replace(state="failed") if each.state == "ready" and has_failed(each) else each
        for each in store.catalogue.current().values()
    ]


def _member(each: Listed) -> Member:
    return {
        "name": each.name,
        "version": each.version,
        "kind": each.kind,
        "own_bytes": each.share.own_bytes,
        "shared_bytes": each.share.shared_bytes,
    }


def _sums(found: Family, listed: Mapping[int, Listed]) -> FamilySums:
    oldest = listed[min(found.members)]
    return {
        "base": _member(oldest),
        "cache": oldest.cache,
        "size": len(found.members),
        "shared_bytes": found.shared_bytes,
        "own_bytes": found.own_bytes,
        "bytes_saved": found.bytes_saved,
    }
