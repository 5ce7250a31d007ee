"""Work on empty tensors and empty boxes is charged too, or a loop could repeat it for days."""

import numpy as np
import pytest

import packwell as pw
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
