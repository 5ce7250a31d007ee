"""The store's registry of names in SQLite, and the counter that tells workers of changes."""

import json
import mmap
import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from packwell.cache import User
from packwell.cache.database import Database, snapshot
from packwell.cache.disk import reporting_full_disk
from packwell.errors import InvalidState, NotFound
from packwell.operators import TensorSpec
from packwell.store.records import EntryUse, Registration, check_name, check_version, choose_version

FILE = "registry.sqlite"

# Never edit a script that has been released: append one that converts the format before it.
MIGRATIONS = (
    """
    CREATE TABLE history (generation INTEGER NOT NULL);
    INSERT INTO history VALUES (0);
    CREATE TABLE caches (name TEXT PRIMARY KEY, folder TEXT NOT NULL);
    CREATE TABLE registrations (
        serial INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        version INTEGER NOT NULL,
        kind TEXT NOT NULL,
        cache TEXT NOT NULL REFERENCES caches,
        loaded INTEGER NOT NULL,
        stamp TEXT,
        summary TEXT NOT NULL,
        definition TEXT NOT NULL,
        UNIQUE (name, version)
    );
    CREATE TABLE entries (
        serial INTEGER REFERENCES registrations ON DELETE CASCADE ON UPDATE CASCADE,
        layer INTEGER,
        key TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        hit INTEGER NOT NULL,
        PRIMARY KEY (serial, layer)
    ) WITHOUT ROWID;
    CREATE TABLE tensors (
        serial INTEGER REFERENCES registrations ON DELETE CASCADE ON UPDATE CASCADE,
        digest TEXT,
        PRIMARY KEY (serial, digest)
    ) WITHOUT ROWID;
    CREATE INDEX tensors_by_digest ON tensors (digest)
    """,
)


class Registry:
    """The registry's queries and changes. With `scratch`, it works on a copy there.

    `published[0]` is shared memory that holds the generation of the latest change. A writer sets it
    before committing, so whoever has seen that generation in the database is up to date, even if a
    writer dies halfway.
    """

    def __init__(self, folder: Path, scratch: Path | None) -> None:
        path = snapshot(folder / FILE, scratch) if scratch else folder / FILE
        self.database = Database(path, MIGRATIONS, lambda: _check_no_store_files(folder))
        with self.database.transaction():
            memory = bytearray(8) if scratch else _shared_word(folder / "generation")
        self.published = memoryview(memory).cast("q")
        self.publish_generation()

    def publish_generation(self) -> None:
        """Publish the committed generation, in place of one whose writer died before its commit."""
        with self.database.transaction() as connection:
            (self.published[0],) = connection.execute("SELECT generation FROM history").fetchone()

    def loaded_serials(self) -> tuple[int, set[int]]:
        """Return the generation, and the serials of the registrations that it serves."""
        with self.database.transaction(write=False) as connection:
            (generation,) = connection.execute("SELECT generation FROM history").fetchone()
            rows = connection.execute("SELECT serial FROM registrations WHERE loaded")
            return generation, {serial for (serial,) in rows}

    def registrations(self, name: str | None = None) -> list[Registration]:
        columns = "serial, name, version, kind, cache, loaded, stamp, summary"
        where, values = ("", ()) if name is None else ("WHERE name = ?", (name,))
        with self.database.transaction(write=False) as connection:
            rows = connection.execute(
                f"SELECT {columns} FROM registrations {where} ORDER BY name, version", values
            )
            return [_registration(connection, *row) for row in rows]

    def named(
        self, name: str, kind: str | None = None, version: int | None = None
    ) -> list[Registration]:
        """The registrations under a name, lowest version first. NotFound if none matches."""
        check_name(name)
        check_version(version)
        found = self.registrations(name)
        if not found or kind not in (None, found[0].kind):
            raise NotFound(f"there is no {kind or 'model or operator'} named {name!r}")
        return found if version is None else [choose_version(found, version)]

    def find(self, name: str, version: int) -> Registration | None:
        return next((each for each in self.registrations(name) if each.version == version), None)

    def definition(self, serial: int) -> dict[str, Any] | None:
        """Return what it takes to restore a registration, or None if that is gone."""
        rows = self._select("SELECT definition FROM registrations WHERE serial = ?", serial)
        return json.loads(rows[0][0]) if rows else None

    def is_loaded(self, serial: int) -> bool:
        return bool(self._select("SELECT 1 FROM registrations WHERE serial = ? AND loaded", serial))

    def users(self, cache: str) -> list[User]:
        rows = self._select(
            "SELECT key, iif(kind = 'model', name || ':' || version, name), loaded "
            "FROM entries JOIN registrations USING (serial) WHERE cache = ? ORDER BY name, version",
            cache,
        )
        return [User(*row) for row in rows]

    def tensors(self, serial: int) -> list[str]:
        return [
            row[0] for row in self._select("SELECT digest FROM tensors WHERE serial = ?", serial)
        ]

    def unused(self, digests: Collection[str]) -> list[str]:
        """Return those of `digests` that no registration uses."""
        rows = self._select(
            "SELECT value FROM json_each(?) "
            "WHERE NOT EXISTS (SELECT 1 FROM tensors WHERE digest = value)",
            json.dumps(list(digests)),
        )
        return [row[0] for row in rows]

    def cache_folders(self) -> dict[str, str]:
        return dict(self._select("SELECT name, folder FROM caches ORDER BY name"))

    def put(
        self, registration: Registration, definition: dict[str, Any], tensors: Collection[str]
    ) -> Registration:
        """Add a registration, or replace the one of that name and version in one step."""
        new = registration
        with self._change() as (connection, serial):
            connection.execute(
                "DELETE FROM registrations WHERE name = ? AND version = ?", (new.name, new.version)
            )
            row = (serial, new.name, new.version, new.kind, new.cache, new.loaded, new.stamp)
            connection.execute(
                "INSERT INTO registrations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*row, _summary(new), json.dumps(definition)),
            )
            connection.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?)",
                [(serial, layer, *entry) for layer, entry in enumerate(new.entries)],
            )
            connection.executemany(
                "INSERT INTO tensors VALUES (?, ?)", [(serial, digest) for digest in set(tensors)]
            )
        return replace(new, serial=serial)

    def update(self, *registrations: Registration) -> None:
        """Store the `loaded` and `stamp` of these registrations."""
        with self._change() as (connection, _):
            connection.executemany(
                "UPDATE registrations SET loaded = ?, stamp = ? WHERE serial = ?",
                [(each.loaded, each.stamp, each.serial) for each in registrations],
            )

    def reissue_serial(self, serial: int) -> None:
        """Give a registration a new serial, so that every worker restores it afresh."""
        with self._change() as (connection, new):
            connection.execute(
                "UPDATE registrations SET serial = ? WHERE serial = ?", (new, serial)
            )

    def delete(self, serials: Collection[int]) -> None:
        with self._change() as (connection, _):
            connection.executemany(
                "DELETE FROM registrations WHERE serial = ?", [(serial,) for serial in serials]
            )

    def set_cache(self, name: str, folder: str | None) -> None:
        with self._change() as (connection, _):
            connection.execute("DELETE FROM caches WHERE name = ?", (name,))
            if folder:
                connection.execute("INSERT INTO caches VALUES (?, ?)", (name, folder))

    def _select(self, query: str, *values: object) -> list[Any]:
        with self.database.transaction(write=False) as connection:
            return connection.execute(query, values).fetchall()

    @contextmanager
    def _change(self) -> Iterator[tuple[sqlite3.Connection, int]]:
        with self.database.transaction(durable=True) as connection:
            connection.execute("UPDATE history SET generation = generation + 1")
            (generation,) = connection.execute("SELECT generation FROM history").fetchone()
            yield connection, generation
            self.published[0] = generation


def _check_no_store_files(folder: Path) -> None:
    """Refuse to make a new registry beside a store's files, which its first sweep would delete."""
    for pattern in ("sources/*.safetensors", "generation", "reserve"):
        if found := next(folder.glob(pattern), None):
            raise InvalidState(
                f"{folder / FILE} is missing or empty, and a new store there would destroy "
                f"{found}; put the registry back, or choose another folder"
            )


def _shared_word(path: Path) -> mmap.mmap:
    with reporting_full_disk(), path.open("a+b") as file:
        os.posix_fallocate(file.fileno(), 0, 8)  # Writing to a hole on a full disk is a crash.
        return mmap.mmap(file.fileno(), 8)


def _summary(registration: Registration) -> str:
    def specs(tensors: tuple[TensorSpec, ...]) -> list[object]:
        return [[spec.name, spec.dtype.name, spec.shape] for spec in tensors]

    return json.dumps(
        {
            "type": registration.type,
            "parameters": registration.parameters,
            "digest": registration.digest,
            "inputs": specs(registration.inputs),
            "outputs": specs(registration.outputs),
        }
    )


def _registration(
    connection: sqlite3.Connection,
    serial: int,
    name: str,
    version: int,
    kind: str,
    cache: str,
    loaded: int,
    stamp: str | None,
    summary: str,
) -> Registration:
    fields = json.loads(summary)
    for side in ("inputs", "outputs"):
        fields[side] = tuple(
            TensorSpec(tensor, np.dtype(dtype), tuple(shape))
            for tensor, dtype, shape in fields[side]
        )
    rows = connection.execute(
        "SELECT key, bytes, hit FROM entries WHERE serial = ? ORDER BY layer", (serial,)
    )
    return Registration(
        name=name,
        version=version,
        kind=kind,
        cache=cache,
        entries=tuple(EntryUse(key, nbytes, bool(hit)) for key, nbytes, hit in rows),
        serial=serial,
        loaded=bool(loaded),
        stamp=stamp,
        **fields,
    )
