"""Records requests and inferences in counters that all workers share."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from packwell.server.context import RunSize
from packwell.shared_table import SharedLock, SharedTable, shared_words

# From a small operator's run to a long wait, in steps of about two.
BUCKET_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
)
_BUCKET_NS = [round(seconds * 1e9) for seconds in BUCKET_SECONDS]
BUCKET_COUNTS = tuple(1 << power for power in range(len(BUCKET_SECONDS)))

# Every row starts with a histogram: a count for each bucket, one for the rest, and the sum in ns.
_SUM = len(BUCKET_SECONDS) + 1
# The row of a model or an operator goes on with these.
_FAILURES, _FAILURE_NS, _BATCH_ROWS, _EXECUTIONS, _LAST_MS, _PHASES = range(_SUM + 1, _SUM + 7)
_COLUMNS = _PHASES + 4
_KEY_BYTES = 152  # room for the longest name and version
_OTHER_ROWS = 1 << 12  # for routes and totals
_MOST_MODELS = 1 << 20  # Further ones have no statistics of their own.

ModelVersion = tuple[str, int]
"""The name and the version of a model or an operator."""

OTHER: ModelVersion = (".other", 0)
"""Stands for all the models that have no series of their own. No name starts with a dot."""


class Phases(NamedTuple):
    """The nanoseconds that an inference spent in each phase, under the protocol's names."""

    queue: int
    compute_input: int
    compute_infer: int
    compute_output: int


class Series:
    """A snapshot of one row of counters: a histogram of times, and a model's further counts."""

    def __init__(self, row: list[int] | None = None) -> None:
        cells = row or [0] * _COLUMNS
        self.buckets = cells[:_SUM]
        self.count = sum(self.buckets)
        self.ns = cells[_SUM]
        self.failures = cells[_FAILURES]
        self.failure_ns = cells[_FAILURE_NS]
        self.batch_rows = cells[_BATCH_ROWS]
        self.executions = cells[_EXECUTIONS]
        self.last_ms = cells[_LAST_MS]
        self.phases = Phases(*cells[_PHASES : _PHASES + len(Phases._fields)])


@dataclass(frozen=True)
class Report:
    """A snapshot of all the counters that become metrics."""

    requests: dict[tuple[str, ...], Series]  # by method, route and status
    models: defaultdict[ModelVersion, Series]
    totals: defaultdict[str, Series]  # such as "queue", "compute", "pack" and "compile"

    @property
    def runs_saved(self) -> int:
        """How many more runs there would have been, with each request and model alone."""
        return self.totals["runs_saved"].ns

    def count(self, name: str) -> int:
        """Return a total that `MetricsRecorder.record_totals` was given as a count, not a time."""
        return round(self.totals[name].ns / 1e9)


class MetricsRecorder:
    """Records the counts of all workers in shared memory. Make it before they are forked.

    The first `max_model_series` models to be called have a series in every report. The rest are
    summed there under `OTHER`, and keep their own counts only for statistics.
    """

    def __init__(self, workers: int = 1, max_model_series: int = 1000) -> None:
        self._lock = SharedLock(shared=workers > 1)
        self._most_series = max_model_series
        self._counters = SharedTable(_OTHER_ROWS, _COLUMNS)
        self._series = SharedTable(max_model_series + 1, _COLUMNS, _KEY_BYTES)
        self._unreported = SharedTable(_MOST_MODELS, _COLUMNS, _KEY_BYTES)
        self._known_rows: dict[str, memoryview] = {}
        self._recorded_totals: defaultdict[str, int] = defaultdict(int)
        # The inference requests that each worker holds. Only that worker writes its cells.
        self.running = shared_words(workers)
        self.waiting = shared_words(workers)
        self.held_bytes = shared_words(workers)

    def record_queue_length(self, worker: int, running: int, waiting: int) -> None:
        self.running[worker] = running
        self.waiting[worker] = waiting

    def record_request(self, method: str, route: str, status: int, ns: int) -> None:
        """Count an HTTP request or a gRPC call, which took `ns` until its answer began."""
        with self._lock:
            _observe(self._row(f"request {method} {route} {status}"), ns)

    def record_load_wait(self, ns: int) -> None:
        """Count the time for which a run waited for memory and for its model to load."""
        with self._lock:
            _observe(self._row("total model_load_wait"), ns)

    def record_run(self, size: RunSize, saved: int) -> None:
        """Count a run that requests could share, and the further runs that it has `saved`."""
        with self._lock:
            self._row("total runs_saved")[_SUM] += saved
            for name, count in zip(RunSize._fields, size, strict=True):
                if count:
                    _observe(self._row(f"total run_{name}"), count, BUCKET_COUNTS)

    def record_success(
        self, model: ModelVersion, batch_rows: int, phases: Phases, ns: int, executions: int = 1
    ) -> None:
        """Count an inference that took `ns` from its arrival until its answer was encoded."""
        with self._lock:
            _observe(self._row("total queue"), phases.queue)
            _observe(self._row("total compute"), phases.compute_infer)
            for row in self._rows_of(model):
                _observe(row, ns)
                row[_BATCH_ROWS] += batch_rows
                row[_EXECUTIONS] += executions
                row[_LAST_MS] = time.time_ns() // 1_000_000
                for column, spent in enumerate(phases, _PHASES):
                    row[column] += spent

    def record_failure(self, model: ModelVersion, ns: int) -> None:
        with self._lock:
            for row in self._rows_of(model):
                row[_FAILURES] += 1
                row[_FAILURE_NS] += ns

    def record_totals(self, totals: Mapping[str, float]) -> None:
        """Add to the shared totals what this process's own have gained since the last call.

        Each total is in seconds, such as the time spent packing, or is a count.
        """
        for name, total in totals.items():
            if (ns := round(total * 1e9)) > self._recorded_totals[name]:
                with self._lock:
                    self._row(f"total {name}")[_SUM] += max(0, ns - self._recorded_totals[name])
                    self._recorded_totals[name] = max(ns, self._recorded_totals[name])

    def forget(self, deleted: Collection[ModelVersion]) -> None:
        """Drop the counts of these versions, so that their rows can be used again."""
        with self._lock:
            for table in (self._series, self._unreported):
                for model in deleted:
                    table.remove(table.find(_key(model)))

    def series(self, model: ModelVersion) -> Series:
        """Return one version's counts, whether or not it has a series in reports."""
        with self._lock:
            for table in (self._series, self._unreported):
                if row := table.find(_key(model)):
                    return Series(table[row].tolist())
        return Series()

    def all_series(self) -> dict[ModelVersion, Series]:
        """Return the counts of every version that has been called."""
        with self._lock:
            rows = chain(self._series.snapshot(), self._unreported.snapshot())
        return _by_model(rows)

    def report(
        self, registered: Callable[[Collection[ModelVersion]], Collection[ModelVersion]]
    ) -> Report:
        """Read all the counts, and forget the models that have been deleted.

        `registered` returns those of the given versions that still exist.
        """
        with self._lock:
            rows = self._counters.snapshot()
            model_rows = self._series.snapshot()
        report = Report({}, defaultdict(Series), defaultdict(Series))
        report.models.update(_by_model(model_rows))
        # Asked after the rows were read, so that a name registered meanwhile keeps its counts.
        deleted = report.models.keys() - registered(report.models)
        self.forget(deleted)
        for model in deleted:
            del report.models[model]
        for key, row in rows:
            match key.split(" "):
                case ["request", *labels]:
                    report.requests[tuple(labels)] = Series(row)
                case ["total", name]:
                    report.totals[name] = Series(row)
                case _:
                    report.models[OTHER] = Series(row)
        return report

    def _row(self, key: str) -> memoryview:
        """Return the row of a route or of a total, adding it if need be. Hold the lock."""
        if (row := self._known_rows.get(key)) is None:  # No row of this table is ever removed.
            row = self._known_rows[key] = self._counters[self._counters.add(key)]
        return row

    def _rows_of(self, model: ModelVersion) -> Sequence[memoryview]:
        """Return a model's row, and that of `OTHER` too if it has no series. Hold the lock."""
        key = _key(model)
        series = self._series
        unreported = self._unreported
        if row := series.find(key):
            return [series[row]]
        if len(series) < self._most_series and not unreported.find(key):
            return [series[series.add(key)]]
        return [unreported[unreported.add(key)], self._row(_key(OTHER))]


def _key(model: ModelVersion) -> str:
    return f"{model[0]} {model[1]}"


def _by_model(rows: Iterable[tuple[str, list[int]]]) -> dict[ModelVersion, Series]:
    series = {}
    for key, row in rows:
        name, _, version = key.partition(" ")
        series[name, int(version)] = Series(row)
    return series


def _observe(row: memoryview, value: int, bounds: Sequence[int] = _BUCKET_NS) -> None:
    """Add one time, or one count, to the histogram at the start of a row."""
    row[bisect_left(bounds, value)] += 1
    row[_SUM] += value
