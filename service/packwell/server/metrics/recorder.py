"""Records requests and inferences in the shared counters, for metrics and statistics."""

import mmap
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packwell.server.metrics.shared_counters import COLUMNS, SharedCounters

# From a small operator's run to a long wait, in steps of about two.
BUCKET_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)
_BUCKET_NS = [round(seconds * 1e9) for seconds in BUCKET_SECONDS]

# Every row starts with a histogram: a count for each bucket, one for the rest, and the sum in ns.
_SUM = len(BUCKET_SECONDS) + 1
# The row of a model or an operator goes on with these.
_FAILURES, _FAILURE_NS, _BATCH_ROWS, _LAST_MS, _PHASES = range(_SUM + 1, _SUM + 6)

Versioned = tuple[str, int]
"""A name and a version."""


class Phases(NamedTuple):
    """Where an inference spent its time, in ns, under the protocol's names."""

    queue: int
    compute_input: int
    compute_infer: int
    compute_output: int


class Series:
    """A snapshot of one row: a histogram, and for a model its further counts."""

    def __init__(self, row: np.ndarray | None = None) -> None:
        cells: list[int] = [0] * COLUMNS if row is None else row.tolist()
        self.buckets = cells[:_SUM]
        self.count = sum(self.buckets)
        self.ns = cells[_SUM]
        self.failures, self.failure_ns = cells[_FAILURES], cells[_FAILURE_NS]
        self.batch_rows, self.last_ms = cells[_BATCH_ROWS], cells[_LAST_MS]
        self.phases = Phases(*cells[_PHASES : _PHASES + len(Phases._fields)])


@dataclass(frozen=True)
class Report:
    requests: dict[tuple[str, ...], Series]  # by method, route and status
    served: defaultdict[Versioned, Series]
    totals: defaultdict[str, Series]  # "queue", "compute", "pack", "compile" and "planned"


class MetricsRecorder:
    """Records the counts of all workers. Make it before the fork."""

    def __init__(self, workers: int = 1) -> None:
        self._counters = SharedCounters(shared=workers > 1)
        self._work_ns: defaultdict[str, int] = defaultdict(int)
        # The inference requests that each worker holds. Only that worker writes its cells.
        self.running = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")
        self.waiting = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")

    def queue_length(self, worker: int, threads: int, admitted: int) -> None:
        self.running[worker] = min(admitted, threads)
        self.waiting[worker] = max(0, admitted - threads)

    def request(self, method: str, route: str, status: int, ns: int) -> None:
        with self._counters:
            _observe(self._counters.row(f"request {method} {route} {status}"), ns)

    def success(self, served: Versioned, batch_rows: int, phases: Phases, ns: int) -> None:
        with self._counters:
            _observe(self._counters.row("total queue"), phases.queue)
            _observe(self._counters.row("total compute"), phases.compute_infer)
            row = self._counters.row(_key(served))
            _observe(row, ns)
            row[_BATCH_ROWS] += batch_rows
            row[_LAST_MS] = time.time_ns() // 1_000_000
            for column, spent in enumerate(phases, _PHASES):
                row[column] += spent

    def failure(self, served: Versioned, ns: int) -> None:
        with self._counters:
            row = self._counters.row(_key(served))
            row[_FAILURES] += 1
            row[_FAILURE_NS] += ns

    def work(self, seconds: Mapping[str, float]) -> None:
        """Bring the totals up to date with this process's own, such as its time spent packing."""
        for name, total in seconds.items():
            if (ns := round(total * 1e9)) > self._work_ns[name]:
                with self._counters:
                    self._counters.row(f"total {name}")[_SUM] += max(0, ns - self._work_ns[name])
                    self._work_ns[name] = max(ns, self._work_ns[name])

    def forget(self, gone: Collection[Versioned]) -> None:
        with self._counters:
            for served in gone:
                self._counters.remove(_key(served))

    def report(self, registered: Callable[[], Collection[Versioned]]) -> Report:
        """Read all counts, and drop the rows of what is no longer `registered`."""
        with self._counters:
            rows = self._counters.read()
        report = Report({}, defaultdict(Series), defaultdict(Series))
        for key, row in rows.items():
            match key.split(" "):
                case ["request", *labels]:
                    report.requests[tuple(labels)] = Series(row)
                case ["served", name, version]:
                    report.served[name, int(version)] = Series(row)
                case ["total", name]:
                    report.totals[name] = Series(row)
        # Asked after the rows were read, so that a name registered meanwhile keeps its counts.
        gone = report.served.keys() - registered()
        self.forget(gone)
        for served in gone:
            del report.served[served]
        return report


def _key(served: Versioned) -> str:
    return f"served {served[0]} {served[1]}"


def _observe(row: memoryview, ns: int) -> None:
    row[bisect_left(_BUCKET_NS, ns)] += 1
    row[_SUM] += ns
