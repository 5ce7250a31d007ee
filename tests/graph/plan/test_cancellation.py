"""A cancelled run ends with `Cancelled`, and leaves its model and its pool as they were."""

import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

import packwell as pw
from tests.graph import costly
from tests.graph.models import noise
from tests.support.server import wait_until

ONE = np.float32([[1]])
# Each is a model, the inputs of a short run, and those of a run of minutes or hours.
LONG_RUNS = {
    "loop": (
        lambda: costly.counting_loop(regions=20),
        {"turns": np.int64(2), "x": np.float32([0])},
        {"turns": np.int64(999_999), "x": np.float32([0])},
    ),
    "scan": (
        costly.long_scan,
        {"start": ONE, "x": np.float32([1e-3, 1e-3])},
        {"start": ONE, "x": np.zeros(999_999, np.float32)},
    ),
    "one step": (
        costly.self_attention,
        {"x": noise(300, 2)},
        {"x": np.zeros((2_000_000, 2), np.float32)},
    ),
}


def cancelled_midway(run):
    """Call `run(budget)` on a thread, cancel it once it is busy, and return what it raised."""
    cancellation, outcome = pw.Cancellation(), Future()

    def work():
        try:
            outcome.set_result(run(pw.Budget(cancellation=cancellation)))
        except Exception as error:
            outcome.set_exception(error)

    before = time.process_time()
    threading.Thread(target=work, daemon=True).start()
    wait_until(lambda: outcome.done() or time.process_time() > before + 0.2)
    cancellation.cancel()
    return outcome.exception(timeout=60)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", LONG_RUNS)
def test_a_long_run_of_a_model_ends(kind, threads):
    make, short, long = LONG_RUNS[kind]
    model = pw.Model(make(), pool=pw.ThreadPool(threads))
    (expected,) = model.run(short).values()
    assert isinstance(cancelled_midway(lambda budget: model.run(long, budget=budget)), pw.Cancelled)
    (again,) = model.run(short, budget=pw.Budget(cancellation=pw.Cancellation())).values()
    np.testing.assert_array_equal(again, expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_run_of_an_operator_ends(threads):
    x = np.zeros((1, 3000, 3000, 1), np.float32)
    plan = pw.Convolution2D(noise(4, 300, 300, 1)).setup(x.shape, pool=pw.ThreadPool(threads))
    assert isinstance(cancelled_midway(lambda budget: plan.run(x, budget=budget)), pw.Cancelled)


@pytest.mark.parametrize("order", "CF")
def test_an_operator_keeps_no_cancellation(order):
    x, pooling = np.asarray(noise(1, 4, 4, 2), order=order), pw.MaxPooling2D(2)
    budget = pw.Budget(cancellation=pw.Cancellation())
    plan, expected = pooling.setup(x.shape, budget=budget), pooling(x, budget=budget)
    budget.cancellation.cancel()
    for run in (plan.run, pooling):
        with pytest.raises(pw.Cancelled):
            run(x, budget=budget)
        np.testing.assert_array_equal(run(x), expected)
