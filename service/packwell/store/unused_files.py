"""Removes the files of a store that no registration needs."""

import shutil
from contextlib import suppress

from packwell.errors import NotFound
from packwell.store.blobs import BlobStore
from packwell.store.caches import Caches
from packwell.store.directory import StoreDirectory

_SWEPT_AT_ONCE = 1000


class UnusedFiles:
    """Compares the sources and the caches' folders with the registry."""

    def __init__(self, directory: StoreDirectory, blobs: BlobStore, caches: Caches) -> None:
        self._directory, self._registry = directory, directory.registry
        self._blobs, self._caches = blobs, caches

    def sweep(self) -> None:
        """Remove what a crash has left. Changes wait only for what is found."""
        unfinished, unused = self._blobs.unfinished(), self._unused_blobs()
        if unused and not self._registry.database.is_replica:
            self._registry.database.audit()  # These files are deleted on its word alone.
        with self._directory.write_lock(frees=True):
            for path in unfinished:
                path.unlink(missing_ok=True)
            shutil.rmtree(self._directory.unpacked, ignore_errors=True)
            self._blobs.remove(self._registry.usage.unused_blobs(unused))
            self._caches.sweep()

    def remove_all(self) -> None:
        """Remove each file of a replica that no version needs. The caller holds the write lock."""
        self._blobs.remove(self._unused_blobs())
        self._caches.sweep()
        for name in self._caches.names():
            with suppress(NotFound), self._caches.using(name) as cache:
                cache.prune()

    def _unused_blobs(self) -> list[str]:
        digests = self._blobs.digests()
        pages = (digests[n : n + _SWEPT_AT_ONCE] for n in range(0, len(digests), _SWEPT_AT_ONCE))
        return [digest for page in pages for digest in self._registry.usage.unused_blobs(page)]
