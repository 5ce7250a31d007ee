"""Carries out a cache's look-ups and restores. A model's entries enter together, or not at all.

Keys' locks may be held when a transaction on the index begins, but are never taken inside one.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from packwell.cache.backends import EntryVariant, UnusableEntry
from packwell.cache.database import DamagedDatabase, Database, deferring, outside_transactions
from packwell.cache.eviction import Evictor
from packwell.cache.index import Index, opened_index
from packwell.cache.records import Entry, Request
from packwell.cache.sessions import pack_in_memory
from packwell.errors import Error, InvalidParameter, InvalidState, StorageFull, Unavailable

DURABLE = "source"
"""The index gives this layout to an entry that has no file in the cache: see `Request.durable`."""

_INDEX_UNUSABLE = (StorageFull, DamagedDatabase, Unavailable)
_KEY = re.compile(r"[0-9a-f]{2,128}")
_LAYOUT = re.compile(r"[\w.+=-]{1,120}", re.ASCII)
_FINGERPRINT = re.compile(r"-[0-9a-f]{8}$")  # of the packer, at the end of a layout's name


class _Admission(NamedTuple):
    """Records that the index has accepted some requests, and holds references for them."""

    lease: str  # which holds the references, or is empty if none could be recorded
    indexed: Collection[str]  # the keys that the index had before
    misses: Collection[str] = ()  # the keys that were added
    elsewhere: bool = False  # whether another cache accepted them, so that this may lack any


class Acquisition:
    """Counts look-ups and restores, packs what is new, and maps the rest."""

    def __init__(self, database: Database, evictor: Evictor) -> None:
        self._database, self._evictor = database, evictor
        self._backend = evictor.backend
        self._leases = evictor.usage.leases
        self._released: deque[tuple[str, str]] = deque()  # leases and keys, until a transaction

    def look_up(
        self, requests: Sequence[Request], known: Container[str] | None = None
    ) -> list[Entry]:
        """Return an entry for each request, packing new weights, or raise if the cache refuses.

        With `known`, the cache refuses as it would if it held just those keys.

        Packing happens outside any transaction, under the locks of the new keys' shards. If another
        key is evicted meanwhile, the attempt is repeated with that key's shard locked too.
        """
        _check_names(requests)
        packed: dict[str, np.ndarray] = {}
        shards: set[str] = set()
        outcome = self._admit(requests, packed, known)
        while not isinstance(outcome, _Admission):
            shards.update(request.key[:2] for request in outcome)
            packed = {}  # A failed attempt has removed its files.
            outcome = self._pack_and_admit(requests, packed, known, shards)
        return self._entries(requests, outcome, packed)

    def restore(self, requests: Sequence[Request], elsewhere: bool = False) -> list[Entry]:
        """Return entries for weights that were accepted before, which no state or bound refuses."""
        _check_names(requests)
        keys = [request.key for request in requests]
        try:
            with opened_index(self._database) as index:
                index.count("restored", len(keys))
                indexed = index.sizes(keys)
                lease = self._add_references(index, requests)
                admission = _Admission(lease, indexed, elsewhere=elsewhere)
        except _INDEX_UNUSABLE:  # What is registered must go on serving, counted or not.
            admission = _Admission("", keys)
        return self._entries(requests, admission, {})

    def discard(self, keys: Collection[str]) -> None:
        """Remove the entries with these keys, except those that are in use."""
        with suppress(*_INDEX_UNUSABLE), opened_index(self._database) as index:
            self._evictor.remove_unused(index, among=keys)

    def _pack_and_admit(
        self,
        requests: Sequence[Request],
        packed: dict[str, np.ndarray],
        known: Container[str] | None,
        shards: set[str],
    ) -> _Admission | list[Request]:
        """Lock `shards`, pack the new weights into `packed`, and admit the requests.

        If a key in another shard needs packing too, return the requests that need it instead.
        """
        with ExitStack() as locks, ExitStack() as remove_on_failure:
            for shard in sorted(shards):
                locks.enter_context(self._backend.lock_key(shard))
            # Whoever we waited for may have packed them, or finalized or filled the cache.
            while not isinstance(outcome := self._admit(requests, packed, known), _Admission):
                if any(request.key[:2] not in shards for request in outcome):
                    return outcome
                for request in outcome:
                    remove_on_failure.callback(self._backend.remove, _variant(request))
                    packed[request.key] = self._save(request)
            remove_on_failure.pop_all()
        return outcome

    def _save(self, request: Request) -> np.ndarray:
        if request.durable:
            return request.durable()
        return self._backend.save(_variant(request), pack_in_memory(request))

    def _admit(
        self,
        requests: Sequence[Request],
        packed: Mapping[str, np.ndarray],
        known: Container[str] | None,
    ) -> _Admission | list[Request]:
        """Count the look-ups, add the new keys and refer to all, in one transaction.

        If some new weights are not in `packed`, change nothing and return their requests instead.
        """
        keys = {request.key for request in requests}
        with opened_index(self._database) as index:
            indexed = index.sizes(keys)
            seen = set(indexed) if known is None else {key for key in keys if key in known}
            counted = _counted_as_look_ups(index, requests, seen)
            refusal = self._refusal(index, counted, seen, tells_sizes=known is None)
            if refusal is None:
                new = {r.key: r for r in reversed(counted) if r.key not in indexed}
                nbytes = sum(request.nbytes for request in new.values())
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
                return _Admission(self._add_references(index, requests), indexed, new)
        raise refusal

    def _refusal(
        self, index: Index, requests: Sequence[Request], seen: Collection[str], tells_sizes: bool
    ) -> Error | None:
        """Count a refusal and return its error, or return None if the keys not `seen` may enter.

        The caller raises the error after the transaction, since raising here would undo the counts.
        """
        if requests and index.state == "hard":
            index.count("rejected")
            reason = "the cache is hard-finalized: it creates no operator or model with weights"
            return InvalidState(_labelled(requests[0], reason))
        new = {request.key: request.nbytes for request in requests if request.key not in seen}
        if not new:
            return None
        if index.state == "open":
            nbytes = sum(new.values())
            shortfall = self._evictor.shortfall(index, nbytes, seen)
            if not shortfall:
                return None
            _count_until_refused(index, requests, new, room=nbytes - shortfall)
            excess = f"{shortfall} bytes " if tells_sizes else ""
            return StorageFull(
                f"the cache has no room for {nbytes} more bytes: with every unused entry evicted "
                f"it would still be {excess}past its max_bytes of {index.max_bytes}"
            )
        request = _count_until_refused(index, requests, new, room=-1)  # Not even 0 bytes fit.
        reason = (
            "the cache is soft-finalized and does not hold these weights "
            f"(key {request.key[:16]}): it accepts only weights that it already has"
        )
        return InvalidState(_labelled(request, reason))

    def _add_references(self, index: Index, requests: Sequence[Request]) -> str:
        """Refer to the requests' entries under this cache's lease, and return that lease."""
        if not requests:
            return ""
        if not self._leases.held:
            index.drop_expired_leases(but=self._leases.active())
        for request in requests:
            if request.durable:
                index.add(_variant(request), request.nbytes)
        lease = self._leases.acquire()
        index.add_references(lease, (request.key for request in requests))
        return lease

    def _entries(
        self, requests: Sequence[Request], admission: _Admission, packed: dict[str, np.ndarray]
    ) -> list[Entry]:
        """Map the admitted weights, and return their entries. A failure undoes the admission.

        Of several requests for one new key, the first is the miss.
        """
        # Nobody can read the references of a dropped private cache, so entries hold it weakly.
        owner = (lambda: self) if self._database.path else weakref.ref(self)
        releases = [partial(_release, owner, admission.lease, request.key) for request in requests]
        try:
            for request in requests:
                if request.key not in packed:
                    packed[request.key] = self._load(request, admission)
        except BaseException:
            with deferring():
                for release in releases:
                    release()
            self.discard(admission.misses)
            raise
        misses = set(admission.misses)
        entries = []
        for (key, *_), release in zip(requests, releases, strict=True):
            entries.append(Entry(key, key not in misses, packed[key], release))
            misses.discard(key)
        return entries

    def _load(self, request: Request, admission: _Admission) -> np.ndarray:
        """Map the bytes of an accepted entry, and pack them again if they cannot be used."""
        if request.durable:
            return request.durable()
        is_indexed = request.key in admission.indexed
        with suppress(UnusableEntry):
            if is_indexed:
                return self._backend.load(_variant(request), request.nbytes)
        may_be_new = request.is_table or admission.elsewhere
        return self._rebuild(request, is_counted=is_indexed or not may_be_new)

    def _rebuild(self, request: Request, is_counted: bool) -> np.ndarray:
        """Pack an accepted entry again, and remove what older packers made of the same layout."""
        variant = _variant(request)
        data = None
        with suppress(*_INDEX_UNUSABLE), self._backend.lock_key(variant.key):
            reason = None
            try:
                # Another process may have rebuilt it while we waited for the lock.
                data = self._backend.load(variant, request.nbytes)
            except UnusableEntry as unusable:
                reason = unusable.reason
                data = pack_in_memory(request)  # It stays in `data` if saving fails.
                data = self._backend.save(variant, data)
            with opened_index(self._database) as index:
                layouts = index.layouts(variant.key)
                if reason == "missing" and layouts and variant.layout not in layouts:
                    reason = "layout"
                if reason and is_counted:
                    index.count(f"rebuilt {reason}")
                index.add(variant, request.nbytes)
                for layout in layouts:
                    if _supersedes(variant.layout, layout):
                        retired = EntryVariant(variant.key, layout)
                        self._backend.remove(retired)
                        index.remove_variant(retired)
        # On a full disk, accepted weights go on serving from private memory.
        return pack_in_memory(request) if data is None else data

    def release(self, lease: str, key: str) -> None:
        """End one reference, as soon as this thread is outside any transaction."""
        self._released.append((lease, key))
        outside_transactions(self._remove_released)

    def _remove_released(self) -> None:
        released = [self._released.popleft() for _ in range(len(self._released))]
        # A reference that cannot be ended now, on a full or removed disk, ends with its lease.
        held = [(lease, key) for lease, key in released if lease and self._leases.is_own(lease)]
        if held:
            with suppress(*_INDEX_UNUSABLE, OSError), opened_index(self._database) as index:
                index.remove_references(held)


def _counted_as_look_ups(
    index: Index, requests: Sequence[Request], indexed: Collection[str]
) -> Sequence[Request]:
    """Return the requests that count as look-ups. The others count as restores.

    A cache that predates tables accepted models without them. So if it has all of a model's
    layers, it must accept that model's tables in any state.
    """
    layers = [request for request in requests if not request.is_table]
    if index.totals().predates_tables and all(layer.key in indexed for layer in layers):
        return layers
    return requests


def _count_until_refused(
    index: Index, requests: Sequence[Request], new: Collection[str], room: int
) -> Request:
    """Count the look-ups as if they were made in turn, and return the first that exceeds `room`."""
    unseen = set(new)
    for request in requests:
        if request.key not in unseen:
            index.count("hits")
            continue
        index.count("misses")
        unseen.remove(request.key)
        room -= request.nbytes
        if room < 0:
            break
    index.count("rejected")
    return request


def _release(owner: Callable[[], Acquisition | None], lease: str, key: str) -> None:
    if acquisition := owner():
        acquisition.release(lease, key)


def _variant(request: Request) -> EntryVariant:
    return EntryVariant(request.key, DURABLE if request.durable else request.layout)


def _supersedes(layout: str, other: str) -> bool:
    """Return whether `other` is what another release's packer made of the same layout."""
    return layout != other and _FINGERPRINT.sub("", layout) == _FINGERPRINT.sub("", other)


def _labelled(request: Request, reason: str) -> str:
    return f"{request.label}: {reason}" if request.label else reason


def _check_names(requests: Sequence[Request]) -> None:
    for key, layout, *_ in requests:
        if not _KEY.fullmatch(key):
            raise InvalidParameter(f"cache key {key!r} must be lowercase hexadecimal")
        if not _LAYOUT.fullmatch(layout):
            raise InvalidParameter(
                f"packed layout {layout!r} must be 1 to 120 letters, digits and '._+=-'"
            )
