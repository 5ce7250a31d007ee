"""The weights cache: look-ups, restores and finalization, at the bottom of the service.

It ties the `index` of keys and counters to a `backend` that holds the packed bytes.
"""

import os
from collections.abc import Collection, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from packwell.cache.acquisition import DURABLE, Acquisition
from packwell.cache.backends import Backend, EntryVariant, FileBackend, MemoryBackend, UnusableEntry
from packwell.cache.database import Database, outside_transactions
from packwell.cache.disk import reporting_full_disk
from packwell.cache.eviction import Evictor
from packwell.cache.index import MIGRATIONS, opened_index
from packwell.cache.leases import Leases
from packwell.cache.records import CacheStats, Damage, Entry, EntryInfo, EntrySource, Pack
from packwell.cache.sessions import Session
from packwell.cache.snapshot import snapshot
from packwell.cache.usage import NoRegistrations, Registrations, Usage
from packwell.errors import InvalidParameter, InvalidState, NotFound

INDEX_FILE, _LEASE_FOLDER = "ledger.sqlite", "holders"  # Names on disk never change.


class WeightsCache:
    """Packed weights by content, shared by every thread and process that opens `path`.

    Without a path the cache is private and lives in memory. `max_bytes`, when given, is stored.
    With `scratch`, `path` is only read: counters and rebuilt entries go to that folder.
    `users` is for a store, whose registrations use entries beyond the life of a process.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_bytes: int | None = None,
        scratch: str | os.PathLike[str] | None = None,
        users: Registrations | None = None,
    ) -> None:
        self.path = None if path is None else Path(path).absolute()
        self.read_only = scratch is not None
        self._database, self._backend, self._leases = _open(self.path, scratch)
        self._index = partial(opened_index, self._database)
        self._usage = Usage(self._leases, users or NoRegistrations())
        self._evictor = Evictor(self._backend, self._usage)
        acquisition = Acquisition(self._database, self._evictor)
        self._look_up, self._restore = acquisition.look_up, acquisition.restore
        self._look_ups = Session(acquisition.look_up, acquisition.discard)
        if max_bytes is not None:
            self.set_max_bytes(max_bytes)

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        """Make one look-up. `pack` is called only if the weights are new or their file unusable."""
        return self._look_ups.acquire(key, layout, nbytes, pack)

    def transaction(self) -> AbstractContextManager[EntrySource]:
        """Yield a source whose look-ups leave nothing but their counts if the block raises."""
        return self._look_ups.transaction()

    def knowing(self, keys: Container[str] | None) -> EntrySource:
        """Return a source that refuses weights as if the cache held only these keys, or all."""
        return replace(self._look_ups, acquire_all=partial(self._look_up, known=keys))

    def restoring(self, *, elsewhere: bool = False) -> EntrySource:
        """Return a source for weights that were accepted before, which no state refuses.

        If that was `elsewhere`, packing them here does not count as a rebuild.
        """
        return replace(self._look_ups, acquire_all=partial(self._restore, elsewhere=elsewhere))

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

    def adopt(self, state: str, max_bytes: int | None, accepted: Mapping[str, int] = {}) -> None:
        """Take the settings of a cache elsewhere, and these keys with their sizes as unpacked."""
        with self._index() as index:
            index.configure(state, max_bytes)
            for key, nbytes in accepted.items():
                index.add(EntryVariant(key, DURABLE), nbytes)

    def prune(self) -> None:
        """Remove the entries that nothing uses, and what interrupted writes have left."""

        def is_indexed(variant: EntryVariant) -> bool:
            with self._index(write=False) as index:
                return variant.layout in index.layouts(variant.key)

        self._check_writable("pruned")
        with self._index(durable=True) as index:
            self._evictor.remove_unused(index)
        self._backend.sweep(is_indexed)

    def evict(self, keys: Collection[str]) -> None:
        """Remove those of these entries that nothing uses, unless the cache is finalized."""
        with self._index(write=False) as index:
            is_open = index.state == "open"
        if is_open:
            self._look_ups.discard(set(keys))

    def unused(self) -> dict[str, int]:
        """Return the size of each entry that `prune` would remove."""
        with self._index() as index:
            sizes = index.by_age()
            return {key: sizes[key] for key in self._usage.unused(index, sizes)}

    def stats(self) -> CacheStats:
        """Return the state and the counters, which all processes share."""
        with self._index() as index:
            return index.stats(*self._usage.bytes_saved(index))

    def entries(self) -> list[EntryInfo]:
        """List the entries, least recently used first."""
        with self._index() as index:
            return self._usage.describe(index, index.by_age())

    def page(self, after: str = "", limit: int | None = None) -> list[EntryInfo]:
        """List entries by key. `after` is the last key of the page before."""
        with self._index() as index:
            return self._usage.describe(index, index.by_key(after, limit))

    def verify(self) -> list[Damage]:
        """Read every packed file, and list the bad ones. The next acquire rebuilds each."""
        with self._index(write=False) as index:
            variants = [each for each in index.variants() if each.layout != DURABLE]
        found = []
        for variant in variants:
            try:
                self._backend.verify(variant)
            except UnusableEntry as unusable:
                with self._index() as index:
                    if index.sizes([variant.key]):  # Else it was evicted meanwhile.
                        found.append(Damage(*variant, unusable.reason))
        return found

    def discard(self, damage: Damage) -> None:
        """Remove a file that `verify` found bad. Its key stays in the cache."""
        self._check_writable("repaired")
        with self._index() as index:
            variant = EntryVariant(damage.key, damage.layout)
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

    def _check_writable(self, change: str) -> None:
        if self.read_only:
            raise InvalidState(f"the cache is read-only and cannot be {change}")


def check_finalization(kind: str) -> None:
    if kind not in ("soft", "hard"):
        raise InvalidParameter(f"finalization kind is {kind!r}; it must be 'soft' or 'hard'")


def check_max_bytes(max_bytes: int | None) -> None:
    if max_bytes is not None and (type(max_bytes) is not int or not 0 <= max_bytes < 2**63):
        raise InvalidParameter(f"max_bytes is {max_bytes!r}; it must be an integer, 0 to 2^63 - 1")


def _open(
    path: Path | None, scratch: str | os.PathLike[str] | None
) -> tuple[Database, Backend, Leases]:
    """Open the parts of a cache: in memory, in its folder, or read-only with a scratch folder."""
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
