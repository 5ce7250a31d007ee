"""The `packwell` command, but each run waits while a test holds a lock on the file $GATE.

That keeps a server busy for exactly as long as a test needs, on any machine.
"""

import fcntl
import os
import sys
from contextlib import contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-P", __file__]


@contextmanager
def closed(gate):
    with Path(gate).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":
    from packwell.cli import main
    from packwell.server.inference import quick_runs
    from packwell.server.inference.execution import Executor
    from packwell.server.queues.fair_queue import FairQueue

    compute = Executor.run

    def compute_when_open(*arguments):
        with closed(os.environ["GATE"]):
            return compute(*arguments)

    Executor.run = compute_when_open
    quick_runs.QUICK_NS = 0  # A run that may wait at the gate is not quick.
    if "GATE_HOLDS_ALL" in os.environ:  # Short jobs wait too, so that they pile up.
        FairQueue._may_overtake = lambda *_: False
    main()
