"""`Store`, through which a server or a program uses the store."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

import numpy as np

from packwell.cache.disk import reporting_full_disk
from packwell.cache.mapping import trim_heap
from packwell.errors import InvalidState, NotFound
from packwell.operators import ThreadPool, sources_of
from packwell.progress import Progress, reporting
from packwell.store import registry, repository
from packwell.store.blobs import BlobStore
from packwell.store.caches import Caches
from packwell.store.definitions import Loader
from packwell.store.directory import StoreDirectory
from packwell.store.loaded_models import RegistrationRemoved
from packwell.store.records import (
    DEFAULT_CACHE,
    Registered,
    Registration,
    Scanned,
    Served,
    check_name,
    check_version,
)
from packwell.store.registrar import Registrar

StrPath = str | os.PathLike[str]


class Store:
    """Named operators and models in one directory. Each worker process opens its own Store.

    All methods are thread-safe, and all but `peek` may block. A `read_only` store refuses changes,
    and puts counters and rebuilt entries in `scratch`, by default a private temporary folder.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        read_only: bool = False,
        scratch: StrPath | None = None,
        pool: ThreadPool | None = None,
        target: str | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self.read_only = read_only
        self._directory = StoreDirectory(
            self.path, read_only, Path(scratch).absolute() if scratch else None
        )
        self.caches = Caches(self._directory)
        loader = Loader(BlobStore(self._directory.sources), pool, target)
        self.registrar = Registrar(self._directory, self.caches, loader)
        self._registry = self._directory.registry
        self._loaded = self.registrar.loaded_models
        self._refreshed = -1

    @staticmethod
    def exists(path: StrPath) -> bool:
        return Path(path, registry.FILE).exists()

    def peek(self, name: str, version: int | None = None) -> Served | None:
        """Answer as `get` would, if that takes no work. It never blocks or raises."""
        return self._loaded.peek(name, version)

    def get(self, name: str, version: int | None = None) -> Served:
        """Return what is served under a name, by default its highest version."""
        return self._loaded.get(name, version)

    def registrations(self, kind: str | None = None, name: str | None = None) -> list[Registration]:
        """List by name and version, loading nothing. An unknown `name` is NotFound."""
        found = self._registry.registrations() if name is None else self._registry.named(name, kind)
        return [self._loaded.with_failure(each) for each in found if kind in (None, each.kind)]

    def put_operator(
        self,
        name: str,
        type: str,
        parameters: Mapping[str, object],
        tensors: Mapping[str, np.ndarray],
        *,
        cache: str = DEFAULT_CACHE,
    ) -> Registered:
        check_name(name)
        self._directory.check_writable()
        sources = sources_of(type, tensors, parameters)
        return self.registrar.put_operator(name, type, parameters, sources, cache)

    def put_model(
        self,
        name: str,
        content: bytes | Path | IO[bytes],
        *,
        cache: str = DEFAULT_CACHE,
        version: int | None = None,
    ) -> Registered:
        """Register an ONNX file. Without `version` it replaces the highest, or becomes 1."""
        check_name(name)
        check_version(version)
        with self._directory.write_lock():  # Read under it: one upload at a time is in memory.
            registered = self.registrar.put_model(name, version, _bytes_of(content), cache)
        trim_heap()
        return registered

    @contextmanager
    def upload(self) -> Iterator[IO[bytes]]:
        """Yield a temporary file on the store's disk, for a model on its way to `put_model`."""
        self._directory.check_writable()
        with reporting_full_disk(), tempfile.TemporaryFile(dir=self.path) as file:
            yield file

    def onnx_file(self, name: str, version: int | None = None) -> bytes:
        """Return a model's file, byte for byte as it was registered."""
        registration = self._registry.named(name, "model", version)[-1]
        try:
            return self.registrar.loader.onnx_file(self.registrar.definition(registration))
        except RegistrationRemoved:
            return self.onnx_file(name, version)  # It was replaced meanwhile.

    def delete(self, name: str, *, kind: str | None = None, version: int | None = None) -> None:
        """Delete one version, or all. Runs that are under way finish."""
        with self._directory.write_lock(frees=True):
            self.registrar.delete(self._registry.named(name, kind, version))

    def load(self, name: str) -> None:
        """Serve all versions of an unloaded name again, and retry any that failed."""
        for registration in self._set_loaded(name, True):
            self.get(name, registration.version)

    def unload(self, name: str) -> None:
        """Stop serving a name and free its memory, but keep it registered."""
        self._set_loaded(name, False)

    def sync_models(
        self, path: StrPath, *, only: str | None = None, progress: Progress | None = None
    ) -> list[Scanned]:
        """Make the models that came from a folder agree with it. A bad file stops no other."""
        if only is not None:
            check_name(only)
        return repository.sync(self.registrar, Path(path), only, progress)

    def restore_all(self, progress: Progress | None = None) -> list[Registration]:
        """Restore every loaded registration in this process. Return those that failed."""
        loaded = [each for each in self.registrations() if each.loaded]
        for registration in reporting(loaded, progress, lambda each: each.label):
            with suppress(NotFound, InvalidState):  # Deleted meanwhile, or kept as its failure.
                self.get(registration.name, registration.version)
        if not self.read_only:
            self.registrar.sweep()
        trim_heap()
        return [each for each in self.registrations() if each.failure]

    @property
    def stale(self) -> bool:
        """Whether `refresh` has anything to do. It never blocks."""
        return self._registry.published[0] != self._refreshed or self._loaded.has_garbage

    def refresh(self) -> None:
        """Free what other workers have deleted or replaced. Call it now and then when idle."""
        if self.stale:
            self._refreshed, _ = self._loaded.synchronize()
            if self._loaded.stale:  # A writer is about to commit, or has died just before that.
                self._registry.publish_generation()
            self.caches.forget_deleted()
            self._loaded.collect_garbage()
            trim_heap()

    def close(self) -> None:
        self._loaded.clear()
        self.caches.close()
        self._directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_loaded(self, name: str, loaded: bool) -> list[Registration]:
        with self._directory.write_lock(frees=True):
            found = [replace(each, loaded=loaded) for each in self._registry.named(name)]
            self._registry.update(*found)
        self._loaded.synchronize()
        return found


def _bytes_of(content: bytes | Path | IO[bytes]) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, Path):
        return repository.read(content)[0]
    content.seek(0)
    return content.read()
