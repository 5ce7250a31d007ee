"""The registry's copy of what a bucket holds, from which it makes registrations as they are needed.

The table `remote` has every subject's value. A name stays only there, deferred, until something
asks for it. Its versions then become stubs: registrations that have no definition yet.
"""

import time
from collections.abc import Collection
from dataclasses import replace
from json import dumps
from sqlite3 import Connection
from typing import NamedTuple

from packwell.store.registry import rows, writes
from packwell.store.registry.database import LISTED, RegistryDatabase, intact
from packwell.store.registry.values import (
    CACHE,
    COLLECTION,
    HAS_HAD_KEYS,
    KEY,
    NAME,
    CacheValue,
    NameValue,
    Values,
    key_row,
    within,
)
from packwell.store.registry.writes import NameUpdate, Stored

STUB_DEFINITION = '{"stub": true}'
_EXPANDED_AT_ONCE = 64  # in one transaction, during which this process can load no model
_IN_FOLDER = "subject > ?1 AND subject < ?1 || '~'"


class Progress(NamedTuple):
    """How far the log has been applied, and the last entries that concern a pending change."""

    position: int
    last_conflict: int
    last_collection: int


class Mirror:
    """Applies a bucket's log to a registry. In a store with no bucket it has nothing to do."""

    def __init__(self, database: RegistryDatabase) -> None:
        self._database = database
        self.released_blobs: set[str] = set()
        """The blobs of what this process has removed, until it has seen whether they are unused."""

    @property
    def position(self) -> int:
        return self._database.read(_position)

    def last_entry(self) -> tuple[int, bytes]:
        """Return the position, and the id of the entry there."""
        position, id = self._database.select("SELECT position, entry_id FROM remote_position")[0]
        return position, id

    def progress(self, subjects: Collection[str]) -> Progress:
        """Say where the log is, and which entries last changed these subjects and any `gc`."""

        def read(connection: Connection) -> Progress:
            last = "SELECT coalesce(max(number), 0) FROM remote WHERE {}".format
            conflict = connection.execute(last(f"subject IN {LISTED}"), [dumps([*subjects])])
            collection = connection.execute(last(_IN_FOLDER), [COLLECTION])
            return Progress(_position(connection), conflict.fetchone()[0], collection.fetchone()[0])

        return self._database.read(read)

    def value(self, subject: str) -> str:
        found = self._database.select("SELECT value FROM remote WHERE subject = ?", subject)
        return str(found[0][0]) if found else ""

    def values(self, folder: str, after: int = 0) -> Values:
        """Return the subjects in a folder such as `name/` that have changed since a position."""
        query = (
            f"SELECT subject, value FROM remote WHERE {_IN_FOLDER} AND number > ?2 AND value > ''"
        )
        return dict(self._database.select(query, folder, after))

    def apply(self, start: int, end: int, values: Values, entry_id: bytes) -> None:
        """Take in the net changes between two positions, unless another worker has done so."""

        def write(connection: Connection) -> None:
            if not start <= (position := _position(connection)) < end:
                return
            connection.execute("PRAGMA defer_foreign_keys = ON")  # A cache and its users, at once.
            connection.execute(
                "UPDATE remote_position SET position = ?, entry_id = ?", (end, entry_id)
            )
            connection.executemany(
                "INSERT OR REPLACE INTO remote VALUES (?, ?, ?, ?)",
                (
                    (subject, end, value, subject.startswith(NAME) and value != "")
                    for subject, value in values.items()
                    if value or position
                ),
            )
            _apply_caches(connection, within(CACHE, values))
            _apply_keys(connection, values, is_first=not position)
            names = within(NAME, values) if position else {}
            known = f"SELECT DISTINCT name FROM registrations WHERE name IN {LISTED}"
            for (name,) in connection.execute(known, [dumps([*names])]).fetchall():
                self._expand(connection, name, names[name])

        self._database.write(write)

    def expand(self, name: str) -> None:
        """Give a name its stubs, if it has been deferred."""
        self.expand_where("subject = ?", NAME + name)

    def expand_where(self, where: str = "true", *values: object, limit: int | None = None) -> None:
        """Do so for the first names that meet a condition on their `subject` and `value`."""
        if not self._database.is_replica:
            return
        query = f"SELECT subject FROM remote WHERE is_deferred AND {where} ORDER BY 1 LIMIT ?"
        found = [each for (each,) in self._database.select(query, *values, limit or -1)]

        def write(connection: Connection) -> None:
            query = f"SELECT subject, value FROM remote WHERE is_deferred AND subject IN {LISTED}"
            page = connection.execute(query, [dumps(found[:_EXPANDED_AT_ONCE])]).fetchall()
            for subject, value in page:
                self._expand(connection, subject.removeprefix(NAME), value)

        while found:
            self._database.write(write)
            del found[:_EXPANDED_AT_ONCE]

    def fetched(self) -> list[tuple[str, int, int]]:
        """List the name, number and serial of each version on disk, the longest idle first."""
        return self._database.select(
            "SELECT name, version, serial FROM fetched JOIN registrations USING (serial) "
            "ORDER BY used_at, serial"
        )

    def mark_used(self, names: Collection[str]) -> None:
        serials = f"SELECT serial FROM registrations WHERE name IN {LISTED}"
        query = f"UPDATE fetched SET used_at = ? WHERE serial IN ({serials})"
        self._database.write(lambda c: c.execute(query, (time.time(), dumps([*names]))))

    def deferred_count(self) -> int:
        return int(self._database.select("SELECT count(*) FROM remote WHERE is_deferred")[0][0])

    def evict(self, serials: Collection[int]) -> None:
        """Make stubs of these versions again, so that their files are unused."""

        def write(connection: Connection) -> None:
            for head, _ in list(rows.heads(connection, f"serial IN {LISTED}", dumps([*serials]))):
                query = "SELECT value FROM remote WHERE subject = ?"
                (value,) = connection.execute(query, [NAME + head.name]).fetchone()
                stub = NameValue.from_json(head.name, value).versions[head.version]
                writes.replace_version(connection, head.serial, Stored(stub, STUB_DEFINITION, ()))

        self._database.write(write)

    def _expand(self, connection: Connection, name: str, value: str) -> None:
        """Make a name's registrations agree with its value. An unchanged one keeps its files."""
        record, versions = NameValue.from_json(name, value)
        old_record = writes.name_record(connection, name)
        removed, updated = [], []
        for head in intact(rows.heads(connection, "name = ?", name)):
            old, new = rows.registration_of(head), versions.get(head.version)
            if new and new.remote == old.remote and record.config == old_record.config:
                del versions[head.version]
                if new.withheld != old.withheld:
                    updated.append(replace(old, withheld=new.withheld, loaded=new.loaded))
            else:
                removed.append(old)
                self.released_blobs.update(writes.blobs_of(connection, head.serial))
        added = [Stored(stub, STUB_DEFINITION, ()) for stub in versions.values()]
        writes.change_name(connection, NameUpdate(name, record, removed, updated, added))
        connection.execute("UPDATE remote SET is_deferred = 0 WHERE subject = ?", [NAME + name])


def _position(connection: Connection) -> int:
    return int(connection.execute("SELECT position FROM remote_position").fetchone()[0])


def _apply_caches(connection: Connection, caches: dict[str, str]) -> None:
    for name, text in caches.items():
        rows.set_cache(connection, name, CacheValue.from_json(text).folder if text else None)
    if caches:
        writes.next_generation(connection)


def _apply_keys(connection: Connection, values: Values, is_first: bool) -> None:
    if is_first:  # A registry that was rebuilt has kept the store closed until now.
        rows.delete_keys_mark(connection)
        writes.next_generation(connection)
    keys = within(KEY, values)
    if keys or HAS_HAD_KEYS in values:
        put = [key_row(name, text) for name, text in keys.items() if text]
        rows.change_keys(connection, put, [name for name, text in keys.items() if not text])
        writes.next_generation(connection)
