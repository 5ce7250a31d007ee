"""How the registry lays its records out in SQLite: twice, each time with a checksum.

The tables of format 1 answer queries. The tables of copies are read only to check and mend them.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from sqlite3 import Connection
from sys import intern
from typing import Any, NamedTuple, TypeVar

import numpy as np
from blake3 import blake3

from packwell.cache.database import run_script
from packwell.operators import TensorSpec
from packwell.store import registry_sums
from packwell.store.records import DEFAULT_CACHE, EntryUse, Registration

ANY_TENSOR = "*"
"""What a lost record lists as its tensors, so that no source is deleted while it stands."""

LOST = "its record in the registry is damaged; register it again, or delete it"


class Head(NamedTuple):
    """What a listing needs of a registration. `summary` and `entries` are JSON."""

    serial: int
    name: str
    version: int
    kind: str
    cache: str
    loaded: int
    stamp: str | None
    summary: str
    entries: str


class Body(NamedTuple):
    """What a restore needs, as JSON: the definition, and the digests of its sources."""

    serial: int
    definition: str
    tensors: str


class Cache(NamedTuple):
    name: str
    folder: str


Row = TypeVar("Row", Head, Body, Cache)
Checked = Iterator[tuple[Row, bool]]
"""Rows, each with whether it matches its checksum."""

_COPIES = {Head: "head_copies", Body: "body_copies", Cache: "cache_copies"}


def heads(connection: Connection, where: str = "true", *values: object) -> Checked[Head]:
    for *columns, stored in connection.execute(
        "SELECT serial, name, version, kind, cache, loaded, stamp, summary, head_checksum "
        f"FROM registrations WHERE {where} ORDER BY serial",
        values,
    ):
        entries = connection.execute(
            "SELECT key, bytes, hit FROM entries WHERE serial = ? ORDER BY layer", columns[:1]
        )
        head = Head._make([*columns, _json(entries)])
        yield head, _checksum(head) == stored


def bodies(connection: Connection, where: str = "true", *values: object) -> Checked[Body]:
    for serial, definition, stored in connection.execute(
        "SELECT serial, definition, body_checksum "
        f"FROM registrations WHERE {where} ORDER BY serial",
        values,
    ):
        rows = connection.execute(
            "SELECT digest FROM tensors WHERE serial = ? ORDER BY digest", (serial,)
        )
        body = Body(serial, definition, _json(digest for (digest,) in rows))
        yield body, _checksum(body) == stored


def caches(connection: Connection) -> Checked[Cache]:
    return _select(connection, Cache, "caches")


def copies(connection: Connection, kind: type[Row]) -> Checked[Row]:
    return _select(connection, kind, _COPIES[kind])


def insert(connection: Connection, head: Head, body: Body) -> None:
    connection.execute(
        "INSERT INTO registrations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*head[:-1], body.definition, _checksum(head), _checksum(body)),
    )
    connection.executemany(
        "INSERT INTO entries VALUES (?, ?, ?, ?, ?)",
        [(head.serial, layer, *entry) for layer, entry in enumerate(json.loads(head.entries))],
    )
    connection.executemany(
        "INSERT INTO tensors VALUES (?, ?)",
        [(head.serial, digest) for digest in json.loads(body.tensors)],
    )
    _insert(connection, _COPIES[Head], head)
    _insert(connection, _COPIES[Body], body)


def update(connection: Connection, head: Head) -> None:
    """Store a new `loaded` and `stamp`."""
    for table, checksum in (("registrations", "head_checksum"), (_COPIES[Head], "checksum")):
        connection.execute(
            f"UPDATE {table} SET loaded = ?, stamp = ?, {checksum} = ? WHERE serial = ?",
            (head.loaded, head.stamp, _checksum(head), head.serial),
        )


def insert_cache(connection: Connection, cache: Cache) -> None:
    for table in ("caches", _COPIES[Cache]):
        _insert(connection, table, cache)


def head_of(registration: Registration) -> Head:
    def specs(tensors: tuple[TensorSpec, ...]) -> list[object]:
        return [[spec.name, spec.dtype.name, spec.shape] for spec in tensors]

    r = registration
    summary: dict[str, object] = {"type": r.type, "parameters": r.parameters, "digest": r.digest}
    summary |= {"inputs": specs(r.inputs), "outputs": specs(r.outputs)}
    if r.tables:
        summary["tables"] = len(r.tables)  # They are the last of the entries.
    if r.config:
        summary["config"] = r.config
    if r.failure:
        summary["failure"] = r.failure
    entries = _json((key, nbytes, int(hit)) for key, nbytes, hit in r.uses)
    columns = r.serial, r.name, r.version, r.kind, r.cache, int(r.loaded), r.stamp
    return Head(*columns, json.dumps(summary), entries)


def body_of(serial: int, definition: dict[str, Any], tensors: Iterable[str]) -> Body:
    return Body(serial, json.dumps(definition), _json(sorted(set(tensors))))


def registration_of(head: Head) -> Registration:
    fields = head._asdict()
    fields |= json.loads(fields.pop("summary"))
    for side in ("inputs", "outputs"):
        fields[side] = tuple(
            TensorSpec(tensor, np.dtype(dtype), tuple(shape))
            for tensor, dtype, shape in fields[side]
        )
    uses = tuple(EntryUse(intern(key), n, bool(hit)) for key, n, hit in json.loads(head.entries))
    layers = len(uses) - fields.get("tables", 0)
    fields.update(entries=uses[:layers], tables=uses[layers:], loaded=bool(head.loaded))
    return Registration(**fields)


def lost(head: Head) -> tuple[Head, Body]:
    """A sound record that stands for a damaged one: it keeps the name, and cannot be restored."""
    kind = "operator" if head.kind == "operator" else "model"
    known = Registration(head.name, head.version, kind, "", {}, DEFAULT_CACHE, (), (), ())
    with suppress(ValueError, TypeError, KeyError):
        known = replace(registration_of(head), kind=kind)
    # With neither digest nor stamp, its file in a model folder is registered anew.
    known = replace(known, serial=head.serial, digest="", stamp=known.stamp and "", failure=LOST)
    return head_of(known), body_of(head.serial, {}, [ANY_TENSOR])


def _select(connection: Connection, kind: type[Row], table: str) -> Checked[Row]:
    for *columns, stored in connection.execute(f"SELECT * FROM {table} ORDER BY 1"):
        row = kind._make(columns)
        yield row, _checksum(row) == stored


def _insert(connection: Connection, table: str, row: Head | Body | Cache) -> None:
    connection.execute(f"INSERT INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, _checksum(row)))


def _json(items: Iterable[object]) -> str:
    return json.dumps(list(items), default=repr)  # Damage can turn any column into bytes.


def _checksum(row: Head | Body | Cache) -> bytes:
    return blake3(_json(row).encode()).digest(16)


def _add_checksums_and_copies(connection: Connection) -> None:
    run_script(
        connection,
        """
        ALTER TABLE caches ADD checksum BLOB;
        ALTER TABLE registrations ADD head_checksum BLOB;
        ALTER TABLE registrations ADD body_checksum BLOB;
        CREATE INDEX tensors_by_digest_copy ON tensors (digest);
        CREATE TABLE cache_copies (name TEXT PRIMARY KEY, folder TEXT, checksum BLOB);
        CREATE TABLE head_copies (
            serial INTEGER PRIMARY KEY REFERENCES registrations ON DELETE CASCADE,
            name TEXT, version INTEGER, kind TEXT, cache TEXT, loaded INTEGER, stamp TEXT,
            summary TEXT, entries TEXT, checksum BLOB
        );
        CREATE INDEX head_copies_by_name ON head_copies (name);
        CREATE TABLE body_copies (
            serial INTEGER PRIMARY KEY REFERENCES registrations ON DELETE CASCADE,
            definition TEXT, tensors TEXT, checksum BLOB
        )
        """,
    )
    for cache, _ in list(caches(connection)):
        connection.execute("DELETE FROM caches WHERE name = ?", (cache.name,))
        insert_cache(connection, cache)
    for head, _ in list(heads(connection)):
        ((body, _),) = bodies(connection, "serial = ?", head.serial)
        try:
            registration_of(head)
            json.loads(body.definition)
        except (ValueError, TypeError, KeyError):
            head, body = lost(head)
        for table in ("entries", "tensors", "registrations"):
            connection.execute(f"DELETE FROM {table} WHERE serial = ?", (head.serial,))
        insert(connection, head, body)


def _add_sums(connection: Connection) -> None:
    run_script(
        connection,
        """
        CREATE TABLE usage (
            cache TEXT, key TEXT, bytes INTEGER, loaded INTEGER, total INTEGER,
            PRIMARY KEY (cache, key)
        ) WITHOUT ROWID;
        CREATE TABLE sums (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID;
        CREATE TABLE removals (generation INTEGER, serial INTEGER);
        CREATE INDEX removals_by_generation ON removals (generation)
        """,
    )
    registry_sums.recount(connection)


# Never edit a step that has been released: append one that converts the format before it.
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
    _add_checksums_and_copies,
    _add_sums,
)
