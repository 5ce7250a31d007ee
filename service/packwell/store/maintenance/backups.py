"""Copies a store to a bucket, and makes a new store of one."""

import tempfile
from pathlib import Path

from packwell.cache.disk import sync
from packwell.errors import InvalidState
from packwell.progress import Progress
from packwell.store.registry.database import FILE
from packwell.store.remote.backup import BackedUp, send_backup
from packwell.store.remote.restore import restore_into
from packwell.store.store import Store


def back_up(store: Store, url: str, *, progress: Progress | None = None) -> BackedUp:
    """Copy a store, which may be in use, to a bucket. Only what that lacks is sent."""
    return send_backup(store.registrar, store.usage, url, progress)


def restore(url: str, path: Path, *, progress: Progress | None = None) -> int:
    """Make a new store of what a bucket holds, and return its number of versions.

    It is built in a hidden folder, so that a failure leaves no store with only a part.
    """
    path.mkdir(parents=True, exist_ok=True)
    if found := {each.name for each in path.iterdir()} - {"lost+found"}:
        raise InvalidState(
            f"{path} is not empty: it has {min(found)}, and a restore replaces nothing"
        )
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=path) as staging:
        with Store(staging) as store:
            count = restore_into(store.registrar, store.usage, url, progress)
        for each in sorted(Path(staging).iterdir(), key=lambda each: each.name == FILE):
            each.rename(path / each.name)
    sync(path)
    return count
