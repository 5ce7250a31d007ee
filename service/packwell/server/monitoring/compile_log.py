"""Logs when a worker starts to compile, which takes seconds, and when it has finished."""

import logging
import time

from packwell.server.logs import event

_QUIET_SECONDS = 0.4  # Kernels come in bursts, and a burst gets one pair of lines.


class CompileLog:
    """Listens to the code cache, which calls it at the start and at the end of each compilation."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._ended: float | None = None

    def __call__(self, compiling: bool) -> None:
        self._ended = None if compiling else time.monotonic()
        if compiling and self._started is None:
            self._started = time.monotonic()
            event(logging.INFO, "compiling", reason="the code cache lacks kernels for this CPU")

    def tick(self) -> None:
        """Log the end of a burst once no kernel has followed it. Call this every so often."""
        started, ended = self._started, self._ended
        if started and ended and time.monotonic() - ended > _QUIET_SECONDS:
            self._started = None
            event(logging.INFO, "compiled", seconds=round(ended - started, 1))
