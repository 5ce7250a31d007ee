"""Says where a store's changes are ordered and its sources come from: its own disk, or a bucket."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from packwell.errors import NotFound, Overloaded
from packwell.store.blobs import BlobOrigin
from packwell.store.loading.version_record import VersionRecord
from packwell.store.principals import Principal
from packwell.store.records import Registration
from packwell.store.registry.registry import Registry
from packwell.store.registry.rows import KeyRow
from packwell.store.registry.writes import NameUpdate

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_CONFLICTS = 50
_LONGEST_PAUSE_SECONDS = 0.2


class Conflict(Exception):
    """Another host has changed what a change was worked out from. Nothing has been written."""


class Upstream(BlobOrigin):
    """This base class is for a store that is its own truth. `remote.Replica` is for a bucket's."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def look(self, since: float | None = None) -> bool:
        """Read what other hosts had changed by a monotonic time. Return False if there are none."""
        return False

    def looking_first(self, find: Callable[[], Result]) -> Result:
        """Call `find`. If that finds nothing, another host may just have added it, so `look`."""
        try:
            return find()
        except NotFound:
            if not self.look():
                raise
        return find()

    def catch_up(self) -> None:
        """Read all that other hosts have changed, before a change. Raise if none can be made."""

    @contextmanager
    def ordering(self, subject: str, by: Principal) -> Iterator[None]:
        """Work out one change to a subject within this block, under the write lock."""
        yield

    def change_name(self, update: NameUpdate) -> list[Registration]:
        """Make an update durable, and return what it adds, with the new serials."""
        return self._registry.change_name(update)

    def revise_name(self, update: NameUpdate) -> list[Registration]:
        """Do so for a change that only records how this host loads one version."""
        return self.change_name(update)

    def change_keys(self, put: Collection[KeyRow], deleted: Collection[str]) -> None:
        """Make a change to the keys durable."""
        self._registry.change_keys(put, deleted)

    def record_of(self, stub: Registration) -> VersionRecord:
        """Fetch what a stub stands for."""
        raise NotImplementedError

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Make calls that may each fetch a record, several at a time if that is quicker."""
        return map(call, items)

    def note_written(self, nbytes: int) -> None:
        """Take note that the store has grown by about so much, under the write lock."""

    def close(self) -> None:
        pass


def retried(change: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have a function that makes one change start again whenever another host got in first."""

    @wraps(change)
    def until_made(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for conflicts in range(_MOST_CONFLICTS):
            try:
                return change(*arguments, **keywords)
            except Conflict:
                time.sleep(random.uniform(0, min(_LONGEST_PAUSE_SECONDS, 0.01 * conflicts)))
        raise Overloaded("other hosts keep changing the same name; try again")

    return until_made
