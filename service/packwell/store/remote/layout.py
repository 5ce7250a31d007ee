"""Names the format of a bucket's layout, which docs/remote.md describes, and sets a bucket up."""

import json
import logging
from contextlib import suppress
from uuid import uuid4

from packwell.errors import InvalidState, NotFound, Unavailable
from packwell.store.remote.bucket import Bucket

FORMAT = 1
_FILE = "packwell.json"
_PROBE = "probe"
_TRIES = 5


def read_id(bucket: Bucket) -> str:
    """Return the id that a bucket got when it was set up. Refuse one of a newer format."""
    if (content := bucket.get(_FILE)) is None:
        raise NotFound(f"{bucket.url} holds no store of packwell's, or there is no such bucket")
    try:
        fields = json.loads(content)
        format, id = int(fields["format"]), str(fields["id"])
    except (KeyError, TypeError, ValueError):
        raise InvalidState(f"{bucket.url}/{_FILE} is damaged, or is another program's") from None
    if format > FORMAT:
        raise InvalidState(
            f"{bucket.url} has format {format}, from a newer release of packwell; "
            f"this release reads formats up to {FORMAT}"
        )
    return id


def set_up(bucket: Bucket) -> str:
    """Return a bucket's id, which a new one gets now. Refuse a bucket that cannot order writes."""
    with suppress(NotFound):
        id = read_id(bucket)
        check_conditional_writes(bucket)
        return id
    check_conditional_writes(bucket)
    if any(bucket.list(folder) for folder in ("log", "sources", "spares")):
        with suppress(NotFound):  # Another host may just have begun.
            return read_id(bucket)
        raise InvalidState(f"{bucket.url} has a log or sources and no {_FILE}: put that back")
    if _create(bucket, _FILE, json.dumps({"format": FORMAT, "id": uuid4().hex}).encode()):
        logging.getLogger("packwell").warning("%s was empty: it is now a new store", bucket.url)
    return read_id(bucket)


def check_conditional_writes(bucket: Bucket) -> None:
    """Raise if the bucket lets a write that is only to create replace an object."""
    if _create(bucket, _PROBE, b"") and _create(bucket, _PROBE, b""):
        raise InvalidState(
            f"{bucket.url} does not honour conditional writes (If-None-Match), without which hosts "
            "would overwrite each other's changes: use another server, or a newer release of it"
        )


def _create(bucket: Bucket, path: str, content: bytes) -> bool:
    for _ in range(_TRIES - 1):
        with suppress(Unavailable):
            return bucket.create(path, content)
    return bucket.create(path, content)
