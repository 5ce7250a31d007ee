"""Records how much each key has used each model, by the hour, for all workers and across restarts.

It has a file of its own, since a write to the registry makes every worker look its models up again.
"""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.cache.database import Database
from packwell.errors import InvalidParameter
from packwell.locks import fork_safe_lock
from packwell.store.principals import UNRESTRICTED, Key, Principal
from packwell.wire.documents import brief, dumps

FILE = "usage.sqlite"
HOUR = 3600
_DELETED_AT_ONCE = 2000  # in one transaction, during which this process can load no model

# Never edit a step that has been released: append one that converts the format before it.
MIGRATIONS = (
    """
    CREATE TABLE usage (
        hour INTEGER, key TEXT, model TEXT,
        requests INTEGER, failures INTEGER, tokens INTEGER, compute_ns INTEGER,
        PRIMARY KEY (hour, key, model)
    ) WITHOUT ROWID;
    CREATE INDEX usage_by_key ON usage (key, hour, model);
    CREATE INDEX usage_by_model ON usage (model, hour, key)
    """,
)
_ADD_ROWS = f"""
    INSERT INTO usage
    SELECT {", ".join(f"json_extract(value, '$[{column}]')" for column in range(7))}
    FROM json_each(?) WHERE true ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests, failures = failures + excluded.failures,
        tokens = tokens + excluded.tokens, compute_ns = compute_ns + excluded.compute_ns
"""

_Place = tuple[int, str, str]
"""A row's hour in seconds since 1970, its key and its model."""
_Counts = tuple[int, int, int, int]
"""Its requests, failures, tokens and nanoseconds."""
StoredRow = tuple[int, str, str, int, int, int, int]
"""A place, and then its counts."""


class UsageHour(TypedDict):
    """The calls in one hour. `requests` includes the `failures`."""

    hour: str
    requests: int
    failures: int
    tokens: int
    compute_seconds: float


class UsageRow(UsageHour):
    """One key's calls of one model in one hour."""

    key: str
    model: str


class UsagePage(TypedDict):
    usage: list[UsageRow]
    next: str | None


class UsageQuery(NamedTuple):
    """Selects the hours from the one that holds `since`, and that start before `until`."""

    key: str | None = None
    model: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    after: str = ""
    limit: int = 1000


class UsageLog:
    """Adds up in memory, and writes to a file in `folder` when it is flushed.

    The file is opened at its first use, so that a damaged one stops no inference.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._database: Database | None = None
        self._pending: dict[_Place, _Counts] = {}
        self._lock, self._flush_lock = fork_safe_lock(), fork_safe_lock()

    def add(
        self,
        key: str,
        model: str,
        *,
        requests: int = 0,
        failures: int = 0,
        tokens: int = 0,
        compute_ns: int = 0,
    ) -> None:
        """Add to the current hour's counts. It never blocks."""
        place = int(time.time()) // HOUR * HOUR, key, model
        self._add(place, (requests, failures, tokens, compute_ns))

    def flush(self, *, may_defer: bool = False) -> Collection[_Place]:
        """Write what has been added, and return its places. If that fails, it is kept.

        With `may_defer`, a bucket need not get it yet.
        """
        with self._flush_lock:
            with self._lock:
                pending, self._pending = self._pending, {}
            try:
                self._write(pending)
            except BaseException:
                for place, counts in pending.items():
                    self._add(place, counts)
                raise
        return pending.keys()

    def page(self, query: UsageQuery, reader: Principal = UNRESTRICTED) -> UsagePage:
        """Return a page of what has been flushed, by hour, key and model. A key gets its own."""
        where, values = _where(query, reader)
        ordered = f"SELECT * FROM usage WHERE {where} ORDER BY hour, key, model LIMIT ?"
        found = self._select(ordered, *values, query.limit + 1)
        last = found[query.limit - 1][:3] if len(found) > query.limit else None
        return {
            "usage": [_row(*columns) for columns in found[: query.limit]],
            "next": last and ",".join(map(str, last)),
        }

    def hourly(self, query: UsageQuery, reader: Principal = UNRESTRICTED) -> list[UsageHour]:
        """Return the sums of each hour that has any of the rows that `page` would give."""
        where, values = _where(query, reader)
        following = f"SELECT min(hour) FROM usage WHERE {where} AND hour > ?"
        # An hour at a time, since this process can load no model during a transaction.
        summed = (
            "SELECT hour, sum(requests), sum(failures), sum(tokens), sum(compute_ns) "
            f"FROM usage WHERE {where} AND hour = ({following}) GROUP BY hour"
        )
        sums, last = [], -1
        while found := self._select(summed, *values, *values, last):
            sums.append(_hour(*found[0]))
            last = found[0][0]
        return sums

    def forget_older_than(self, days: int) -> None:
        """Delete the hours that ended more than so many days ago."""
        last_hour = int(time.time()) - (24 * days + 1) * HOUR
        while self._exists():
            with self._opened().transaction() as connection:
                deleted = connection.execute(
                    "DELETE FROM usage WHERE (hour, key, model) IN "
                    "(SELECT hour, key, model FROM usage WHERE hour <= ? LIMIT ?)",
                    (last_hour, _DELETED_AT_ONCE),
                )
            if deleted.rowcount < _DELETED_AT_ONCE:
                return

    def hours(self) -> set[int]:
        return {hour for (hour,) in self._select("SELECT DISTINCT hour FROM usage")}

    def rows_of(self, hour: int) -> list[StoredRow]:
        return self._select("SELECT * FROM usage WHERE hour = ?", hour)

    def replace_hour(self, hour: int, rows: Sequence[StoredRow]) -> None:
        """Make an hour the sum of these rows."""
        with self._opened().transaction() as connection:
            connection.execute("DELETE FROM usage WHERE hour = ?", (hour,))
            connection.execute(_ADD_ROWS, (dumps(rows).decode(),))

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _add(self, place: _Place, counts: _Counts) -> None:
        with self._lock:
            if old := self._pending.get(place):
                counts = (
                    old[0] + counts[0],
                    old[1] + counts[1],
                    old[2] + counts[2],
                    old[3] + counts[3],
                )
            self._pending[place] = counts

    def _write(self, pending: Mapping[_Place, _Counts]) -> None:
        """Write all rows in one statement: `executemany` would wait for the GIL after each."""
        if not pending:
            return
        rows = dumps([place + counts for place, counts in pending.items()]).decode()
        with self._opened().transaction(durable=True) as connection:
            connection.execute(_ADD_ROWS, (rows,))

    def _select(self, query: str, *values: object) -> list[Any]:
        if not self._exists():
            return []
        with self._opened().transaction(write=False) as connection:
            return connection.execute(query, values).fetchall()

    def _exists(self) -> bool:
        return self._database is not None or self._path.exists()

    def _opened(self) -> Database:
        if self._database is None:
            self._database = Database(self._path, MIGRATIONS)
        return self._database


def _where(query: UsageQuery, reader: Principal) -> tuple[str, list[object]]:
    """Return the SQL of the condition that the rows must meet, and its values."""
    conditions: dict[str, tuple[object, ...]] = {}
    if query.key is not None:
        conditions["key = ?"] = (query.key,)
    if query.model is not None:
        conditions["model = ?"] = (query.model,)
    if query.since:
        conditions["hour > ?"] = (query.since.timestamp() - HOUR,)
    if query.until:
        conditions["hour < ?"] = (query.until.timestamp(),)
    if query.after:
        conditions["(hour, key, model) > (?, ?, ?)"] = _place_in(query.after)
    if isinstance(reader, Key):  # An earlier key of its name may have had other models.
        is_visible = "key = ? AND EXISTS (SELECT 1 FROM json_each(?) WHERE model GLOB value)"
        conditions[is_visible] = reader.name, json.dumps(reader.patterns)
    return " AND ".join(conditions) or "true", list(chain.from_iterable(conditions.values()))


def _place_in(after: str) -> _Place:
    match after.split(","):
        case [hour, key, model] if hour.isascii() and hour.isdigit() and len(hour) < 18:
            return int(hour), key, model
    raise InvalidParameter(f"after is {brief(after)}; it must be the `next` of the page before")


def _row(hour: int, key: str, model: str, *counts: int) -> UsageRow:
    sums = _hour(hour, *counts)
    return {"hour": sums["hour"], "key": key, "model": model, **sums}


def _hour(hour: int, requests: int, failures: int, tokens: int, ns: int) -> UsageHour:
    return {
        "hour": f"{datetime.fromtimestamp(hour, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "requests": requests,
        "failures": failures,
        "tokens": tokens,
        "compute_seconds": ns / 1e9,
    }
