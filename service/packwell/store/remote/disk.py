"""Keeps the store of a host within its size, by giving up the versions that it used least."""

import logging
import math
import mmap
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from packwell.cache.disk import allocate
from packwell.store.directory import StoreDirectory

_SHARE_OF_DISK = 0.8  # of the room that there is for the store, if no limit is given
_LOW_WATER = 0.9  # of the limit, so that a scan of all files is followed by many fetches
_GROWTH, _VERSION_BYTES = 3, 1 << 16  # of the store, for each byte of sources and each version
_MEASURED_AFTER_SECONDS = 60


class DiskLimit:
    """Keeps an estimate of a store's size, and measures seldom until that passes the limit.

    `sweep` removes the files that no version uses. Every method needs the write lock.
    """

    def __init__(
        self, directory: StoreDirectory, limit: int | None, shared: Path, sweep: Callable[[], None]
    ) -> None:
        self._path, self._mirror = directory.path, directory.registry.mirror
        self._limit, self._sweep = limit, sweep
        self._due_at, self._is_over = math.inf, False
        allocate(shared, 8)
        with shared.open("r+b") as file:
            self._estimate = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    @property
    def estimate(self) -> int:
        return self._estimate[0]

    @property
    def is_due(self) -> bool:
        """Whether to measure, since sources that were here already may have been packed anew."""
        return time.monotonic() > self._due_at

    def note_written(self, nbytes: int) -> None:
        """Take note of new sources, which are packed too."""
        self._estimate[0] += _GROWTH * nbytes + _VERSION_BYTES
        self._due_at = min(self._due_at, time.monotonic() + _MEASURED_AFTER_SECONDS)
        if self.estimate > self._allowed():
            self.enforce()

    def enforce(self) -> None:
        """Measure the store, and evict if need be. The version that was used last stays."""
        self._due_at = math.inf
        self._measure()
        target = _LOW_WATER * self._allowed()
        if self.estimate > target:
            self._sweep()
            self._measure()
        while self.estimate > target and (evictable := self._mirror.fetched()[:-1]):
            count = math.ceil(len(evictable) * (1 - target / self.estimate))
            self._mirror.evict([serial for *_, serial in evictable[:count]])
            self._sweep()
            self._measure()
        was_over, self._is_over = self._is_over, self.estimate > self._allowed()
        if self._is_over and not was_over:
            logging.getLogger("packwell").warning(
                "the store takes %d bytes for its registry and one version, past --max-store-bytes",
                self.estimate,
            )

    def _allowed(self) -> float:
        return self._limit or _SHARE_OF_DISK * (self.estimate + shutil.disk_usage(self._path).free)

    def _measure(self) -> None:
        total = 0
        for folder, _, names in os.walk(self._path):
            for name in names:
                with suppress(FileNotFoundError):
                    total += 512 * os.lstat(f"{folder}/{name}").st_blocks
        self._estimate[0] = total
