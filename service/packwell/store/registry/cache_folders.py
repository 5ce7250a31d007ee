"""The registry's record of which folder holds each named cache."""

from sqlite3 import Connection

from packwell.store.registry import rows, writes
from packwell.store.registry.database import RegistryDatabase, intact, require
from packwell.store.registry.rows import Cache


class CacheFolders:
    """Reads and writes both copies of each cache's row."""

    def __init__(self, database: RegistryDatabase) -> None:
        self._database = database

    def folders(self, name: str | None = None) -> dict[str, str]:
        """Return each cache's folder, or only that of the cache with this name."""
        where = ("true",) if name is None else ("name = ?", name)

        def read(connection: Connection) -> dict[str, str]:
            caches = intact(rows.caches(connection, *where))
            require(caches == intact(rows.copies(connection, Cache, *where)))
            return dict(caches)

        return self._database.read(read)

    def set_folder(self, name: str, folder: str | None) -> None:
        """Record a cache's folder, or with None forget the cache."""

        def write(connection: Connection) -> None:
            writes.next_generation(connection)
            rows.set_cache(connection, name, folder)

        self._database.write(write)
