"""The cache as its users see it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Self

from packwell.cache.backends import FileBackend, MemoryBackend, UnusableEntry, Variant
from packwell.cache.database import Database, snapshot
from packwell.cache.disk import reporting_full_disk
from packwell.cache.index import MIGRATIONS
from packwell.cache.leases import Leases
from packwell.cache.records import CacheStats, Damage, Entry, EntryInfo, EntrySource, Pack, User
from packwell.cache.stock import Stock
from packwell.errors import InvalidParameter, InvalidState, NotFound, StorageFull

_INDEX_FILE = "ledger.sqlite"


class WeightsCache:
    """Packed weights by content, shared by every thread and process that opens `path`.

    Without a path the cache is private and lives in memory. `max_bytes`, when given, is stored.
    With `scratch`, `path` is only read: counters and rebuilt entries go to that folder.
    `users` names claims that outlive processes; a store passes its registrations.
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
        if self.path is None:
            if self.read_only:
                raise InvalidParameter("scratch needs the path of the cache that is to be read")
            self._stock = Stock(Database(None, MIGRATIONS), MemoryBackend(), Leases(None), users)
        else:
            if scratch is None:
                folder, index, base = self.path, self.path / _INDEX_FILE, None
                with reporting_full_disk():
                    folder.mkdir(parents=True, exist_ok=True)
            elif (self.path / _INDEX_FILE).exists():
                folder, base = Path(scratch).absolute(), self.path / "entries"
                index = snapshot(self.path / _INDEX_FILE, folder)
            else:
                raise NotFound(f"{self.path} holds no cache to open read-only")
            self._stock = Stock(
                Database(index, MIGRATIONS),
                FileBackend(folder / "entries", base),
                Leases(folder / "holders"),
                users,
            )
        if max_bytes is not None:
            self.set_max_bytes(max_bytes)

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        """Make one look-up. `pack` is called only if the weights are new or their file unusable."""
        return self._stock.look_up(Variant(key, layout), nbytes, pack)

    def transaction(self) -> AbstractContextManager[EntrySource]:
        """Give a source whose acquires leave nothing but their counts if the block raises."""
        return _transaction(self._stock, self)

    def restoring(self) -> EntrySource:
        """Give a source for weights that were accepted before: no state refuses them."""
        return _Restoring(self._stock)

    def finalize(self, kind: str) -> None:
        """After "soft", only known weights are accepted; after "hard", none."""
        if kind not in ("soft", "hard"):
            raise InvalidParameter(f"finalization kind is {kind!r}; it must be 'soft' or 'hard'")
        self._check_writable("finalized")
        with self._stock.index(durable=True) as index:
            if (index.state, kind) == ("hard", "soft"):
                raise InvalidState("the cache is hard-finalized and cannot go back to soft")
            index.configure(kind, index.max_bytes)
        if kind == "hard":
            self.prune()

    def set_max_bytes(self, max_bytes: int | None) -> None:
        """Bound the cache, or lift the bound with None. An open cache evicts what it can now."""
        check_max_bytes(max_bytes)
        self._check_writable("resized")
        with self._stock.index(durable=True) as index:
            index.configure(index.state, max_bytes)
            self._stock.evict(index)

    def prune(self) -> None:
        """Remove the entries that nothing uses, and what interrupted writes have left."""
        self._check_writable("pruned")
        with self._stock.index(durable=True) as index:
            self._stock.drop_unused(index)
        self._stock.sweep()

    def stats(self) -> CacheStats:
        with self._stock.index() as index:
            return index.stats(self._stock.entries(index))

    def entries(self) -> list[EntryInfo]:
        """List the entries, oldest first."""
        with self._stock.index() as index:
            return self._stock.entries(index)

    def verify(self) -> list[Damage]:
        """Read every packed file, and list the bad ones. The next acquire rebuilds each."""
        with self._stock.index(write=False) as index:
            variants = index.variants()
        found = []
        for variant in variants:
            try:
                self._stock.backend.verify(variant)
            except UnusableEntry as unusable:
                with self._stock.index() as index:
                    if index.contains(variant.key):  # Else it was evicted meanwhile.
                        found.append(Damage(*variant, unusable.reason))
        return found

    def discard(self, damage: Damage) -> None:
        """Remove a file that `verify` found bad. Its weights stay known."""
        self._check_writable("repaired")
        with self._stock.index() as index:
            variant = Variant(damage.key, damage.layout)
            self._stock.backend.remove(variant)
            index.remove_variant(variant)

    def seal(self) -> None:
        """Prepare the folder to be shipped: no restores or rebuilds counted, no sidecar files."""
        self._check_writable("sealed")
        with self._stock.index() as index:
            index.forget_restores()
        self._stock.database.seal()

    def close(self) -> None:
        """End this object's references and close its files. Operators go on running."""
        self._stock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"WeightsCache({str(self.path)!r})" if self.path else "WeightsCache()"

    def _check_writable(self, change: str) -> None:
        if self.read_only:
            raise InvalidState(f"the cache is read-only and cannot be {change}")


def check_max_bytes(max_bytes: int | None) -> None:
    if max_bytes is not None and (type(max_bytes) is not int or not 0 <= max_bytes < 2**63):
        raise InvalidParameter(f"max_bytes is {max_bytes!r}; it must be an integer, 0 to 2^63 - 1")


class _Restoring:
    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        return self._stock.restore(Variant(key, layout), nbytes, pack)

    def transaction(self) -> AbstractContextManager[EntrySource]:
        return _transaction(self._stock, self)


class _Recording:
    def __init__(self, stock: Stock, source: EntrySource) -> None:
        self._stock = stock
        self._source = source
        self.entries: list[Entry] = []

    def acquire(self, key: str, layout: str, nbytes: int, pack: Pack) -> Entry:
        entry = self._source.acquire(key, layout, nbytes, pack)
        self.entries.append(entry)
        return entry

    def transaction(self) -> AbstractContextManager[EntrySource]:
        return _transaction(self._stock, self)


@contextmanager
def _transaction(stock: Stock, source: EntrySource) -> Iterator[EntrySource]:
    recording = _Recording(stock, source)
    try:
        yield recording
    except BaseException:
        for entry in recording.entries:
            entry.release()
        if added := {entry.key for entry in recording.entries if not entry.hit}:
            with suppress(StorageFull), stock.index() as index:
                stock.drop_unused(index, among=added)
        raise
    finally:
        recording.entries.clear()  # A source that is kept must not keep references alive.
