"""The memory budget: which registrations are loaded, in all workers together, and which must go."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from packwell.cache.usage import bytes_saved
from packwell.errors import TooLarge
from packwell.shared_table import SharedLock, SharedTable, shared_words
from packwell.store.records import Registration

_ROWS = 1 << 20
_MOST_MODELS = 1 << 16
_CHUNK = 64  # of a model's entries, in one row
_LOGGED = 1 << 12  # the latest removals, for workers to catch up with
_POLL_SECONDS = 0.002
_FREE = 1  # A removed model's row looks as if it ran, so that it is never chosen.

_HELD, _REMOVALS, _EVICTIONS, _EPOCH, _ALL_RUNS = range(5)  # the totals
# The first waiter: since when it waits, its turn's number, the runs that are left of those which
# it found under way, and the bytes that are kept for it.
_SINCE_NS, _TURN, _EARLIER_RUNS, _RESERVED = range(4)
_USED_NS, _RUNS, _SERIAL, _CACHE, _DRAINING = range(5)  # a model's row
_REFERENCES, _BYTES = range(2)  # an entry's row


class BudgetStats(NamedTuple):
    """The budget in bytes, the bytes and the models that it holds, and its evictions so far."""

    limit: int
    held: int
    models: int
    evictions: int


class _Run(NamedTuple):
    """A run under way: its model's row, and the epoch and the waiter's turn at its start."""

    row: int
    serial: int
    epoch: int
    turn: int


class MemoryBudget:
    """Bounds the bytes of the entries that loaded registrations hold. Make it before the fork.

    A registration is loaded from its first `running` until it is evicted or forgotten. Each worker
    builds its own objects for it, and drops them when `removed_since` names it.

    A cold registration waits if running ones hold the room that it needs. That stops nobody else,
    until the runs that it found under way have ended. If later runs then hold its room, their
    models are drained: these alone start no new run, so that the first waiter cannot starve.
    """

    def __init__(self, limit: int, workers: int = 1) -> None:
        self.limit = limit
        self._lock = SharedLock(shared=workers > 1)
        self._totals, self._waiter = shared_words(5), shared_words(4)
        self._log, self._joined = shared_words(_LOGGED), shared_words(workers)
        self._models, self._uses = SharedTable(_MOST_MODELS, 5, 24), SharedTable(_ROWS, _CHUNK, 32)
        self._entries, self._saved = SharedTable(_ROWS, 2, 88), SharedTable(_MOST_MODELS, 1)

    def join(self, worker: int) -> None:
        """Start afresh if this worker replaces one that died, perhaps within a run or a change."""
        with self._lock:
            if self._joined[worker]:
                for table in (self._models, self._uses, self._entries, self._saved):
                    table.clear()
                self._totals[_HELD] = self._totals[_ALL_RUNS] = 0
                self._end_turn()
                self._totals[_EPOCH] += 1
                self._totals[_REMOVALS] += _LOGGED + 1
            self._joined[worker] = 1

    def check(self, registration: Registration) -> None:
        """Refuse a registration that would not fit even alone."""
        needed = sum({entry.key: entry.bytes for entry in registration.uses}.values())
        if needed > self.limit:
            raise TooLarge(
                f"{registration.kind} {registration.label!r} holds {needed} bytes, "
                f"which is past the memory budget of {self.limit} (--memory-budget)"
            )

    @contextmanager
    def running(
        self, registration: Registration, lacks_room: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Keep it loaded during the block. If runs hold the room that it needs, wait for them."""
        run = self._start_run(registration, lacks_room)
        try:
            yield
        finally:
            with self._lock:
                self._end_run(run)

    def holds(self, serial: int) -> bool:
        """Return whether a registration counts as loaded."""
        with self._lock:
            return bool(self._models.find(str(serial)))

    def serials(self) -> list[int]:
        """Return the serials of all that count as loaded."""
        with self._lock:
            return list(filter(None, self._models.cells()[1:, _SERIAL].tolist()))

    def forget(self, serials: Collection[int]) -> None:
        """Free the room of registrations that are deleted, unloaded or have failed."""
        with self._lock:
            for row in filter(None, map(self._models.find, map(str, serials))):
                self._remove(row)

    @property
    def removals(self) -> int:
        """How many registrations have been evicted or forgotten so far."""
        return self._totals[_REMOVALS]

    def removed_since(self, removals: int, held: Collection[int]) -> tuple[int, list[int]]:
        """Return the count of `removals`, and the serials that have gone since an earlier one."""
        with self._lock:
            logged = range(removals, self.removals)
            serials = held if len(logged) > _LOGGED else [self._log[n % _LOGGED] for n in logged]
            return self.removals, [each for each in serials if not self._models.find(str(each))]

    def stats(self) -> BudgetStats:
        with self._lock:
            models = len(self._models)
            if self._waiter[_SINCE_NS]:  # The one for which room is being made counts too.
                models += 1
            return BudgetStats(self.limit, self._totals[_HELD], models, self._totals[_EVICTIONS])

    def references(self, cache: str, keys: Collection[str]) -> dict[str, int]:
        """Count the references of loaded registrations to these entries of a cache."""
        with self._lock:
            own = self._saved.find(cache)
            rows = ((key, self._entries.find(f"{own} {key}")) for key in keys)
            return {key: self._entries[row][_REFERENCES] for key, row in rows if row}

    def bytes_saved(self, cache: str) -> int:
        """Return what the loaded registrations of a cache save among themselves."""
        with self._lock:
            row = self._saved.find(cache)
            return self._saved[row][0] if row else 0

    def _start_run(self, registration: Registration, lacks_room: Callable[[], None]) -> _Run:
        """Wait until a registration has room, and count its run."""
        since = time.monotonic_ns()
        try:
            while True:
                with self._lock:
                    if row := self._row_for_run(registration, since):
                        self._models[row][_RUNS] += 1
                        self._totals[_ALL_RUNS] += 1
                        self._make_room()
                        self._leave_queue(since)
                        return _Run(
                            row, registration.serial, self._totals[_EPOCH], self._waiter[_TURN]
                        )
                lacks_room()
                time.sleep(_POLL_SECONDS)
        except BaseException:
            with self._lock:
                self._leave_queue(since)
            raise

    def _end_run(self, run: _Run) -> None:
        if self._totals[_EPOCH] != run.epoch:
            return
        self._totals[_ALL_RUNS] -= 1
        if self._waiter[_SINCE_NS] and self._waiter[_TURN] != run.turn:
            self._waiter[_EARLIER_RUNS] -= 1
        if (model := self._models[run.row])[_SERIAL] == run.serial:
            model[_RUNS], model[_USED_NS] = max(0, model[_RUNS] - 1), time.monotonic_ns()

    def _row_for_run(self, registration: Registration, since: int) -> int:
        """Return the registration's row if it may run now, admitting it if need be, or else 0."""
        is_first = self._waiter[_SINCE_NS] == since
        if row := self._models.find(str(registration.serial)):
            return row if is_first or not self._models[row][_DRAINING] else 0
        self.check(registration)
        cache = self._saved.add(registration.cache)
        own = {f"{cache} {key}": nbytes for key, nbytes, _ in registration.uses}
        reserved = 0 if is_first else self._waiter[_RESERVED]
        if self._totals[_HELD] + sum(own.values()) + reserved <= self.limit:
            return self._admit(registration)
        running = self._running_rows()
        staying = [row for row in running if not self._models[row][_DRAINING]]
        has_room = self._bytes_with(own, running) <= self.limit
        if has_room and (not reserved or self._bytes_with(own, staying) + reserved <= self.limit):
            return self._admit(registration)
        self._wait_in_queue(since, own, staying)
        return 0

    def _wait_in_queue(self, since: int, own: Mapping[str, int], staying: list[int]) -> None:
        """Become the first waiter if none is older. Once it is due, drain what holds its room."""
        waiter = self._waiter
        if not waiter[_SINCE_NS] or since < waiter[_SINCE_NS]:
            self._end_turn()
            waiter[_SINCE_NS], waiter[_EARLIER_RUNS] = since, self._totals[_ALL_RUNS]
            waiter[_TURN] += 1
        elif waiter[_SINCE_NS] == since and not waiter[_EARLIER_RUNS]:
            staying.sort(key=lambda row: self._bytes_with(own, [row]))
            while self._bytes_with(own, staying) > self.limit:
                self._models[staying.pop()][_DRAINING] = 1
            waiter[_RESERVED] = self._bytes_with(own, staying) - self._bytes_with({}, staying)

    def _leave_queue(self, since: int) -> None:
        if self._waiter[_SINCE_NS] == since:
            self._end_turn()

    def _end_turn(self) -> None:
        self._waiter[_SINCE_NS] = self._waiter[_RESERVED] = 0
        self._models.cells()[:, _DRAINING] = 0

    def _running_rows(self) -> list[int]:
        models = self._models.cells()
        return list(np.flatnonzero((models[:, _RUNS] > 0) & (models[:, _SERIAL] > 0)).tolist())

    def _bytes_with(self, own: Mapping[str, int], models: Collection[int]) -> int:
        """Return the bytes of the entries in `own` and those of these models, each counted once."""
        held = {entry for row in models for entry in self._entries_of(row)}
        if not held:
            return sum(own.values())
        others = (nbytes for key, nbytes in own.items() if self._entries.find(key) not in held)
        return sum(self._entries[entry][_BYTES] for entry in held) + sum(others)

    def _chunks_of(self, row: int) -> Iterator[int]:
        serial, start = self._models[row][_SERIAL], 0
        while chunk := self._uses.find(f"{serial} {start}"):
            yield chunk
            start += _CHUNK

    def _entries_of(self, row: int) -> list[int]:
        return [
            used for chunk in self._chunks_of(row) for used in self._uses[chunk].tolist() if used
        ]

    def _admit(self, registration: Registration) -> int:
        """Count a registration and its entries as loaded, and return its row."""
        serial, cache = registration.serial, self._saved.add(registration.cache)
        rows = []
        for key, nbytes, _ in registration.uses:
            rows.append(row := self._entries.add(f"{cache} {key}"))
            entry = self._entries[row]
            if not entry[_REFERENCES]:
                entry[_BYTES] = nbytes
                self._totals[_HELD] += nbytes
            self._count_reference(entry, cache, +1)
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            np.asarray(self._uses[self._uses.add(f"{serial} {start}")])[: len(chunk)] = chunk
        row = self._models.add(str(serial))
        model = self._models[row]
        model[_SERIAL], model[_CACHE] = serial, cache
        return row

    def _count_reference(self, entry: memoryview, cache: int, change: int) -> None:
        nbytes, before = entry[_BYTES], entry[_REFERENCES]
        entry[_REFERENCES] = before + change
        self._saved[cache][0] += bytes_saved(nbytes, before + change) - bytes_saved(nbytes, before)

    def _make_room(self) -> None:
        """Evict idle models, least recently used first, until the rest fit."""
        while (
            self._totals[_HELD] > self.limit
            or len(self._models) == _MOST_MODELS
            or max(len(self._entries), len(self._uses)) > _ROWS // 2
        ):
            models = self._models.cells()[1:]
            if not len(idle := np.flatnonzero(models[:, _RUNS] == 0)):
                return
            self._remove(1 + int(idle[models[idle, _USED_NS].argmin()]))
            self._totals[_EVICTIONS] += 1

    def _remove(self, row: int) -> None:
        model = self._models[row]
        for used in self._entries_of(row):
            entry = self._entries[used]
            self._count_reference(entry, model[_CACHE], -1)
            if not entry[_REFERENCES]:
                self._totals[_HELD] -= entry[_BYTES]
                self._entries.remove(used)
        for chunk in list(self._chunks_of(row)):
            self._uses.remove(chunk)
        self._log[self.removals % _LOGGED] = model[_SERIAL]
        self._totals[_REMOVALS] += 1
        model[_RUNS], model[_SERIAL] = _FREE, 0
        self._models.remove(row)
