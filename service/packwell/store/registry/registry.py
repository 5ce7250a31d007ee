"""The store's registry of names in SQLite, and the counter that tells workers of changes."""

import json
import logging
import mmap
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from packwell.cache.database import DamagedDatabase, Database
from packwell.cache.disk import allocate, locked, reporting_full_disk
from packwell.cache.snapshot import snapshot
from packwell.errors import InvalidState, NotFound
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.loading.upgrades.registry_formats import MIGRATIONS
from packwell.store.records import (
    Registration,
    Withheld,
    check_name,
    check_version,
    no_such_version,
)
from packwell.store.registry import repair as registry_repair
from packwell.store.registry import rows
from packwell.store.registry import sums as registry_sums
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import ANY_TENSOR, Body, Cache, Checked, Head, Name, Row

FILE = "registry.sqlite"

_PAGE_NAMES = 128  # read in one transaction, during which this process can load no model
_LOGGED_GENERATIONS = 4096  # A worker that is further behind checks all that it has loaded.
_LISTED = "(SELECT value FROM json_each(?))"
_LABEL = "iif(kind = 'model', name || ':' || abs(version), name)"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Stored(NamedTuple):
    """A registration with what restores it: its definition, and the digests of its sources."""

    registration: Registration
    definition: dict[str, Any]
    tensors: Collection[str]


def _repairing(
    method: Callable[Concatenate["Registry", _Arguments], _Result],
) -> Callable[Concatenate["Registry", _Arguments], _Result]:
    """Mend the registry if `method` finds it damaged, and then call it once more."""

    @wraps(method)
    def attempt(
        self: "Registry", /, *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> _Result:
        try:
            return method(self, *arguments, **options)
        except DamagedDatabase as damage:
            self._repair(damage)
            return method(self, *arguments, **options)

    return attempt


class Registry:
    """The registry's queries and changes. With `scratch`, it works on a copy there.

    `published[0]` is shared memory that holds the generation of the latest change. A writer sets it
    before committing, so whoever has seen that generation in the database is up to date, even if a
    writer dies halfway.
    """

    def __init__(self, folder: Path, scratch: Path | None) -> None:
        path = snapshot(folder / FILE, scratch) if scratch else folder / FILE
        self.database = Database(
            path, MIGRATIONS, lambda: _check_no_store_files(folder), folder / FILE
        )
        memory = bytearray(8) if scratch else _shared_word(folder / "generation")
        self.published = memoryview(memory).cast("q")
        self.repairs: list[list[Registration]] = []
        """For each repair that this object has made, the records that it took from one copy."""
        self._configs: WeakValueDictionary[str, ModelConfig] = WeakValueDictionary()
        self.publish_generation()

    @_repairing
    def publish_generation(self) -> None:
        """Publish the committed generation, in place of one whose writer died before its commit."""
        with self.database.transaction() as connection:
            self.published[0] = self._generation(connection)

    @_repairing
    def audit(self) -> None:
        """Check the whole registry, and mend it. A query checks only the records that it reads."""
        with self.database.transaction(write=False) as connection:
            self._require(registry_repair.is_sound(connection))

    @_repairing
    def removed_since(
        self, generation: int, held: Callable[[], Collection[int]]
    ) -> tuple[int, set[int]]:
        """The latest generation, and the serials that have stopped being served since another."""
        with self.database.transaction(write=False) as connection:
            latest, query = (
                self._generation(connection),
                "SELECT serial FROM removals WHERE generation > ?",
            )
            if generation >= 0 and 0 <= latest - generation <= _LOGGED_GENERATIONS:
                return latest, {serial for (serial,) in connection.execute(query, (generation,))}
            query = f"SELECT serial FROM registrations WHERE serial IN {_LISTED} AND loaded"
            served = connection.execute(query, (json.dumps(serials := list(held())),))
            return latest, set(serials) - {serial for (serial,) in served}

    def registrations(
        self,
        name: str | None = None,
        kind: str | None = None,
        after: str = "",
        limit: int | None = None,
    ) -> list[Registration]:
        """By name and version. `after` and `limit` count names, each with all its versions."""
        if name is not None:
            return self._registrations("name = ? AND version > 0", name)
        found: list[Registration] = []
        while limit is None or limit > 0:
            size = min(_PAGE_NAMES, limit or _PAGE_NAMES)
            names = self._select(
                "SELECT DISTINCT name FROM registrations WHERE name > ?1 "
                "AND (?2 IS NULL OR kind = ?2) ORDER BY name LIMIT ?3",
                after,
                kind,
                size,
            )
            # The first and the last page are open, to come upon any row whose name is damaged.
            last = str(names[-1][0]) if len(names) == size else None
            where = " AND ".join(
                ["name > ?1" if after else "?1 = ''", "name <= ?2" if last else "?2 IS NULL"]
            )
            page = self._registrations(f"{where} AND (?3 IS NULL OR kind = ?3)", after, last, kind)
            found += (each for each in page if each.version > 0)
            if last is None:
                break
            after, limit = last, limit and limit - size
        return found

    @_repairing
    def _registrations(self, where: str, *values: object) -> list[Registration]:
        with self.database.transaction(write=False) as connection:
            return self._read(connection, where, *values)

    def _read(
        self, connection: sqlite3.Connection, where: str, *values: object
    ) -> list[Registration]:
        heads = self._intact(rows.heads(connection, where, *values))
        # No checksum tells of a row that has gone.
        copied = connection.execute(f"SELECT serial FROM head_copies WHERE {where}", values)
        self._require({serial for (serial,) in copied} == {head.serial for head in heads})
        configs = self._configs_of(connection, {head.name for head in heads})
        heads.sort(key=lambda head: (head.name, head.version))
        return [rows.registration_of(head, configs.get(head.name)) for head in heads]

    def stored_versions(
        self, name: str, numbers: Collection[int] | None = None
    ) -> list[Registration]:
        """Return a name's versions with these `numbers`, or all, those set aside included."""
        if numbers is None:
            return self._registrations("name = ?", name)
        where = f"name = ? AND version IN {_LISTED}"
        return self._registrations(where, name, json.dumps(list(numbers)))

    def named(
        self, name: str, kind: str | None = None, version: int | None = None
    ) -> list[Registration]:
        """The registrations under a name, lowest version first. NotFound if none matches."""
        check_name(name)
        check_version(version)
        found = self.registrations(name) if version is None else self._numbered(name, version)
        other = found[0] if found else self.highest(name)
        if not other or kind not in (None, other.kind):
            raise _no_such_name(name, kind)
        if not found:
            raise no_such_version(other, version, self.versions(name))
        return found

    def default_version(self, name: str, kind: str | None = None) -> Registration:
        """Return the version that answers a call which names none, or would if it were loaded.

        That is the highest one in service. NotFound says why, if the name has none to offer.
        """
        check_name(name)
        found = self._highest(name, "loaded") or self.highest(name)
        if not found or kind not in (None, found.kind):
            raise _no_such_name(name, kind)
        if found.loaded:
            return found
        for each in self.highest_first(name):
            if each.withheld <= {Withheld.UNLOADED}:
                return each
        raise NotFound(f"model {found.label!r} is unavailable: {found.reason}")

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
        condition = "loaded" if only_loaded else "version > 0"
        query = (
            f"SELECT json_group_array(version) FROM registrations WHERE name = ? AND {condition}"
        )
        return sorted(json.loads(self._select(query, name)[0][0]))

    @_repairing
    def name_record(self, name: str) -> NameRecord:
        with self.database.transaction(write=False) as connection:
            found = self._name_rows(connection, [name])
        if not found:
            return NameRecord()
        record = NameRecord.from_json(found[0].record)
        return replace(record, config=self._shared_config(found[0]))

    def with_body(self, registration: Registration) -> Stored:
        body = self._body(registration.serial)
        assert body, "the caller holds the write lock"
        return Stored(registration, json.loads(body.definition), json.loads(body.tensors))

    def definition(self, serial: int) -> dict[str, Any] | None:
        """Return what it takes to restore a registration, or None if that is gone."""
        body = self._body(serial)
        return json.loads(body.definition) if body else None

    def is_loaded(self, serial: int) -> bool:
        return bool(self._select("SELECT 1 FROM registrations WHERE serial = ? AND loaded", serial))

    def existing(self, versions: Collection[tuple[str, int]]) -> set[tuple[str, int]]:
        """Those of these names and versions that are registered."""
        query = f"SELECT name, version FROM registrations WHERE name IN {_LISTED}"
        return set(self._select(query, json.dumps([name for name, _ in versions]))) & set(versions)

    def users(self, cache: str, keys: Collection[str]) -> list[tuple[str, str]]:
        """Each of `keys` with the label of each of its users, by name and version."""
        return self._select(
            f"SELECT key, {_LABEL} FROM entries JOIN registrations USING (serial) "
            f"WHERE cache = ? AND key IN {_LISTED} ORDER BY name, version",
            cache,
            json.dumps(list(keys)),
        )

    def registered_in(self, cache: str, limit: int) -> list[str]:
        """Some labels of the registrations in a cache, by each of their two copies."""
        query = f"SELECT * FROM (SELECT {_LABEL} FROM {{}} WHERE cache = ?1 LIMIT ?2)".format
        found = self._select(f"{query('registrations')} UNION {query('head_copies')}", cache, limit)
        return [str(label) for (label,) in found]

    @_repairing
    def references(self, cache: str, keys: Collection[str]) -> list[tuple[str, int, int]]:
        with self.database.transaction(write=False) as connection:
            found = registry_sums.references(connection, cache, keys)
        self._require(all(type(count) is int for _, *counts in found for count in counts))
        return found

    @_repairing
    def sums(self) -> Counter[str]:
        """See `registry_sums`."""
        with self.database.transaction(write=False) as connection:
            found = dict(connection.execute("SELECT name, value FROM sums"))
        self._require(all(type(value) is int for value in found.values()))
        return Counter(found)

    def entry_counts(self) -> dict[str, int]:
        """How many of each cache's entries are in use."""
        return dict(self._select("SELECT cache, count(*) FROM usage GROUP BY cache"))

    @_repairing
    def outline(self) -> tuple[int, list[Any]]:
        """The generation, and each registration's serial, name, version, kind, cache and state."""
        columns = f"serial, name, version, kind, cache, {registry_sums.STATE}"
        with self.database.transaction(write=False) as connection:
            listed = _at_once(connection, columns, "registrations WHERE version > 0")
            return self._generation(connection), listed

    @_repairing
    def entry_sizes(self) -> list[Any]:
        """The cache, key and bytes of each entry in use."""
        with self.database.transaction(write=False) as connection:
            return _at_once(connection, "cache, key, bytes", "usage")

    def larger_than(self, nbytes: int, after: int) -> list[int]:
        """The serials above `after` whose distinct entries pass a size."""
        distinct = "SELECT DISTINCT key, bytes FROM entries WHERE serial = own.serial"
        query = (
            "SELECT serial FROM entries AS own WHERE serial > ?2 GROUP BY serial "
            f"HAVING sum(bytes) > ?1 AND (SELECT sum(bytes) FROM ({distinct})) > ?1"
        )
        return [serial for (serial,) in self._select(query, nbytes, after)]

    def keys_of(self, serials: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """The entry of each layer and table, for those of these registrations that have any."""
        query = (
            f"SELECT serial, group_concat(key) FROM entries WHERE serial IN {_LISTED} GROUP BY 1"
        )
        for start in range(0, len(serials), _PAGE_NAMES):
            page = json.dumps(serials[start : start + _PAGE_NAMES])
            yield from ((serial, keys.split(",")) for serial, keys in self._select(query, page))

    def latest_users(self, digests: Collection[str]) -> list[int]:
        """The serials of the newest registration that uses each blob."""
        query = (
            "SELECT DISTINCT (SELECT max(serial) FROM tensors WHERE digest = value) "
            "FROM json_each(?)"
        )
        return [serial for (serial,) in self._select(query, json.dumps(list(digests))) if serial]

    def tensors(self, serial: int) -> list[str]:
        body = self._body(serial)
        return [each for each in json.loads(body.tensors) if each != ANY_TENSOR] if body else []

    def unused(self, digests: Collection[str]) -> list[str]:
        """Return those of `digests` that no registration uses, by each of two indexes."""
        used = "EXISTS (SELECT 1 FROM tensors INDEXED BY {} WHERE digest IN (value, ?2))".format
        found = self._select(
            "SELECT value FROM json_each(?1) "
            f"WHERE NOT ({used('tensors_by_digest')} OR {used('tensors_by_digest_copy')})",
            json.dumps(list(digests)),
            ANY_TENSOR,
        )
        return [row[0] for row in found]

    @_repairing
    def cache_folders(self, name: str | None = None) -> dict[str, str]:
        """Return each cache's folder, or only that of the cache with this name."""
        where = ("true",) if name is None else ("name = ?", name)
        with self.database.transaction(write=False) as connection:
            caches = self._intact(rows.caches(connection, *where))
            self._require(caches == self._intact(rows.copies(connection, Cache, *where)))
        return dict(caches)

    @_repairing
    def change_name(
        self,
        name: str,
        record: NameRecord | None,
        removed: Collection[int],
        updated: Collection[Registration],
        added: Collection[Stored],
    ) -> list[Registration]:
        """Make a `NameChange` in one step, and return what it adds, with the new serials.

        `record` is None if it stays as it is. It is deleted with the name's last version.
        """
        made = []
        with self._change(max(1, len(added))) as (connection, generation):
            for serial in removed:
                self._delete(connection, serial)
            for each in updated:
                self._update(connection, each)
            for serial, (each, definition, tensors) in enumerate(
                added, generation + 1 - len(added)
            ):
                made.append(new := replace(each, serial=serial))
                registry_sums.count(connection, new, +1)
                rows.insert(
                    connection, rows.head_of(new), rows.body_of(serial, definition, tensors)
                )
            query = "SELECT 1 FROM registrations WHERE name = ? LIMIT 1"
            if record == NameRecord() or not connection.execute(query, (name,)).fetchall():
                rows.set_name(connection, name, None)
            elif record:
                rows.set_name(connection, name, record.to_json())
        return made

    def reissue_serial(self, registration: Registration) -> None:
        """Give a registration a new serial, so that every worker restores it afresh."""
        if current := self.find(registration.name, registration.version):
            self.change_name(current.name, None, [current.serial], [], [self.with_body(current)])

    @_repairing
    def set_cache(self, name: str, folder: str | None) -> None:
        with self._change() as (connection, _):
            for table in ("caches", "cache_copies"):
                connection.execute(f"DELETE FROM {table} WHERE name = ?", (name,))
            if folder:
                rows.insert_cache(connection, Cache(name, folder))

    @_repairing
    def _body(self, serial: int) -> Body | None:
        with self.database.transaction(write=False) as connection:
            found = self._intact(rows.bodies(connection, "serial = ?", serial))
            copy = connection.execute("SELECT 1 FROM head_copies WHERE serial = ?", (serial,))
            self._require(len(found) == len(copy.fetchall()))
        return found[0] if found else None

    @_repairing
    def _select(self, query: str, *values: object) -> list[Any]:
        with self.database.transaction(write=False) as connection:
            return connection.execute(query, values).fetchall()

    def _numbered(self, name: str, version: int) -> list[Registration]:
        return self._registrations("name = ? AND version = ?", name, version)

    @_repairing
    def _highest(self, name: str, condition: str, *values: object) -> Registration | None:
        where = f"name = ? AND {condition} ORDER BY version DESC LIMIT 1"
        with self.database.transaction(write=False) as connection:
            found, copied = (
                connection.execute(
                    f"SELECT version FROM {table} WHERE {where}", (name, *values)
                ).fetchone()
                for table in ("registrations", "head_copies")
            )
            self._require(found == copied)
            if not found:
                return None
            read = self._read(connection, "name = ? AND version = ?", name, *found)
            self._require(len(read) == 1)
            return read[0]

    def _name_rows(self, connection: sqlite3.Connection, names: Collection[str]) -> list[Name]:
        where = f"name IN {_LISTED}", json.dumps(list(names))
        found = self._intact(rows.names(connection, *where))
        copied = connection.execute(f"SELECT name FROM name_copies WHERE {where[0]}", where[1:])
        self._require({name for (name,) in copied} == {row.name for row in found})
        return found

    def _configs_of(
        self, connection: sqlite3.Connection, names: Collection[str]
    ) -> dict[str, ModelConfig | None]:
        return {row.name: self._shared_config(row) for row in self._name_rows(connection, names)}

    def _shared_config(self, row: Name) -> ModelConfig | None:
        """Return one object for all that have this configuration: its labels may be large."""
        config = self._configs.get(row.record) or NameRecord.from_json(row.record).config
        if config:
            self._configs[row.record] = config
        return config

    def _update(self, connection: sqlite3.Connection, new: Registration) -> None:
        for head in self._intact(rows.heads(connection, "serial = ?", new.serial)):
            rows.update(connection, rows.head_of(new))
            registry_sums.count(connection, rows.registration_of(head), -1)
            registry_sums.count(connection, new, +1)
            if not new.loaded:
                _log_removal(connection, new.serial)

    def _delete(self, connection: sqlite3.Connection, serial: int) -> None:
        for head in self._intact(rows.heads(connection, "serial = ?", serial)):
            registry_sums.count(connection, rows.registration_of(head), -1)
            connection.execute("DELETE FROM registrations WHERE serial = ?", (serial,))
            _log_removal(connection, serial)

    @contextmanager
    def _change(self, generations: int = 1) -> Iterator[tuple[sqlite3.Connection, int]]:
        """Yield a transaction and its last generation. Each new registration needs its own."""
        with self.database.transaction(durable=True) as connection:
            generation = self._generation(connection) + generations
            connection.execute("UPDATE history SET generation = ?", (generation,))
            oldest = generation - _LOGGED_GENERATIONS
            connection.execute("DELETE FROM removals WHERE generation <= ?", (oldest,))
            yield connection, generation
            self.published[0] = generation

    def _generation(self, connection: sqlite3.Connection) -> int:
        found = [row[0] for row in connection.execute("SELECT generation FROM history")]
        self._require([type(each) for each in found] == [int])
        return int(found[0])

    def _intact(self, checked: Checked[Row]) -> list[Row]:
        found = list(checked)
        self._require(all(intact for _, intact in found))
        return [row for row, _ in found]

    def _require(self, is_sound: bool) -> None:
        if not is_sound:
            raise DamagedDatabase(f"{self.database.name} is damaged: its records fail their checks")

    def _repair(self, damage: DamagedDatabase) -> None:
        mended: list[Head] = []
        self.database.rebuild(
            lambda damaged, fresh: mended.extend(registry_repair.salvage(damaged, fresh))
        )
        self.repairs.append([rows.registration_of(head) for head in mended])
        logging.getLogger("packwell").warning("%s. It was rebuilt from its sound records", damage)
        with self.database.transaction() as connection:
            self.published[0] = self._generation(connection)


def _no_such_name(name: str, kind: str | None) -> NotFound:
    return NotFound(f"there is no {kind or 'model or operator'} named {name!r}")


def _at_once(connection: sqlite3.Connection, columns: str, table: str) -> list[Any]:
    """Fetching row by row would wait for the GIL after each."""
    query = f"SELECT json_group_array(json_array({columns})) FROM {table}"
    return list(json.loads(connection.execute(query).fetchone()[0]))


def _log_removal(connection: sqlite3.Connection, serial: int) -> None:
    connection.execute("INSERT INTO removals SELECT generation, ? FROM history", (serial,))


def _check_no_store_files(folder: Path) -> None:
    """Refuse to make a new registry beside a store's files, which its first sweep would delete."""
    for pattern in ("sources/*.safetensors", "generation", "reserve"):
        if found := next(folder.glob(pattern), None):
            raise InvalidState(
                f"{folder / FILE} is missing or empty, and a new store there would destroy "
                f"{found}; put the registry back, or choose another folder"
            )


def _shared_word(path: Path) -> mmap.mmap:
    # The lock keeps a C library that allocates by writing zeros from overwriting a generation.
    with reporting_full_disk(), locked(path.parent):
        allocate(path, 8)  # Writing to a hole on a full disk is a crash.
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 8)
