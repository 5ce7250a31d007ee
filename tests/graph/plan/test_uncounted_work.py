"""Work on empty tensors is charged too, and the memory that plans keep is bounded."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper

import packwell as pw
from tests.graph.costly import TURN
from tests.graph.models import Net

MANY, ONE = 5_000_000, np.int64([1])


def zeros(net, *shape, dtype=np.float32):
    return net.input(np.zeros(shape, dtype))


WORK = {
    "MatMul": lambda n: n.MatMul(zeros(n, 2000, 0), zeros(n, 0, 2000)),
    "Compress": lambda n: n.Compress(zeros(n, MANY, 1, 0), np.array([True]), axis=1),
    "TopK": lambda n: n.TopK(zeros(n, MANY, 0), 0 * ONE, outputs=2)[0],
    "Unique": lambda n: n.Unique(zeros(n, 0, MANY), axis=1),
    "NonMaxSuppression": lambda n: n.NonMaxSuppression(
        zeros(n, 1, 0, 4), zeros(n, 1, MANY, 0), ONE
    ),
    "RoiAlign": lambda n: n.RoiAlign(
        zeros(n, 1, 1, 2, 2), zeros(n, 1000, 4), zeros(n, 1000, dtype=np.int64)
    ),
}


@pytest.mark.parametrize("op", WORK)
def test_it_meets_the_limit_on_multiply_adds(op):
    net = Net()
    model = pw.Model(net.file(WORK[op](net)))
    with pytest.raises(pw.TooLarge, match="multiply-adds"):
        model.run(net.feeds, budget=pw.Budget(multiply_adds=1_000_000))


def test_a_region_keeps_few_plans_that_hold_large_constants():
    net = Net()
    size = net.Cast(net.Size(net.input(ONE, "x")), to=TensorProto.FLOAT)
    count = net.Cast(net.Round(size), to=TensorProto.INT64)  # Round needs a plan for each size.
    numbers = net.Range(np.int64(0), net.Mul(count, np.int64(10_000)), np.int64(1))
    model = pw.Model(net.file(net.Gather(numbers, net.input(ONE, "at"))))
    tracemalloc.start()
    try:
        for length in range(1000, 1007):  # Each plan folds a Range of 80 MB.
            model.run({"x": ONE.repeat(length), "at": ONE})
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 80e6 < held < 400e6


@pytest.mark.parametrize("shape", [[1] * 100, [1 << 40] * 2])
def test_the_declared_shape_of_a_loop_of_no_turns_is_limited(shape):
    net = Net()
    body = net.body(TURN, lambda number, go: [go, number])
    body.output[1].CopyFrom(
        helper.make_tensor_value_info(body.output[1].name, TensorProto.INT64, shape)
    )
    model = pw.Model(net.file(net.Loop(net.input(np.int64(0)), "", body=body)))
    with pytest.raises(pw.TooLarge):
        model.run(net.feeds)
