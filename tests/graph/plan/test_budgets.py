"""Loading and running are charged before the memory is taken."""

import tracemalloc

import numpy as np
import pytest

import packwell as pw
from tests.graph import costly

MIB = 1 << 20


@pytest.fixture
def peak_bytes():
    pw.Model(costly.long_chain(2))  # Imports are not the model's cost.
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "reason", "most"),
    [(costly.nested_functions, "expand to", MIB), (costly.folded_ranges, "constants", 300 * MIB)],
)
def test_a_small_file_cannot_make_a_vast_model(make, reason, most, peak_bytes):
    with pytest.raises(pw.TooLarge, match=reason):
        pw.Model(make())
    assert peak_bytes() < most


def test_tables_count_against_a_run(peak_bytes):
    model = pw.Model(costly.padded_sums())
    with pytest.raises(pw.TooLarge):
        model.run({"x0": np.float32([1])}, budget=pw.Budget(1 << 30))
    assert peak_bytes() < 64 * MIB


def test_functions_may_nest_within_the_limit():
    (y,) = pw.Model(costly.nested_functions(8)).run({"x0": np.float32([3])}).values()
    assert y.tolist() == [3]


@pytest.mark.parametrize("nodes", [2_000, pytest.param(50_000, marks=pytest.mark.soak)])
def test_a_long_graph_loads(nodes):
    (y,) = pw.Model(costly.long_chain(nodes)).run({"x0": np.float32([0])}).values()
    assert y.tolist() == [nodes // 2]
