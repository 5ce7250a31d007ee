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
    """Verifies and maps files, and remembers the intact ones so that a reload need not read them.

    `contents(file)` cuts the payload from a file's bytes. `is_intact(name, file)` checks those
    bytes against the name that they should have. A file that has changed is verified again.
    """

    contents: Callable[[np.ndarray], np.ndarray]
    is_intact: Callable[[str, np.ndarray], bool]
    _mapped: weakref.WeakValueDictionary[object, np.ndarray] = field(
        default_factory=weakref.WeakValueDictionary
    )
    _verified: set[object] = field(default_factory=set)

    def check(self, name: str, path: str) -> bool:
        """Return whether a file is intact, without reading it if it was verified before."""
        status = os.stat(path)  # noqa: PTH116  (A Path takes longer to make.)
        is_verified = (_identity(name, status), status.st_ctime_ns) in self._verified
        return is_verified or self.map(name, path) is not None

    def map(self, name: str, path: str) -> np.ndarray | None:
        """Return a file's contents, mapped read-only, or None if the file is damaged."""
        data = self._mapped.get(_identity(name, os.stat(path)))  # noqa: PTH116
        if data is not None:
            return data
        with opened(path) as descriptor:
            status = os.fstat(descriptor)
            now = time.time_ns()
            file = map_file(descriptor, status.st_size)
        version = _identity(name, status), status.st_ctime_ns
        if version not in self._verified:
            if not self.is_intact(name, file):
                return None
            if len(self._verified) >= _MOST_REMEMBERED:
                self._verified.clear()
            if now - status.st_ctime_ns > _SETTLED_NS:
                self._verified.add(version)
        return self._mapped.setdefault(_identity(name, status), self.contents(file))

    def map_written(self, name: str, descriptor: int) -> np.ndarray:
        """Map the contents of a file that this process has just written, without verifying it."""
        status = os.fstat(descriptor)
        data = self.contents(map_file(descriptor, status.st_size))
        self._mapped[_identity(name, status)] = data
        return data


def _identity(name: str, status: os.stat_result) -> object:
    return name, status.st_ino, status.st_size, status.st_mtime_ns
