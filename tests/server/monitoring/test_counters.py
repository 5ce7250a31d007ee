from packwell.server.monitoring.recorder import MetricsRecorder, Phases


def test_a_forgotten_name_starts_from_zero_and_its_row_is_reused():
    metrics, phases = MetricsRecorder(), Phases(1, 2, 3, 4)
    for name in ("a", "b", "a"):
        metrics.record_success((name, 1), 5, phases, 10)
        series = metrics.report(lambda _, name=name: [(name, 1)]).models
        assert [(key, s.count, s.batch_rows, s.phases) for key, s in series.items()] == [
            ((name, 1), 1, 5, phases)
        ]
