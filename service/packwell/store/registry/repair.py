"""Finds damage in the registry, and makes a sound one from the rows that pass their checksums."""

import re
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from sqlite3 import Connection
from typing import Any, Generic

from packwell.store.configuration.model_config import ModelConfig
from packwell.store.records import NAME_PATTERN
from packwell.store.registry import availability, rows, sums
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import Body, Cache, Checked, Head, KeyRow, Name, Row

_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError)
_PARTS: Any = ((Head, rows.heads), (Body, rows.bodies), (Cache, rows.caches), (Name, rows.names))
_KEYS: Any = (KeyRow, rows.keys)
_FIRST_FORMAT_WITH_NAMES, _FIRST_FORMAT_WITH_KEYS = 4, 7


def is_sound(connection: Connection) -> bool:
    """Read the whole registry: its structure, and each row against its checksum and its copy."""
    if connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        return False
    history = connection.execute(
        "SELECT typeof(generation) = 'integer' AND "
        "generation >= (SELECT coalesce(max(serial), 0) FROM registrations) FROM history"
    )
    return (
        history.fetchall() == [(1,)]
        and sums.are_right(connection)
        and all(
            row == copy and row[1]
            for kind, read in (*_PARTS, _KEYS)
            for row, copy in zip_longest(read(connection), rows.copies(connection, kind))
        )
    )


def salvage(
    damaged: Connection, fresh: Connection, add_names: Callable[[Connection], None]
) -> list[Head]:
    """Fill `fresh`, and return the records that were mended from one good copy.

    `add_names` is called if the damage has kept the file in a format without a table of names.
    """
    damaged.text_factory = lambda text: text.decode(errors="replace")
    heads, bodies, caches, names = (
        _Merged(read(damaged), rows.copies(damaged, kind)) for kind, read in _PARTS
    )
    (format,) = damaged.execute("PRAGMA user_version").fetchone()
    has_names = format >= _FIRST_FORMAT_WITH_NAMES
    if format >= _FIRST_FORMAT_WITH_KEYS:
        _salvage_keys(fresh, _Merged(rows.keys(damaged), rows.copies(damaged, KeyRow)))
    if not (heads.complete and caches.faultless) or (has_names and not names.complete):
        raise sqlite3.DatabaseError("its records and their copies are both unreadable")
    for cache in caches.good.values():
        rows.insert_cache(fresh, cache)
    records = {
        (head.name, head.version): (head, bodies.good[serial])
        if serial in bodies.good
        else rows.lost(head)
        for serial, head in sorted(heads.good.items())
    }
    serials = set(heads.good)
    for head in filter(_has_a_name, heads.bad):
        if head.serial not in serials and (head.name, head.version) not in records:
            records[head.name, head.version] = rows.lost(head)
            serials.add(head.serial)
    for record in records.values():
        rows.insert(fresh, *record)
    if has_names:
        _salvage_names(fresh, names, {name for name, _ in records})
    else:
        add_names(fresh)
    sums.recount(fresh)
    _set_generation(fresh, max(serials, default=0))
    return [
        head
        for head, body in records.values()
        if head.serial in heads.single | bodies.single and body == bodies.good.get(head.serial)
    ]


def start_over(fresh: Connection) -> None:
    """Leave a replica's registry empty. It needs tokens until it has read its bucket again."""
    rows.change_keys(fresh, (), ())
    _set_generation(fresh, 0)


def _set_generation(fresh: Connection, above: int) -> None:
    # The old count may be what is damaged. The clock is past every serial that a worker has seen.
    fresh.execute("UPDATE history SET generation = ?", (max(time.time_ns() // 1000, above) + 1,))


def _salvage_keys(fresh: Connection, keys: "_Merged[KeyRow]") -> None:
    """Copy the keys. One that is lost stops working, and the store goes on needing tokens."""
    if not keys.complete:
        raise sqlite3.DatabaseError("its keys and their copies are both unreadable")
    if keys.good or keys.bad:
        rows.change_keys(fresh, keys.good.values(), ())


def _salvage_names(fresh: Connection, names: "_Merged[Name]", registered: set[str]) -> None:
    """Copy the names' records. A name whose record is lost serves nothing until it gets one."""
    for name in registered & names.good.keys():
        rows.set_name(fresh, name, names.good[name].record)
    lost = NameRecord(config=ModelConfig(is_lost=True))
    for name in registered.intersection(row.name for row in names.bad) - names.good.keys():
        rows.set_name(fresh, name, lost.to_json())
        versions = [rows.registration_of(head) for head, _ in rows.heads(fresh, "name = ?", name)]
        for each in availability.settled(lost.config, versions):
            rows.update(fresh, rows.head_of(each))


class _Merged(Generic[Row]):
    """Merges the rows of one kind from both their tables, by their first column."""

    def __init__(self, *tables: Checked[Row]) -> None:
        self.good: dict[Any, Row] = {}
        self.bad: list[Row] = []
        self.single: set[object] = set()  # The good rows that only one table has.
        self.complete = False  # One of the tables could be read to its end.
        self.faultless = False  # One of them also has no bad row.
        for table in tables:
            bad_before = len(self.bad)
            with suppress(*_UNREADABLE):
                for row, intact in table:
                    if intact:
                        self.good[row[0]] = row
                        self.single ^= {row[0]}
                    else:
                        self.bad.append(row)
                self.complete = True
                self.faultless |= len(self.bad) == bad_before


def _has_a_name(head: Head) -> bool:
    """Return whether a damaged row still says which name and version it was."""
    is_name = isinstance(head.name, str) and re.fullmatch(NAME_PATTERN, head.name)
    return bool(is_name) and isinstance(head.version, int) and head.version != 0
