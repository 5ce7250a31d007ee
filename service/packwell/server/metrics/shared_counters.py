"""Counters in memory that every worker shares, so that any of them can report for all.

prometheus_client's multiprocess mode needs a folder of files, and cannot remove a series.
"""

import fcntl
import mmap
import os
import threading

import numpy as np

ROWS = 1 << 14
COLUMNS = 40
_KEY = np.dtype("S200")


class SharedCounters:
    """Rows of integers under text keys. Make it before the fork, and use it inside `with`.

    Pages are only taken once a row on them is used. The kernel frees the lock of a worker that
    dies, and that worker's counts stay.
    """

    def __init__(self, *, shared: bool) -> None:
        self._keys = np.frombuffer(mmap.mmap(-1, ROWS * _KEY.itemsize), _KEY)
        self._cells = memoryview(mmap.mmap(-1, 8 * ROWS * COLUMNS)).cast("q")
        self._used = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._process_lock = os.memfd_create("packwell-counters") if shared else None
        self._thread_lock = threading.Lock()
        # Where this process last saw each key. Another may have removed the row since.
        self._hints: dict[bytes, int] = {}

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        if self._process_lock is not None:
            fcntl.lockf(self._process_lock, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._process_lock is not None:
            fcntl.lockf(self._process_lock, fcntl.LOCK_UN)
        self._thread_lock.release()

    def row(self, key: str) -> memoryview:
        """Return the row to add to, made if it is new. In a full table, new keys go uncounted."""
        name = key.encode()
        index = self._hints.get(name)
        if index is None or self._keys[index] != name:
            index = self._find(name)
            if index is None and (index := self._add(name)) is None:
                return memoryview(bytearray(8 * COLUMNS)).cast("q")
            if len(self._hints) > 2 * self._used[0]:
                self._hints.clear()
            self._hints[name] = index
        return self._at(index)

    def remove(self, key: str) -> None:
        if (index := self._find(key.encode())) is not None:
            self._keys[index] = b""

    def read(self) -> dict[str, np.ndarray]:
        """A copy of every row."""
        used = self._used[0]
        rows = np.array(self._cells[: used * COLUMNS]).reshape(used, COLUMNS)
        keys = self._keys[:used].tolist()
        return {key.decode(): row for key, row in zip(keys, rows, strict=True) if key}

    def _at(self, index: int) -> memoryview:
        return self._cells[index * COLUMNS : (index + 1) * COLUMNS]

    def _find(self, name: bytes) -> int | None:
        found = np.flatnonzero(self._keys[: self._used[0]] == name)
        return int(found[0]) if found.size else None

    def _add(self, name: bytes) -> int | None:
        if (index := self._find(b"")) is None:
            if (index := self._used[0]) == ROWS:
                return None
            self._used[0] += 1
        np.asarray(self._at(index)).fill(0)
        self._keys[index] = name
        return index
