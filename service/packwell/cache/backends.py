"""The backends that hold a cache's packed bytes: checksummed files, or private memory."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from blake3 import blake3

from packwell.cache.disk import locked, reporting_full_disk
from packwell.cache.verified_files import VerifiedFiles
from packwell.locks import fork_safe_lock

_CHECKSUM_BYTES = 32
# Files with other names are somebody else's, and are never removed.
_CACHE_FILE = re.compile(r"partial|[0-9a-f]{64}\..+")


class EntryVariant(NamedTuple):
    """Names the weights of one key in one packed layout."""

    key: str
    layout: str


class UnusableEntry(Exception):
    """A variant must be packed again, for one of REBUILD_REASONS."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Backend(Protocol):
    """Stores the packed bytes of each variant."""

    def lock_key(self, key: str) -> AbstractContextManager[object]:
        """Lock the key's shard across threads and processes, so that weights are packed once.

        A shard is all the keys that have the same first two digits.
        """

    def load(self, variant: EntryVariant, nbytes: int) -> np.ndarray:
        """Return the verified bytes, or raise UnusableEntry."""

    def verify(self, variant: EntryVariant) -> None:
        """Read the bytes afresh, and raise UnusableEntry if they are wrong."""

    def save(self, variant: EntryVariant, data: np.ndarray) -> np.ndarray:
        """Store read-only bytes, and return the stored copy. The caller holds `lock_key`."""

    def remove(self, variant: EntryVariant) -> None:
        """Remove a variant's bytes, if they are there."""

    def sweep(self, wanted: Callable[[EntryVariant], bool]) -> None:
        """Remove what interrupted writes have left, and variants that are not `wanted`."""


class MemoryBackend:
    """Keeps each variant in this process's memory, for a cache without a path."""

    def __init__(self) -> None:
        self._arrays: dict[EntryVariant, np.ndarray] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(fork_safe_lock)

    def lock_key(self, key: str) -> AbstractContextManager[object]:
        return self._locks[key[:2]]

    def load(self, variant: EntryVariant, nbytes: int) -> np.ndarray:
        data = self._arrays.get(variant)
        if data is None or data.nbytes != nbytes:
            raise UnusableEntry("missing")
        return data

    def verify(self, variant: EntryVariant) -> None:
        """Do nothing, since read-only pages cannot have changed."""

    def save(self, variant: EntryVariant, data: np.ndarray) -> np.ndarray:
        self._arrays[variant] = data
        return data

    def remove(self, variant: EntryVariant) -> None:
        self._arrays.pop(variant, None)

    def sweep(self, wanted: Callable[[EntryVariant], bool]) -> None:
        """Do nothing, since no write to memory is ever left half done."""


class FileBackend:
    """Keeps each variant in a file: the packed bytes, then a BLAKE3 of its name and those bytes.

    Files are not synced: one that a power loss spoils fails its checksum and is packed again.
    `base` is a read-only folder, which is searched before `folder`.
    """

    def __init__(self, folder: Path, base: Path | None = None) -> None:
        self._folder = folder
        self._roots = [base, folder] if base else [folder]
        self._files = VerifiedFiles(_packed_bytes, _has_valid_checksum)

    @contextmanager
    def lock_key(self, key: str) -> Iterator[None]:
        shard = self._folder / key[:2]
        with reporting_full_disk():
            shard.mkdir(parents=True, exist_ok=True)
        with locked(shard):
            yield

    def load(self, variant: EntryVariant, nbytes: int) -> np.ndarray:
        data = self._find(variant, self._files)
        if data.nbytes != nbytes:
            raise UnusableEntry("layout")
        return data

    def verify(self, variant: EntryVariant) -> None:
        self._find(variant, VerifiedFiles(_packed_bytes, _has_valid_checksum))

    def save(self, variant: EntryVariant, data: np.ndarray) -> np.ndarray:
        path = self._folder / _relative_path(variant)
        unfinished = path.with_name("partial")
        try:
            with reporting_full_disk(), unfinished.open("w+b") as file:
                file.write(data.data)
                file.write(_checksum(_relative_path(variant), data))
                file.flush()
                unfinished.replace(path)
                mapped = self._files.map_written(_relative_path(variant), file.fileno())
        finally:
            unfinished.unlink(missing_ok=True)
        return mapped

    def remove(self, variant: EntryVariant) -> None:
        (self._folder / _relative_path(variant)).unlink(missing_ok=True)

    def sweep(self, wanted: Callable[[EntryVariant], bool]) -> None:
        for shard in self._folder.glob("[0-9a-f][0-9a-f]/"):
            with locked(shard):
                for path in shard.iterdir():
                    key, _, layout = path.name.partition(".")
                    if _CACHE_FILE.fullmatch(path.name) and not wanted(EntryVariant(key, layout)):
                        path.unlink(missing_ok=True)

    def _find(self, variant: EntryVariant, files: VerifiedFiles) -> np.ndarray:
        """Map the first intact file of a variant, or raise UnusableEntry."""
        name = _relative_path(variant)
        reason = "missing"
        for root in self._roots:
            try:
                data = files.map(name, f"{root}/{name}")
            except FileNotFoundError:
                continue
            if data is not None:
                return data
            reason = "damaged"
        raise UnusableEntry(reason)


def _relative_path(variant: EntryVariant) -> str:
    return f"{variant.key[:2]}/{variant.key}.{variant.layout}"


def _checksum(name: str, data: np.ndarray) -> bytes:
    return blake3(name.encode()).update(data.data).digest(_CHECKSUM_BYTES)


def _packed_bytes(file: np.ndarray) -> np.ndarray:
    return file[:-_CHECKSUM_BYTES]


def _has_valid_checksum(name: str, file: np.ndarray) -> bool:
    return _checksum(name, _packed_bytes(file)) == file[-_CHECKSUM_BYTES:].tobytes()
