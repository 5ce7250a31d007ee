"""The cache's index in SQLite: its state, counters, keys and references."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from blake3 import blake3

from packwell.cache.backends import Variant
from packwell.cache.records import REBUILD_REASONS, CacheStats, EntryInfo, User


def _checksum(state: str, max_bytes: int | None) -> bytes:
    return blake3(f"{state} {max_bytes}".encode()).digest(16)


def _add_checksum(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE settings ADD checksum BLOB")
    settings = connection.execute("SELECT state, max_bytes FROM settings").fetchone()
    connection.execute("UPDATE settings SET checksum = ?", [settings and _checksum(*settings)])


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
)


class Index:
    """The queries on the index, within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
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

    def count(self, *names: str) -> None:
        for name in names:
            self._run(
                "INSERT INTO counters VALUES (?, 1) ON CONFLICT DO UPDATE SET value = value + 1",
                (name,),
            )

    def forget_restores(self) -> None:
        self._run("DELETE FROM counters WHERE name = 'restored' OR name LIKE 'rebuilt %'")

    def contains(self, key: str) -> bool:
        return bool(self._run("SELECT 1 FROM entries WHERE key = ?", (key,)).fetchone())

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

    def mark_used(self, key: str) -> None:
        self._run(
            "UPDATE entries SET age = (SELECT max(age) + 1 FROM entries) WHERE key = ?", (key,)
        )

    def remove(self, key: str) -> None:
        self._run("DELETE FROM entries WHERE key = ?", (key,))
        self._run("DELETE FROM variants WHERE key = ?", (key,))

    def remove_variant(self, variant: Variant) -> None:
        self._run("DELETE FROM variants WHERE key = ? AND layout = ?", variant)

    def add_reference(self, lease: str, key: str) -> None:
        self._run(
            "INSERT INTO holds VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1",
            (lease, key),
        )

    def remove_reference(self, lease: str, key: str) -> None:
        self._run("UPDATE holds SET count = count - 1 WHERE holder = ? AND key = ?", (lease, key))
        self._run("DELETE FROM holds WHERE holder = ? AND key = ? AND count = 0", (lease, key))

    def drop_expired_leases(self, *, but: Collection[str]) -> None:
        self._run(
            "DELETE FROM holds WHERE holder NOT IN (SELECT value FROM json_each(?))",
            (json.dumps(but),),
        )

    def entries(self, active: Collection[str], users: Iterable[User]) -> list[EntryInfo]:
        """List all entries in order of last use, with the references of leases and `users`."""
        references: Counter[str] = Counter()
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for lease, key, count in self._run("SELECT holder, key, count FROM holds"):
            references[key] += count if lease in active else 0
        for user in users:
            references[user.key] += user.live
            names[user.key][user.name] = None
        return [
            EntryInfo(key, nbytes, references[key], tuple(names[key]))
            for key, nbytes in self._run("SELECT key, bytes FROM entries ORDER BY age")
        ]

    def total_bytes(self) -> int:
        return int(self._run("SELECT total(bytes) FROM entries").fetchone()[0])

    def stats(self, entries: Collection[EntryInfo]) -> CacheStats:
        counters = Counter(dict(self._run("SELECT name, value FROM counters")))
        return CacheStats(
            state=self.state,
            hits=counters["hits"],
            misses=counters["misses"],
            rejected=counters["rejected"],
            entries=len(entries),
            bytes=sum(entry.bytes for entry in entries),
            bytes_saved=sum(entry.bytes * max(entry.references - 1, 0) for entry in entries),
            max_bytes=self.max_bytes,
            restored=counters["restored"],
            rebuilt={reason: counters[f"rebuilt {reason}"] for reason in REBUILD_REASONS},
        )
