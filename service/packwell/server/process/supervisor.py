"""Forks a server's worker processes, and replaces those that die.

uvicorn's own supervisor spawns its workers, which then share neither imports nor counters.
"""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from packwell.server.logs import event

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
START_FAILED = 3
# A worker that dies sooner than this is replaced only after as long again, to spare the machine.
_SHORT_LIFE_SECONDS = 1.0


def supervise(count: int, work: Callable[[int], int], on_stop: Callable[[], None]) -> int:
    """Keep `work(index)` running in `count` processes until a stop signal. Return an exit status.

    `on_stop` is called before the workers are told to stop. Since this forks, the caller must hold
    no thread, lock or database connection.
    """
    watched = STOP_SIGNALS | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    parent_pipe = os.pipe()
    workers: dict[int, tuple[int, float]] = {}

    def start(index: int) -> None:
        if (pid := os.fork()) == 0:
            _run_child(partial(work, index), parent_pipe, watched)
        workers[pid] = index, time.monotonic()

    for index in range(count):
        start(index)
    status = None
    while status is None:
        if signal.sigwait(watched) in STOP_SIGNALS:
            status = 0
        for pid in list(workers):
            ended, wait_status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            index, started = workers.pop(pid)
            if (code := os.waitstatus_to_exitcode(wait_status)) == START_FAILED:
                status = code
            elif status is None:
                event(logging.ERROR, "worker died", worker=pid, status=code)
                if time.monotonic() - started < _SHORT_LIFE_SECONDS:
                    time.sleep(_SHORT_LIFE_SECONDS)
                start(index)
    on_stop()
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    for pid in workers:
        os.waitpid(pid, 0)
    return status


def _run_child(
    work: Callable[[], int], parent_pipe: tuple[int, int], blocked: set[signal.Signals]
) -> None:
    """Run `work` in a forked process, and exit with its status. It never returns."""
    status = 1
    try:
        os.close(parent_pipe[1])
        threading.Thread(target=_stop_with_parent, args=parent_pipe[:1], daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        status = work()
    except Exception:
        event(logging.ERROR, "worker failed", exc_info=True)
    finally:
        os._exit(status)


def _stop_with_parent(parent_pipe: int) -> None:
    """Stop this process when its parent dies, since an orphan would keep the port in use."""
    with contextlib.suppress(OSError):
        os.read(parent_pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
