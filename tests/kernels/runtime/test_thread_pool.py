import gc
import threading
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import I64
from packwell_kernels.runtime.program import Location, Step, address_of
from packwell_kernels.runtime.reshape import program_of
from packwell_kernels.runtime.thread_pool import cpu_quota
from packwell_kernels.targets import current_target
from tests.support.server import wait_until


@generated
def add_mirrored(code):
    """result[index] += source[last - index] + 1, so a task needs the last step to be over."""
    job, operands, index, _ = code.arguments
    source, result = (operands.pointer(I64)[n].pointer(I64) for n in range(2))
    result[index] += source[job.pointer(I64)[0] - index] + 1


def workers():
    return {thread for thread in threading.enumerate() if "packwell-worker" in thread.name}


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_task_runs_once_and_steps_keep_their_order(threads):
    step = Step(add_mirrored(current_target()).address, [996], 997)
    program = program_of((step, [Location(n % 2), Location(1 - n % 2)]) for n in range(60))
    expected = np.arange(2 * 997).reshape(2, 997)
    start, pool = expected.copy(), pw.ThreadPool(threads)
    for n in range(60):
        expected[1 - n % 2] += expected[n % 2, ::-1] + 1
    for _ in range(20):
        actual = start.copy()
        pool.run(program, [address_of(row) for row in actual])
        np.testing.assert_array_equal(actual, expected)


def test_idle_workers_sleep_and_end_with_their_pool():
    before, pool = workers(), pw.ThreadPool(3)
    started = workers() - before
    assert len(started) == 2
    for worker in started:
        status = Path(f"/proc/self/task/{worker.native_id}/status")
        wait_until(lambda status=status: "sleeping" in status.read_text())
    del pool
    gc.collect()
    wait_until(lambda: not started & workers())


def test_a_closed_pool_still_runs():
    pool, x = pw.ThreadPool(2), np.ones((1, 200, 200, 32), np.float32)
    pool.close()
    assert pw.MaxPooling2D(2)(x, pool=pool).min() == 1


def test_denormals_are_flushed_in_a_run_and_only_there():
    tiny = np.full((1, 1, 1, 1), 1e-40, np.float32)
    assert pw.Convolution2D(np.ones_like(tiny))(tiny).item() == 0
    assert (tiny * np.float32(2)).item() > 0


@pytest.mark.parametrize(
    ("cgroup", "files", "limited"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, True),
        ("0::/", {"cpu.max": "20000 100000\n"}, True),
        ("0::/", {"cpu.max": "max 100000\n"}, False),
        (
            "3:cpu:/hidden",
            {"cpu/cpu.cfs_quota_us": "100\n", "cpu/cpu.cfs_period_us": "100\n"},
            True,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, False),
    ],
)
def test_the_quota_of_any_enclosing_cgroup_counts(tmp_path, cgroup, files, limited):
    unlimited = cpu_quota(tmp_path)
    tree = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == (1 if limited else unlimited)
