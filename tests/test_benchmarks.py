"""The benchmarks' tools that reach into the runtime still fit it. Nothing here is timed."""

import packwell as pw
from benchmarks.models.profile import node_seconds
from benchmarks.operators import fma_limit
from tests.support.encoder import FEEDS, Encoder


def test_the_profiler_has_a_time_for_every_layer(tmp_path):
    encoder = Encoder()
    (tmp_path / "net.onnx").write_bytes(encoder.content)
    seconds, model = node_seconds(tmp_path / "net.onnx", FEEDS, threads=1, rounds=1)
    assert len(seconds) >= len(model.entries) > 1


def test_the_loop_that_finds_a_cores_limit_runs():
    call, multiply_adds = fma_limit.prepare(pw.ThreadPool(1))
    call()
    assert multiply_adds > 0
