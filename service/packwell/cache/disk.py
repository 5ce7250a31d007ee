"""File locks, durable writes and full disks, for the cache and the store."""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packwell.errors import StorageFull

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ROOM_FOR_SQLITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Lock a folder against other threads and processes. The kernel unlocks it if we die.

    Without `wait`, a lock that is taken raises BlockingIOError.
    """
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with opened(folder) as descriptor:
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.


def allocate(path: Path, nbytes: int) -> None:
    """Create a file if need be, and give its first `nbytes` blocks on the disk."""
    # Where the file system cannot, the C library writes zeros. It refuses to with O_APPEND.
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        os.posix_fallocate(descriptor, 0, nbytes)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power loss."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Report a full disk as StorageFull."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise StorageFull(f"the disk has no room for this write: {error.strerror}") from error
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", None) not in _NO_ROOM_FOR_SQLITE:
            raise
        raise StorageFull(f"the disk has no room for this write: {error}") from error
