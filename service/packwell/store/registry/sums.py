"""The sums that the registry keeps as it changes, so that no statistic has to read every record.

`usage` counts each entry's users, and `sums` holds each cache's savings and the registrations in
each state. All follow from the records.
"""

import json
from collections import Counter
from collections.abc import Collection
from sqlite3 import Connection

from packwell.cache.usage import bytes_saved
from packwell.store.records import Registration

_LISTED = "key IN (SELECT value FROM json_each(?))"
_USAGE = """SELECT cache, key, max(bytes) AS bytes, sum(loaded <> 0) AS loaded, count(*) AS total
    FROM entries JOIN registrations USING (serial) GROUP BY cache, key"""
STATE = """iif(loaded, iif(instr(summary, '"failure":'), 'failed', 'ready'), 'unloaded')"""
_STATES = f"SELECT kind || ' ' || {STATE}, count(*) FROM registrations GROUP BY 1"


def saved_names(cache: str) -> tuple[str, str]:
    """Name a cache's two totals of bytes saved: by what is in service, and by all."""
    return f"saved by the loaded in {cache}", f"saved by all in {cache}"


def count(connection: Connection, registration: Registration, sign: int) -> None:
    """Add a registration to the sums, or with a `sign` of -1 take it out."""
    cache, sizes = registration.cache, {use.key: use.bytes for use in registration.uses}
    where, values = f"cache = ? AND {_LISTED}", (cache, json.dumps(list(sizes)))
    before = _saved(connection, where, *values)
    changes = {key: sign * n for key, n in Counter(use.key for use in registration.uses).items()}
    connection.executemany(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE "
        "SET bytes = iif(?5 > 0, ?3, bytes), loaded = loaded + ?4, total = total + ?5",
        [
            (cache, key, sizes[key], change if registration.loaded else 0, change)
            for key, change in changes.items()
        ],
    )
    connection.execute(f"DELETE FROM usage WHERE {where} AND total <= 0", values)
    totals = _saved(connection, where, *values)
    totals.subtract(before)
    totals[f"{registration.kind} {registration.state}"] = sign
    connection.executemany(
        "INSERT INTO sums VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2",
        totals.items(),
    )


def references(
    connection: Connection, cache: str, keys: Collection[str]
) -> list[tuple[str, int, int]]:
    """Return each of `keys` that has users, with the number of those in service, and of all."""
    query = f"SELECT key, loaded, total FROM usage WHERE cache = ? AND {_LISTED}"
    return connection.execute(query, (cache, json.dumps(list(keys)))).fetchall()


def recount(connection: Connection) -> None:
    """Fill the tables anew, from the records."""
    for table in ("usage", "sums"):
        connection.execute(f"DELETE FROM {table}")
    connection.execute(f"INSERT INTO usage {_USAGE}")
    connection.executemany("INSERT INTO sums VALUES (?, ?)", _sums(connection).items())


def are_right(connection: Connection) -> bool:
    """Return whether the sums agree with a count of the records."""
    counted, kept = (
        set(connection.execute(f"SELECT cache, key, loaded, total FROM {table}"))
        for table in (f"({_USAGE})", "usage")
    )
    sums = dict(connection.execute("SELECT name, value FROM sums WHERE value IS NOT 0"))
    return counted == kept and sums == _sums(connection)


def _sums(connection: Connection) -> dict[str, int]:
    totals = dict(connection.execute(_STATES)) | _saved(connection, "true")
    return {name: value for name, value in totals.items() if value}


def _saved(connection: Connection, where: str, *values: object) -> Counter[str]:
    """Add up the bytes saved on some entries, under the names of their caches' totals."""
    totals = Counter[str]()
    # Damage can leave anything in a column, and `are_right` must still get its answer.
    columns = ", ".join(
        f"CAST(coalesce({name}, 0) AS INTEGER)" for name in ("bytes", "loaded", "total")
    )
    query = f"SELECT cache, {columns} FROM usage WHERE {where}"
    for cache, nbytes, *counts in connection.execute(query, values):
        for name, references in zip(saved_names(cache), counts, strict=True):
            totals[name] += bytes_saved(nbytes, references)
    return totals
