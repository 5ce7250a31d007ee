"""The backends that hold a cache's packed bytes: checksummed files, or private memory."""

import os
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from blake3 import blake3

from packwell.cache.disk import locked, opened, reporting_full_disk
from packwell.cache.mapping import map_file
from packwell.locks import fork_safe_lock

_CHECKSUM_BYTES = 32
# Files with other names are somebody else's, and are never removed.
_OWN_FILE = re.compile(r"partial|[0-9a-f]{64}\..+")


class Variant(NamedTuple):
    """The weights of one key in one packed layout."""

    key: str
    layout: str


class UnusableEntry(Exception):
    """A variant must be packed again, for one of REBUILD_REASONS."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Backend(Protocol):
    def lock_key(self, key: str) -> AbstractContextManager[object]:
        """Lock `key` across threads and processes, so that it is packed once."""

    def load(self, variant: Variant, nbytes: int) -> np.ndarray:
        """Return the verified bytes, or raise UnusableEntry."""

    def verify(self, variant: Variant) -> None:
        """Read the bytes afresh, and raise UnusableEntry if they are wrong."""

    def save(self, variant: Variant, data: np.ndarray) -> np.ndarray:
        """Store read-only bytes, and return the stored copy. The caller holds `lock_key`."""

    def remove(self, variant: Variant) -> None: ...

    def sweep(self, wanted: Callable[[Variant], bool]) -> None:
        """Remove what interrupted writes have left, and variants that are not `wanted`."""


class MemoryBackend:
    def __init__(self) -> None:
        self._arrays: dict[Variant, np.ndarray] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(fork_safe_lock)

    def lock_key(self, key: str) -> AbstractContextManager[object]:
        return self._locks[key[:2]]

    def load(self, variant: Variant, nbytes: int) -> np.ndarray:
        data = self._arrays.get(variant)
        if data is None or data.nbytes != nbytes:
            raise UnusableEntry("missing")
        return data

    def verify(self, variant: Variant) -> None:
        """Read-only pages cannot have changed."""

    def save(self, variant: Variant, data: np.ndarray) -> np.ndarray:
        self._arrays[variant] = data
        return data

    def remove(self, variant: Variant) -> None:
        self._arrays.pop(variant, None)

    def sweep(self, wanted: Callable[[Variant], bool]) -> None:
        """Nothing is ever half written."""


class FileBackend:
    """Keeps each variant in a file: the packed bytes, then a BLAKE3 of its name and those bytes.

    Files are not synced: one that a power loss spoils fails its checksum and is packed again.
    `base` is a read-only folder, tried first.
    """

    def __init__(self, folder: Path, base: Path | None = None) -> None:
        self._folder = folder
        self._roots = [base, folder] if base else [folder]
        self._mapped: weakref.WeakValueDictionary[object, np.ndarray] = (
            weakref.WeakValueDictionary()
        )

    @contextmanager
    def lock_key(self, key: str) -> Iterator[None]:
        shard = self._folder / key[:2]
        with reporting_full_disk():
            shard.mkdir(parents=True, exist_ok=True)
        with locked(shard):
            yield

    def load(self, variant: Variant, nbytes: int) -> np.ndarray:
        data = self._find(variant, self._map_once)
        if data.nbytes != nbytes:
            raise UnusableEntry("layout")
        return data

    def verify(self, variant: Variant) -> None:
        self._find(variant, _map_verified)

    def save(self, variant: Variant, data: np.ndarray) -> np.ndarray:
        path = self._folder / _name(variant)
        partial = path.with_name("partial")
        try:
            with reporting_full_disk(), partial.open("w+b") as file:
                file.write(data.data)
                file.write(_checksum(variant, data))
                file.flush()
                partial.replace(path)
                mapped = map_file(file.fileno(), data.nbytes)
                self._mapped[_identity(variant, file.fileno())] = mapped
        finally:
            partial.unlink(missing_ok=True)
        return mapped

    def remove(self, variant: Variant) -> None:
        (self._folder / _name(variant)).unlink(missing_ok=True)

    def sweep(self, wanted: Callable[[Variant], bool]) -> None:
        for shard in self._folder.glob("[0-9a-f][0-9a-f]/"):
            with locked(shard):
                for path in shard.iterdir():
                    key, _, layout = path.name.partition(".")
                    if _OWN_FILE.fullmatch(path.name) and not wanted(Variant(key, layout)):
                        path.unlink(missing_ok=True)

    def _find(
        self, variant: Variant, read: Callable[[Variant, int], np.ndarray | None]
    ) -> np.ndarray:
        reason = "missing"
        for root in self._roots:
            try:
                with opened(root / _name(variant)) as descriptor:
                    data = read(variant, descriptor)
            except FileNotFoundError:
                continue
            if data is not None:
                return data
            reason = "damaged"
        raise UnusableEntry(reason)

    def _map_once(self, variant: Variant, descriptor: int) -> np.ndarray | None:
        identity = _identity(variant, descriptor)
        data = self._mapped.get(identity)
        if data is None and (data := _map_verified(variant, descriptor)) is not None:
            data = self._mapped.setdefault(identity, data)
        return data


def _name(variant: Variant) -> str:
    return f"{variant.key[:2]}/{variant.key}.{variant.layout}"


def _identity(variant: Variant, descriptor: int) -> object:
    """A value that changes when the file is replaced or written, so that it is verified again."""
    status = os.fstat(descriptor)
    return variant, status.st_ino, status.st_size, status.st_mtime_ns


def _checksum(variant: Variant, data: np.ndarray) -> bytes:
    return blake3(_name(variant).encode()).update(data.data).digest(_CHECKSUM_BYTES)


def _map_verified(variant: Variant, descriptor: int) -> np.ndarray | None:
    nbytes = os.fstat(descriptor).st_size - _CHECKSUM_BYTES
    if nbytes < 0:
        return None
    data = map_file(descriptor, nbytes)
    return (
        data if _checksum(variant, data) == os.pread(descriptor, _CHECKSUM_BYTES, nbytes) else None
    )
