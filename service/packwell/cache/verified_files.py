"""Maps checksummed files, once in a process, for the cache's entries and the store's tables."""

import os
import time
import weakref
from collections.abc import Callable

import numpy as np

from packwell.cache.mapping import map_file

_MOST_REMEMBERED = 4096
# A file's times move in ticks, so a write just after a check might not show in them.
_SETTLED_NS = 50_000_000


class VerifiedFiles:
    """Remembers which files have passed, so that a model that comes back is not read again."""

    def __init__(self) -> None:
        self._mapped: weakref.WeakValueDictionary[object, np.ndarray]
        self._mapped = weakref.WeakValueDictionary()
        self._passed: set[object] = set()

    def check(self, name: object, descriptor: int, is_sound: Callable[[np.ndarray], bool]) -> bool:
        status = os.fstat(descriptor)
        has_passed = (_identity(name, status), status.st_ctime_ns) in self._passed
        return has_passed or self.map(name, descriptor, is_sound) is not None

    def map(
        self, name: object, descriptor: int, is_sound: Callable[[np.ndarray], bool]
    ) -> np.ndarray | None:
        """Return the whole file, or None unless it `is_sound`. One that has changed is checked."""
        status = os.fstat(descriptor)
        identity = _identity(name, status)
        if (data := self._mapped.get(identity)) is not None:
            return data
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        data = map_file(descriptor, status.st_size)
        if (identity, status.st_ctime_ns) not in self._passed:
            if not is_sound(data):
                return None
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            if is_settled:
                self._passed.add((identity, status.st_ctime_ns))
        return self._mapped.setdefault(identity, data)


def _identity(name: object, status: os.stat_result) -> object:
    return name, status.st_ino, status.st_size, status.st_mtime_ns
