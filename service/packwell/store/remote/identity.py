"""Records which bucket a store is the local cache of, and refuses a store that is another's."""

import json
from pathlib import Path
from typing import NamedTuple

from packwell.cache.disk import sync
from packwell.errors import InvalidState
from packwell.store.registry.database import IDENTITY_FILE

FOLDER = Path(IDENTITY_FILE).parent


class Identity(NamedTuple):
    """A bucket's URL and id."""

    url: str
    bucket_id: str


def read_identity(store: Path) -> Identity | None:
    """Return a store's identity, or None if it has no bucket."""
    try:
        return Identity(**json.loads((store / IDENTITY_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (TypeError, ValueError):
        raise InvalidState(
            f"{store / IDENTITY_FILE} is damaged: start with an empty --store"
        ) from None


def write_identity(store: Path, url: str, bucket_id: str) -> Identity:
    identity, partial = (
        Identity(url, bucket_id),
        (store / IDENTITY_FILE).with_suffix(".partial"),
    )
    partial.write_text(json.dumps(identity._asdict()))
    sync(partial)
    partial.replace(store / IDENTITY_FILE)
    sync(partial.parent)
    return identity


def check_has_no_bucket(store: Path) -> None:
    """Refuse to open a host's cache by itself, since its changes would reach no other host."""
    if identity := read_identity(store):
        raise InvalidState(
            f"{store} is a local cache of {identity.url}: give that as --remote, or make a store "
            "of it with `packwell restore`"
        )
