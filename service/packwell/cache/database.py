"""A versioned SQLite file that threads and processes share: an index, or a store's registry."""

import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from packwell.cache.disk import locked, reporting_full_disk, sync
from packwell.errors import InvalidState

_BUSY_SECONDS = 120

# One lock for all databases: transactions are short and may nest across databases in any order.
_lock = threading.RLock()
_connected: "weakref.WeakSet[Database]" = weakref.WeakSet()
_depth = 0
_deferred: list[Callable[[], None]] = []


class Database:
    """One connection, opened on demand and migrated. Without a path it is in memory.

    `migrations[n]` is the SQL that takes format `n` to `n + 1`. `check_new` may raise to keep a
    missing or empty file from becoming a new database.
    """

    def __init__(
        self,
        path: Path | None,
        migrations: Sequence[str],
        check_new: Callable[[], None] = lambda: None,
    ) -> None:
        self._check_new = check_new
        self._path = path
        self._migrations = migrations
        self._sealed = False
        self._connection: sqlite3.Connection | None = None
        with _working():
            if path:
                with locked(path.parent):
                    if not path.exists():  # Connecting would leave an empty file.
                        check_new()
            self._connect()

    @contextmanager
    def transaction(
        self, *, write: bool = True, durable: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """Run a transaction. A commit survives a crash, and a `durable` one a power loss too."""
        with _working():
            connection = self._connection or self._connect()
            if write:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection

    def seal(self) -> None:
        """Leave WAL mode on closing, so that the file opens anywhere without sidecar files."""
        self._sealed = True

    def close(self) -> None:
        """Disconnect until the next transaction. The last to leave removes the sidecar files."""
        with _lock:
            if self._connection and self._path:
                if self._sealed:
                    with suppress(sqlite3.OperationalError):  # Others have it open.
                        self._connection.execute("PRAGMA busy_timeout = 0")
                        self._connection.execute("PRAGMA journal_mode = DELETE")
                self._connection.close()
                self._connection = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path or ":memory:",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        weakref.finalize(self, connection.close).atexit = False
        try:
            if self._path:
                with locked(self._path.parent):
                    self._migrate(connection)
                _connected.add(self)
            else:
                self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with _readable(self._path):
            (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found > len(self._migrations):
            raise InvalidState(
                f"{self._path} has format {found}, from a newer release of packwell; "
                f"this release reads formats up to {len(self._migrations)}"
            )
        if not found:
            self._check_new()
        connection.execute("PRAGMA journal_mode = WAL")
        for version, script in enumerate(self._migrations[found:], found + 1):
            connection.executescript(
                f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {version}; COMMIT"
            )
        connection.execute("PRAGMA foreign_keys = ON")


@contextmanager
def _working() -> Iterator[None]:
    global _depth
    with _lock, reporting_full_disk():
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1
            while _deferred and not _depth:
                _deferred.pop()()


@contextmanager
def _readable(path: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            raise
        raise InvalidState(f"{path} is damaged: {error}") from error


def outside_transactions(action: Callable[[], None]) -> None:
    """Run `action` now, or once this thread's transaction ends: a finalizer may fire inside one."""
    with _lock:
        if _depth:
            _deferred.append(action)
        else:
            action()


def snapshot(database: Path, folder: Path) -> Path:
    """Return a copy, in `folder`, of a database that must not be written.

    Even reading a database in place would create sidecar files. Processes that copy the same
    content share one copy; a changed database gets a new one.
    """
    log = Path(f"{database}-wal")
    parts = [database, log] if log.exists() else [database]
    with _working():
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder), tempfile.TemporaryDirectory(dir=folder) as staging:
            digest = blake3()
            for part in parts:
                digest.update_mmap(shutil.copyfile(part, Path(staging, part.name)))
            copy = folder / f"{database.stem}-{digest.hexdigest(8)}{database.suffix}"
            if not copy.exists():
                staged = Path(staging, database.name)
                with _readable(database), closing(sqlite3.connect(staged)) as connection:
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                sync(staged)
                staged.rename(copy)
    return copy


def _disconnect_all() -> None:
    # SQLite's locks do not survive a fork, so no connection may be open across one.
    _lock.acquire()
    for database in list(_connected):
        database.close()


os.register_at_fork(
    before=_disconnect_all, after_in_parent=_lock.release, after_in_child=_lock.release
)
