"""The registry's answers on who uses what: cache entries, blobs, and the totals over them."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from sqlite3 import Connection
from typing import Any

from packwell.store.registry import sums
from packwell.store.registry.database import (
    LISTED,
    RegistryDatabase,
    generation_of,
    require,
    select_at_once,
)
from packwell.store.registry.mirror import Mirror
from packwell.store.registry.rows import ANY_TENSOR
from packwell.store.registry.values import NAME, field_text

_PAGE_SERIALS = 128  # read in one transaction, during which this process can load no model
_LABEL = "iif(kind = 'model', name || ':' || abs(version), name)"
_IS_ADAPTER = """instr(summary, '"adapter":') > 0"""
_DEFERRED = f"""
    SELECT substr(subject, {len(NAME) + 1}) AS name, own.value AS summary,
        json_extract(own.value, '$.version') AS version, json_extract(own.value, '$.kind') AS kind,
        json_extract(own.value, '$.cache') AS cache, json_extract(own.value, '$.loaded') AS loaded
    FROM remote, json_each(remote.value, '$.versions') AS own WHERE is_deferred ORDER BY number
"""
# The first test is quick, and spares most values the parsing.
_HAS_ADAPTER = """instr(value, ?) AND EXISTS (
    SELECT 1 FROM json_each(remote.value, '$.versions') AS own
    WHERE json_extract(own.value, '$.parameters.adapter.base') = ?
    AND json_extract(own.value, '$.parameters.precision') IS NOT ?
)"""


class Usage:
    """Queries that span many registrations, and decode none of their records."""

    def __init__(self, database: RegistryDatabase, mirror: Mirror) -> None:
        self._expand_where = mirror.expand_where
        self._read, self._select = database.read, database.select

    def totals(self) -> Counter[str]:
        """Return the running totals that `sums` describes."""

        def read(connection: Connection) -> Counter[str]:
            totals = dict(connection.execute("SELECT name, value FROM sums"))
            require(all(type(value) is int for value in totals.values()))
            return Counter(totals)

        return self._read(read)

    def short_rows(self) -> tuple[int, list[Any]]:
        """Return the generation, and the fields of the catalogue's `Listed` for each version.

        The versions of a replica's deferred names have no serials yet, and get negative ones here.
        """
        columns = f"name, version, kind, cache, {sums.STATE}, {_IS_ADAPTER}"

        def read(connection: Connection) -> tuple[int, list[Any]]:
            listed = select_at_once(
                connection, f"serial, {columns}", "registrations WHERE version > 0"
            )
            deferred = select_at_once(connection, columns, f"({_DEFERRED}) WHERE version > 0")
            listed += ([serial, *row] for serial, row in enumerate(deferred, -len(deferred)))
            return generation_of(connection), listed

        return self._read(read)

    def matching(
        self, patterns: Sequence[str], kind: str | None = None
    ) -> set[tuple[int, str, int]]:
        """Return the serial, the name and the version of all whose names match a pattern."""
        for pattern in patterns:
            start = NAME + pattern.partition("*")[0]
            where = "subject GLOB ? AND subject BETWEEN ? AND ?"
            self._expand_where(where, NAME + pattern, start, start + "~")
        # The bounds are those of the text before the first star, and let SQLite use its index.
        bounds = [(each, each.partition("*")[0]) for each in patterns]
        where = (
            "json_each(?) CROSS JOIN registrations WHERE name GLOB json_extract(value, '$[0]') "
            "AND name >= json_extract(value, '$[1]') AND name < json_extract(value, '$[1]') || '~' "
            "AND kind = coalesce(?, kind)"
        )

        def read(connection: Connection) -> list[Any]:
            columns = "serial, name, version"
            return select_at_once(connection, columns, where, json.dumps(bounds), kind)

        return set(map(tuple, self._read(read)))

    def names(self) -> list[str]:
        return [name for (name,) in self._select("SELECT DISTINCT name FROM registrations")]

    def existing(self, versions: Collection[tuple[str, int]]) -> set[tuple[str, int]]:
        """Return those of these names and versions that are registered."""
        query = f"SELECT name, version FROM registrations WHERE name IN {LISTED}"
        names = json.dumps([name for name, _ in versions])
        return set(self._select(query, names)) & set(versions)

    def users(self, cache: str, keys: Collection[str]) -> list[tuple[str, str]]:
        """Pair each of `keys` with the label of each of its users, by name and version."""
        return self._select(
            f"SELECT key, {_LABEL} FROM entries JOIN registrations USING (serial) "
            f"WHERE cache = ? AND key IN {LISTED} ORDER BY name, version",
            cache,
            json.dumps(list(keys)),
        )

    def registered_in(self, cache: str, limit: int) -> list[str]:
        """Return some labels of the registrations in a cache, by each of their two copies."""
        self._expand_where("instr(value, ?)", field_text("cache", cache), limit=limit)
        query = f"SELECT * FROM (SELECT {_LABEL} FROM {{}} WHERE cache = ?1 LIMIT ?2)".format
        found = self._select(f"{query('registrations')} UNION {query('head_copies')}", cache, limit)
        return [str(label) for (label,) in found]

    def references(self, cache: str, keys: Collection[str]) -> list[tuple[str, int, int]]:
        """Return each of `keys` that has users, with the number of those in service, and of all."""

        def read(connection: Connection) -> list[tuple[str, int, int]]:
            found = sums.references(connection, cache, keys)
            require(all(type(count) is int for _, *counts in found for count in counts))
            return found

        return self._read(read)

    def entry_counts(self) -> dict[str, int]:
        """Return how many of each cache's entries are in use."""
        return dict(self._select("SELECT cache, count(*) FROM usage GROUP BY cache"))

    def entry_sizes(self) -> list[Any]:
        """Return the cache, the key and the bytes of each entry in use."""
        return self._read(
            lambda connection: select_at_once(connection, "cache, key, bytes", "usage")
        )

    def larger_than(self, nbytes: int, after: int) -> list[int]:
        """Return the serials above `after` whose distinct entries pass a size."""
        distinct = "SELECT DISTINCT key, bytes FROM entries WHERE serial = own.serial"
        query = (
            "SELECT serial FROM entries AS own WHERE serial > ?2 GROUP BY serial "
            f"HAVING sum(bytes) > ?1 AND (SELECT sum(bytes) FROM ({distinct})) > ?1"
        )
        return [serial for (serial,) in self._select(query, nbytes, after)]

    def keys_of(self, serials: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield each of these serials that has entries, with the key of each layer and table."""
        query = f"SELECT serial, group_concat(key) FROM entries WHERE serial IN {LISTED} GROUP BY 1"
        for start in range(0, len(serials), _PAGE_SERIALS):
            page = json.dumps(serials[start : start + _PAGE_SERIALS])
            yield from ((serial, keys.split(",")) for serial, keys in self._select(query, page))

    def latest_users(self, digests: Collection[str]) -> list[int]:
        """Return the serial of the newest registration that uses each blob."""
        query = (
            "SELECT DISTINCT (SELECT max(serial) FROM tensors WHERE digest = value) "
            "FROM json_each(?)"
        )
        return [serial for (serial,) in self._select(query, json.dumps(list(digests))) if serial]

    def adapters_on(self, base: str, version: int, but: str | None) -> list[tuple[str, int]]:
        """Return the names and versions of a base's adapters whose precision is not `but`."""
        self._expand_where(_HAS_ADAPTER, field_text("base", base), base, but)
        field = "json_extract(iif(json_valid(summary), summary, NULL), '$.parameters.{}')".format
        return self._select(
            "SELECT name, version FROM registrations WHERE version > 0 AND instr(summary, ?1) "
            f"AND {field('adapter.base')} = ?1 AND {field('adapter.base_version')} = ?2 "
            f"AND {field('precision')} IS NOT ?3",
            base,
            version,
            but,
        )

    def unused_blobs(self, digests: Collection[str]) -> list[str]:
        """Return those of `digests` that no registration uses, by each of two indexes."""
        used = "EXISTS (SELECT 1 FROM tensors INDEXED BY {} WHERE digest IN (value, ?2))".format
        found = self._select(
            "SELECT value FROM json_each(?1) "
            f"WHERE NOT ({used('tensors_by_digest')} OR {used('tensors_by_digest_copy')})",
            json.dumps(list(digests)),
            ANY_TENSOR,
        )
        return [digest for (digest,) in found]
