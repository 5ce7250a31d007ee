"""The row and attention kernels against NumPy in float64, with each buffer at a guard page."""

import numpy as np
import pytest

from packwell.graph.lowering.ops.attention import attention
from packwell.graph.lowering.ops.row_map import row_map
from packwell.graph.lowering.views import View, constant_view
from tests.graph.lowering.test_primitives import Bench

LOWEST = float(np.finfo(np.float32).min)


def softmax(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def dense(bench, values, dtype="f4", order=None):
    view = View.dense(np.shape(values), np.dtype(dtype), order)
    bench.array(view)[...] = values
    return view, bench.array(view).astype(np.float64)


def number(value):
    return constant_view(np.float32(value))


ROW_FUNCTIONS = {
    "softmax": softmax,
    "standardize": lambda x: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
    ),
    "unit_rms": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_sum_a_row_function_and_a_scale_are_one_step(target, pools, name, dtype):
    for seed, length in enumerate([16, 17, 31, 32, 33, 100, 384, 2051]):
        bench = Bench(seed, pools[seed // 2 % 2])
        shapes = (3, 20, length), (20, 1) if seed % 3 else (length,), (length,)
        (x, y, scale), values = zip(
            *(dense(bench, bench.rng.uniform(-4, 4, n), dtype) for n in shapes), strict=True
        )
        formula = [["add", 0, 1], [name, 4, *[3] * (name != "softmax")], ["mul", 5, 2]]
        made = row_map(bench.b, x, y, scale, number(1e-3), formula=formula, dtype=dtype)
        assert len(bench.b.actions) == 1
        bench.check(made, ROW_FUNCTIONS[name](values[0] + values[1]) * values[2], 5e-6)


@pytest.mark.parametrize("index", [-7, 6, 7, -(2**62)])
def test_rows_of_a_table(target, pools, index):
    bench = Bench(index % 2, pools[0])
    (table, rows), (x, values) = dense(bench, bench.rng.random((7, 37))), dense(bench, np.ones(37))
    indices, _ = dense(bench, [[3, index]], "i8")
    made = row_map(
        bench.b, table, x, indices, formula=[["add", 0, 1]], dtype="f4", tables=[[0, "n"]]
    )
    is_valid = -7 <= index < 7
    bench.check(made, rows[[3, index * is_valid]][None] + values, 1e-6)
    assert bench.array(bench.b.status).tolist() == ([0] * 3 if is_valid else [1, index, 7])


def masks(rng, batch, heads, queries, keys):
    """Key masks with holes, repeated and causal ones, biases, and rows masked all over."""
    kept = rng.random((batch, 1, 1, keys)) < 0.6
    causal = np.arange(keys) <= np.arange(queries)[:, None]
    yield np.where(kept, 0, LOWEST)
    yield np.where(kept & (np.arange(batch) > 0)[:, None, None, None], 0, LOWEST).repeat(queries, 2)
    yield np.where(causal, 0, -np.inf)
    yield np.where(causal & kept, 0, LOWEST)
    yield np.where(kept, rng.standard_normal((1, heads, queries, keys)), -np.inf)
    yield np.where(kept, 0, -10000) * kept.any(-1, keepdims=True)
    yield rng.standard_normal((queries, 1))


SIZES = [(1, 1, 1, 1), (1, 70, 32, 32), (17, 5, 3, 40), (49, 129, 16, 9), (130, 64, 33, 17)]


@pytest.mark.parametrize(("queries", "keys", "depth", "width"), SIZES)
def test_attention(target, pools, queries, keys, depth, width):
    stages = [{"kind": "scores", "formula": [["affine", 0, 1, 2]], "operands": [0, 1]}]
    stages += [{"kind": "softmax", "operands": []}]
    options = {"stages": stages, "axis": -1, "flatten": 0, "empty_rows": "nan", "dtype": "float32"}
    for seed, bias in enumerate(masks(np.random.default_rng(keys), 2, 3, queries, keys)):
        bench = Bench(seed, pools[seed // 2 % 2])
        shapes = (2, 3, queries, depth), (2, 3, keys, depth), (2, 1, keys, width)
        arrays = [bench.rng.standard_normal(shape) for shape in shapes]
        (q, k, v), (a, b, c) = zip(
            *(
                dense(bench, x, order=(0, 2, 1, 3)) if seed % 3 else bench.tensor(x.shape, "f4", x)
                for x in arrays
            ),
            strict=True,
        )
        mask, added = dense(bench, bias)
        made = attention(bench.b, q, k.moved(2, 3), v, number(0.3), mask, **options)
        assert len(bench.b.actions) == 3  # the summary, its list of keys, and the kernel
        scores = np.float32(a @ b.swapaxes(2, 3) * 0.3 + added).astype(np.float64)
        bench.check(made, softmax(scores) @ c, 1e-5)
