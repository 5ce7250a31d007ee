"""Locks folders, makes writes durable and reports full disks, for the cache and the store."""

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
    """Yield a file descriptor, and close it afterwards."""
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Lock a folder against other threads and processes. The kernel unlocks it if the holder dies.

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
    """Create a file if need be, and reserve room on the disk for its first `nbytes`."""
    # Where the file system cannot reserve, the C library writes zeros, which O_APPEND would forbid.
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        os.posix_fallocate(descriptor, 0, nbytes)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power loss."""
    with opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Raise StorageFull in place of the errors by which the system or SQLite report a full disk."""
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
