"""The cache's index in SQLite: its state, counters, keys and references."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from blake3 import blake3

from packwell.cache.backends import Variant
from packwell.cache.database import Database
from packwell.cache.records import REBUILD_REASONS, CacheStats


def _checksum(state: str, max_bytes: int | None) -> bytes:
    return blake3(f"{state} {max_bytes}".encode()).digest(16)


def _add_checksum(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE settings ADD checksum BLOB")
    settings = connection.execute("SELECT state, max_bytes FROM settings").fetchone()
    connection.execute("UPDATE settings SET checksum = ?", [settings and _checksum(*settings)])


def _add_totals(connection: sqlite3.Connection) -> None:
    """A cache that was in use before this step may have accepted models without their tables."""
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

_LISTED = "(SELECT value FROM json_each(?))"
_HIGHEST_AGE = 2**63 - 1


class Totals(NamedTuple):
    entries: int
    bytes: int
    predates_tables: int


class AgedEntry(NamedTuple):
    age: int  # The entry that was looked up last has the highest.
    key: str
    nbytes: int


class Index:
    """The queries on the index, within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run, self._run_each = connection.execute, connection.executemany
        self.state: str
        self.max_bytes: int | None
        settings = self._run("SELECT state, max_bytes, checksum FROM settings").fetchone()
        if not settings or _checksum(*settings[:2]) != settings[2]:
            raise sqlite3.DatabaseError("its state and bound fail their checksum")
        self.state, self.max_bytes = settings[:2]

    def configure(self, state: str, max_bytes: int | None) -> None:
        settings = state, max_bytes, _checksum(state, max_bytes)
        self._run("UPDATE settings SET state = ?, max_bytes = ?, checksum = ?", settings)
        self.state, self.max_bytes = state, max_bytes

    def count(self, name: str, times: int = 1) -> None:
        if times:
            self._run(
                "INSERT INTO counters VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2",
                (name, times),
            )

    def forget_restores(self) -> None:
        self._run("DELETE FROM counters WHERE name = 'restored' OR name LIKE 'rebuilt %'")

    def sizes(self, keys: Collection[str]) -> dict[str, int]:
        """Of those of `keys` that the cache holds."""
        query = f"SELECT key, bytes FROM entries WHERE key IN {_LISTED}"
        return dict(self._run(query, [json.dumps(list(keys))]))

    def by_age(self) -> dict[str, int]:
        """Every key's size, least recently used first."""
        return dict(self._run("SELECT key, bytes FROM entries ORDER BY age"))

    def aged(self, after: int, until: int | None, limit: int) -> list[AgedEntry]:
        """List the first entries whose ages are above `after`, and at most `until`."""
        query = (
            "SELECT age, key, bytes FROM entries WHERE age > ? AND age <= ? ORDER BY age LIMIT ?"
        )
        rows = self._run(query, (after, _HIGHEST_AGE if until is None else until, limit))
        return [AgedEntry(*row) for row in rows]

    def by_key(self, after: str, limit: int | None) -> dict[str, int]:
        query = "SELECT key, bytes FROM entries WHERE key > ? ORDER BY key LIMIT ?"
        return dict(self._run(query, (after, -1 if limit is None else limit)))

    def totals(self) -> Totals:
        found = self._run("SELECT * FROM totals").fetchone()
        if not found or {*map(type, found)} != {int}:
            raise sqlite3.DatabaseError("its totals are not numbers")
        return Totals(*found)

    def layouts(self, key: str) -> list[str]:
        return [row[0] for row in self._run("SELECT layout FROM variants WHERE key = ?", (key,))]

    def variants(self) -> list[Variant]:
        return [Variant(*row) for row in self._run("SELECT key, layout FROM variants")]

    def add(self, variant: Variant, nbytes: int) -> None:
        self._run(
            "INSERT INTO entries (key, bytes) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET bytes = excluded.bytes",
            (variant.key, nbytes),
        )
        self._run("INSERT OR IGNORE INTO variants VALUES (?, ?)", variant)

    def mark_used(self, keys: Iterable[str]) -> None:
        self._run_each(
            "UPDATE entries SET age = (SELECT max(age) + 1 FROM entries) WHERE key = ?", zip(keys)
        )

    def remove(self, key: str) -> None:
        self._run("DELETE FROM entries WHERE key = ?", (key,))
        self._run("DELETE FROM variants WHERE key = ?", (key,))

    def remove_variant(self, variant: Variant) -> None:
        self._run("DELETE FROM variants WHERE key = ? AND layout = ?", variant)

    def add_references(self, lease: str, keys: Iterable[str]) -> None:
        self._run_each(
            "INSERT INTO holds VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1",
            [(lease, key) for key in keys],
        )

    def remove_references(self, held: Collection[tuple[str, str]]) -> None:
        """Each is a lease and a key."""
        self._run_each("UPDATE holds SET count = count - 1 WHERE holder = ? AND key = ?", held)
        self._run_each("DELETE FROM holds WHERE holder = ? AND key = ? AND count = 0", held)

    def drop_expired_leases(self, *, but: Collection[str]) -> None:
        self._run(f"DELETE FROM holds WHERE holder NOT IN {_LISTED}", [json.dumps(but)])

    def references(self, leases: Collection[str]) -> Counter[str]:
        query = f"SELECT key, sum(count) FROM holds WHERE holder IN {_LISTED} GROUP BY key"
        return Counter(dict(self._run(query, [json.dumps(leases)])))

    def held(self, leases: Collection[str], keys: Collection[str]) -> set[str]:
        """Return those of `keys` to which one of the leases refers."""
        query = f"SELECT key FROM holds WHERE holder IN {_LISTED} AND key IN {_LISTED}"
        return {key for (key,) in self._run(query, [json.dumps(leases), json.dumps(list(keys))])}

    def stats(self, bytes_saved: int, bytes_saved_total: int) -> CacheStats:
        totals = self.totals()
        counters = Counter(dict(self._run("SELECT name, value FROM counters")))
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
    with database.transaction(write=write, durable=durable) as connection:
        yield Index(connection)
