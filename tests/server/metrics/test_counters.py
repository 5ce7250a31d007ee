import os

import pytest

from packwell.server.metrics.recorder import MetricsRecorder, Phases
from packwell.server.metrics.shared_counters import SharedCounters


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_lose_no_count():
    table, children = SharedCounters(shared=True), []
    for _ in range(3):
        if (pid := os.fork()) == 0:
            try:
                for turn in range(2000):
                    with table:
                        table.row(f"key {turn % 10}")[0] += 1
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert [row[0] for row in table.read().values()] == [600] * 10


def test_a_forgotten_name_starts_from_zero_and_its_row_is_reused():
    metrics, phases = MetricsRecorder(), Phases(1, 2, 3, 4)
    for name in ("a", "b", "a"):
        metrics.success((name, 1), 5, phases, 10)
        series = metrics.report(lambda name=name: [(name, 1)]).served
        assert [(key, s.count, s.batch_rows, s.phases) for key, s in series.items()] == [
            ((name, 1), 1, 5, phases)
        ]
