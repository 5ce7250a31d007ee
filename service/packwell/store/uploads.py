"""What a client asks of the store before it sends a model."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import IO

from packwell.cache.disk import reporting_full_disk
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.records import Destination, check_name
from packwell.store.registrar import Registrar


class Uploads:
    """Prepares for `Store.put_model` and `Store.put_upload`. Nothing here changes the store."""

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
