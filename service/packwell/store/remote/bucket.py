"""Reads and writes the objects under one URL, through obstore."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    NotSupportedError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from obstore.store import from_url

from packwell.cache.disk import sync
from packwell.errors import InvalidParameter, InvalidState, Unavailable
from packwell.wire.documents import brief

_SCHEMES = ("s3", "gs", "az", "file")
_CONCURRENT_REQUESTS = 16
_PAUSES = (0.02, 0.1, 0.3)  # before each further try, in seconds
# How long the bucket may stay silent. An upload's answer comes only after all its bytes.
_SILENCE, _SILENCE_OF_UPLOAD = timedelta(seconds=5), timedelta(seconds=60)
_LARGE_BYTES = 1 << 20
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
_ADDRESS = re.compile(r"\w+://\S+")

Item = TypeVar("Item")
Result = TypeVar("Result")


class AccessDenied(Unavailable):
    """The bucket has answered, and refuses the credentials."""


class Listed(NamedTuple):
    """An object's path and size, and when it was written by the bucket's own clock."""

    path: str
    size: int
    written: datetime


class Bucket:
    """The objects under `s3://`, `gs://`, `az://` or `file://`. A failure is `Unavailable`.

    Credentials and endpoints come from each cloud's usual variables.
    """

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _SCHEMES or parts.password:
            raise InvalidParameter(
                "the remote must be s3://BUCKET/PREFIX, gs://..., az://... or file:///FOLDER, "
                "with any credentials in the cloud's usual variables"
            )
        self.url = url.rstrip("/")
        self._folder = Path(unquote(parts.path)) if parts.scheme == "file" else None
        try:
            self._store, self._for_uploads = self._open(_SILENCE), self._open(_SILENCE_OF_UPLOAD)
        except (BaseError, OSError, ValueError) as error:
            raise InvalidParameter(f"cannot use {brief(url)}: {_reason(error)}") from error
        self._threads = ThreadPoolExecutor(_CONCURRENT_REQUESTS, "packwell-bucket")

    def get(self, path: str) -> bytes | None:
        """Return an object's bytes, or None if there is no such object."""
        return _unless_missing(lambda: bytes(self._store.get(path).bytes()))

    def get_start(self, path: str, nbytes: int) -> bytes | None:
        """Return only the first bytes of an object."""
        return _unless_missing(lambda: bytes(self._store.get_range(path, start=0, end=nbytes)))

    def head(self, path: str) -> Listed | None:
        return _unless_missing(lambda: _listed(self._store.head(path)))

    def put(self, path: str, content: bytes) -> None:
        """Write an object, whole or not at all, in place of any that is there."""
        _retried(lambda: self._put(path, content, "overwrite"))

    def create(self, path: str, content: bytes) -> bool:
        """Try once to write an object only if it is absent. After an error, it may yet appear."""
        try:
            with _reporting():
                self._put(path, content, "create")
        except AlreadyExistsError:
            return False
        return True

    def delete(self, path: str) -> None:
        """Try once to delete an object, so that no second request can arrive late."""
        with _reporting(), suppress(FileNotFoundError):
            self._store.delete(path)

    def list(self, folder: str, after: str | None = None) -> list[Listed]:
        """List all objects below a folder, or those whose paths sort after another."""
        return _retried(
            lambda: list(map(_listed, self._store.list(folder, offset=after).collect()))
        )

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Make several requests at once. `call` must not use `map` itself."""
        items = [*items]
        return self._threads.map(call, items) if items[1:] else map(call, items)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, silence: timedelta) -> Any:
        if self._folder:
            return from_url(self.url, mkdir=True)
        # obstore's own retries could repeat a write behind our back.
        timeouts: Any = {"connect_timeout": _SILENCE, "read_timeout": silence, "timeout": "1h"}
        options = timeouts | {"allow_http": True}  # It matters only if the endpoint says http://.
        return from_url(self.url, client_options=options, retry_config={"max_retries": 0})

    def _put(self, path: str, content: bytes, mode: str) -> None:
        store = self._for_uploads if len(content) > _LARGE_BYTES else self._store
        store.put(path, content, mode=mode)
        if self._folder:  # obstore leaves a file in the page cache.
            for written in (Path(path), *Path(path).parents):
                sync(self._folder / written)


def _listed(meta: Any) -> Listed:
    return Listed(meta["path"], meta["size"], meta["last_modified"])


def _unless_missing(request: Callable[[], Result]) -> Result | None:
    def attempt() -> Result | None:
        with suppress(FileNotFoundError):
            return request()
        return None

    return _retried(attempt)


def _retried(request: Callable[[], Result]) -> Result:
    """Make a request that may safely be repeated. One that has timed out is not."""
    started = time.monotonic()
    for pause in _PAUSES:
        try:
            with _reporting():
                return request()
        except Unavailable:
            if time.monotonic() - started >= _SILENCE.total_seconds():
                raise
            time.sleep(pause)
    with _reporting():
        return request()


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except AlreadyExistsError:
        raise
    except (NotImplementedError, NotSupportedError) as error:
        raise InvalidState(f"the bucket cannot do this: {_reason(error)}") from error
    except (PermissionDeniedError, UnauthenticatedError) as error:
        raise AccessDenied(f"the bucket refuses the credentials: {_reason(error)}") from error
    except (BaseError, OSError) as error:
        raise Unavailable(f"a request to the bucket failed: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """Return obstore's reason without the object's address or path: a tenant may be shown it."""
    text = str(error).partition("\n\nDebug source")[0]
    if code := _ERROR_CODE.search(text):
        return code[1]
    return _ADDRESS.sub("...", text.rpartition(" - ")[2]).replace("\n", "")[:400]
