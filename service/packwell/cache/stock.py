"""Look-ups, restores and removals: the rules that tie a cache's ledger to its packed bytes."""

import re
import sqlite3
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from packwell.cache.backends import Backend, MemoryBackend, UnusableEntry, Variant
from packwell.cache.database import Database, outside_transactions
from packwell.cache.index import Index
from packwell.cache.leases import Leases
from packwell.cache.mapping import freeze, map_zeros
from packwell.cache.records import Entry, EntryInfo, Pack, User
from packwell.errors import Error, InvalidParameter, InvalidState, StorageFull

_KEY = re.compile(r"[0-9a-f]{2,128}")
_LAYOUT = re.compile(r"[\w.+=-]{1,120}", re.ASCII)


class Stock:
    """A packing lock may be held when a transaction begins, but is never taken inside one."""

    def __init__(
        self,
        database: Database,
        backend: Backend,
        leases: Leases,
        users: Callable[[], Iterable[User]],
    ) -> None:
        self.backend = backend
        self.database = database
        self._leases = leases
        self._users = users

    @contextmanager
    def index(self, *, write: bool = True, durable: bool = False) -> Iterator[Index]:
        with self.database.transaction(write=write, durable=durable) as connection:
            yield Index(connection)

    def look_up(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        _check(variant)
        lease = self._hit(variant.key, nbytes)
        if not lease:
            with self.backend.lock_key(variant.key):
                lease = self._hit(variant.key, nbytes)  # Whoever we waited for has packed it.
                if not lease:
                    return self._miss(variant, nbytes, pack)
        return self._known(variant, nbytes, pack, lease)

    def restore(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        _check(variant)
        try:
            with self.index() as index:
                index.count("restored")
                lease = self._add_reference(index, variant.key)
                known = index.contains(variant.key)
        except StorageFull:  # What is registered must go on serving, counted or not.
            lease, known = "", True
        return self._known(variant, nbytes, pack, lease, recorded=known)

    def entries(self, index: Index) -> list[EntryInfo]:
        return index.entries(self._leases.active(), self._users())

    def drop_unused(self, index: Index, among: Collection[str] | None = None) -> None:
        index.drop_expired_leases(but=self._leases.active())
        unused = self._unused(index)
        self._drop(index, (entry for entry in unused if among is None or entry.key in among))

    def evict(self, index: Index) -> None:
        if index.state == "open":
            self._drop(index, self._eviction_candidates(index, 0)[0])

    def sweep(self) -> None:
        def wanted(variant: Variant) -> bool:
            with self.index(write=False) as index:
                return variant.layout in index.layouts(variant.key)

        self.backend.sweep(wanted)

    def close(self) -> None:
        outside_transactions(self._leases.release)
        self.database.close()

    def _hit(self, key: str, nbytes: int) -> str | None:
        """Count a hit and hold the entry; or refuse; or return None if it may be packed."""
        with self.index() as index:
            if index.state != "hard" and index.contains(key):
                index.count("hits")
                return self._add_reference(index, key)
            refusal = self._refusal(index, key, nbytes)
        if refusal:
            raise refusal
        return None

    def _miss(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        data = self.backend.save(variant, _packed(nbytes, pack))
        try:
            with self.index() as index:
                # The cache may have been finalized or filled while we packed.
                refusal = self._refusal(index, variant.key, nbytes)
                if not refusal:
                    self._drop(index, self._eviction_candidates(index, nbytes)[0])
                    index.add(variant, nbytes)
                    index.count("misses")
                    lease = self._add_reference(index, variant.key)
            if refusal:
                raise refusal
        except BaseException:
            self.backend.remove(variant)
            raise
        return Entry(variant.key, False, data, self._releaser(lease, variant.key))

    def _refusal(self, index: Index, key: str, nbytes: int) -> Error | None:
        """Say why new weights may not enter, and count it. Raising here would undo the count."""
        if index.state == "hard":
            index.count("rejected")
            return InvalidState(
                "the cache is hard-finalized: it creates no operator or model with weights"
            )
        refusal: Error
        if index.state == "soft":
            refusal = InvalidState(
                f"the cache is soft-finalized and does not hold these weights (key {key[:16]}): "
                "it accepts only weights that it already has"
            )
        elif (shortfall := self._eviction_candidates(index, nbytes)[1]) > 0:
            refusal = StorageFull(
                f"the cache has no room for {nbytes} more bytes: with every unused entry evicted "
                f"it would still be {shortfall} bytes past its max_bytes of {index.max_bytes}"
            )
        else:
            return None
        index.count("misses", "rejected")
        return refusal

    def _known(
        self, variant: Variant, nbytes: int, pack: Pack, lease: str, *, recorded: bool = True
    ) -> Entry:
        release = self._releaser(lease, variant.key)
        try:
            data = None
            if recorded:
                with suppress(UnusableEntry):
                    data = self.backend.load(variant, nbytes)
            if data is None:
                data = self._rebuild(variant, nbytes, pack)
        except BaseException:
            release()
            raise
        return Entry(variant.key, True, data, release)

    def _rebuild(self, variant: Variant, nbytes: int, pack: Pack) -> np.ndarray:
        data = None
        with suppress(StorageFull), self.backend.lock_key(variant.key):
            reason = None
            try:
                data = self.backend.load(variant, nbytes)  # Whoever we waited for has rebuilt it.
            except UnusableEntry as unusable:
                reason = unusable.reason
                data = _packed(nbytes, pack)
                data = self.backend.save(variant, data)
            with self.index() as index:
                layouts = index.layouts(variant.key)
                if reason == "missing" and layouts and variant.layout not in layouts:
                    reason = "layout"
                if reason:
                    index.count(f"rebuilt {reason}")
                index.add(variant, nbytes)
            return data
        # The disk is full, but known weights must go on serving: from private memory, if need be.
        return freeze(_packed(nbytes, pack) if data is None else data)

    def _unused(self, index: Index) -> list[EntryInfo]:
        return [entry for entry in self.entries(index) if not (entry.references or entry.users)]

    def _eviction_candidates(self, index: Index, nbytes: int) -> tuple[list[EntryInfo], int]:
        """The oldest unused entries that make room for `nbytes`, and the bytes still lacking."""
        excess = 0 if index.max_bytes is None else index.total_bytes() + nbytes - index.max_bytes
        candidates = []
        for entry in self._unused(index) if excess > 0 else ():
            candidates.append(entry)
            excess -= entry.bytes
            if excess <= 0:
                break
        return candidates, excess

    def _drop(self, index: Index, entries: Iterable[EntryInfo]) -> None:
        # Files go before the commit: after it, another process may pack the same key anew.
        for entry in entries:
            for layout in index.layouts(entry.key):
                self.backend.remove(Variant(entry.key, layout))
            index.remove(entry.key)

    def _add_reference(self, index: Index, key: str) -> str:
        if not self._leases.held:
            index.drop_expired_leases(but=self._leases.active())
        lease = self._leases.acquire()
        index.add_reference(lease, key)
        return lease

    def _releaser(self, lease: str, key: str) -> Callable[[], None]:
        # Nobody can ask a dropped private cache about references, so entries let it be collected.
        stock = weakref.ref(self) if isinstance(self.backend, MemoryBackend) else lambda: self
        return partial(outside_transactions, partial(_release, stock, lease, key))

    def release(self, lease: str, key: str) -> None:
        # A reference that cannot be ended now, on a full or removed disk, ends with its holder.
        if lease and self._leases.is_own(lease):
            with suppress(StorageFull, OSError, sqlite3.Error), self.index() as index:
                index.remove_reference(lease, key)


def _release(stock: Callable[[], Stock | None], lease: str, key: str) -> None:
    if owner := stock():
        owner.release(lease, key)


def _packed(nbytes: int, pack: Pack) -> np.ndarray:
    data = map_zeros(nbytes)
    pack(data)
    return data


def _check(variant: Variant) -> None:
    if not _KEY.fullmatch(variant.key):
        raise InvalidParameter(f"cache key {variant.key!r} must be lowercase hexadecimal")
    if not _LAYOUT.fullmatch(variant.layout):
        raise InvalidParameter(
            f"packed layout {variant.layout!r} must be 1 to 120 letters, digits and '._+=-'"
        )
