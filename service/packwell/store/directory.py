"""A store's directory: its layout, its write lock, and the disk space reserved for deleting."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from packwell.cache.disk import allocate, locked, reporting_full_disk, sync
from packwell.errors import InvalidState, NotFound, Unavailable
from packwell.store.loading.upgrades.registry_formats import REGISTRY_FORMATS
from packwell.store.principals import Principal
from packwell.store.registry import database
from packwell.store.registry.database import RegistryDatabase
from packwell.store.registry.registry import Registry
from packwell.store.upstream import Upstream

# Deleting needs room too, for the registry's log. This much is set aside for it.
_RESERVE_BYTES = 512 * 1024


class StoreDirectory:
    """Opens or creates the directory and its registry. A read-only one has a `scratch` folder."""

    def __init__(self, path: Path, read_only: bool, scratch: Path | None) -> None:
        self.path = path
        self.sources = path / "sources"
        self.caches = path / "caches"
        self.unpacked = path / "unpacked"
        """Holds the folder that is being registered, for whoever has the write lock."""
        self.scratch: Path | None = None
        self._reserve = path / "reserve"
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        try:
            if read_only:
                self._open_read_only(scratch)
            else:
                self._open_writable()
        except OSError as error:
            remedy = "choose a writable scratch folder" if read_only else "open it read-only"
            raise InvalidState(
                f"cannot open the store {path}: {error}; mend that, or {remedy}"
            ) from error
        self.upstream = Upstream(self.registry)

    @contextmanager
    def ordered(self, subject: str, by: Principal, *, frees: bool = False) -> Iterator[None]:
        """Take the `write_lock` for a user's change to a subject. The caller must be `retried`."""
        self.check_writable()
        self.upstream.catch_up()
        with self.write_lock(frees=frees), self.upstream.ordering(subject, by):
            yield

    @contextmanager
    def write_lock(self, *, frees: bool = False) -> Iterator[None]:
        """Lock the store for a change, across threads and processes.

        A change that `frees` space may use the reserve on a full disk.
        """
        self.check_writable()
        with self.locked(self.sources), reporting_full_disk():
            if frees:
                self._release_reserve_if_full()
            else:
                allocate(self._reserve, _RESERVE_BYTES)
            try:
                yield
            finally:
                self._refill_reserve()

    def locked(self, folder: Path, *, shared: bool = False) -> AbstractContextManager[None]:
        """Lock one of the store's folders, which must still be there."""
        if not folder.is_dir():
            raise Unavailable(f"{folder} was removed while in use; put it back and restart")
        return locked(folder, shared=shared)

    def check_writable(self) -> None:
        """Refuse a change to a store that is read-only, or has been removed."""
        if self.scratch:
            raise InvalidState("the store is read-only; change it with `packwell pack`")
        self.registry.database.file.check_present()

    def holds_anything(self) -> bool:
        """Return whether it has ever been opened as a store of its own, which makes a cache."""
        return bool(self.registry.caches.folders())

    def seal(self) -> None:
        """Prepare the directory to be shipped: leave no sidecar files and no reserve."""
        self.registry.database.file.seal()
        self._reserve.unlink(missing_ok=True)

    def close(self) -> None:
        self.upstream.close()
        self.registry.database.file.close()
        if self._temporary:
            self._temporary.cleanup()

    def _open_read_only(self, scratch: Path | None) -> None:
        if not (self.path / database.FILE).exists():
            raise NotFound(f"{self.path} holds no store; build one with `packwell pack`")
        if scratch is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="packwell-scratch-")
            scratch = Path(self._temporary.name)
        self.scratch = scratch
        self.registry = Registry(RegistryDatabase(self.path, scratch, REGISTRY_FORMATS))

    def _open_writable(self) -> None:
        with reporting_full_disk():
            new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()  # SQLite would not say why it failed.
            self._release_reserve_if_full()
            self.registry = Registry(RegistryDatabase(self.path, None, REGISTRY_FORMATS))
            self.sources.mkdir(exist_ok=True)
            self.caches.mkdir(exist_ok=True)
            for folder in (self.path, *(folder.parent for folder in new)):
                sync(folder)

    def _refill_reserve(self) -> None:
        """Take back as much room as there is, before whatever filled the disk takes it."""
        with suppress(OSError):
            held = self._reserve.stat().st_size if self._reserve.exists() else 0
            if held < _RESERVE_BYTES and (free := shutil.disk_usage(self.path).free):
                allocate(self._reserve, min(_RESERVE_BYTES, held + free))

    def _release_reserve_if_full(self) -> None:
        if shutil.disk_usage(self.path).free < _RESERVE_BYTES:
            self._reserve.unlink(missing_ok=True)
