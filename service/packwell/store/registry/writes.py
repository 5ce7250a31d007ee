"""The steps that change a name's rows, each within a transaction that its caller holds."""

import json
import time
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from sqlite3 import Connection
from typing import NamedTuple

from packwell.store.records import Registration
from packwell.store.registry import rows, sums
from packwell.store.registry.database import (
    LISTED,
    LOGGED_GENERATIONS,
    generation_of,
    intact,
    require,
)
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import Name

parsed_record = lru_cache(16)(NameRecord.from_json)


class Stored(NamedTuple):
    """A registration with what restores it: its definition as JSON, and the blobs that it needs."""

    registration: Registration
    definition: str
    blobs: Collection[str]


class NameUpdate(NamedTuple):
    """What one change does to a name's rows.

    `record` is None if it stays as it is. It is deleted with the name's last version.
    """

    name: str
    record: NameRecord | None
    removed: Collection[Registration]
    updated: Collection[Registration]
    added: Collection[Stored]


def next_generation(connection: Connection) -> int:
    """Begin a change that workers must see, and return its number."""
    generation = generation_of(connection) + 1
    connection.execute("UPDATE history SET generation = ?", (generation,))
    oldest = generation - LOGGED_GENERATIONS
    connection.execute("DELETE FROM removals WHERE generation <= ?", (oldest,))
    return generation


def change_name(connection: Connection, update: NameUpdate) -> list[Registration]:
    """Write an update, and return what it adds, with the new serials."""
    name, record, removed = update.name, update.record, [each.serial for each in update.removed]
    generation = next_generation(connection)
    old_default = default_serial(connection, name)
    for serial in removed:
        _delete(connection, serial)
    for registration in update.updated:
        _update(connection, registration)
    # A serial is the generation that added it, so each new version takes one of its own.
    inserted = [
        _insert(connection, stored, next_generation(connection) if place else generation)
        for place, stored in enumerate(update.added)
    ]
    query = "SELECT 1 FROM registrations WHERE name = ? LIMIT 1"
    if record == NameRecord() or not connection.execute(query, (name,)).fetchall():
        rows.set_name(connection, name, None)
    elif record:
        rows.set_name(connection, name, record.to_json())
    if old_default and old_default not in (default_serial(connection, name), *removed):
        _log_removal(connection, old_default)  # It is loaded again if a call names it.
    return inserted


def replace_version(connection: Connection, serial: int, stored: Stored) -> Registration | None:
    """Store another form of one version, under a new serial. Return None if that one is gone.

    No user asked for this, so the version keeps its availability, whatever that is by now.
    """
    for head in intact(rows.heads(connection, "serial = ?", serial)):
        old, generation = rows.registration_of(head), next_generation(connection)
        new = replace(stored.registration, withheld=old.withheld, loaded=old.loaded)
        _delete(connection, serial)
        return _insert(connection, stored._replace(registration=new), generation)
    return None


def name_rows(connection: Connection, names: Collection[str]) -> list[Name]:
    where, listed = f"name IN {LISTED}", json.dumps(list(names))
    found = intact(rows.names(connection, where, listed))
    copied = connection.execute(f"SELECT name FROM name_copies WHERE {where}", (listed,))
    require({name for (name,) in copied} == {row.name for row in found})
    return found


def name_record(connection: Connection, name: str) -> NameRecord:
    found = name_rows(connection, [name])
    return parsed_record(found[0].record) if found else NameRecord()


def blobs_of(connection: Connection, serial: int) -> list[str]:
    found = connection.execute("SELECT digest FROM tensors WHERE serial = ?", (serial,))
    return [digest for (digest,) in found]


def default_serial(connection: Connection, name: str) -> int | None:
    """Return the serial of the version in service that answers the calls which name none."""
    record = name_record(connection, name)
    found = connection.execute(
        "SELECT serial FROM registrations WHERE name = ?1 AND loaded "
        "AND (?2 IS NULL OR version = ?2) ORDER BY version DESC LIMIT 1",
        (name, None if record.overridden else record.promoted),
    ).fetchone()
    return found[0] if found else None


def _insert(connection: Connection, stored: Stored, serial: int) -> Registration:
    new = replace(stored.registration, serial=serial)
    sums.count(connection, new, +1)
    rows.insert(
        connection, rows.head_of(new), rows.body_of(serial, stored.definition, stored.blobs)
    )
    if new.remote and not new.is_stub:
        connection.execute("INSERT INTO fetched VALUES (?, ?)", (serial, time.time()))
    return new


def _update(connection: Connection, new: Registration) -> None:
    for head in intact(rows.heads(connection, "serial = ?", new.serial)):
        rows.update(connection, rows.head_of(new))
        sums.count(connection, rows.registration_of(head), -1)
        sums.count(connection, new, +1)
        if not new.loaded:
            _log_removal(connection, new.serial)


def _delete(connection: Connection, serial: int) -> None:
    for head in intact(rows.heads(connection, "serial = ?", serial)):
        sums.count(connection, rows.registration_of(head), -1)
        connection.execute("DELETE FROM registrations WHERE serial = ?", (serial,))
        _log_removal(connection, serial)


def _log_removal(connection: Connection, serial: int) -> None:
    connection.execute("INSERT INTO removals SELECT generation, ? FROM history", (serial,))
