"""The sums that the registry keeps as it changes, so that no statistic has to read every record.

`usage` counts each entry's users, and `sums` holds each cache's savings and the registrations in
each state. All follow from the records.
"""

import json
from collections import Counter
from collections.abc import Collection
from sqlite3 import Connection

from packwell.store.records import Registration

_LISTED = "key IN (SELECT value FROM json_each(?))"
_SAVED = "coalesce(sum(bytes * max(loaded - 1, 0)), 0), coalesce(sum(bytes * max(total - 1, 0)), 0)"
_USAGE = """SELECT cache, key, max(bytes) AS bytes, sum(loaded <> 0) AS loaded, count(*) AS total
    FROM entries JOIN registrations USING (serial) GROUP BY cache, key"""
STATE = """iif(loaded, iif(instr(summary, '"failure":'), 'failed', 'ready'), 'unloaded')"""
_STATES = f"SELECT kind || ' ' || {STATE}, count(*) FROM registrations GROUP BY 1"


def saved_names(cache: str) -> tuple[str, str]:
    return f"saved by the loaded in {cache}", f"saved by all in {cache}"


def count(connection: Connection, registration: Registration, sign: int) -> None:
    """Add a registration to the sums, or with a `sign` of -1 take it out."""
    cache, sizes = registration.cache, {use.key: use.bytes for use in registration.uses}
    where = f"usage WHERE cache = ? AND {_LISTED}", (cache, json.dumps(list(sizes)))
    before = connection.execute(f"SELECT {_SAVED} FROM {where[0]}", where[1]).fetchone()
    connection.executemany(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE "
        "SET bytes = iif(?5 > 0, ?3, bytes), loaded = loaded + ?4, total = total + ?5",
        [
            (cache, key, sizes[key], sign * times * registration.loaded, sign * times)
            for key, times in Counter(use.key for use in registration.uses).items()
        ],
    )
    connection.execute(f"DELETE FROM {where[0]} AND total <= 0", where[1])
    after = connection.execute(f"SELECT {_SAVED} FROM {where[0]}", where[1]).fetchone()
    changes = {
        name: new - old for name, new, old in zip(saved_names(cache), after, before, strict=True)
    }
    connection.executemany(
        "INSERT INTO sums VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = value + ?2",
        [*changes.items(), (f"{registration.kind} {registration.state}", sign)],
    )


def references(
    connection: Connection, cache: str, keys: Collection[str]
) -> list[tuple[str, int, int]]:
    """For each of `keys` that has users: how many are loaded, and how many there are."""
    query = f"SELECT key, loaded, total FROM usage WHERE cache = ? AND {_LISTED}"
    return connection.execute(query, (cache, json.dumps(list(keys)))).fetchall()


def recount(connection: Connection) -> None:
    """Fill the tables anew, from the records."""
    for table in ("usage", "sums"):
        connection.execute(f"DELETE FROM {table}")
    connection.execute(f"INSERT INTO usage {_USAGE}")
    connection.executemany("INSERT INTO sums VALUES (?, ?)", _sums(connection).items())


def are_right(connection: Connection) -> bool:
    counted, kept = (
        set(connection.execute(f"SELECT cache, key, loaded, total FROM {table}"))
        for table in (f"({_USAGE})", "usage")
    )
    sums = dict(connection.execute("SELECT name, value FROM sums WHERE value IS NOT 0"))
    return counted == kept and sums == _sums(connection)


def _sums(connection: Connection) -> dict[str, int]:
    found = dict(connection.execute(_STATES))
    for cache, *saved in connection.execute(f"SELECT cache, {_SAVED} FROM usage GROUP BY cache"):
        found.update(zip(saved_names(cache), saved, strict=True))
    return {name: value for name, value in found.items() if value}
