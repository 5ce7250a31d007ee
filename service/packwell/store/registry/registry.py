"""The store's names with their versions: finding them, and changing them."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from sqlite3 import Connection
from weakref import WeakValueDictionary

from packwell.errors import NotFound
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.principals import no_such_name
from packwell.store.records import (
    Registration,
    RegistrationRemoved,
    Withheld,
    check_name,
    check_version,
    no_such_version,
)
from packwell.store.registry import rows, writes
from packwell.store.registry.cache_folders import CacheFolders
from packwell.store.registry.database import (
    LISTED,
    LOGGED_GENERATIONS,
    RegistryDatabase,
    generation_of,
    intact,
    require,
)
from packwell.store.registry.mirror import Mirror
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import ANY_TENSOR, Body, KeyRow, Name
from packwell.store.registry.usage import Usage
from packwell.store.registry.values import NAME, field_text
from packwell.store.registry.writes import NameUpdate, Stored

_PAGE_NAMES = 128  # read in one transaction, during which this process can load no model


class Registry:
    """Reads and writes whole records. Each is checked against its checksum when it is read."""

    def __init__(self, database: RegistryDatabase) -> None:
        self.database, self.mirror = database, Mirror(database)
        self.usage, self.caches = Usage(database, self.mirror), CacheFolders(database)
        self.published = database.published
        self._configs: WeakValueDictionary[str, ModelConfig] = WeakValueDictionary()

    def registrations(
        self,
        name: str | None = None,
        kind: str | None = None,
        after: str = "",
        limit: int | None = None,
    ) -> list[Registration]:
        """List by name and version. `after` and `limit` count names, each with all its versions."""
        if name is not None:
            return self._of_name(name, "version > 0")
        found: list[Registration] = []
        while limit is None or limit > 0:
            size = min(_PAGE_NAMES, limit or _PAGE_NAMES)
            of_kind = field_text("kind", kind) if kind else ""
            where = "subject > ? AND instr(value, ?)"
            self.mirror.expand_where(where, NAME + after, of_kind, limit=size)
            names = self.database.select(
                "SELECT DISTINCT name FROM registrations WHERE name > ?1 "
                "AND (?2 IS NULL OR kind = ?2) ORDER BY name LIMIT ?3",
                after,
                kind,
                size,
            )
            # The first and the last page are open, to come upon any row whose name is damaged.
            last = str(names[-1][0]) if len(names) == size else None
            start = "name > ?1" if after else "?1 = ''"
            end = "name <= ?2" if last else "?2 IS NULL"
            where = f"{start} AND {end} AND (?3 IS NULL OR kind = ?3)"
            found += (r for r in self._registrations(where, after, last, kind) if r.version > 0)
            if last is None:
                break
            after = last
            if limit is not None:
                limit -= size
        return found

    def matching(
        self, patterns: Sequence[str], kind: str | None, after: str, limit: int | None
    ) -> list[Registration]:
        """List as `registrations` does, but only the names that match one of the patterns."""
        names = sorted({name for _, name, _ in self.usage.matching(patterns, kind) if name > after})
        found: list[Registration] = []
        for start in range(0, len(names := names[:limit]), _PAGE_NAMES):
            page = json.dumps(names[start : start + _PAGE_NAMES])
            found += self._registrations(f"name IN {LISTED} AND version > 0", page)
        return found

    def stored_versions(
        self, name: str, numbers: Collection[int] | None = None
    ) -> list[Registration]:
        """Return a name's versions with these `numbers`, or all, those set aside included."""
        if numbers is None:
            return self._of_name(name, "true")
        return self._of_name(name, f"version IN {LISTED}", json.dumps(list(numbers)))

    def named(
        self, name: str, kind: str | None = None, version: int | None = None
    ) -> list[Registration]:
        """Return a name's versions, lowest first, or that one. Raise NotFound if none matches."""
        check_name(name)
        check_version(version)
        found = self.registrations(name) if version is None else self._numbered(name, version)
        other = found[0] if found else self.highest(name)
        if not other or kind not in (None, other.kind):
            raise no_such_name(name, kind)
        if not found:
            raise no_such_version(other, version, self.versions(name))
        return found

    def default_version(self, name: str, kind: str | None = None) -> Registration:
        """Return the version that answers a call which names none, or would if it were loaded.

        That is the promoted one, or else the highest in service. NotFound says why, if the name has
        none to offer: no other version stands in for a promoted one.
        """
        check_name(name)
        found = self._highest(name, "loaded") or self.highest(name)
        if not found or kind not in (None, found.kind):
            raise no_such_name(name, kind)
        promoted = self.find(name, found.promoted) if found.promoted else None
        if promoted and Withheld.OVERRIDDEN not in promoted.withheld:
            found, candidates = promoted, iter([promoted])
        else:
            candidates = chain([found], self.highest_first(name))
        for registration in candidates:
            if registration.withheld <= {Withheld.UNLOADED}:
                return registration
        raise NotFound(f"model {found.label!r} is unavailable: {found.reason}")

    def promoted_or_highest(self, name: str) -> int | None:
        """Return the number of the version that stands for a name, in service or not."""
        highest = self.highest(name)
        return (highest.promoted or highest.version) if highest else None

    def is_preloaded(self, registration: Registration) -> bool:
        """Return whether a version is loaded before any call: a default, or a configured one."""
        if registration.config or not registration.loaded:
            return registration.loaded
        default = self.database.read(
            lambda connection: writes.default_serial(connection, registration.name)
        )
        return default == registration.serial

    def find(self, name: str, version: int) -> Registration | None:
        return next(iter(self._numbered(name, version)), None)

    def highest(self, name: str) -> Registration | None:
        return self._highest(name, "version > 0")

    def highest_first(self, name: str) -> Iterator[Registration]:
        """Yield a name's versions from the highest down. Each is read only when it is asked for."""
        found = self.highest(name)
        while found:
            yield found
            found = self._highest(name, "version > 0 AND version < ?", found.version)

    def versions(self, name: str, *, only_loaded: bool = False) -> list[int]:
        """Return the numbers of a name's versions, in order, without reading their records."""
        self.mirror.expand(name)
        condition = "loaded" if only_loaded else "version > 0"
        query = (
            f"SELECT json_group_array(version) FROM registrations WHERE name = ? AND {condition}"
        )
        return sorted(json.loads(self.database.select(query, name)[0][0]))

    def name_record(self, name: str) -> NameRecord:
        """Return what a name has apart from its versions. An unknown name has an empty record."""
        self.mirror.expand(name)
        found = self.database.read(lambda connection: writes.name_rows(connection, [name]))
        return self._record(found[0]) if found else NameRecord()

    def definition(self, serial: int) -> str | None:
        """Return the JSON that restores a registration, or None if that has been removed."""
        body = self._body(serial)
        return body.definition if body else None

    def blobs(self, serial: int) -> list[str]:
        """Return the digests of the blobs that a registration needs."""
        body = self._body(serial)
        return [each for each in json.loads(body.tensors) if each != ANY_TENSOR] if body else []

    def stored(self, registration: Registration) -> Stored:
        """Return a registration with what restores it. The caller holds the write lock."""
        if not (body := self._body(registration.serial)):
            raise RegistrationRemoved  # by another host
        return Stored(registration, body.definition, json.loads(body.tensors))

    def is_loaded(self, serial: int) -> bool:
        """Return whether a registration still exists, and is in service."""
        query = "SELECT 1 FROM registrations WHERE serial = ? AND loaded"
        return bool(self.database.select(query, serial))

    def removed_since(
        self, generation: int, held: Callable[[], Collection[int]]
    ) -> tuple[int, set[int]]:
        """Return the latest generation, and the serials to drop from memory since another.

        If the log does not reach back so far, it checks each of those that the caller has `held`.
        """

        def read(connection: Connection) -> tuple[int, set[int]]:
            latest = generation_of(connection)
            if generation >= 0 and 0 <= latest - generation <= LOGGED_GENERATIONS:
                query = "SELECT serial FROM removals WHERE generation > ?"
                return latest, {serial for (serial,) in connection.execute(query, (generation,))}
            serials = list(held())
            query = f"SELECT serial FROM registrations WHERE serial IN {LISTED} AND loaded"
            in_service = connection.execute(query, (json.dumps(serials),))
            return latest, set(serials) - {serial for (serial,) in in_service}

        return self.database.read(read)

    def change_name(self, update: NameUpdate) -> list[Registration]:
        """Write an update in one step, and return what it adds, with the new serials."""
        return self.database.write(lambda connection: writes.change_name(connection, update))

    def change_keys(self, put: Collection[KeyRow], deleted: Collection[str]) -> None:
        """Store and delete some keys in one step."""

        def write(connection: Connection) -> None:
            writes.next_generation(connection)
            rows.change_keys(connection, put, deleted)

        self.database.write(write)

    def replace(self, serial: int, stored: Stored) -> Registration | None:
        """Give a version a new serial, so that every worker loads it afresh, unless it is gone."""
        return self.database.write(lambda c: writes.replace_version(c, serial, stored))

    def _registrations(self, where: str, *values: object) -> list[Registration]:
        return self.database.read(lambda connection: self._read(connection, where, *values))

    def _of_name(self, name: str, condition: str, *values: object) -> list[Registration]:
        self.mirror.expand(name)
        return self._registrations(f"name = ? AND {condition}", name, *values)

    def _numbered(self, name: str, version: int) -> list[Registration]:
        return self._of_name(name, "version = ?", version)

    def _highest(self, name: str, condition: str, *values: object) -> Registration | None:
        query = f"SELECT version FROM {{}} WHERE name = ? AND {condition} ORDER BY 1 DESC LIMIT 1"

        def read(connection: Connection) -> Registration | None:
            version, copied = (
                connection.execute(query.format(table), (name, *values)).fetchone()
                for table in ("registrations", "head_copies")
            )
            require(version == copied)
            if not version:
                return None
            found = self._read(connection, "name = ? AND version = ?", name, *version)
            require(len(found) == 1)
            return found[0]

        self.mirror.expand(name)
        return self.database.read(read)

    def _body(self, serial: int) -> Body | None:
        def read(connection: Connection) -> Body | None:
            bodies = intact(rows.bodies(connection, "serial = ?", serial))
            copy = connection.execute("SELECT 1 FROM head_copies WHERE serial = ?", (serial,))
            require(len(bodies) == len(copy.fetchall()))
            return bodies[0] if bodies else None

        return self.database.read(read)

    def _read(self, connection: Connection, where: str, *values: object) -> list[Registration]:
        """Return the matching registrations by name and version, with their configurations."""
        heads = intact(rows.heads(connection, where, *values))
        # No checksum tells of a row that has gone.
        copied = connection.execute(f"SELECT serial FROM head_copies WHERE {where}", values)
        require({serial for (serial,) in copied} == {head.serial for head in heads})
        names = writes.name_rows(connection, {head.name for head in heads})
        records = defaultdict(NameRecord, {row.name: self._record(row) for row in names})
        heads.sort(key=lambda head: (head.name, head.version))
        return [rows.registration_of(head, records[head.name]) for head in heads]

    def _record(self, row: Name) -> NameRecord:
        """Decode a name's record. All that have it share one configuration: labels may be large."""
        record = writes.parsed_record(row.record)
        if not record.config:
            return record
        return replace(record, config=self._configs.setdefault(row.record, record.config))
