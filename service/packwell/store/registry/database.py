"""The registry's SQLite file, which mends itself, and the counter that tells workers of changes."""

import json
import logging
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple, TypeVar

from packwell.cache.database import DamagedDatabase, Database, Migration
from packwell.cache.disk import allocate, locked, reporting_full_disk
from packwell.cache.snapshot import snapshot
from packwell.errors import InvalidState
from packwell.store.records import Registration
from packwell.store.registry import repair, rows
from packwell.store.registry.rows import Checked, Head, Row

FILE = "registry.sqlite"
IDENTITY_FILE = "remote/identity.json"
"""A store that has this file is a replica: the local cache of a bucket."""
LISTED = "(SELECT value FROM json_each(?))"
"""SQL for the items of a parameter that is a list in JSON."""
LOGGED_GENERATIONS = 4096
"""How long a removal stays in the log. A worker that is further behind checks all that it has."""

_Result = TypeVar("_Result")


class Formats(NamedTuple):
    """What brings a registry of an earlier format up to date."""

    migrations: Sequence[Migration]
    add_names: Callable[[Connection], None]
    """Completes the records that a repair has saved from a format that had no table of names."""


class _FailedCheck(Exception):
    """A query has found records that contradict their checksums or their copies."""


class RegistryDatabase:
    """Runs transactions, and mends the file if one finds damage. With `scratch`, it uses a copy.

    `published[0]` is shared memory that holds the generation of the latest change. A writer sets it
    before committing, so whoever has seen that generation in the database is up to date, even if a
    writer dies halfway.
    """

    def __init__(self, folder: Path, scratch: Path | None, formats: Formats) -> None:
        path = snapshot(folder / FILE, scratch) if scratch else folder / FILE
        self.file = Database(
            path, formats.migrations, lambda: _check_no_store_files(folder), folder / FILE
        )
        self._add_names = formats.add_names
        self.is_replica = (folder / IDENTITY_FILE).exists()
        memory = bytearray(8) if scratch else _shared_word(folder / "generation")
        self.published = memoryview(memory).cast("q")
        self.repairs: list[list[Registration]] = []
        """For each repair that this object has made, the records that it took from one copy."""
        self.publish_generation()

    def read(self, query: Callable[[Connection], _Result]) -> _Result:
        """Call `query` in a transaction that only reads."""
        return self._transact(query, write=False)

    def select(self, query: str, *values: object) -> list[Any]:
        """Return all rows of one statement."""
        return self.read(lambda connection: connection.execute(query, values).fetchall())

    def write(self, change: Callable[[Connection], _Result]) -> _Result:
        """Call `change` in a transaction, which is durable unless a bucket has the truth."""

        def publishing(connection: Connection) -> _Result:
            result = change(connection)
            self._publish(connection)
            return result

        return self._transact(publishing, durable=not self.is_replica)

    def publish_generation(self) -> None:
        """Publish the committed generation, in place of one whose writer died before its commit."""
        self._transact(self._publish)

    def audit(self) -> None:
        """Check the whole registry, and mend it. A query checks only the records that it reads."""
        self.read(lambda connection: require(repair.is_sound(connection)))

    def _publish(self, connection: Connection) -> None:
        self.published[0] = generation_of(connection)

    def _transact(self, work: Callable[[Connection], _Result], **kind: bool) -> _Result:
        """Do the work. If it finds the registry damaged, mend that, and do it once more."""
        try:
            return self._attempt(work, **kind)
        except DamagedDatabase as damage:
            self._repair(damage)
            return self._attempt(work, **kind)

    def _attempt(self, work: Callable[[Connection], _Result], **kind: bool) -> _Result:
        try:
            with self.file.transaction(**kind) as connection:
                return work(connection)
        except _FailedCheck:
            message = f"{self.file.name} is damaged: its records fail their checks"
            raise DamagedDatabase(message) from None

    def _repair(self, damage: DamagedDatabase) -> None:
        mended: list[Head] = []

        def salvage(damaged: Connection, fresh: Connection) -> None:
            if self.is_replica:
                repair.start_over(fresh)
            else:
                mended.extend(repair.salvage(damaged, fresh, self._add_names))

        self.file.rebuild(salvage)
        self.repairs.append([rows.registration_of(head) for head in mended])
        logging.getLogger("packwell").warning("%s. It was rebuilt from its sound records", damage)
        self._attempt(self._publish)


def require(is_sound: bool) -> None:
    """Within a transaction, have the registry mended unless a check has passed."""
    if not is_sound:
        raise _FailedCheck


def intact(checked: Checked[Row]) -> list[Row]:
    """Return the rows, which must all match their checksums."""
    found = list(checked)
    require(all(is_intact for _, is_intact in found))
    return [row for row, _ in found]


def generation_of(connection: Connection) -> int:
    """Return the number of the latest change."""
    found = [row[0] for row in connection.execute("SELECT generation FROM history")]
    require([type(each) for each in found] == [int])
    return int(found[0])


def select_at_once(connection: Connection, columns: str, table: str, *values: object) -> list[Any]:
    """Return many rows as one, since fetching them one by one would wait for the GIL after each."""
    query = f"SELECT json_group_array(json_array({columns})) FROM {table}"
    return list(json.loads(connection.execute(query, values).fetchone()[0]))


def _check_no_store_files(folder: Path) -> None:
    """Refuse to make a new registry beside a store's files, which its first sweep would delete."""
    for pattern in ("sources/*.safetensors", "generation", "reserve"):
        if found := next(folder.glob(pattern), None):
            raise InvalidState(
                f"{folder / FILE} is missing or empty, and a new store there would destroy "
                f"{found}; put the registry back, or choose another folder"
            )


def _shared_word(path: Path) -> mmap.mmap:
    """Map a file of eight bytes, which all the store's processes share."""
    # The lock keeps a C library that allocates by writing zeros from overwriting a generation.
    with reporting_full_disk(), locked(path.parent):
        allocate(path, 8)  # Writing to a hole on a full disk is a crash.
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 8)
