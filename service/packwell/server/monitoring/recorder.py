"""Records requests and inferences in the shared counters, for metrics and statistics."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from packwell.shared_table import SharedLock, SharedTable, shared_words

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
_COLUMNS = _PHASES + 4
_OTHER_ROWS = 1 << 12  # for routes and totals
_MOST_MODELS = 1 << 20  # Further ones have no statistics of their own.

Versioned = tuple[str, int]
"""A name and a version."""

OTHER: Versioned = (".other", 0)
"""Stands for all the models that have no series of their own. No name starts with a dot."""


class Phases(NamedTuple):
    """Where an inference spent its time, in ns, under the protocol's names."""

    queue: int
    compute_input: int
    compute_infer: int
    compute_output: int


class Series:
    """A snapshot of one row: a histogram, and for a model its further counts."""

    def __init__(self, row: list[int] | None = None) -> None:
        cells = row or [0] * _COLUMNS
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
    totals: defaultdict[str, Series]  # such as "queue", "compute", "pack" and "compile"

    def count(self, name: str) -> int:
        """A total of `MetricsRecorder.work` that is a count, and not a time."""
        return round(self.totals[name].ns / 1e9)


class MetricsRecorder:
    """Records the counts of all workers. Make it before the fork.

    The first `max_model_series` models to be called are in every report, and the rest only summed.
    """

    def __init__(self, workers: int = 1, max_model_series: int = 1000) -> None:
        self._lock, self._most_series = SharedLock(shared=workers > 1), max_model_series
        self._counters = SharedTable(_OTHER_ROWS, _COLUMNS)
        self._series = SharedTable(max_model_series + 1, _COLUMNS, 152)
        self._unreported = SharedTable(_MOST_MODELS, _COLUMNS, 152)
        self._known_rows: dict[str, memoryview] = {}
        self._work_ns: defaultdict[str, int] = defaultdict(int)
        # The inference requests that each worker holds. Only that worker writes its cells.
        self.running, self.waiting = shared_words(workers), shared_words(workers)
        self.held_bytes = shared_words(workers)

    def queue_length(self, worker: int, running: int, waiting: int) -> None:
        self.running[worker], self.waiting[worker] = running, waiting

    def request(self, method: str, route: str, status: int, ns: int) -> None:
        with self._lock:
            _observe(self._row(f"request {method} {route} {status}"), ns)

    def load_wait(self, ns: int) -> None:
        with self._lock:
            _observe(self._row("total model_load_wait"), ns)

    def success(self, served: Versioned, batch_rows: int, phases: Phases, ns: int) -> None:
        with self._lock:
            _observe(self._row("total queue"), phases.queue)
            _observe(self._row("total compute"), phases.compute_infer)
            for row in self._rows_of(served):
                _observe(row, ns)
                row[_BATCH_ROWS] += batch_rows
                row[_LAST_MS] = time.time_ns() // 1_000_000
                for column, spent in enumerate(phases, _PHASES):
                    row[column] += spent

    def failure(self, served: Versioned, ns: int) -> None:
        with self._lock:
            for row in self._rows_of(served):
                row[_FAILURES] += 1
                row[_FAILURE_NS] += ns

    def work(self, seconds: Mapping[str, float]) -> None:
        """Bring the totals up to date with this process's own, such as its time spent packing."""
        for name, total in seconds.items():
            if (ns := round(total * 1e9)) > self._work_ns[name]:
                with self._lock:
                    self._row(f"total {name}")[_SUM] += max(0, ns - self._work_ns[name])
                    self._work_ns[name] = max(ns, self._work_ns[name])

    def forget(self, gone: Collection[Versioned]) -> None:
        with self._lock:
            for table in (self._series, self._unreported):
                for served in gone:
                    table.remove(table.find(_key(served)))

    def series(self, served: Versioned) -> Series:
        """One model's counts, whether or not reports have them."""
        with self._lock:
            for table in (self._series, self._unreported):
                if row := table.find(_key(served)):
                    return Series(table[row].tolist())
        return Series()

    def every_series(self) -> dict[Versioned, Series]:
        """As `series`, for each model that has been called."""
        with self._lock:
            rows = chain(self._series.snapshot(), self._unreported.snapshot())
        return _by_model(rows)

    def report(
        self, registered: Callable[[Collection[Versioned]], Collection[Versioned]]
    ) -> Report:
        """Read the counts, and drop the models that are not among those still `registered`."""
        with self._lock:
            rows, models = self._counters.snapshot(), self._series.snapshot()
        report = Report({}, defaultdict(Series), defaultdict(Series))
        report.served.update(_by_model(models))
        # Asked after the rows were read, so that a name registered meanwhile keeps its counts.
        self.forget(gone := report.served.keys() - registered(report.served))
        for served in gone:
            del report.served[served]
        for key, row in rows:
            match key.split(" "):
                case ["request", *labels]:
                    report.requests[tuple(labels)] = Series(row)
                case ["total", name]:
                    report.totals[name] = Series(row)
                case _:
                    report.served[OTHER] = Series(row)
        return report

    def _row(self, key: str) -> memoryview:
        if (row := self._known_rows.get(key)) is None:  # No row of this table is ever removed.
            row = self._known_rows[key] = self._counters[self._counters.add(key)]
        return row

    def _rows_of(self, served: Versioned) -> Sequence[memoryview]:
        key, series, unreported = _key(served), self._series, self._unreported
        if row := series.find(key):
            return [series[row]]
        if len(series) < self._most_series and not unreported.find(key):
            return [series[series.add(key)]]
        return [unreported[unreported.add(key)], self._row(_key(OTHER))]


def _key(served: Versioned) -> str:
    return f"{served[0]} {served[1]}"


def _by_model(rows: Iterable[tuple[str, list[int]]]) -> dict[Versioned, Series]:
    split = ((key.partition(" "), row) for key, row in rows)
    return {(name, int(version)): Series(row) for (name, _, version), row in split}


def _observe(row: memoryview, ns: int) -> None:
    row[bisect_left(_BUCKET_NS, ns)] += 1
    row[_SUM] += ns
