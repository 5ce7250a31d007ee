"""The kernels for ragged tokens against NumPy in float64, with each buffer at a guard page."""

from itertools import pairwise

import numpy as np
import pytest

import packwell as pw
from packwell.graph.lowering.ops.ragged import ragged_attention, reduce_segments
from packwell.graph.lowering.views import View
from tests.graph.lowering.test_primitives import Bench
from tests.graph.lowering.test_row_kernels import dense, softmax

LENGTHS = [5, 1, 0, 150, 64, 17]
WINDOWS = {"all": {}, "causal": {"after": 0}, "near": {"before": 20, "after": 7}}


def attend(bench, arrays, offsets, longest, bias=None, **attributes):
    views = [dense(bench, x)[0] for x in arrays]
    views += dense(bench, offsets, "i8")[0], dense(bench, np.arange(longest), "i8")[0]
    if bias is not None:
        views.append(dense(bench, bias)[0])
    return ragged_attention(bench.b, *views, scale=0.3, **attributes)


def tensors(rng, tokens, depth):
    shapes = (tokens, 4, depth), (tokens, 2, depth), (tokens, 2, depth + 3)
    return [np.float32(rng.standard_normal(shape)) for shape in shapes]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("bias_by", [None, "position", "token"])
def test_attention(target, pools, window, bias_by):
    offsets, longest, limits = np.cumsum([0, *LENGTHS]), max(LENGTHS), WINDOWS[window]
    for seed, depth in enumerate([3, 32]):
        bench = Bench(seed, pools[seed])
        q, k, v = arrays = tensors(bench.rng, offsets[-1], depth)
        rows = offsets[-1] if bias_by == "token" else longest
        bias = np.float32(bench.rng.standard_normal((4, rows, longest))) if bias_by else None
        made = attend(
            bench, arrays, offsets, longest, bias, bias_by_token=bias_by == "token", **limits
        )
        expected = np.empty(made.shape)
        for start, end in pairwise(np.unique(offsets)):
            own = [np.float64(x[start:end]).swapaxes(0, 1) for x in (q, k, v)]
            scores = 0.3 * own[0] @ own[1].repeat(2, 0).swapaxes(1, 2)
            if bias_by:
                first = start if bias_by == "token" else 0
                scores += bias[:, first : first + end - start, : end - start]
            behind = np.arange(end - start)[:, None] - np.arange(end - start)
            hidden = (behind > limits.get("before", 999)) | (-behind > limits.get("after", 999))
            weights = softmax(np.where(hidden, -np.inf, scores))
            expected[start:end] = (weights @ own[2].repeat(2, 0)).swapaxes(0, 1)
        bench.check(made, expected, 1e-5)


@pytest.mark.parametrize("window", WINDOWS)
def test_a_sequence_has_the_same_bits_beside_others_that_are_nan(target, pools, window):
    bench = Bench(0, pools[1])
    arrays = tensors(bench.rng, 100, 16)
    alone = attend(bench, arrays, [0, 100], 100, **WINDOWS[window])
    padded = [np.pad(x, [(7, 200), (0, 0), (0, 0)], constant_values=np.nan) for x in arrays]
    merged = attend(bench, padded, [0, 7, 107, 307], 200, **WINDOWS[window])
    bench.run()
    assert bench.array(merged)[7:107].tobytes() == bench.array(alone).tobytes()


def test_one_query_gets_what_its_token_gets_among_all(target, pools):
    bench, offsets = Bench(1, pools[1]), np.cumsum([0, 5, 1, 150, 64])
    q, k, v = tensors(bench.rng, offsets[-1], 24)
    every = attend(bench, [q, k, v], offsets, 150)
    last = attend(bench, [q[offsets[1:] - 1], k, v], offsets, 150, one_query=True)
    bench.run()
    bench.check(last, bench.array(every)[offsets[1:] - 1].copy())


@pytest.mark.parametrize("offsets", [[-9, 4], [3, 1 << 62], [-(1 << 63), (1 << 63) - 1], [20, 3]])
def test_wrong_offsets_stay_within_the_tensors(target, pools, offsets):
    bench = Bench(0, pools[0])
    arrays = [np.ones_like(x) for x in tensors(bench.rng, 12, 16)]
    # The last sequence is sound, whatever the offsets before it are.
    made = attend(bench, arrays, [*offsets, 9, 12], 5, np.zeros((4, 12, 5)), bias_by_token=True)
    x, bounds = dense(bench, np.ones((12, 20)))[0], [dense(bench, [n, 9], "i8")[0] for n in offsets]
    sums = reduce_segments(bench.b, x, *bounds, function="add")
    bench.run()
    np.testing.assert_allclose(bench.array(made)[9:], 1, rtol=1e-6)
    assert bench.array(sums)[0, 0] == max(0, min(offsets[1], 12) - max(offsets[0], 0))


def test_keys_that_do_not_fit_are_refused(pools):
    bench, integers = Bench(0, pools[0]), View.dense([2], np.dtype("i8"))
    q, k = (View.dense([tokens, 2, 4], np.dtype("f4")) for tokens in (3, 2))
    with pytest.raises(pw.InvalidParameter, match="do not fit"):
        ragged_attention(bench.b, q, k, k, integers, integers, scale=1)


@pytest.mark.parametrize(
    ("function", "reduce", "empty"), [("add", np.sum, 0), ("max", np.max, -np.inf)]
)
def test_segments(target, pools, function, reduce, empty):
    offsets = np.cumsum([0, *LENGTHS])
    for seed, width in enumerate([1, 7, 16, 100]):
        bench = Bench(seed, pools[seed % 2])
        x, values = bench.tensor(
            (offsets[-1], width), "f4", bench.rng.standard_normal((offsets[-1], width))
        )
        starts, ends = (dense(bench, each, "i8")[0] for each in (offsets[:-1], offsets[1:]))
        made = reduce_segments(bench.b, x, starts, ends, function=function)
        rows = [reduce(values[a:b], axis=0, initial=empty) for a, b in pairwise(offsets)]
        bench.check(made, np.array(rows), 1e-5)
