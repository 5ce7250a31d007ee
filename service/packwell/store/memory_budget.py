"""The memory budget: which registrations are loaded, in all workers together, and which must go."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from packwell.errors import TooLarge
from packwell.shared_table import SharedLock, SharedTable, shared_words
from packwell.store.records import Registration

_ROWS = 1 << 20
_MOST_MODELS = 1 << 16
_CHUNK = 64  # of a model's entries, in one row
_LOGGED = 1 << 12  # the latest removals, for workers to catch up with
_POLL_SECONDS = 0.001
_FREE = 1  # A removed model's row looks as if it ran, so that it is never chosen.

_HELD, _REMOVALS, _EVICTIONS, _EPOCH = range(4)  # the totals
_USED_NS, _RUNS, _SERIAL, _CACHE = range(4)  # a model's row
_REFERENCES, _BYTES = range(2)  # an entry's row


class BudgetStats(NamedTuple):
    limit: int
    held: int
    models: int
    evictions: int


class MemoryBudget:
    """Bounds the bytes of the entries that loaded registrations hold. Make it before the fork.

    A registration is loaded from its first `running` until it is evicted or forgotten. Each worker
    builds its own objects for it, and drops them when `removed_since` names it.
    """

    def __init__(self, limit: int, workers: int = 1) -> None:
        self.limit = limit
        self._lock, self._turn = (SharedLock(shared=workers > 1) for _ in range(2))
        self._totals, self._log, self._joined = map(shared_words, (4, _LOGGED, workers))
        self._models, self._uses = SharedTable(_MOST_MODELS, 4, 24), SharedTable(_ROWS, _CHUNK, 32)
        self._entries, self._saved = SharedTable(_ROWS, 2, 88), SharedTable(_MOST_MODELS, 1)

    def join(self, worker: int) -> None:
        """Start afresh if this worker replaces one that died, perhaps within a run or a change."""
        with self._lock:
            if self._joined[worker]:
                for table in (self._models, self._uses, self._entries, self._saved):
                    table.clear()
                self._totals[_HELD] = 0
                self._totals[_EPOCH] += 1
                self._totals[_REMOVALS] += _LOGGED + 1
            self._joined[worker] = 1

    def check(self, registration: Registration) -> None:
        needed = sum({entry.key: entry.bytes for entry in registration.uses}.values())
        if needed > self.limit:
            raise TooLarge(
                f"{registration.kind} {registration.label!r} holds {needed} bytes, "
                f"which is past the memory budget of {self.limit} (--memory-budget)"
            )

    @contextmanager
    def running(self, registration: Registration) -> Iterator[None]:
        """Keep it loaded during the block. If runs hold the room that it needs, wait for them."""
        with self._turn:  # No run starts while one waits, or it might wait for ever.
            with self._lock:
                row = self._models.find(str(registration.serial)) or self._admit(registration)
                self._models[row][_RUNS] += 1
                epoch, fits = self._totals[_EPOCH], self._make_room()
            while not fits:
                time.sleep(_POLL_SECONDS)
                with self._lock:
                    fits = self._make_room()
        try:
            yield
        finally:
            with self._lock:
                model = self._models[row]
                if self._totals[_EPOCH] == epoch and model[_SERIAL] == registration.serial:
                    model[_RUNS], model[_USED_NS] = max(0, model[_RUNS] - 1), time.monotonic_ns()

    def holds(self, serial: int) -> bool:
        with self._lock:
            return bool(self._models.find(str(serial)))

    def serials(self) -> list[int]:
        with self._lock:
            return list(filter(None, self._models.cells()[1:, _SERIAL].tolist()))

    def forget(self, serials: Collection[int]) -> None:
        with self._lock:
            for row in filter(None, map(self._models.find, map(str, serials))):
                self._remove(row)

    @property
    def removals(self) -> int:
        return self._totals[_REMOVALS]

    def removed_since(self, removals: int, held: Collection[int]) -> tuple[int, list[int]]:
        """The count of `removals` now, and the serials that have gone since an earlier one."""
        with self._lock:
            logged = range(removals, self.removals)
            serials = held if len(logged) > _LOGGED else [self._log[n % _LOGGED] for n in logged]
            return self.removals, [each for each in serials if not self._models.find(str(each))]

    def stats(self) -> BudgetStats:
        with self._lock:
            totals = self._totals
            return BudgetStats(
                self.limit, min(totals[_HELD], self.limit), len(self._models), totals[_EVICTIONS]
            )

    def references(self, cache: str, keys: Collection[str]) -> dict[str, int]:
        with self._lock:
            own = self._saved.find(cache)
            rows = ((key, self._entries.find(f"{own} {key}")) for key in keys)
            return {key: self._entries[row][_REFERENCES] for key, row in rows if row}

    def bytes_saved(self, cache: str) -> int:
        with self._lock:
            row = self._saved.find(cache)
            return self._saved[row][0] if row else 0

    def _admit(self, registration: Registration) -> int:
        self.check(registration)
        serial, cache, rows = registration.serial, self._saved.add(registration.cache), []
        for key, nbytes, _ in registration.uses:
            rows.append(row := self._entries.add(f"{cache} {key}"))
            entry = self._entries[row]
            if entry[_REFERENCES]:
                self._saved[cache][0] += entry[_BYTES]
            else:
                entry[_BYTES] = nbytes
                self._totals[_HELD] += nbytes
            entry[_REFERENCES] += 1
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            np.asarray(self._uses[self._uses.add(f"{serial} {start}")])[: len(chunk)] = chunk
        model = self._models[row := self._models.add(str(serial))]
        model[_SERIAL], model[_CACHE] = serial, cache
        return row

    def _make_room(self) -> bool:
        """Evict idle models, least recently used first. Return whether that was enough."""
        while (
            self._totals[_HELD] > self.limit
            or len(self._models) == _MOST_MODELS
            or max(len(self._entries), len(self._uses)) > _ROWS // 2
        ):
            models = self._models.cells()[1:]
            if not len(idle := np.flatnonzero(models[:, _RUNS] == 0)):
                return False
            self._remove(1 + int(idle[models[idle, _USED_NS].argmin()]))
            self._totals[_EVICTIONS] += 1
        return True

    def _remove(self, row: int) -> None:
        model, start = self._models[row], 0
        while chunk := self._uses.find(f"{model[_SERIAL]} {start}"):
            for used in filter(None, self._uses[chunk].tolist()):
                entry = self._entries[used]
                entry[_REFERENCES] -= 1
                if entry[_REFERENCES]:
                    self._saved[model[_CACHE]][0] -= entry[_BYTES]
                else:
                    self._totals[_HELD] -= entry[_BYTES]
                    self._entries.remove(used)
            self._uses.remove(chunk)
            start += _CHUNK
        self._log[self.removals % _LOGGED] = model[_SERIAL]
        self._totals[_REMOVALS] += 1
        model[_RUNS], model[_SERIAL] = _FREE, 0
        self._models.remove(row)
