"""A store's directory: its layout, its write lock, and the disk space reserved for deleting."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packwell.cache.disk import locked, reporting_full_disk, sync
from packwell.errors import InvalidState, NotFound
from packwell.store import registry
from packwell.store.registry import Registry

# Deleting needs room too, for the registry's log. This much is set aside for it.
_RESERVE_BYTES = 512 * 1024


class StoreDirectory:
    """Opens or creates the directory and its registry. A read-only one has a `scratch` folder."""

    def __init__(self, path: Path, read_only: bool, scratch: Path | None) -> None:
        self.path = path
        self.sources = path / "sources"
        self.caches = path / "caches"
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

    @contextmanager
    def write_lock(self, *, frees: bool = False) -> Iterator[None]:
        """Lock the store for a change, across threads and processes.

        A change that `frees` space may use the reserve on a full disk.
        """
        self.check_writable()
        with locked(self.sources), reporting_full_disk():
            if frees:
                self._release_reserve_if_full()
            else:
                self._allocate_reserve(_RESERVE_BYTES)
            try:
                yield
            finally:
                if not self._reserve.exists():  # Or whatever filled the disk takes this room too.
                    with suppress(OSError):
                        self._allocate_reserve(
                            min(_RESERVE_BYTES, shutil.disk_usage(self.path).free)
                        )

    def check_writable(self) -> None:
        if self.scratch:
            raise InvalidState("the store is read-only; change it with `packwell pack`")

    def seal(self) -> None:
        self.registry.database.seal()
        self._reserve.unlink(missing_ok=True)

    def close(self) -> None:
        self.registry.database.close()
        if self._temporary:
            self._temporary.cleanup()

    def _open_read_only(self, scratch: Path | None) -> None:
        if not (self.path / registry.FILE).exists():
            raise NotFound(f"{self.path} holds no store; build one with `packwell pack`")
        if scratch is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="packwell-scratch-")
            scratch = Path(self._temporary.name)
        self.scratch = scratch
        self.registry = Registry(self.path, scratch)

    def _open_writable(self) -> None:
        with reporting_full_disk():
            new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()  # SQLite would not say why it failed.
            self._release_reserve_if_full()
            self.registry = Registry(self.path, None)
            self.sources.mkdir(exist_ok=True)
            self.caches.mkdir(exist_ok=True)
            for folder in (self.path, *(folder.parent for folder in new)):
                sync(folder)

    def _allocate_reserve(self, nbytes: int) -> None:
        with self._reserve.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)

    def _release_reserve_if_full(self) -> None:
        if shutil.disk_usage(self.path).free < _RESERVE_BYTES:
            self._reserve.unlink(missing_ok=True)
