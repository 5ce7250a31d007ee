"""Manages a versioned SQLite file that threads and processes share: an index, or a registry."""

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
_DAMAGE_CODES = (
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
)

# One lock for all databases: transactions are short and may nest across databases in any order.
_lock = threading.RLock()
_connected: "weakref.WeakSet[Database]" = weakref.WeakSet()
_depth = 0  # how many `_using_database` blocks the lock's holder is inside
_deferred: list[Callable[[], None]] = []  # see `outside_transactions`


Migration = str | Callable[[sqlite3.Connection], None]
"""An SQL script or a function that takes a database to its next format."""


class DamagedDatabase(InvalidState):
    """A database's header is intact, but its tables or their contents are not."""


class Database:
    """Holds one connection, which it opens and migrates on demand. Without a path it is in memory.

    `migrations[n]` takes format `n` to `n + 1`. `check_new` may raise to keep a missing or empty
    file from becoming a new database. Error messages call the file `name`, so that a snapshot can
    go by the name of its original.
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
        with _using_database(self.name):
            with self._exclusive():
                if path and not path.exists():  # Connecting would leave an empty file.
                    check_new()
            with suppress(DamagedDatabase):  # Every transaction raises it, until `rebuild`.
                self._connect()
            self._inode = path and path.stat().st_ino

    @contextmanager
    def transaction(
        self, *, write: bool = True, durable: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """Run a transaction. A commit survives a crash, and a `durable` one a power loss too."""
        with _using_database(self.name):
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
        """Raise Unavailable if the file was removed or replaced, since no write would then last."""
        with suppress(FileNotFoundError):
            if not self.path or self.path.stat().st_ino == self._inode:
                return
        raise Unavailable(
            f"{self.path} was removed or replaced while in use; put its folder back and restart"
        )

    def rebuild(self, salvage: Callable[[sqlite3.Connection, sqlite3.Connection], None]) -> None:
        """Replace the contents in one step. `salvage(damaged, fresh)` copies what can be saved."""
        with _using_database(self.name), self._exclusive():
            self.close()
            with (
                closing(self._open()) as damaged,
                closing(_new_in_memory(self._migrations)) as fresh,
            ):
                # This lets SQLite read the intact tables of a file whose schema is damaged.
                damaged.execute("PRAGMA writable_schema = ON")
                salvage(damaged, fresh)
                fresh.backup(damaged)
                _checkpoint(damaged)

    def seal(self) -> None:
        """Leave WAL mode on closing, so that the file opens anywhere without sidecar files."""
        self._sealed = True

    def close(self) -> None:
        """Disconnect until the next transaction. The last connection removes the sidecar files."""
        with _lock:
            if self._connection and self.path:
                if self._sealed:
                    with suppress(sqlite3.OperationalError):  # Others have it open.
                        self._connection.execute("PRAGMA busy_timeout = 0")
                        self._connection.execute("PRAGMA journal_mode = DELETE")
                self._connection.close()
                self._connection = None

    def _exclusive(self) -> AbstractContextManager[None]:
        """Return the lock that keeps processes' migrations, durable writes and rebuilds apart."""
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
        """Check a new connection's format and tables, and migrate it to the latest format."""
        try:
            with _reporting_errors(self.name):
                (version,) = connection.execute("PRAGMA user_version").fetchone()
        except DamagedDatabase as error:
            raise InvalidState(str(error)) from error
        if not 0 <= version <= len(self._migrations):
            raise InvalidState(
                f"{self.name} has format {version}, from a newer release of packwell; "
                f"this release reads formats up to {len(self._migrations)}"
            )
        if not _has_tables_of_format(connection, self._migrations, version):
            raise DamagedDatabase(f"{self.name} is damaged: its tables are not those of its format")
        if not version:
            self._check_new()
        connection.execute("PRAGMA journal_mode = WAL")
        # Overwriting deleted rows with zeros would need room on a full disk.
        connection.execute("PRAGMA secure_delete = OFF")
        _migrate(connection, self._migrations, version)
        connection.execute("PRAGMA foreign_keys = ON")


@cache
def _check_sqlite() -> None:
    """Refuse an SQLite that is too old, which would otherwise fail later with a syntax error."""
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


def _migrate(connection: sqlite3.Connection, migrations: Sequence[Migration], start: int) -> None:
    """Take a database from format `start` to the latest, with one transaction for each step."""
    for version, migration in enumerate(migrations[start:], start + 1):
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


def _new_in_memory(migrations: Sequence[Migration]) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _migrate(connection, migrations, 0)
    return connection


@cache
def _expected_schema(migrations: tuple[Migration, ...]) -> set[object]:
    with closing(_new_in_memory(migrations)) as connection:
        return _schema(connection)


def _has_tables_of_format(
    connection: sqlite3.Connection, migrations: tuple[Migration, ...], version: int
) -> bool:
    """Return whether a database has all the tables of its format. Format 0 has none of ours."""
    schema = _schema(connection)
    if version == 0:
        return _expected_schema(migrations).isdisjoint(schema)
    return _expected_schema(migrations[:version]) <= schema


def _schema(connection: sqlite3.Connection) -> set[object]:
    """Return the definitions of a database's tables, or none if SQLite cannot read them."""
    try:
        return set(connection.execute("SELECT name, tbl_name, sql FROM sqlite_master"))
    except sqlite3.OperationalError as error:
        if _result_code(error) != sqlite3.SQLITE_ERROR:
            raise
        return set()


def _checkpoint(connection: sqlite3.Connection) -> None:
    """Move the write-ahead log into the file: SQLite drops a log's tail after one damaged bit.

    It also lets the next transaction reuse the log's space, which matters on a full disk.
    """
    with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


@contextmanager
def _using_database(path: Path | None) -> Iterator[None]:
    """Hold the lock of all databases, and run the deferred actions after the outermost block."""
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
    """Turn SQLite's errors into ours, with the file's name. An error in our own SQL passes on."""
    try:
        with reporting_full_disk():
            yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if _result_code(error) == sqlite3.SQLITE_ERROR:
            raise
        if _result_code(error) in _DAMAGE_CODES:
            raise DamagedDatabase(f"{path} is damaged: {str(error)[:200]}") from error
        raise Unavailable(f"cannot use {path}: {error}") from error


def _result_code(error: Exception) -> int:
    """Return SQLite's primary result code. Text that Python cannot decode counts as corruption."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def deferring() -> AbstractContextManager[None]:
    """Return a context that delays every action given to `outside_transactions` until it ends."""
    return _using_database(None)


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
    with _using_database(path):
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
