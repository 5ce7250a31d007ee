"""Finds damage in the registry, and makes a sound one from the rows that pass their checksums."""

import re
import sqlite3
import time
from contextlib import suppress
from itertools import zip_longest
from sqlite3 import Connection
from typing import Any, Generic

from packwell.store import registry_rows as rows
from packwell.store import registry_sums
from packwell.store.records import NAME_PATTERN
from packwell.store.registry_rows import Body, Cache, Checked, Head, Row

_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError)
_PARTS: Any = ((Head, rows.heads), (Body, rows.bodies), (Cache, rows.caches))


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
        and registry_sums.are_right(connection)
        and all(
            row == copy and row[1]
            for kind, read in _PARTS
            for row, copy in zip_longest(read(connection), rows.copies(connection, kind))
        )
    )


def salvage(damaged: Connection, fresh: Connection) -> list[Head]:
    """Fill `fresh`, and return the records that were mended from one good copy."""
    damaged.text_factory = lambda text: text.decode(errors="replace")
    heads, bodies, caches = (
        _Merged(read(damaged), rows.copies(damaged, kind)) for kind, read in _PARTS
    )
    if not (heads.complete and caches.faultless):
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
    registry_sums.recount(fresh)
    # The old count may be what is damaged. The clock is past every serial that a worker has seen.
    fresh.execute(
        "UPDATE history SET generation = ?", (max([time.time_ns() // 1000, *serials]) + 1,)
    )
    return [
        head
        for head, body in records.values()
        if head.serial in heads.single | bodies.single and body == bodies.good.get(head.serial)
    ]


class _Merged(Generic[Row]):
    """The rows of one kind from both their tables, by their first column."""

    def __init__(self, *tables: Checked[Row]) -> None:
        self.good: dict[Any, Row] = {}
        self.bad: list[Row] = []
        self.single: set[object] = set()  # The good rows that only one table has.
        self.complete = self.faultless = False  # Whether one of the tables is so.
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
    is_name = isinstance(head.name, str) and re.fullmatch(NAME_PATTERN, head.name)
    return bool(is_name) and isinstance(head.version, int) and head.version > 0
