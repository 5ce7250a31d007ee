"""A versioned SQLite file that threads and processes share: an index, or a store's registry."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

from packwell.cache.disk import locked, reporting_full_disk
from packwell.errors import InvalidState, Unavailable

_OLDEST_SQLITE = (3, 35)  # for ON CONFLICT DO UPDATE without a target
_BUSY_SECONDS = 120
_DAMAGE = (
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
)

# One lock for all databases: transactions are short and may nest across databases in any order.
_lock = threading.RLock()
_connected: "weakref.WeakSet[Database]" = weakref.WeakSet()
_depth = 0
_deferred: list[Callable[[], None]] = []


Migration = str | Callable[[sqlite3.Connection], None]


class DamagedDatabase(InvalidState):
    """A database's header is sound, but something else in it is not."""


class Database:
    """One connection, opened on demand and migrated. Without a path it is in memory.

    `migrations[n]` takes format `n` to `n + 1`. `check_new` may raise to keep a missing or empty
    file from becoming a new database. Errors give `name`: for a snapshot, that of its original.
    """

    def __init__(
        self,
        path: Path | None,
        migrations: Sequence[Migration],
        check_new: Callable[[], None] = lambda: None,
        name: Path | None = None,
    ) -> None:
        _check_sqlite()
        self.name = name or path
        self._check_new = check_new
        self.path = path
        self._migrations = tuple(migrations)
        self._sealed = False
        self._connection: sqlite3.Connection | None = None
        with _working(self.name):
            with self._exclusive():
                if path and not path.exists():  # Connecting would leave an empty file.
                    check_new()
            with suppress(DamagedDatabase):  # Each transaction says so, until it is rebuilt.
                self._connect()
            self._inode = path and path.stat().st_ino

    @contextmanager
    def transaction(
        self, *, write: bool = True, durable: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """Run a transaction. A commit survives a crash, and a `durable` one a power loss too."""
        with _working(self.name):
            self.check_present()
            connection = self._connection or self._connect()
            if write:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._exclusive() if durable else nullcontext(), connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
            if durable:
                _checkpoint(connection)

    def check_present(self) -> None:
        """Refuse to work on a file that has lost its name: nothing written to it would last."""
        with suppress(FileNotFoundError):
            if not self.path or self.path.stat().st_ino == self._inode:
                return
        raise Unavailable(
            f"{self.path} was removed or replaced while in use; put its folder back and restart"
        )

    def rebuild(self, salvage: Callable[[sqlite3.Connection, sqlite3.Connection], None]) -> None:
        """Replace the contents in one step. `salvage(damaged, fresh)` copies what can be saved."""
        with _working(self.name), self._exclusive():
            self.close()
            with closing(self._open()) as damaged, closing(_new(self._migrations)) as fresh:
                damaged.execute("PRAGMA writable_schema = ON")  # One bad table hides no other.
                salvage(damaged, fresh)
                fresh.backup(damaged)
                _checkpoint(damaged)

    def seal(self) -> None:
        """Leave WAL mode on closing, so that the file opens anywhere without sidecar files."""
        self._sealed = True

    def close(self) -> None:
        """Disconnect until the next transaction. The last to leave removes the sidecar files."""
        with _lock:
            if self._connection and self.path:
                if self._sealed:
                    with suppress(sqlite3.OperationalError):  # Others have it open.
                        self._connection.execute("PRAGMA busy_timeout = 0")
                        self._connection.execute("PRAGMA journal_mode = DELETE")
                self._connection.close()
                self._connection = None

    def _exclusive(self) -> AbstractContextManager[None]:
        """Keep migrations, durable transactions and rebuilds apart, across processes."""
        return locked(self.path.parent) if self.path else nullcontext()

    def _open(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path or ":memory:",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> sqlite3.Connection:
        connection = self._open()
        try:
            with self._exclusive(), _reporting_errors(self.name):
                self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        weakref.finalize(self, connection.close).atexit = False
        _connected.add(self)
        self._connection = connection
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        try:
            with _reporting_errors(self.name):
                (found,) = connection.execute("PRAGMA user_version").fetchone()
        except DamagedDatabase as error:
            raise InvalidState(str(error)) from error
        if not 0 <= found <= len(self._migrations):
            raise InvalidState(
                f"{self.name} has format {found}, from a newer release of packwell; "
                f"this release reads formats up to {len(self._migrations)}"
            )
        schema, expected = _schema(connection), _expected_schema(self._migrations[: found or None])
        if not (expected <= schema if found else expected.isdisjoint(schema)):
            raise DamagedDatabase(f"{self.name} is damaged: its tables are not those of its format")
        if not found:
            self._check_new()
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA secure_delete = OFF")  # Or deleting needs room for the zeros.
        _migrate(connection, self._migrations, found)
        connection.execute("PRAGMA foreign_keys = ON")


@cache
def _check_sqlite() -> None:
    """Refuse a library that would fail later, with a syntax error, at the first change."""
    needed = (
        f"packwell needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later with its JSON "
        f"functions, and this Python uses SQLite {sqlite3.sqlite_version}"
    )
    remedy = "upgrade libsqlite3, or use a Python that brings its own, such as uv's or conda's"
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise Unavailable(f"{needed}: {remedy}")
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError as error:
            raise Unavailable(f"{needed} without them: {remedy}") from error


def _migrate(connection: sqlite3.Connection, migrations: Sequence[Migration], found: int) -> None:
    for version, migration in enumerate(migrations[found:], found + 1):
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if callable(migration):
                migration(connection)
            else:
                run_script(connection, migration)
            connection.execute(f"PRAGMA user_version = {version}")


def run_script(connection: sqlite3.Connection, script: str) -> None:
    """Run statements within the current transaction, which `executescript` would commit."""
    for statement in script.split(";"):
        connection.execute(statement)


def _new(migrations: Sequence[Migration]) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _migrate(connection, migrations, 0)
    return connection


@cache
def _expected_schema(migrations: tuple[Migration, ...]) -> set[object]:
    with closing(_new(migrations)) as connection:
        return _schema(connection)


def _schema(connection: sqlite3.Connection) -> set[object]:
    try:
        return set(connection.execute("SELECT name, tbl_name, sql FROM sqlite_master"))
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_ERROR:
            raise
        return set()


def _checkpoint(connection: sqlite3.Connection) -> None:
    """Move the log into the file: SQLite silently drops a log's tail after one damaged bit.

    It also lets the next transaction reuse the log's space, which matters on a full disk.
    """
    with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


@contextmanager
def _working(path: Path | None) -> Iterator[None]:
    global _depth
    with _lock, _reporting_errors(path):
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1
            while _deferred and not _depth:
                _deferred.pop()()


@contextmanager
def _reporting_errors(path: Path | None) -> Iterator[None]:
    """Turn SQLite's errors into ours, with the file's name. A fault in a statement passes."""
    try:
        with reporting_full_disk():
            yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if _code(error) == sqlite3.SQLITE_ERROR:
            raise
        if _code(error) in _DAMAGE:
            raise DamagedDatabase(f"{path} is damaged: {str(error)[:200]}") from error
        raise Unavailable(f"cannot use {path}: {error}") from error


def _code(error: Exception) -> int:
    """SQLite's primary result code. Python gives none for text that it cannot decode."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def deferring() -> AbstractContextManager[None]:
    """Hold back what the block gives to `outside_transactions`, until it ends."""
    return _working(None)


def outside_transactions(action: Callable[[], None]) -> None:
    """Run `action` now, or once this thread's transaction ends: a finalizer may fire inside one."""
    with _lock:
        if _depth:
            _deferred.append(action)
        else:
            action()


@contextmanager
def disconnected(path: Path) -> Iterator[None]:
    """Keep this process's connections to `path` closed, so that the block may open the file.

    Closing any descriptor of a file cancels all the process's POSIX locks on it, SQLite's too.
    """
    with _working(path):
        for database in list(_connected):
            with suppress(FileNotFoundError):
                if database.path and database.path.samefile(path):
                    database.close()
        yield


def _disconnect_all() -> None:
    # SQLite's locks do not survive a fork, so no connection may be open across one.
    _lock.acquire()
    for database in list(_connected):
        database.close()


os.register_at_fork(
    before=_disconnect_all, after_in_parent=_lock.release, after_in_child=_lock.release
)
