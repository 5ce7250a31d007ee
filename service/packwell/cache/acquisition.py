"""Look-ups and restores for `weights_cache`. A model's entries enter together, or not at all.

Keys' locks may be held when a transaction on the index begins, but are never taken inside one.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from packwell.cache.backends import UnusableEntry, Variant
from packwell.cache.database import DamagedDatabase, Database, deferring, outside_transactions
from packwell.cache.eviction import Evictor
from packwell.cache.index import Index, opened_index
from packwell.cache.records import Entry, Request
from packwell.cache.sessions import pack_in_memory
from packwell.errors import Error, InvalidParameter, InvalidState, StorageFull, Unavailable

DURABLE = "source"
"""The layout of an entry that has no file in the cache: see `Request.durable`."""

_INDEX_UNUSABLE = (StorageFull, DamagedDatabase, Unavailable)
_KEY = re.compile(r"[0-9a-f]{2,128}")
_LAYOUT = re.compile(r"[\w.+=-]{1,120}", re.ASCII)
_FINGERPRINT = re.compile(r"-[0-9a-f]{8}$")  # of the packer, at the end of a layout's name


class _Admission(NamedTuple):
    lease: str
    known: Collection[str]  # the keys that the index had before
    misses: Collection[str] = ()


class Acquisition:
    """Counts look-ups and restores, packs what is new, and maps the rest."""

    def __init__(self, database: Database, evictor: Evictor) -> None:
        self._database, self._evictor = database, evictor
        self._backend, self._leases = evictor.backend, evictor.usage.leases
        self._released: deque[tuple[str, str]] = deque()

    def look_up(self, requests: Sequence[Request]) -> list[Entry]:
        _check(requests)
        packed: dict[str, np.ndarray] = {}
        outcome, shards = self._admit(requests, packed), set[str]()
        while not isinstance(outcome, _Admission):
            shards.update(request.key[:2] for request in outcome)
            outcome = self._pack_and_admit(requests, packed := {}, shards)
        return self._entries(requests, outcome, packed)

    def restore(self, requests: Sequence[Request]) -> list[Entry]:
        _check(requests)
        keys = [request.key for request in requests]
        try:
            with opened_index(self._database) as index:
                index.count("restored", len(keys))
                known = index.sizes(keys)
                admission = _Admission(self._add_references(index, requests), known)
        except _INDEX_UNUSABLE:  # What is registered must go on serving, counted or not.
            admission = _Admission("", keys)
        return self._entries(requests, admission, {})

    def discard(self, keys: Collection[str]) -> None:
        """Remove those of these entries that nothing uses."""
        with suppress(*_INDEX_UNUSABLE), opened_index(self._database) as index:
            self._evictor.remove_unused(index, among=keys)

    def _pack_and_admit(
        self, requests: Sequence[Request], packed: dict[str, np.ndarray], shards: set[str]
    ) -> _Admission | list[Request]:
        """Pack and admit, unless a key outside the locked shards has been evicted meanwhile."""
        with ExitStack() as locks, ExitStack() as unindexed:
            for shard in sorted(shards):
                locks.enter_context(self._backend.lock_key(shard))
            # Whoever we waited for may have packed them, or finalized or filled the cache.
            while not isinstance(outcome := self._admit(requests, packed), _Admission):
                if any(request.key[:2] not in shards for request in outcome):
                    return outcome
                for request in outcome:
                    unindexed.callback(self._backend.remove, _variant(request))
                    packed[request.key] = self._save(request)
            unindexed.pop_all()
        return outcome

    def _save(self, request: Request) -> np.ndarray:
        if request.durable:
            return request.durable()
        return self._backend.save(_variant(request), pack_in_memory(request))

    def _admit(
        self, requests: Sequence[Request], packed: Mapping[str, np.ndarray]
    ) -> _Admission | list[Request]:
        """Count the look-ups and refer to their entries, or list those to be packed first."""
        keys = {request.key for request in requests}
        with opened_index(self._database) as index:
            known = index.sizes(keys)
            layers = [request for request in requests if not request.is_table]
            # Such a cache accepted the model when it knew no tables, and so must now.
            restores = index.totals().predates_tables and all(r.key in known for r in layers)
            counted = layers if restores else requests
            new = {r.key: r for r in reversed(counted) if r.key not in known}
            nbytes = sum(request.nbytes for request in new.values())
            if not (refusal := self._refusal(index, counted, new, nbytes, keys)):
                if unpacked := [request for key, request in new.items() if key not in packed]:
                    return unpacked[::-1]
                if new:
                    self._evictor.make_room(index, nbytes, keys)
                for request in reversed(new.values()):
                    index.add(_variant(request), request.nbytes)
                index.mark_used(request.key for request in counted)
                index.count("hits", len(counted) - len(new))
                index.count("misses", len(new))
                index.count("restored", len(requests) - len(counted))
                return _Admission(self._add_references(index, requests), known, new)
        raise refusal

    def _refusal(
        self,
        index: Index,
        requests: Sequence[Request],
        new: Collection[str],
        nbytes: int,
        keep: Collection[str],
    ) -> Error | None:
        """Count and return the reason why these weights may not enter. Raising would roll back."""
        if requests and index.state == "hard":
            index.count("rejected")
            reason = "the cache is hard-finalized: it creates no operator or model with weights"
            return InvalidState(_about(requests[0], reason))
        if not new:
            return None
        is_open = index.state == "open"
        shortfall = self._evictor.shortfall(index, nbytes, keep) if is_open else nbytes + 1
        if not shortfall:
            return None
        # They count as if they had been made in turn, up to the first that has no room.
        room, unseen = nbytes - shortfall, set(new)
        for request in requests:
            index.count("misses" if (is_miss := request.key in unseen) else "hits")
            unseen.discard(request.key)
            if is_miss and (room := room - request.nbytes) < 0:
                break
        index.count("rejected")
        if is_open:
            return StorageFull(
                f"the cache has no room for {nbytes} more bytes: with every unused entry evicted "
                f"it would still be {shortfall} bytes past its max_bytes of {index.max_bytes}"
            )
        reason = (
            "the cache is soft-finalized and does not hold these weights "
            f"(key {request.key[:16]}): it accepts only weights that it already has"
        )
        return InvalidState(_about(request, reason))

    def _add_references(self, index: Index, requests: Sequence[Request]) -> str:
        if not requests:
            return ""
        if not self._leases.held:
            index.drop_expired_leases(but=self._leases.active())
        for request in requests:
            if request.durable:
                index.add(_variant(request), request.nbytes)
        index.add_references(lease := self._leases.acquire(), (each.key for each in requests))
        return lease

    def _entries(
        self, requests: Sequence[Request], admission: _Admission, packed: dict[str, np.ndarray]
    ) -> list[Entry]:
        """Map accepted weights. Of several requests for one new key, the first is the miss."""
        # Nobody can ask a dropped private cache about references, so entries let it be collected.
        owner = (lambda: self) if self._database.path else weakref.ref(self)
        releases = [partial(_release, owner, admission.lease, each.key) for each in requests]
        try:
            for request in requests:
                if request.key not in packed:
                    packed[request.key] = self._load(request, request.key in admission.known)
        except BaseException:
            with deferring():
                for release in releases:
                    release()
            self.discard(admission.misses)
            raise
        misses, entries = set(admission.misses), []
        for (key, *_), release in zip(requests, releases, strict=True):
            entries.append(Entry(key, key not in misses, packed[key], release))
            misses.discard(key)
        return entries

    def _load(self, request: Request, is_indexed: bool) -> np.ndarray:
        if request.durable:
            return request.durable()
        with suppress(UnusableEntry):
            if is_indexed:
                return self._backend.load(_variant(request), request.nbytes)
        return self._rebuild(request, counts=is_indexed or not request.is_table)

    def _rebuild(self, request: Request, counts: bool) -> np.ndarray:
        data, variant = None, _variant(request)
        with suppress(*_INDEX_UNUSABLE), self._backend.lock_key(variant.key):
            reason = None
            try:
                data = self._backend.load(variant, request.nbytes)  # if another has rebuilt it
            except UnusableEntry as unusable:
                reason = unusable.reason
                data = pack_in_memory(request)
                data = self._backend.save(variant, data)
            with opened_index(self._database) as index:
                layouts = index.layouts(variant.key)
                if reason == "missing" and layouts and variant.layout not in layouts:
                    reason = "layout"
                if reason and counts:
                    index.count(f"rebuilt {reason}")
                index.add(variant, request.nbytes)
                for layout in layouts:
                    if _supersedes(variant.layout, layout):
                        self._backend.remove(retired := Variant(variant.key, layout))
                        index.remove_variant(retired)
        # On a full disk, accepted weights go on serving from private memory.
        return pack_in_memory(request) if data is None else data

    def release(self, lease: str, key: str) -> None:
        self._released.append((lease, key))
        outside_transactions(self._remove_released)

    def _remove_released(self) -> None:
        released = [self._released.popleft() for _ in range(len(self._released))]
        # A reference that cannot be ended now, on a full or removed disk, ends with its lease.
        if own := [each for each in released if each[0] and self._leases.is_own(each[0])]:
            with suppress(*_INDEX_UNUSABLE, OSError), opened_index(self._database) as index:
                index.remove_references(own)


def _release(owner: Callable[[], Acquisition | None], lease: str, key: str) -> None:
    if acquisition := owner():
        acquisition.release(lease, key)


def _variant(request: Request) -> Variant:
    return Variant(request.key, DURABLE if request.durable else request.layout)


def _supersedes(layout: str, other: str) -> bool:
    """Whether `other` is what another release's packer made of the same layout."""
    return layout != other and _FINGERPRINT.sub("", layout) == _FINGERPRINT.sub("", other)


def _about(request: Request, reason: str) -> str:
    return f"{request.label}: {reason}" if request.label else reason


def _check(requests: Sequence[Request]) -> None:
    for key, layout, *_ in requests:
        if not _KEY.fullmatch(key):
            raise InvalidParameter(f"cache key {key!r} must be lowercase hexadecimal")
        if not _LAYOUT.fullmatch(layout):
            raise InvalidParameter(
                f"packed layout {layout!r} must be 1 to 120 letters, digits and '._+=-'"
            )
