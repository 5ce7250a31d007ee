"""The bucket's sources: the same files as a store's, each checked against its digest when read."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from uuid import uuid4

import numpy as np

from packwell.store.blobs import DamagedSource, decode_blob, encode_blob
from packwell.store.loading.version_record import VersionRecord
from packwell.store.remote.bucket import Bucket, Listed

_SMALL_BYTES = 1 << 20  # Sending one again takes no longer than asking whether it is there.
_REMEMBERED_RECORDS = 256

Outgoing = Mapping[str, tuple[int, Callable[[], np.ndarray]]]
"""By digest, a blob's size and the function that reads it."""


class BucketSources:
    """Keeps a blob at `sources/DIGEST`, or under `spares/DIGEST/` while `gc` may delete that."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._damaged: set[str] = set()  # The next push that has one of these sends it again.
        self.record = lru_cache(_REMEMBERED_RECORDS)(self._record)

    def fetch(self, digests: Collection[str]) -> dict[str, np.ndarray]:
        """Read blobs, several at a time."""
        return dict(zip(digests, self._bucket.map(self.load, digests), strict=True))

    def load(self, digest: str) -> np.ndarray:
        """Read one blob, or raise `DamagedSource` if the bucket has no sound copy."""
        with suppress(DamagedSource):
            return decode_blob(digest, self._bucket.get(_path(digest)) or b"")
        for spare in self._bucket.list(f"spares/{digest}"):
            with suppress(DamagedSource):
                return decode_blob(digest, self._bucket.get(spare.path) or b"")
        self._damaged.add(digest)
        raise DamagedSource(f"source file {digest} is missing from the bucket, or damaged there")

    def lacking(self, digests: Collection[str]) -> set[str]:
        """Return those of these blobs that the bucket is not known to have."""
        are_there = self._bucket.map(self._has, digests)
        return {digest for digest, has in zip(digests, are_there, strict=True) if not has}

    def send(self, blobs: Outgoing, condemned: Container[str]) -> int:
        """See that each blob is at a path that is not `condemned`. Return the bytes sent.

        A small blob is sent without asking whether it is there.
        """

        def send_one(digest: str) -> int:
            (size, read), path = blobs[digest], _path(digest)
            if path in condemned:
                path = f"spares/{digest}/{uuid4().hex}"
            elif size > _SMALL_BYTES and self._has(digest):
                return 0
            self._bucket.put(path, content := encode_blob(read()))
            self._damaged.discard(digest)
            return len(content)

        return sum(self._bucket.map(send_one, blobs))

    def listed(self) -> Iterable[tuple[str, Listed]]:
        """Yield every object that holds a blob, with that blob's digest."""
        for listed in (*self._bucket.list("sources"), *self._bucket.list("spares")):
            digest = listed.path.split("/")[1].removesuffix(".safetensors")
            is_ours = listed.path == _path(digest) or listed.path.startswith("spares/")
            if is_ours and len(digest) == 64:
                yield digest, listed

    def _has(self, digest: str) -> bool:
        return digest not in self._damaged and self._bucket.head(_path(digest)) is not None

    def _record(self, digest: str) -> VersionRecord:
        return VersionRecord.from_blob(self.load(digest))


def _path(digest: str) -> str:
    return f"sources/{digest}.safetensors"
