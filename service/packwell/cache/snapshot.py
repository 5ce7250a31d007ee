"""Copies a database that must not be written, for a read-only cache or store to work on."""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from blake3 import blake3

from packwell.cache.database import disconnected
from packwell.cache.disk import locked, sync


def snapshot(database: Path, folder: Path) -> Path:
    """Return a copy of `database` in `folder`.

    Even reading a database in place would create sidecar files. Processes that copy the same
    content share one copy; a changed database gets a new one.
    """
    with disconnected(database):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder), tempfile.TemporaryDirectory(dir=folder) as staging:
            staged = Path(staging, database.name)
            while (digest := _copy(database, staged)) != _digest(database):
                pass  # Another process wrote to it meanwhile.
            copy = folder / f"{database.stem}-{digest}{database.suffix}"
            if not copy.exists():
                if _wal_path(staged).exists():
                    with closing(sqlite3.connect(staged)) as connection:
                        connection.execute("PRAGMA writable_schema = ON")  # It may be damaged.
                        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                sync(staged)
                staged.rename(copy)
    return copy


def _wal_path(database: Path) -> Path:
    return Path(f"{database}-wal")


def _copy(database: Path, staged: Path) -> str:
    """Copy a database and its write-ahead log, and return the digest of the copies."""
    shutil.copyfile(database, staged)
    _wal_path(staged).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copyfile(_wal_path(database), _wal_path(staged))
    return _digest(staged)


def _digest(database: Path) -> str:
    """Hash a database together with its write-ahead log."""
    digest = blake3()
    for part in (database, _wal_path(database)):
        with suppress(FileNotFoundError), part.open("rb") as file:
            while block := file.read(1 << 20):  # A mapping would crash if the file shrank.
                digest.update(block)
    return digest.hexdigest(8)
