"""The cache's index in SQLite: its state, counters, keys and references."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from blake3 import blake3

from packwell.cache.backends import EntryVariant
from packwell.cache.database import Database
from packwell.cache.records import REBUILD_REASONS, CacheStats


def _checksum(state: str, max_bytes: int | None) -> bytes:
    return blake3(f"{state} {max_bytes}".encode()).digest(16)


def _add_checksum(connection: sqlite3.Connection) -> None:
    """Give the settings a checksum, so that a damaged bit cannot undo a finalization."""
    connection.execute("ALTER TABLE settings ADD checksum BLOB")
    settings = connection.execute("SELECT state, max_bytes FROM settings").fetchone()
    connection.execute("UPDATE settings SET checksum = ?", [settings and _checksum(*settings)])


def _add_totals(connection: sqlite3.Connection) -> None:
    """Add running totals, which triggers keep up to date.

    A cache that was in use before this step may have accepted models without their tables.
    """
    for statement in (
        "CREATE TABLE totals (entries INTEGER, bytes INTEGER, predates_tables INTEGER)",
        "INSERT INTO totals SELECT count(*), coalesce(sum(bytes), 0), count(*) OR EXISTS "
        "(SELECT 1 FROM settings WHERE state <> 'open' OR max_bytes NOT NULL) FROM entries",
        "CREATE TRIGGER added AFTER INSERT ON entries BEGIN "
        "UPDATE totals SET entries = entries + 1, bytes = bytes + new.bytes; END",
        "CREATE TRIGGER removed AFTER DELETE ON entries BEGIN "
        "UPDATE totals SET entries = entries - 1, bytes = bytes - old.bytes; END",
        "CREATE TRIGGER resized AFTER UPDATE OF bytes ON entries BEGIN "
        "UPDATE totals SET bytes = bytes + new.bytes - old.bytes; END",
    ):
        connection.execute(statement)


MIGRATIONS = (
    """
    CREATE TABLE settings (state TEXT NOT NULL, max_bytes INTEGER);
    INSERT INTO settings VALUES ('open', NULL);
    CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE entries (
        age INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, bytes INTEGER NOT NULL
    );
    CREATE TABLE variants (key TEXT, layout TEXT, PRIMARY KEY (key, layout)) WITHOUT ROWID;
    CREATE TABLE holds (
        holder TEXT, key TEXT, count INTEGER NOT NULL, PRIMARY KEY (holder, key)
    ) WITHOUT ROWID
    """,
    _add_checksum,
    _add_totals,
)

_JSON_LIST = "(SELECT value FROM json_each(?))"  # One parameter holds a list of any length.
_HIGHEST_AGE = 2**63 - 1


class Totals(NamedTuple):
    """The number of a cache's entries, and their size."""

    entries: int
    bytes: int
    predates_tables: int  # whether the cache may have accepted models without their tables


class AgedEntry(NamedTuple):
    """An entry's key and size, with its place in the order of use."""

    age: int  # a serial number, which is highest for the entry that was looked up last
    key: str
    nbytes: int


class Index:
    """Reads and changes the index, within one transaction.

    The `holds` table counts the references of each lease, which its `holder` column names.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute, self._execute_many = connection.execute, connection.executemany
        self.state: str
        self.max_bytes: int | None
        settings = self._execute("SELECT state, max_bytes, checksum FROM settings").fetchone()
        if not settings or _checksum(*settings[:2]) != settings[2]:
            raise sqlite3.DatabaseError("its state and bound fail their checksum")
        self.state, self.max_bytes = settings[:2]

    def configure(self, state: str, max_bytes: int | None) -> None:
        """Store the finalization state and the bound on the size."""
        settings = state, max_bytes, _checksum(state, max_bytes)
        self._execute("UPDATE settings SET state = ?, max_bytes = ?, checksum = ?", settings)
        self.state, self.max_bytes = state, max_bytes

    def count(self, name: str, times: int = 1) -> None:
        """Add to the counter of this name."""
        if times:
            self._execute(
                "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2",
                (name, times),
            )

    def forget_restores(self) -> None:
        """Reset the counters of restored and rebuilt entries."""
        self._execute("DELETE FROM counters WHERE name = 'restored' OR name LIKE 'rebuilt %'")

    def sizes(self, keys: Collection[str]) -> dict[str, int]:
        """Return the size of each of `keys` that the cache holds."""
        query = f"SELECT key, bytes FROM entries WHERE key IN {_JSON_LIST}"
        return dict(self._execute(query, [json.dumps(list(keys))]))

    def by_age(self) -> dict[str, int]:
        """Return every key's size, least recently used first."""
        return dict(self._execute("SELECT key, bytes FROM entries ORDER BY age"))

    def aged(self, after: int, until: int | None, limit: int) -> list[AgedEntry]:
        """List the first `limit` entries whose ages are above `after`, and at most `until`."""
        query = (
            "SELECT age, key, bytes FROM entries WHERE age > ? AND age <= ? ORDER BY age LIMIT ?"
        )
        rows = self._execute(query, (after, _HIGHEST_AGE if until is None else until, limit))
        return [AgedEntry(*row) for row in rows]

    def by_key(self, after: str, limit: int | None) -> dict[str, int]:
        """Return the sizes of the first `limit` keys that sort after `after`."""
        query = "SELECT key, bytes FROM entries WHERE key > ? ORDER BY key LIMIT ?"
        return dict(self._execute(query, (after, -1 if limit is None else limit)))

    def totals(self) -> Totals:
        row = self._execute("SELECT * FROM totals").fetchone()
        if not row or {*map(type, row)} != {int}:
            raise sqlite3.DatabaseError("its totals are not numbers")
        return Totals(*row)

    def layouts(self, key: str) -> list[str]:
        """List the layouts in which a key has been packed."""
        return [
            row[0] for row in self._execute("SELECT layout FROM variants WHERE key = ?", (key,))
        ]

    def variants(self) -> list[EntryVariant]:
        return [EntryVariant(*row) for row in self._execute("SELECT key, layout FROM variants")]

    def add(self, variant: EntryVariant, nbytes: int) -> None:
        """Record a variant, and its key if that is new. The latest variant sets the key's size."""
        self._execute(
            "INSERT INTO entries (key, bytes) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET bytes = excluded.bytes",
            (variant.key, nbytes),
        )
        self._execute("INSERT OR IGNORE INTO variants VALUES (?, ?)", variant)

    def mark_used(self, keys: Iterable[str]) -> None:
        """Make these entries the most recently used, in this order."""
        self._execute_many(
            "UPDATE entries SET age = (SELECT max(age) + 1 FROM entries) WHERE key = ?", zip(keys)
        )

    def remove(self, key: str) -> None:
        """Remove a key and all its variants."""
        self._execute("DELETE FROM entries WHERE key = ?", (key,))
        self._execute("DELETE FROM variants WHERE key = ?", (key,))

    def remove_variant(self, variant: EntryVariant) -> None:
        self._execute("DELETE FROM variants WHERE key = ? AND layout = ?", variant)

    def add_references(self, lease: str, keys: Iterable[str]) -> None:
        """Add one reference under `lease` for each time that a key is listed."""
        self._execute_many(
            "INSERT INTO holds VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1",
            [(lease, key) for key in keys],
        )

    def remove_references(self, references: Collection[tuple[str, str]]) -> None:
        """Remove one reference for each pair of a lease and a key."""
        self._execute_many(
            "UPDATE holds SET count = count - 1 WHERE holder = ? AND key = ?", references
        )
        self._execute_many(
            "DELETE FROM holds WHERE holder = ? AND key = ? AND count = 0", references
        )

    def drop_expired_leases(self, *, but: Collection[str]) -> None:
        """Remove the references of all leases `but` the given ones."""
        self._execute(f"DELETE FROM holds WHERE holder NOT IN {_JSON_LIST}", [json.dumps(but)])

    def references(self, leases: Collection[str]) -> Counter[str]:
        """Return how many references these leases have to each key."""
        query = f"SELECT key, sum(count) FROM holds WHERE holder IN {_JSON_LIST} GROUP BY key"
        return Counter(dict(self._execute(query, [json.dumps(leases)])))

    def held(self, leases: Collection[str], keys: Collection[str]) -> set[str]:
        """Return those of `keys` to which one of the leases refers."""
        query = f"SELECT key FROM holds WHERE holder IN {_JSON_LIST} AND key IN {_JSON_LIST}"
        return {
            key for (key,) in self._execute(query, [json.dumps(leases), json.dumps(list(keys))])
        }

    def stats(self, bytes_saved: int, bytes_saved_total: int) -> CacheStats:
        """Return the counters and totals, with the savings that the caller has computed."""
        totals = self.totals()
        counters = Counter(dict(self._execute("SELECT name, value FROM counters")))
        return CacheStats(
            state=self.state,
            hits=counters["hits"],
            misses=counters["misses"],
            rejected=counters["rejected"],
            entries=totals.entries,
            bytes=totals.bytes,
            bytes_saved=bytes_saved,
            bytes_saved_total=bytes_saved_total,
            max_bytes=self.max_bytes,
            restored=counters["restored"],
            rebuilt={reason: counters[f"rebuilt {reason}"] for reason in REBUILD_REASONS},
        )


@contextmanager
def opened_index(
    database: Database, *, write: bool = True, durable: bool = False
) -> Iterator[Index]:
    """Yield the index within a transaction, which is committed unless the block raises."""
    with database.transaction(write=write, durable=durable) as connection:
        yield Index(connection)
