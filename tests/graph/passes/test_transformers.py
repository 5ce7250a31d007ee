"""Attention and the normalizations are found by what they compute, and agree with ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from tests.graph.models import Net, noise
from tests.support.paths import ROOT

BATCH, HEADS, TOKENS, DEPTH = 2, 3, 21, 8
SCORES = [BATCH, HEADS, TOKENS, TOKENS]
KEPT = np.arange(TOKENS) < np.reshape([TOKENS, 9], (BATCH, 1, 1, 1))


def additive(net, kept=KEPT, fill=-np.inf):
    return net.input(np.float32(np.where(kept, 0, fill)))


def eager(net, q, k, v):
    return net.MatMul(
        net.Softmax(net.Add(net.Div(net.MatMul(q, k), 2.8), additive(net)), axis=3), v
    )


def sdpa(net, q, k, v):
    """With a scale computed from the shape, and zeros for the sequence that is masked all over."""
    depth = net.Cast(net.Slice(net.Shape(q), [-1], [9]), to=TensorProto.FLOAT)
    scale = net.Sqrt(net.Div(np.float32([1]), net.Sqrt(depth)))
    scores = net.MatMul(net.Mul(q, scale), net.Mul(k, scale))
    p = net.Softmax(net.Add(scores, additive(net, KEPT & KEPT[..., -1:])))
    return net.MatMul(net.Where(net.IsNaN(p), 0.0, p), v)


def filled(net, q, k, v):
    scores = net.MatMul(net.Div(q, 2.8), k)
    hidden = net.Expand(net.input(~KEPT), net.Shape(scores))
    return net.MatMul(net.Softmax(net.Where(hidden, -3e38, scores)), v)


def capped_with_a_bias(net, q, k, v):
    scores = net.Mul(5.0, net.Tanh(net.Div(net.MatMul(q, k), 5.0)))
    biased = net.Add(noise(1, HEADS, TOKENS, TOKENS), scores)
    return net.MatMul(net.Softmax(net.Where(np.tri(TOKENS, dtype=bool), biased, -1e4)), v)


def heads_in_the_batch(net, q, k, v):
    flat = [
        net.Reshape(x, [-1, *shape])
        for x, shape in [(q, (TOKENS, DEPTH)), (k, (DEPTH, TOKENS)), (v, (TOKENS, DEPTH))]
    ]
    scores = net.Add(net.Reshape(net.MatMul(*flat[:2]), SCORES), additive(net))
    return net.MatMul(net.Softmax(net.Reshape(scores, [-1, TOKENS, TOKENS])), flat[2])


def silenced_rows(net, q, k, v):
    rows = net.input(noise(TOKENS, 1) > 0)
    return net.MatMul(net.Where(rows, 0.0, net.Softmax(net.MatMul(q, k))), v)


# These look like attention, until the shapes are known.


def over_queries(net, q, k, v):
    return net.MatMul(net.Softmax(net.MatMul(q, k), axis=2), v)


def a_mask_that_broadcasts_the_scores(net, q, k, v):
    return net.MatMul(
        net.Softmax(net.Add(net.MatMul(q, k), net.input(noise(5, 1, 1, 1, TOKENS)))), v
    )


def silenced_keys(net, q, k, v):
    return net.MatMul(
        net.Where(net.input(noise(TOKENS) > 0), 0.0, net.Softmax(net.MatMul(q, k))), v
    )


def a_scale_for_each_channel(net, q, k, v):
    ramp = net.Cast(net.Range(0, net.Gather(net.Shape(q), 3), 1), to=TensorProto.FLOAT)
    return net.MatMul(net.Softmax(net.MatMul(net.Mul(q, ramp), k)), v)


# And these are not attention.


def squared(net, q, k, v):
    scores = net.MatMul(q, k)
    return net.MatMul(net.Softmax(net.Mul(scores, scores)), v)


def weights_read_twice(net, q, k, v):
    p = net.Softmax(net.MatMul(q, k))
    return net.Add(net.MatMul(p, v), net.ReduceMax(p))


TILED = [eager, sdpa, filled, capped_with_a_bias, heads_in_the_batch, silenced_rows]
IN_PASSES = [
    over_queries,
    a_mask_that_broadcasts_the_scores,
    silenced_keys,
    a_scale_for_each_channel,
]


def spelt(build, tokens=TOKENS):
    net, orders = Net(), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    inputs = (net.input(noise(BATCH, tokens, HEADS, DEPTH, seed=n)) for n in range(3))
    return net, build(net, *(net.Transpose(x, perm=p) for x, p in zip(inputs, orders, strict=True)))


@pytest.mark.parametrize("build", [*TILED, *IN_PASSES, squared, weights_read_twice])
def test_spellings(build):
    net, y = spelt(build)
    assert ("Attention" in net.ops(y)) == (build in TILED + IN_PASSES)
    net.check_cached(y, layers=0)


def test_attention_in_passes_is_compiled_at_load_in_a_subprocess():
    """In this process, other tests may have loaded the kernels that it needs."""
    code = f"import {__name__} as t; list(map(t.test_spellings, t.IN_PASSES))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_memory_of_attention_is_linear():
    def causal(net, q, k, v):
        net.opset = 23
        return net.Attention(q, net.Transpose(k, perm=[0, 1, 3, 2]), v, is_causal=1)

    def plain(net, q, k, v):
        return net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.3)), v)

    for build in (causal, plain):
        nets = [spelt(build, tokens) for tokens in (512, 5120)]
        short, long = (pw.Model(net.file(y)).plan(net.feeds).nbytes for net, y in nets)
        assert long < 10.5 * short


def test_attention_within_a_scan():
    net = Net()
    keys, mask = (
        net.input(noise(DEPTH, TOKENS)),
        net.input(np.float32(np.where(noise(4, 1, TOKENS) > 0, 0, -np.inf))),
    )

    def turn(x, own):
        p = net.Softmax(net.Add(net.MatMul(x, keys), own))
        return [net.MatMul(p, net.Transpose(keys))]

    body = net.body([("f4", 2), ("f4", 2)], turn)
    y = net.Scan(net.input(noise(5, DEPTH)), mask, body=body, num_scan_inputs=1)
    assert "Attention" in [node.op for node in import_onnx(net.file(y)).graph().all_nodes()]
    net.check(y)


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 40), -1), ((2, 40, 5), 1), ((7, 3), 1)])
@pytest.mark.parametrize("centred", [False, True])
def test_a_spelt_out_normalization_with_its_residual_is_one_node(shape, axis, centred):
    net = Net(13)
    x = net.Add(net.input(noise(*shape)), net.input(noise(*shape, seed=1)))
    x = net.Sub(x, net.ReduceMean(x, axes=[axis])) if centred else x
    root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[axis]), 1e-5))
    unit = net.Div(x, root) if centred else net.Mul(x, net.Reciprocal(root))
    y = net.Add(net.Mul(unit, noise(shape[-1])), noise(shape[-1], seed=1))
    assert net.ops(y) == ["RowMap"]
    net.check_cached(y, layers=0)


@pytest.mark.parametrize("width", [3, 40])
def test_embeddings_their_sum_and_their_normalization_are_one_node(width):
    net = Net()
    words = net.Gather(noise(30, width), net.input([[3, -1, 29], [0, 7, 7]]))
    y = net.Add(words, net.Gather(noise(9, width), net.input([0, 1, 2])))
    y = net.LayerNormalization(y, noise(width), noise(width, seed=1))
    assert net.ops(y) == ["RowMap"]
    net.check_cached(y, layers=0)
    with pytest.raises(pw.InvalidParameter, match="Gather node 'n1': index 9 is outside"):
        pw.Model(net.file(y)).run(net.feeds | {"x1": np.array([0, 9, 2])})


def test_what_follows_a_softmax_may_broadcast_it():
    net = Net()
    net.check(net.Mul(net.Softmax(net.input(noise(4, 1))), net.input(noise(3, 4, 40))))
