"""The store's blob store: users' source tensors, one safetensors file each, named by content."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from packwell.cache.disk import reporting_full_disk, sync
from packwell.cache.verified_files import VerifiedFiles
from packwell.errors import InvalidState
from packwell.operators import Source

_SUFFIX = ".safetensors"
# Files with other names are somebody else's, and are never removed.
_ANY_DIGEST = "[0-9a-f]" * 64
_WRONG_CHECKSUM = "its checksum is wrong"


class DamagedSource(InvalidState):
    """A source file is missing, or no longer holds what its name says."""


class BlobOrigin:
    """Has the blobs that a store's disk lacks. This base class has none."""

    has_every_source = False

    def fetch(self, digests: Collection[str]) -> dict[str, np.ndarray]:
        """Return these blobs, or none if there is nowhere else to get them."""
        return {}

    def lacking(self, digests: Collection[str]) -> set[str]:
        """Return those of these blobs that cannot be fetched."""
        return set(digests)


class BlobStore:
    """Reads and writes the `sources` folder. Adding and removing need the store's write lock."""

    def __init__(self, folder: Path, origin: BlobOrigin | None = None) -> None:
        self._folder, self.origin = folder, origin or BlobOrigin()
        self._files = VerifiedFiles(lambda file: file[_header_end(file) :], _is_sound)

    def source(self, digest: str, shape: tuple[int, ...], dtype: np.dtype) -> Source:
        """Return a stored tensor, which is read only when it is loaded."""
        return Source(shape, dtype, digest, partial(self.load, digest))

    def load(self, digest: str) -> np.ndarray:
        """Read a tensor, and check it against its digest."""
        with _reading(digest):
            return _checked(digest, safetensors.numpy.load_file(self._path(digest)))

    def map(self, digest: str) -> np.ndarray:
        """Map a blob of bytes, which all processes then share."""
        with _reading(digest):
            if (data := self._files.map(digest, str(self._path(digest)))) is None:
                raise ValueError(_WRONG_CHECKSUM)
        return data

    def has(self, digest: str) -> bool:
        """Return whether a blob of bytes is there, and sound."""
        with suppress(OSError):
            return self._files.check(digest, f"{self._folder}/{digest}{_SUFFIX}")
        return False

    def lacking(self, digests: Collection[str]) -> set[str]:
        """Return the blobs of bytes that are neither here and sound, nor at the origin."""
        return self.origin.lacking([digest for digest in digests if not self.has(digest)])

    def absent(self, digests: Iterable[str]) -> list[str]:
        """Return those of these blobs that have no file here."""
        return [digest for digest in digests if not self._path(digest).exists()]

    def size(self, digest: str) -> int:
        """Return the bytes of a blob without its file's header, or 0 if it cannot be read."""
        with suppress(OSError), self._path(digest).open("rb") as file:
            header = int.from_bytes(file.read(8), "little")
            return max(0, file.seek(0, os.SEEK_END) - 8 - header)
        return 0

    def add(self, sources: Iterable[Source]) -> None:
        """Store tensors, durably unless the origin has them. A damaged copy is replaced."""
        written, needs_sync = [], not self.origin.has_every_source
        with reporting_full_disk():
            try:
                for source in {source.digest: source for source in sources}.values():
                    content = encode_blob(source.load())
                    path = self._path(source.digest)
                    if not (path.exists() and path.read_bytes() == content):
                        written.append(path.with_suffix(".partial"))
                        written[-1].write_bytes(content)
                # Syncing after all the writes lets the file system commit them together.
                for path in written if needs_sync else ():
                    sync(path)
                for path in written:
                    path.replace(path.with_suffix(_SUFFIX))
                if needs_sync:
                    sync(self._folder)
            finally:
                for path in written:
                    path.unlink(missing_ok=True)

    def remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._path(digest).unlink(missing_ok=True)

    def digests(self) -> list[str]:
        return [path.stem for path in self._folder.glob(_ANY_DIGEST + _SUFFIX)]

    def unfinished(self) -> list[Path]:
        """Return the files of writes that are under way, or were interrupted."""
        return list(self._folder.glob(f"{_ANY_DIGEST}.partial"))

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}{_SUFFIX}"


class PendingBlobs:
    """Holds the blobs that a change may store, in front of those that are stored already."""

    def __init__(self, stored: BlobStore) -> None:
        self.stored = stored
        self.sources: dict[str, Source] = {}
        self.has_fetched = False

    def keep(self, source: Source) -> str:
        """Hold a new blob in memory, and return its digest."""
        self.sources[source.digest] = source
        return source.digest

    def keep_bytes(self, content: bytes) -> str:
        return self.keep(Source.of(np.frombuffer(content, np.uint8)))

    def load(self, digest: str) -> np.ndarray:
        """Read a blob. One that the disk lacks or has damaged is fetched, and is then pending."""
        if digest not in self.sources:
            try:
                return self.stored.load(digest)
            except DamagedSource:
                if not self._fetch([digest]):
                    raise
        return self.sources[digest].load()

    def fetch_absent(self, digests: Iterable[str]) -> None:
        """Fetch the blobs that are neither pending nor on the disk, several at a time."""
        if absent := self.stored.absent(set(digests) - self.sources.keys()):
            self._fetch(absent)

    def size(self, digest: str) -> int:
        pending = self.sources.get(digest)
        return (
            math.prod(pending.shape) * pending.dtype.itemsize
            if pending
            else self.stored.size(digest)
        )

    def store(self, needed: Collection[str]) -> int:
        """Write the pending blobs that are `needed`, and let go of all. Return the bytes."""
        written = self.sources.keys() & set(needed)
        nbytes = sum(map(self.size, written))
        self.stored.add(source for digest, source in self.sources.items() if digest in written)
        self.sources.clear()
        return nbytes

    def _fetch(self, digests: Collection[str]) -> bool:
        fetched = self.stored.origin.fetch(digests)
        for digest, array in fetched.items():
            self.sources[digest] = Source(
                array.shape, array.dtype, digest, partial(np.asarray, array)
            )
        self.has_fetched |= bool(fetched)
        return bool(fetched)


def encode_blob(array: np.ndarray) -> bytes:
    return safetensors.numpy.save({"tensor": np.asarray(array, order="C")})


def decode_blob(digest: str, content: bytes) -> np.ndarray:
    """Return the tensor in a source file's bytes, which must match its digest."""
    with _reading(digest):
        return _checked(digest, safetensors.numpy.load(content))


def _checked(digest: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    if Source.of(tensors["tensor"]).digest != digest:
        raise ValueError(_WRONG_CHECKSUM)
    return tensors["tensor"]


@contextmanager
def _reading(digest: str) -> Iterator[None]:
    file = f"source file {digest}{_SUFFIX}"
    try:
        yield
    except FileNotFoundError:
        raise DamagedSource(f"{file} is missing") from None
    except OSError as error:
        raise DamagedSource(f"{file} cannot be read: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedSource(f"{file} is damaged: {error}") from error


def _header_end(file: np.ndarray) -> int:
    return 8 + int.from_bytes(file[:8].tobytes(), "little")


def _is_sound(digest: str, file: np.ndarray) -> bool:
    header, data = file[8 : _header_end(file)], file[_header_end(file) :]
    expected = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    with suppress(ValueError):
        has_header = json.loads(header.tobytes()) == {"tensor": expected}
        return has_header and Source.of(data).digest == digest
    return False
