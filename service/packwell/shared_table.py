"""A hash table of integers in memory that forked workers share, and the lock that guards it."""

import fcntl
import mmap
import os
import zlib
from collections.abc import Iterator

import numpy as np

from packwell.locks import fork_safe_lock

_BUCKETS = 1 << 16
_MAP_NORESERVE = 0x4000
_USED, _FIRST_FREE, _COUNT = range(3)


class SharedLock:
    """Excludes threads, and if `shared`, processes too. The kernel frees it if its holder dies."""

    def __init__(self, *, shared: bool) -> None:
        self._threads = fork_safe_lock()
        self._file = os.memfd_create("packwell-lock") if shared else None
        self._own = (0, 0)  # a process, and its descriptor

    def __enter__(self) -> None:
        self._threads.acquire()
        if self._file is not None:
            # With lockf, the kernel would take threads that wait for two locks for a deadlock.
            if self._own[0] != os.getpid():
                self._own = os.getpid(), os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY)
            fcntl.flock(self._own[1], fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            fcntl.flock(self._own[1], fcntl.LOCK_UN)
        self._threads.release()


def shared_words(count: int) -> memoryview:
    """Zeros of 64 bits. Their pages are only taken once they are used."""
    return memoryview(mmap.mmap(-1, 8 * count, mmap.MAP_SHARED | _MAP_NORESERVE)).cast("q")


class SharedTable:
    """Rows under text keys. Make it before the fork, and use it under a `SharedLock`.

    Rows are numbered from 1. A process that dies within a change can only lose the row concerned.
    """

    def __init__(self, rows: int, columns: int, key_bytes: int = 200) -> None:
        self._rows, self._columns, self._key_bytes = rows, columns, key_bytes
        self._keys = shared_words((rows + 1) * key_bytes // 8 + 1).cast("B")
        self._cells = shared_words((rows + 1) * columns)
        self._buckets = shared_words(min(_BUCKETS, rows))
        self._next, self._state = shared_words(rows + 1), shared_words(3)

    def __len__(self) -> int:
        return self._state[_COUNT]

    def __getitem__(self, row: int) -> memoryview:
        return self._cells[row * self._columns : (row + 1) * self._columns]

    def find(self, key: str) -> int:
        """Return the key's row, or 0."""
        name = self._padded(key)
        row = self._buckets[self._bucket(name)]
        while row and self._key(row) != name:
            row = self._next[row]
        return row

    def add(self, key: str) -> int:
        """Return the key's row, made of zeros if it is new. A full table gives the spare row 0."""
        if row := self.find(key):
            return row
        state, name = self._state, self._padded(key)
        if row := state[_FIRST_FREE]:
            state[_FIRST_FREE] = self._next[row]
        elif state[_USED] < self._rows:
            state[_USED] = row = state[_USED] + 1
        else:
            return 0
        np.asarray(self[row]).fill(0)
        self._key(row)[:], self._next[row] = name, self._buckets[self._bucket(name)]
        self._buckets[self._bucket(name)] = row
        state[_COUNT] += 1
        return row

    def remove(self, row: int) -> None:
        links, place = self._buckets, self._bucket(bytes(self._key(row)))
        while links[place] not in (0, row):
            links, place = self._next, links[place]
        if row and links[place]:
            links[place] = self._next[row]
            self._key(row)[0] = 0
            self._next[row], self._state[_FIRST_FREE] = self._state[_FIRST_FREE], row
            self._state[_COUNT] -= 1

    def clear(self) -> None:
        for words in (self._buckets, self._state):
            np.asarray(words).fill(0)

    def cells(self) -> np.ndarray:
        """All rows from 0 that have ever been used, removed ones too."""
        return np.asarray(self._cells[: (self._state[_USED] + 1) * self._columns]).reshape(
            -1, self._columns
        )

    def snapshot(self) -> Iterator[tuple[str, list[int]]]:
        """Copies every row at once. Go through them after the lock is released."""
        cells = self.cells().copy()
        keys = np.frombuffer(self._keys, f"S{self._key_bytes}", len(cells)).copy()
        pairs = zip(keys, cells, strict=True)
        return ((key.decode(), row.tolist()) for key, row in pairs if key and key[0])

    def _key(self, row: int) -> memoryview:
        return self._keys[row * self._key_bytes : (row + 1) * self._key_bytes]

    def _padded(self, key: str) -> bytes:
        return key.encode().ljust(self._key_bytes, b"\0")

    def _bucket(self, name: bytes) -> int:
        return zlib.crc32(name) % len(self._buckets)
