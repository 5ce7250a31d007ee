"""The weights cache: look-ups, restores and finalization, at the bottom of the service.

It ties the `index` of keys and counters to a `backend` that holds the packed bytes. A key's lock
may be held when a transaction on the index begins, but is never taken inside one.
"""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from packwell.cache.backends import Backend, FileBackend, MemoryBackend, UnusableEntry, Variant
from packwell.cache.database import DamagedDatabase, Database, outside_transactions
from packwell.cache.disk import reporting_full_disk
from packwell.cache.eviction import Evictor
from packwell.cache.index import MIGRATIONS, Index
from packwell.cache.leases import Leases
from packwell.cache.records import CacheStats, Damage, Entry, EntryInfo, EntrySource, Pack, User
from packwell.cache.sessions import Session, pack_in_memory
from packwell.cache.snapshot import snapshot
from packwell.errors import (
    Error,
    InvalidParameter,
    InvalidState,
    NotFound,
    StorageFull,
    Unavailable,
)

INDEX_FILE, _LEASE_FOLDER = "ledger.sqlite", "holders"  # Names on disk never change.
_INDEX_UNUSABLE = (StorageFull, DamagedDatabase, Unavailable)
_KEY = re.compile(r"[0-9a-f]{2,128}")
_LAYOUT = re.compile(r"[\w.+=-]{1,120}", re.ASCII)


class WeightsCache:
    """Packed weights by content, shared by every thread and process that opens `path`.

    Without a path the cache is private and lives in memory. `max_bytes`, when given, is stored.
    With `scratch`, `path` is only read: counters and rebuilt entries go to that folder.
    `users` lists references that outlive processes; a store passes its registrations.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_bytes: int | None = None,
        scratch: str | os.PathLike[str] | None = None,
        users: Callable[[], Iterable[User]] = tuple,
    ) -> None:
        self.path = None if path is None else Path(path).absolute()
        self.read_only = scratch is not None
        self._database, self._backend, self._leases = _open(self.path, scratch)
        self._evictor = Evictor(self._backend, self._leases, users)
        if max_bytes is not None:
            self.set_max_bytes(max_bytes)

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        """Make one look-up. `pack` is called only if the weights are new or their file unusable."""
        variant = _checked_variant(key, layout)
        lease = self._try_hit(key, nbytes)
        if not lease:
            with self._backend.lock_key(key):
                lease = self._try_hit(key, nbytes)  # Whoever we waited for may have packed it.
                if not lease:
                    return self._insert(variant, nbytes, pack)
        return self._load(variant, nbytes, pack, lease)

    def transaction(self) -> AbstractContextManager[EntrySource]:
        """Yield a source whose look-ups leave nothing but their counts if the block raises."""
        return Session(self.acquire, self._discard_added).transaction()

    def restoring(self) -> EntrySource:
        """Return a source for weights that were accepted before, which no state refuses."""
        return Session(self._restore, self._discard_added)

    def finalize(self, kind: str) -> None:
        """Refuse new weights from now on ("soft"), or all weights ("hard")."""
        check_finalization(kind)
        self._check_writable("finalized")
        with self._index(durable=True) as index:
            if (index.state, kind) == ("hard", "soft"):
                raise InvalidState("the cache is hard-finalized and cannot go back to soft")
            index.configure(kind, index.max_bytes)
        if kind == "hard":
            self.prune()

    def set_max_bytes(self, max_bytes: int | None) -> None:
        """Bound the cache, or lift the bound with None. An open cache evicts what it can now."""
        check_max_bytes(max_bytes)
        self._check_writable("resized")
        with self._index(durable=True) as index:
            index.configure(index.state, max_bytes)
            if index.state == "open":
                self._evictor.make_room(index, 0)

    def prune(self) -> None:
        """Remove the entries that nothing uses, and what interrupted writes have left."""

        def is_indexed(variant: Variant) -> bool:
            with self._index(write=False) as index:
                return variant.layout in index.layouts(variant.key)

        self._check_writable("pruned")
        with self._index(durable=True) as index:
            self._evictor.remove_unused(index)
        self._backend.sweep(is_indexed)

    def stats(self) -> CacheStats:
        with self._index() as index:
            return index.stats(self._evictor.entries(index))

    def entries(self) -> list[EntryInfo]:
        """List the entries, least recently used first."""
        with self._index() as index:
            return self._evictor.entries(index)

    def verify(self) -> list[Damage]:
        """Read every packed file, and list the bad ones. The next acquire rebuilds each."""
        with self._index(write=False) as index:
            variants = index.variants()
        found = []
        for variant in variants:
            try:
                self._backend.verify(variant)
            except UnusableEntry as unusable:
                with self._index() as index:
                    if index.contains(variant.key):  # Else it was evicted meanwhile.
                        found.append(Damage(*variant, unusable.reason))
        return found

    def discard(self, damage: Damage) -> None:
        """Remove a file that `verify` found bad. Its key stays in the cache."""
        self._check_writable("repaired")
        with self._index() as index:
            variant = Variant(damage.key, damage.layout)
            self._backend.remove(variant)
            index.remove_variant(variant)

    def seal(self) -> None:
        """Prepare the folder to be shipped: zero the restore counts, and leave no sidecar files."""
        self._check_writable("sealed")
        with self._index() as index:
            index.forget_restores()
        self._database.seal()

    def close(self) -> None:
        """End this object's references and close its files. Operators go on running."""
        outside_transactions(self._leases.release)
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"WeightsCache({str(self.path)!r})" if self.path else "WeightsCache()"

    @contextmanager
    def _index(self, *, write: bool = True, durable: bool = False) -> Iterator[Index]:
        with self._database.transaction(write=write, durable=durable) as connection:
            yield Index(connection)

    def _check_writable(self, change: str) -> None:
        if self.read_only:
            raise InvalidState(f"the cache is read-only and cannot be {change}")

    def _try_hit(self, key: str, nbytes: int) -> str | None:
        """Count a hit and return the lease that refers to it, or None if the key may be packed."""
        with self._index() as index:
            if index.state != "hard" and index.contains(key):
                index.count("hits")
                index.mark_used(key)
                return self._add_reference(index, key)
            refusal = self._refusal(index, key, nbytes)
        if refusal:
            raise refusal
        return None

    def _insert(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        data = self._backend.save(variant, pack_in_memory(nbytes, pack))
        try:
            with self._index() as index:
                # The cache may have been finalized or filled while we packed.
                refusal = self._refusal(index, variant.key, nbytes)
                if not refusal:
                    self._evictor.make_room(index, nbytes)
                    index.add(variant, nbytes)
                    index.count("misses")
                    lease = self._add_reference(index, variant.key)
            if refusal:
                raise refusal
        except BaseException:
            self._backend.remove(variant)
            raise
        return Entry(variant.key, False, data, self._releaser(lease, variant.key))

    def _refusal(self, index: Index, key: str, nbytes: int) -> Error | None:
        """Count and return the reason why new weights may not enter. Raising would roll back."""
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
        elif shortfall := self._evictor.shortfall(index, nbytes):
            refusal = StorageFull(
                f"the cache has no room for {nbytes} more bytes: with every unused entry evicted "
                f"it would still be {shortfall} bytes past its max_bytes of {index.max_bytes}"
            )
        else:
            return None
        index.count("misses", "rejected")
        return refusal

    def _restore(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        variant = _checked_variant(key, layout)
        try:
            with self._index() as index:
                index.count("restored")
                lease, indexed = self._add_reference(index, key), index.contains(key)
        except _INDEX_UNUSABLE:  # What is registered must go on serving, counted or not.
            lease, indexed = "", True
        return self._load(variant, nbytes, pack, lease, indexed=indexed)

    def _load(
        self, variant: Variant, nbytes: int, pack: Pack, lease: str, *, indexed: bool = True
    ) -> Entry:
        """Map accepted weights, and pack them again if their file is unusable."""
        release = self._releaser(lease, variant.key)
        try:
            data = None
            if indexed:
                with suppress(UnusableEntry):
                    data = self._backend.load(variant, nbytes)
            if data is None:
                data = self._rebuild(variant, nbytes, pack)
        except BaseException:
            release()
            raise
        return Entry(variant.key, True, data, release)

    def _rebuild(self, variant: Variant, nbytes: int, pack: Pack) -> np.ndarray:
        data = None
        with suppress(*_INDEX_UNUSABLE), self._backend.lock_key(variant.key):
            reason = None
            try:
                data = self._backend.load(variant, nbytes)  # Whoever we waited for has rebuilt it.
            except UnusableEntry as unusable:
                reason = unusable.reason
                data = pack_in_memory(nbytes, pack)
                data = self._backend.save(variant, data)
            with self._index() as index:
                layouts = index.layouts(variant.key)
                if reason == "missing" and layouts and variant.layout not in layouts:
                    reason = "layout"
                if reason:
                    index.count(f"rebuilt {reason}")
                index.add(variant, nbytes)
        # On a full disk, accepted weights go on serving from private memory.
        return pack_in_memory(nbytes, pack) if data is None else data

    def _discard_added(self, keys: set[str]) -> None:
        with suppress(*_INDEX_UNUSABLE), self._index() as index:
            self._evictor.remove_unused(index, among=keys)

    def _add_reference(self, index: Index, key: str) -> str:
        if not self._leases.held:
            index.drop_expired_leases(but=self._leases.active())
        lease = self._leases.acquire()
        index.add_reference(lease, key)
        return lease

    def _releaser(self, lease: str, key: str) -> Callable[[], None]:
        # Nobody can ask a dropped private cache about references, so entries let it be collected.
        cache = (lambda: self) if self.path else weakref.ref(self)

        def release() -> None:
            # A reference that cannot be ended now, on a full or removed disk, ends with its lease.
            if lease and (owner := cache()) and owner._leases.is_own(lease):
                with suppress(*_INDEX_UNUSABLE, OSError), owner._index() as index:
                    index.remove_reference(lease, key)

        return partial(outside_transactions, release)


def check_finalization(kind: str) -> None:
    if kind not in ("soft", "hard"):
        raise InvalidParameter(f"finalization kind is {kind!r}; it must be 'soft' or 'hard'")


def check_max_bytes(max_bytes: int | None) -> None:
    if max_bytes is not None and (type(max_bytes) is not int or not 0 <= max_bytes < 2**63):
        raise InvalidParameter(f"max_bytes is {max_bytes!r}; it must be an integer, 0 to 2^63 - 1")


def _open(
    path: Path | None, scratch: str | os.PathLike[str] | None
) -> tuple[Database, Backend, Leases]:
    if path is None:
        if scratch is not None:
            raise InvalidParameter("scratch needs the path of the cache that is to be read")
        return Database(None, MIGRATIONS), MemoryBackend(), Leases(None)
    if scratch is None:
        folder, index, base = path, path / INDEX_FILE, None
        with reporting_full_disk():
            folder.mkdir(parents=True, exist_ok=True)
    elif (path / INDEX_FILE).exists():
        folder, base = Path(scratch).absolute(), path / "entries"
        index = snapshot(path / INDEX_FILE, folder)
    else:
        raise NotFound(f"{path} holds no cache to open read-only")
    backend = FileBackend(folder / "entries", base)
    return (
        Database(index, MIGRATIONS, name=path / INDEX_FILE),
        backend,
        Leases(folder / _LEASE_FOLDER),
    )


def _checked_variant(key: str, layout: str) -> Variant:
    if not _KEY.fullmatch(key):
        raise InvalidParameter(f"cache key {key!r} must be lowercase hexadecimal")
    if not _LAYOUT.fullmatch(layout):
        raise InvalidParameter(
            f"packed layout {layout!r} must be 1 to 120 letters, digits and '._+=-'"
        )
    return Variant(key, layout)
