"""Maps checksummed files, once in a process, for the cache's entries and the store's tables."""

import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from packwell.cache.disk import opened
from packwell.cache.mapping import map_file

_MOST_REMEMBERED = 4096
# A file's times move in ticks, so a write just after a check might not show in them.
_SETTLED_NS = 50_000_000


@dataclass
class VerifiedFiles:
    """Remembers which files have passed, so that a model that comes back is not read again.

    Both functions take a whole file. One that has changed since it passed is checked anew.
    """

    contents: Callable[[np.ndarray], np.ndarray]
    is_sound: Callable[[str, np.ndarray], bool]  # which also takes the name that it should have
    _mapped: weakref.WeakValueDictionary[object, np.ndarray] = field(
        default_factory=weakref.WeakValueDictionary
    )
    _passed: set[object] = field(default_factory=set)

    def check(self, name: str, path: str) -> bool:
        status = os.stat(path)  # noqa: PTH116  (A Path takes longer to make.)
        has_passed = (_identity(name, status), status.st_ctime_ns) in self._passed
        return has_passed or self.map(name, path) is not None

    def map(self, name: str, path: str) -> np.ndarray | None:
        """Return a file's contents, or None unless it is sound."""
        if (data := self._mapped.get(_identity(name, os.stat(path)))) is not None:  # noqa: PTH116
            return data
        with opened(path) as descriptor:
            status, now = os.fstat(descriptor), time.time_ns()
            file = map_file(descriptor, status.st_size)
        if (version := (_identity(name, status), status.st_ctime_ns)) not in self._passed:
            if not self.is_sound(name, file):
                return None
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            if now - status.st_ctime_ns > _SETTLED_NS:
                self._passed.add(version)
        return self._mapped.setdefault(_identity(name, status), self.contents(file))

    def map_written(self, name: str, descriptor: int) -> np.ndarray:
        """Return the contents of a file that this process has just written."""
        status = os.fstat(descriptor)
        data = self.contents(map_file(descriptor, status.st_size))
        self._mapped[_identity(name, status)] = data
        return data


def _identity(name: str, status: os.stat_result) -> object:
    return name, status.st_ino, status.st_size, status.st_mtime_ns
