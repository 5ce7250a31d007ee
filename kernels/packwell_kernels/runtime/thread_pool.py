"""The thread pool, on which operators and models run their programs outside the GIL."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from packwell_kernels.codegen.numba_support import compiled
from packwell_kernels.datatypes import Array
from packwell_kernels.runtime import scheduler
from packwell_kernels.runtime.program import Program, address_of, aligned_empty


class ThreadPool:
    """Worker threads that all runs share. `threads` includes the thread that calls `run`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._state = aligned_empty([scheduler.STATE_BYTES], np.dtype(np.uint8))
        self._state[:] = 0
        self.address = address_of(self._state)
        scheduler.resize(self.address, threads)
        self._stop_workers = weakref.finalize(self, _stop_workers, self._state)
        self._stop_workers.atexit = False
        if threads > 1:
            # Here, since a daemon must not be inside LLVM when Python exits.
            compiled(scheduler.worker_loop)
        for thread in range(1, threads):
            name = f"packwell-worker-{thread}"
            threading.Thread(None, _work, name, (self._state, thread), daemon=True).start()

    def run(
        self, program: Program, bases: Sequence[int], stop_flag: int = scheduler.NO_STOP_FLAG
    ) -> None:
        """Run `program` on the buffers at these addresses, which nothing checks.

        Once the word at `stop_flag` is set it returns early, and the buffers hold no result.
        """
        slots = np.array(bases, np.int64)
        table, steps = address_of(program.table), len(program.table)
        outcome = scheduler.run(
            self.address, table, steps, address_of(slots), program.scratch_bytes, stop_flag
        )
        if outcome == scheduler.NO_MEMORY:
            raise MemoryError(f"no memory for {program.scratch_bytes} bytes of scratch a thread")

    def close(self) -> None:
        """End the workers. Later runs stay on their callers."""
        self._stop_workers()


def _work(state: Array, thread: int) -> None:
    # The array, not its address, so that the state outlives its workers.
    scheduler.worker_loop(address_of(state), thread)


def _stop_workers(state: Array) -> None:
    scheduler.resize(address_of(state), 1)


def cpu_quota(root: Path = Path("/")) -> int:
    """Count the cores that this process may use, by its affinity and its cgroups' quotas."""
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *_cgroup_quotas(root)])))


def _cgroup_quotas(root: Path) -> Iterator[float]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controllers / ancestor
                with suppress(OSError, ValueError):  # absent, or "max"
                    quota, period = " ".join((folder / name).read_text() for name in files).split()
                    if int(quota) > 0:
                        yield int(quota) / int(period)
