"""Look-ups, restores and removals: the rules that tie a cache's ledger to its packed bytes."""

import re
import sqlite3
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from packwell.cache.backends import MemoryShelf, Shelf, Unusable, Variant
from packwell.cache.database import Database, outside_transactions
from packwell.cache.index import Ledger
from packwell.cache.leases import Holders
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
        shelf: Shelf,
        holders: Holders,
        users: Callable[[], Iterable[User]],
    ) -> None:
        self.shelf = shelf
        self.database = database
        self._holders = holders
        self._users = users

    @contextmanager
    def ledger(self, *, write: bool = True, durable: bool = False) -> Iterator[Ledger]:
        with self.database.transaction(write=write, durable=durable) as connection:
            yield Ledger(connection)

    def look_up(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        _check(variant)
        holder = self._hit(variant.key, nbytes)
        if not holder:
            with self.shelf.packing(variant.key):
                holder = self._hit(variant.key, nbytes)  # Whoever we waited for has packed it.
                if not holder:
                    return self._miss(variant, nbytes, pack)
        return self._known(variant, nbytes, pack, holder)

    def restore(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        _check(variant)
        try:
            with self.ledger() as ledger:
                ledger.count("restored")
                holder = self._hold(ledger, variant.key)
                known = ledger.knows(variant.key)
        except StorageFull:  # What is registered must go on serving, counted or not.
            holder, known = "", True
        return self._known(variant, nbytes, pack, holder, recorded=known)

    def entries(self, ledger: Ledger) -> list[EntryInfo]:
        return ledger.entries(self._holders.living(), self._users())

    def drop_unused(self, ledger: Ledger, among: Collection[str] | None = None) -> None:
        ledger.forget_holders(but=self._holders.living())
        unused = self._unused(ledger)
        self._drop(ledger, (entry for entry in unused if among is None or entry.key in among))

    def evict(self, ledger: Ledger) -> None:
        if ledger.state == "open":
            self._drop(ledger, self._victims(ledger, 0)[0])

    def sweep(self) -> None:
        def wanted(variant: Variant) -> bool:
            with self.ledger(write=False) as ledger:
                return variant.layout in ledger.layouts(variant.key)

        self.shelf.sweep(wanted)

    def close(self) -> None:
        outside_transactions(self._holders.resign)
        self.database.close()

    def _hit(self, key: str, nbytes: int) -> str | None:
        """Count a hit and hold the entry; or refuse; or return None if it may be packed."""
        with self.ledger() as ledger:
            if ledger.state != "hard" and ledger.knows(key):
                ledger.count("hits")
                return self._hold(ledger, key)
            refusal = self._refusal(ledger, key, nbytes)
        if refusal:
            raise refusal
        return None

    def _miss(self, variant: Variant, nbytes: int, pack: Pack) -> Entry:
        data = self.shelf.save(variant, _packed(nbytes, pack))
        try:
            with self.ledger() as ledger:
                # The cache may have been finalized or filled while we packed.
                refusal = self._refusal(ledger, variant.key, nbytes)
                if not refusal:
                    self._drop(ledger, self._victims(ledger, nbytes)[0])
                    ledger.add(variant, nbytes)
                    ledger.count("misses")
                    holder = self._hold(ledger, variant.key)
            if refusal:
                raise refusal
        except BaseException:
            self.shelf.remove(variant)
            raise
        return Entry(variant.key, False, data, self._releaser(holder, variant.key))

    def _refusal(self, ledger: Ledger, key: str, nbytes: int) -> Error | None:
        """Say why new weights may not enter, and count it. Raising here would undo the count."""
        if ledger.state == "hard":
            ledger.count("rejected")
            return InvalidState(
                "the cache is hard-finalized: it creates no operator or model with weights"
            )
        refusal: Error
        if ledger.state == "soft":
            refusal = InvalidState(
                f"the cache is soft-finalized and does not hold these weights (key {key[:16]}): "
                "it accepts only weights that it already has"
            )
        elif (shortfall := self._victims(ledger, nbytes)[1]) > 0:
            refusal = StorageFull(
                f"the cache has no room for {nbytes} more bytes: with every unused entry evicted "
                f"it would still be {shortfall} bytes past its max_bytes of {ledger.max_bytes}"
            )
        else:
            return None
        ledger.count("misses", "rejected")
        return refusal

    def _known(
        self, variant: Variant, nbytes: int, pack: Pack, holder: str, *, recorded: bool = True
    ) -> Entry:
        release = self._releaser(holder, variant.key)
        try:
            data = None
            if recorded:
                with suppress(Unusable):
                    data = self.shelf.load(variant, nbytes)
            if data is None:
                data = self._rebuild(variant, nbytes, pack)
        except BaseException:
            release()
            raise
        return Entry(variant.key, True, data, release)

    def _rebuild(self, variant: Variant, nbytes: int, pack: Pack) -> np.ndarray:
        data = None
        with suppress(StorageFull), self.shelf.packing(variant.key):
            reason = None
            try:
                data = self.shelf.load(variant, nbytes)  # Whoever we waited for has rebuilt it.
            except Unusable as unusable:
                reason = unusable.reason
                data = _packed(nbytes, pack)
                data = self.shelf.save(variant, data)
            with self.ledger() as ledger:
                layouts = ledger.layouts(variant.key)
                if reason == "missing" and layouts and variant.layout not in layouts:
                    reason = "layout"
                if reason:
                    ledger.count(f"rebuilt {reason}")
                ledger.add(variant, nbytes)
            return data
        # The disk is full, but known weights must go on serving: from private memory, if need be.
        return freeze(_packed(nbytes, pack) if data is None else data)

    def _unused(self, ledger: Ledger) -> list[EntryInfo]:
        return [entry for entry in self.entries(ledger) if not (entry.references or entry.users)]

    def _victims(self, ledger: Ledger, nbytes: int) -> tuple[list[EntryInfo], int]:
        """The oldest unused entries that make room for `nbytes`, and the bytes still lacking."""
        excess = 0 if ledger.max_bytes is None else ledger.total_bytes() + nbytes - ledger.max_bytes
        victims = []
        for entry in self._unused(ledger) if excess > 0 else ():
            victims.append(entry)
            excess -= entry.bytes
            if excess <= 0:
                break
        return victims, excess

    def _drop(self, ledger: Ledger, entries: Iterable[EntryInfo]) -> None:
        # Files go before the commit: after it, another process may pack the same key anew.
        for entry in entries:
            for layout in ledger.layouts(entry.key):
                self.shelf.remove(Variant(entry.key, layout))
            ledger.remove(entry.key)

    def _hold(self, ledger: Ledger, key: str) -> str:
        if not self._holders.enrolled:
            ledger.forget_holders(but=self._holders.living())
        holder = self._holders.me()
        ledger.hold(holder, key)
        return holder

    def _releaser(self, holder: str, key: str) -> Callable[[], None]:
        # Nobody can ask a dropped private cache about references, so entries let it be collected.
        stock = weakref.ref(self) if isinstance(self.shelf, MemoryShelf) else lambda: self
        return partial(outside_transactions, partial(_release, stock, holder, key))

    def release(self, holder: str, key: str) -> None:
        # A reference that cannot be ended now, on a full or removed disk, ends with its holder.
        if holder and self._holders.is_me(holder):
            with suppress(StorageFull, OSError, sqlite3.Error), self.ledger() as ledger:
                ledger.release(holder, key)


def _release(stock: Callable[[], Stock | None], holder: str, key: str) -> None:
    if owner := stock():
        owner.release(holder, key)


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
