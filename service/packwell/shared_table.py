"""A hash table of integers in memory that forked workers share, and the lock that guards it."""

import fcntl
import mmap
import os
import zlib
from collections.abc import Iterator

import numpy as np

from packwell.locks import fork_safe_lock

_MOST_BUCKETS = 1 << 16
_MAP_NORESERVE = 0x4000
_HIGHEST_ROW, _FIRST_FREE, _COUNT = range(3)  # the words of a table's state


class SharedLock:
    """Excludes other threads and, if `shared`, other processes too.

    The kernel frees the lock if its holder dies. It uses flock, since lockf would report a deadlock
    where two processes' threads merely wait for two different locks.
    """

    def __init__(self, *, shared: bool) -> None:
        self._thread_lock = fork_safe_lock()
        self._file = os.memfd_create("packwell-lock") if shared else None
        # A forked child shares its parent's descriptors and their locks, so it opens its own.
        self._descriptor = 0
        self._opened_by = 0  # a process id

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        if self._file is not None:
            if self._opened_by != os.getpid():
                self._descriptor = os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY)
                self._opened_by = os.getpid()
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._thread_lock.release()


def shared_words(count: int) -> memoryview:
    """Return `count` zeroed 64-bit words that forked children share. Unused pages cost nothing."""
    return memoryview(mmap.mmap(-1, 8 * count, mmap.MAP_SHARED | _MAP_NORESERVE)).cast("q")


class SharedTable:
    """Maps text keys to rows of integers. Make it before the fork, and use it under a `SharedLock`.

    Rows are numbered from 1. A process that dies within a change can only lose the row concerned.
    """

    def __init__(self, rows: int, columns: int, key_bytes: int = 200) -> None:
        self._rows, self._columns, self._key_bytes = rows, columns, key_bytes
        self._keys = shared_words((rows + 1) * key_bytes // 8 + 1).cast("B")
        self._cells = shared_words((rows + 1) * columns)
        self._buckets = shared_words(min(_MOST_BUCKETS, rows))
        self._next = shared_words(rows + 1)  # for each row, the next in its bucket or the free list
        self._state = shared_words(3)

    def __len__(self) -> int:
        return self._state[_COUNT]

    def __getitem__(self, row: int) -> memoryview:
        return self._cells[row * self._columns : (row + 1) * self._columns]

    def find(self, key: str) -> int:
        """Return the number of the key's row, or 0 if it has none."""
        padded_key = self._padded(key)
        row = self._buckets[self._bucket(padded_key)]
        while row and self._key(row) != padded_key:
            row = self._next[row]
        return row

    def add(self, key: str) -> int:
        """Return the number of the key's row, which is zeroed if it is new.

        A full table returns 0. That is a spare row, which may be written like any other.
        """
        if row := self.find(key):
            return row
        state, padded_key = self._state, self._padded(key)
        if row := state[_FIRST_FREE]:
            state[_FIRST_FREE] = self._next[row]
        elif state[_HIGHEST_ROW] < self._rows:
            state[_HIGHEST_ROW] = row = state[_HIGHEST_ROW] + 1
        else:
            return 0
        np.asarray(self[row]).fill(0)
        self._key(row)[:] = padded_key
        self._next[row] = self._buckets[self._bucket(padded_key)]
        self._buckets[self._bucket(padded_key)] = row
        state[_COUNT] += 1
        return row

    def remove(self, row: int) -> None:
        """Unlink a row from its bucket, and free it. A row that is not in the table is ignored."""
        links, place = self._buckets, self._bucket(bytes(self._key(row)))
        while links[place] not in (0, row):
            links, place = self._next, links[place]
        if row and links[place]:
            links[place] = self._next[row]
            self._key(row)[0] = 0
            self._next[row] = self._state[_FIRST_FREE]
            self._state[_FIRST_FREE] = row
            self._state[_COUNT] -= 1

    def clear(self) -> None:
        for words in (self._buckets, self._state):
            np.asarray(words).fill(0)

    def cells(self) -> np.ndarray:
        """Return a writable view of row 0 and of every row that has been used, removed ones too."""
        rows = self._state[_HIGHEST_ROW] + 1
        return np.asarray(self._cells[: rows * self._columns]).reshape(rows, self._columns)

    def snapshot(self) -> Iterator[tuple[str, list[int]]]:
        """Copy all keys and rows at once, so that the caller can iterate without the lock."""
        cells = self.cells().copy()
        keys = np.frombuffer(self._keys, f"S{self._key_bytes}", len(cells)).copy()
        pairs = zip(keys, cells, strict=True)
        return ((key.decode(), row.tolist()) for key, row in pairs if key and key[0])

    def _key(self, row: int) -> memoryview:
        return self._keys[row * self._key_bytes : (row + 1) * self._key_bytes]

    def _padded(self, key: str) -> bytes:
        return key.encode().ljust(self._key_bytes, b"\0")

    def _bucket(self, padded_key: bytes) -> int:
        return zlib.crc32(padded_key) % len(self._buckets)
