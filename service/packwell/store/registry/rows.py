"""How the registry lays its records out in SQLite: twice, each time with a checksum.

The tables of format 1 answer queries. The tables of copies are read only to check and mend them.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from sqlite3 import Connection
from sys import intern
from typing import NamedTuple, TypeVar
from uuid import uuid4

import numpy as np
from blake3 import blake3

from packwell.operators import TensorSpec
from packwell.store.records import EntryUse, Registration, RemoteVersion, Withheld
from packwell.store.registry.name_record import NameRecord

ANY_TENSOR = "*"
"""What a lost record lists as its tensors, so that no source is deleted while it stands."""

_NO_RECORD = NameRecord()
LOST_DEFINITION = "{}"
LOST = "its record in the registry is damaged; register it again, or delete it"


class Head(NamedTuple):
    """What a listing needs of a registration. `summary` and `entries` are JSON."""

    serial: int
    name: str
    version: int
    kind: str
    cache: str
    loaded: int
    file_stats: str | None  # the column `stamp`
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


class Name(NamedTuple):
    """A `NameRecord` as JSON. A name whose record is empty has no row."""

    name: str
    record: str


class KeyRow(NamedTuple):
    """A key, whose `rights` are JSON."""

    name: str
    token_hash: str
    rights: str


KEYS_MARK = ""
"""The name of a row that comes with a store's first key and stays, even if all are revoked.

Its `rights` are new after each change to a key, which tells workers to look theirs up again.
"""

Row = TypeVar("Row", Head, Body, Cache, Name, KeyRow)
Checked = Iterator[tuple[Row, bool]]
"""Rows, each with whether it matches its checksum."""

_COPIES = {
    Head: "head_copies",
    Body: "body_copies",
    Cache: "cache_copies",
    Name: "name_copies",
    KeyRow: "key_copies",
}


def heads(connection: Connection, where: str = "true", *values: object) -> Checked[Head]:
    """Yield the heads that the tables for queries hold."""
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
    """Yield the bodies that the tables for queries hold."""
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


def caches(connection: Connection, where: str = "true", *values: object) -> Checked[Cache]:
    return _select(connection, Cache, "caches", where, values)


def names(connection: Connection, where: str = "true", *values: object) -> Checked[Name]:
    return _select(connection, Name, "names", where, values)


def keys(connection: Connection, where: str = "true", *values: object) -> Checked[KeyRow]:
    return _select(connection, KeyRow, "keys", where, values)


def copies(
    connection: Connection, kind: type[Row], where: str = "true", *values: object
) -> Checked[Row]:
    """Yield the second copies of one kind of row."""
    return _select(connection, kind, _COPIES[kind], where, values)


def insert(connection: Connection, head: Head, body: Body) -> None:
    """Store both copies of a new registration."""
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
    """Store a new `loaded`, `file_stats` and `summary`."""
    for table, checksum in (("registrations", "head_checksum"), (_COPIES[Head], "checksum")):
        connection.execute(
            f"UPDATE {table} SET loaded = ?, stamp = ?, summary = ?, {checksum} = ? "
            "WHERE serial = ?",
            (head.loaded, head.file_stats, head.summary, _checksum(head), head.serial),
        )


def set_name(connection: Connection, name: str, record: str | None) -> None:
    """Store both copies of a name's record, or with None delete them."""
    for table in ("names", _COPIES[Name]):
        connection.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
        if record:
            _insert(connection, table, Name(name, record))


def change_keys(connection: Connection, put: Collection[KeyRow], deleted: Collection[str]) -> None:
    """Store and delete both copies of some keys, and renew `KEYS_MARK`."""
    by_name = {row.name: row for row in put} | {KEYS_MARK: KeyRow(KEYS_MARK, "", uuid4().hex)}
    for table in ("keys", _COPIES[KeyRow]):
        for name in (*by_name, *deleted):
            connection.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
        for row in by_name.values():
            _insert(connection, table, row)


def delete_keys_mark(connection: Connection) -> None:
    for table in ("keys", _COPIES[KeyRow]):
        connection.execute(f"DELETE FROM {table} WHERE name = ?", (KEYS_MARK,))


def insert_cache(connection: Connection, cache: Cache) -> None:
    for table in ("caches", _COPIES[Cache]):
        _insert(connection, table, cache)


def set_cache(connection: Connection, name: str, folder: str | None) -> None:
    """Store both copies of a cache's folder, or with None delete them."""
    for table in ("caches", _COPIES[Cache]):
        connection.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
    if folder:
        insert_cache(connection, Cache(name, folder))


def head_of(registration: Registration) -> Head:
    """Encode a registration, without the configuration that its name has."""

    def specs(tensors: tuple[TensorSpec, ...]) -> list[object]:
        return [[spec.name, spec.dtype.name, spec.shape] for spec in tensors]

    r = registration
    summary: dict[str, object] = {"type": r.type, "parameters": r.parameters, "digest": r.digest}
    summary |= {"inputs": specs(r.inputs), "outputs": specs(r.outputs)}
    if r.tables:
        summary["tables"] = len(r.tables)  # They are the last of the entries.
    if r.defaults:
        summary["defaults"] = specs(r.defaults)
    if r.withheld - {Withheld.UNLOADED}:  # Otherwise the column `loaded` says it all.
        summary["withheld"] = sorted(r.withheld)
    if r.pushed_by:
        summary["pushed_by"] = r.pushed_by
    if r.remote:
        summary["remote"] = r.remote._asdict()
    if r.is_stub:
        summary["is_stub"] = True
    if r.failure:
        summary["failure"] = r.failure
    entries = _json((key, nbytes, int(hit)) for key, nbytes, hit in r.uses)
    columns = r.serial, r.name, r.version, r.kind, r.cache, int(r.loaded), r.file_stats
    return Head(*columns, json.dumps(summary), entries)


def body_of(serial: int, definition: str, blobs: Iterable[str]) -> Body:
    return Body(serial, definition, _json(sorted(set(blobs))))


def registration_of(head: Head, record: NameRecord = _NO_RECORD) -> Registration:
    """Decode what `head_of` made, and add what its name's record says."""
    fields = head._asdict()
    fields |= json.loads(fields.pop("summary"))
    for side in ("inputs", "outputs", "defaults"):
        fields[side] = tuple(
            TensorSpec(tensor, np.dtype(dtype), tuple(shape))
            for tensor, dtype, shape in fields.get(side, ())
        )
    uses = tuple(EntryUse(intern(key), n, bool(hit)) for key, n, hit in json.loads(head.entries))
    layers = len(uses) - fields.get("tables", 0)
    fields.update(entries=uses[:layers], tables=uses[layers:], loaded=bool(head.loaded))
    causes = fields.get("withheld", () if head.loaded else [Withheld.UNLOADED])
    fields.update(withheld=frozenset(map(Withheld, causes)), config=record.config)
    fields.update(promoted=None if record.overridden else record.promoted)
    if remote := fields.get("remote"):
        fields.update(remote=RemoteVersion(**remote))
    return Registration(**fields)


def lost(head: Head) -> tuple[Head, Body]:
    """Make a sound record that stands for a damaged one. It keeps the name, and cannot load."""
    kind = "operator" if head.kind == "operator" else "model"
    known = Registration(head.name, head.version, kind)
    with suppress(ValueError, TypeError, KeyError):
        known = replace(registration_of(head), kind=kind)
    # With no digest and no sizes or times, its file in a model folder is registered anew.
    file_stats = "" if known.from_folder else None
    known = replace(known, serial=head.serial, digest="", file_stats=file_stats, failure=LOST)
    return head_of(known), body_of(head.serial, LOST_DEFINITION, [ANY_TENSOR])


def _select(
    connection: Connection, kind: type[Row], table: str, where: str, values: Sequence[object]
) -> Checked[Row]:
    query = f"SELECT * FROM {table} WHERE {where} ORDER BY 1"
    for *columns, stored in connection.execute(query, values):
        row = kind._make(columns)
        yield row, _checksum(row) == stored


def _insert(connection: Connection, table: str, row: Head | Body | Cache | Name | KeyRow) -> None:
    connection.execute(f"INSERT INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, _checksum(row)))


def _json(items: Iterable[object]) -> str:
    return json.dumps(list(items), default=repr)  # Damage can turn any column into bytes.


def _checksum(row: Head | Body | Cache | Name | KeyRow) -> bytes:
    return blake3(_json(row).encode()).digest(16)
