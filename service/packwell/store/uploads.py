"""Takes in whole models, in each form in which a client can send one."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from packwell.cache.disk import reporting_full_disk
from packwell.cache.mapping import trim_heap
from packwell.formats.contents import read_folder
from packwell.models.precision import Precision, checked_precision
from packwell.store import adapters
from packwell.store.blobs import BlobStore
from packwell.store.loading.folder_upload import read_archive
from packwell.store.loading.parts_upload import read_upload
from packwell.store.loading.sources import OpenSource
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.records import Destination, Registered, check_name, check_version
from packwell.store.registrar import Registrar
from packwell.store.repository import folder_files
from packwell.store.upstream import retried
from packwell.wire.tar import TarFolder

_TRIMMED_AFTER_BYTES = 1 << 20  # of an upload. Trimming takes longer as the heap grows.


class Uploads:
    """Checks an upload before it is sent, holds it while it arrives, and registers its model."""

    def __init__(self, registrar: Registrar) -> None:
        self._registrar = registrar

    def check_destination(self, to: Destination, nbytes: int = 0) -> Callable[[int], None]:
        """Raise what a put would for its cache, its name or its size, so that nothing is sent.

        Return the check of the size, for an upload that grows as it is received.
        """
        to.by.check_may_create(to.name)
        check_name(to.cache, "cache name")
        self._registrar.upstream.catch_up()
        holdings = self._registrar.holdings.of(to.by)
        holdings.check_cache(to.cache)
        holdings.check_upload(nbytes)
        with self._registrar.caches.using(to.cache):
            self._registrar.place(to, "model")
        return holdings.check_upload

    def missing_parts(self, digests: Collection[str], by: Principal = UNRESTRICTED) -> list[str]:
        """Return those of a file's parts that a principal must send, each once."""
        self._registrar.upstream.catch_up()
        lacking = self._registrar.holdings.of(by).lacking(set(digests))
        return [digest for digest in dict.fromkeys(digests) if digest in lacking]

    @contextmanager
    def temporary_file(self) -> Iterator[IO[bytes]]:
        """Yield a file on the store's disk, for an upload that is still arriving."""
        directory = self._registrar.directory
        directory.check_writable()
        with reporting_full_disk(), tempfile.TemporaryFile(dir=directory.path) as file:
            yield file

    def put_model(
        self, to: Destination, content: bytes | Path | IO[bytes], precision: Precision | None
    ) -> Registered:
        """Register an ONNX file, or the `Path` of a Hugging Face folder."""
        return self._put(to, partial(_opened, content), precision)

    def put_archive(
        self, to: Destination, folder: TarFolder, max_bytes: int, precision: Precision | None
    ) -> Registered:
        """Register a folder that came as a tar archive."""
        unpacked = self._registrar.directory.unpacked
        return self._put(
            to, lambda blobs: read_archive(blobs, folder, unpacked, max_bytes), precision
        )

    def put_parts(
        self, to: Destination, upload: IO[bytes], max_bytes: int, precision: Precision | None
    ) -> Registered:
        """Register a model from its manifest, and the parts that its sender had to send."""

        def read(blobs: BlobStore) -> OpenSource:
            return read_upload(blobs, upload, max_bytes, self._registrar.holdings.of(to.by).lacking)

        return self._put(to, read, precision)

    def _put(
        self, to: Destination, read: Callable[[BlobStore], OpenSource], precision: Precision | None
    ) -> Registered:
        check_name(to.name)
        check_version(to.version)
        registrar, precision = self._registrar, checked_precision(precision)

        @retried
        def put() -> tuple[Registered, int]:
            with registrar.locked_for(to.by, to.name):  # So one upload at a time is in memory.
                opened = read(registrar.blobs).with_precision(precision)
                size = sum(part.shape[0] for part in opened.blobs.sources.values())
                return registrar.put_model(to, opened), size

        registered, size = put()
        if not registered.created:
            followers = adapters.follow_base(registrar, registered.registration, to.by)
            registered = registered._replace(adapters=followers)
        if size > _TRIMMED_AFTER_BYTES:
            trim_heap()
        return registered


def _opened(content: bytes | Path | IO[bytes], blobs: BlobStore) -> OpenSource:
    if isinstance(content, Path):
        if content.is_dir():
            return OpenSource.of_contents(blobs, read_folder(content))
        content = folder_files.read(content)[0]
    elif not isinstance(content, bytes):
        content.seek(0)
        content = content.read()
    return OpenSource.of_onnx(blobs, content)
