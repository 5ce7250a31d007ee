"""Keeps a host's registry up with the bucket's log. All workers of a host share the work."""

import logging
import mmap
import threading
import time
from collections.abc import Callable
from pathlib import Path

from packwell.cache.disk import allocate
from packwell.errors import Error, Unavailable
from packwell.locks import fork_safe_lock
from packwell.store.registry.mirror import Mirror
from packwell.store.remote.log import Log

POLL_SECONDS = 1.0
_LOOK_SECONDS = 0.02  # between two looks of one worker for something unknown
_CHECK_SECONDS = 30  # between two checks that the log has not been lost
_TICK_SECONDS = 0.1
# The words that the workers share, as times by the wall clock, which outlasts a reboot.
_ASKED_AT, _CURRENT_AT, _CHECKED_AT = range(3)
_IS_DOWN = 3  # and whether the last attempt failed

_log = logging.getLogger("packwell")


class Follower:
    """Asks the bucket once a second, from whichever worker comes first, and on demand."""

    def __init__(self, log: Log, mirror: Mirror, shared_file: Path) -> None:
        self._log, self._mirror = log, mirror
        allocate(shared_file, 32)
        with shared_file.open("r+b") as file:
            self._times = memoryview(mmap.mmap(file.fileno(), 32)).cast("d")
        self._look_lock = fork_safe_lock()
        self._looked_at = -_LOOK_SECONDS  # by the monotonic clock
        self._failure = "it has not answered"

    @property
    def is_reachable(self) -> bool:
        return not self._times[_IS_DOWN]

    @property
    def seconds_behind(self) -> float:
        return max(0.0, time.time() - self._times[_CURRENT_AT])

    def check_reachable(self) -> None:
        """Raise at once if the bucket is down, so that nothing waits for it."""
        if not self.is_reachable:
            raise Unavailable(f"the bucket cannot be reached: {self._failure}")

    def catch_up(self, *, checks_log: bool = False) -> None:
        """Apply all that the log has now. With `checks_log`, see that it has lost nothing."""
        times, (start, id) = self._times, self._mirror.last_entry()
        times[_ASKED_AT] = began = time.time()
        try:
            end, values = self._log.newer_than(start)
            is_due = abs(began - times[_CHECKED_AT]) > _CHECK_SECONDS or not self.is_reachable
            if end > start or checks_log or is_due:
                self._log.check_has(start, id)
                times[_CHECKED_AT] = began
            if end > start:
                self._mirror.apply(start, end, values, self._log.id_of(end))
        except Error as error:
            if self.is_reachable or str(error) != self._failure:
                _log.error("cannot read the bucket's changes: %s", error)
            self._failure, times[_IS_DOWN] = str(error), True
            raise Unavailable(f"cannot read the bucket's changes: {error}") from error
        if not self.is_reachable:
            _log.warning("the bucket answers again")
        times[_CURRENT_AT], times[_IS_DOWN] = began, False

    def look(self, since: float) -> None:
        """Catch up, unless that has begun since a monotonic time. So waiting callers share one."""
        self.check_reachable()
        with self._look_lock:
            if self._looked_at < since:
                self.check_reachable()
                time.sleep(max(0, self._looked_at + _LOOK_SECONDS - time.monotonic()))
                began = time.monotonic()
                self.catch_up()
                self._looked_at = began

    def follow(self, closed: threading.Event) -> None:
        """Poll until `closed` is set."""
        while not closed.wait(_TICK_SECONDS):
            if abs(time.time() - self._times[_ASKED_AT]) >= POLL_SECONDS:
                run_logged(self.catch_up)


def run_logged(task: Callable[[], object]) -> None:
    """Do a background task. It is done again later, so only an unforeseen failure is logged."""
    try:
        task()
    except Error:
        pass
    except Exception:
        _log.exception("a task for the bucket failed")
