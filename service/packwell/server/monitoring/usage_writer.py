"""Writes a worker's usage to the store every few seconds, and deletes what is too old."""

import logging
import math
import threading
import time

from packwell.errors import Error
from packwell.server.logs import event
from packwell.store import UsageLog

_FLUSH_SECONDS = 2  # as much as `kill -9` can lose
_RETENTION_SECONDS = 3600


class UsageWriter:
    """Runs on a thread of its own, so that no load or scan delays it. `days` None keeps all."""

    def __init__(self, usage: UsageLog, days: int | None) -> None:
        self._usage, self._days = usage, days
        self._closed = threading.Event()
        self._forgotten_at = -math.inf
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="packwell-usage", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Write what is left, and end the thread."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while True:
            is_last = self._closed.is_set()
            self._write(is_last)
            if is_last:
                return
            self._closed.wait(_FLUSH_SECONDS)

    def _write(self, is_last: bool) -> None:
        """Flush, and log a failure once. What could not be written stays in memory."""
        try:
            self._usage.flush(may_defer=not is_last)
            if self._days and time.monotonic() - self._forgotten_at > _RETENTION_SECONDS:
                self._usage.forget_older_than(self._days)
                self._forgotten_at = time.monotonic()
        except Exception as error:
            if is_last or not self._is_failing:
                is_unforeseen = not isinstance(error, Error)
                event(logging.ERROR, "cannot write usage", exc_info=is_unforeseen, error=str(error))
            self._is_failing = True
        else:
            self._is_failing = False
