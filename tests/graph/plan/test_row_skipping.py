"""Rows that reach no output are skipped, and no output changes. Skipped memory holds NaNs here."""

import numpy as np
import pytest
from onnx import TensorProto

import packwell as pw
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell.operators.process import planned_runs
from tests.graph.models import Net, assert_agree, noise, reference

WIDTH, HEADS, LAYERS = 32, 2, 2
LOWEST = float(np.finfo(np.float32).min)


def encoder(fill=LOWEST):
    """Its inputs are tokens [batch, token, WIDTH] and a mask. It has six layers in each block."""
    net, seeds = Net(20), iter(range(100))
    x, mask = net.input(noise(1, 1, WIDTH), "x", [None, None, WIDTH]), net.input([[1]], "mask")
    bias = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)), fill)

    def linear(x, inputs=WIDTH, outputs=WIDTH):
        return net.Add(net.MatMul(x, noise(inputs, outputs, seed=next(seeds)) / 5), noise(outputs))

    def heads(x, order):
        return net.Transpose(net.Reshape(linear(x), [0, 0, HEADS, -1]), perm=order)

    for _ in range(LAYERS):
        scores = net.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        mixed = net.MatMul(net.Softmax(net.Add(net.Mul(scores, 0.1), bias)), heads(x, [0, 2, 1, 3]))
        merged = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        x = net.LayerNormalization(net.Add(linear(merged), x), noise(WIDTH))
        x = net.LayerNormalization(
            net.Add(linear(net.Gelu(linear(x, outputs=70)), 70), x), noise(WIDTH)
        )
    return net, x, mask


def pooled(net, x, mask):
    weights = net.Cast(net.Expand(net.Unsqueeze(mask, [-1]), net.Shape(x)), to=TensorProto.FLOAT)
    total, count = (net.ReduceSum(each, [1]) for each in (net.Mul(x, weights), weights))
    return [net.Div(total, net.Clip(count, 1e-9))]


# Each with the layers that get a list of rows. Of every token's state, only keys and values can.
HEADS_AND_LISTED = {
    "first": (lambda net, x, _: [net.Gather(x, 0, axis=1)], 12),
    "last": (lambda net, x, _: [net.Tanh(net.Slice(x, [-1], [2**62], [1]))], 12),
    "pooled": (pooled, 12),
    "pooled and first": (lambda net, x, m: [*pooled(net, x, m), net.Gather(x, 0, axis=1)], 12),
    "every": (lambda net, x, _: [x], 4),
    "first and every": (lambda net, x, _: [net.Gather(x, 0, axis=1), net.Relu(x)], 4),
    "plain mean": (lambda net, x, _: [net.ReduceMean(x, [1])], 4),
    "chosen by data": (lambda net, x, mask: [net.Gather(x, net.ArgMin(mask, axis=1), axis=1)], 4),
}


def requests():
    rng = np.random.default_rng(0)
    for batch, tokens in [(3, 40), (5, 131), (2, 7), (1, 30), (4, 1)]:
        lengths = rng.integers(1, tokens + 1, (batch, 1))
        holes = rng.random((batch, tokens)) < 0.5
        some_empty = holes & (np.arange(batch) % 2 == 1)[:, None]
        for mask in (
            np.arange(tokens) < lengths,
            np.arange(tokens)[::-1] < lengths,
            holes,
            some_empty,
        ):
            yield {"x": noise(batch, tokens, WIDTH), "mask": np.int64(mask)}


@pytest.mark.parametrize("name", HEADS_AND_LISTED)
def test_outputs_do_not_change(name, pools, monkeypatch):
    (net, *made), (head, count), listed = encoder(), HEADS_AND_LISTED[name], []
    file, steps = net.file(*head(net, *made)), FilterKernels.steps
    model = pw.Model(file, pool=pools[len(name) % 2])
    monkeypatch.setattr(
        FilterKernels, "steps", lambda *given: listed.append(given[-3]) or steps(*given)
    )
    model.plan(next(requests()))
    assert (len(listed), sum(listed)) == (6 * LAYERS, count)
    for feeds in requests():
        assert_agree(model.run(feeds), reference(file, feeds), 1e-4)


def test_skipped_rows_are_never_read(target):
    net, *made = encoder()
    model, feeds = pw.Model(net.file(*pooled(net, *made))), next(requests())
    spoilt = np.where(feeds["mask"][..., None], feeds["x"], np.float32(np.nan))
    assert np.isnan(spoilt).any()
    assert_agree(model.run(feeds | {"x": spoilt}), model.run(feeds), 0)


def test_a_mask_of_ten_thousand_proves_nothing():
    """A large enough score outweighs it."""
    net, *made = encoder(fill=-10000.0)
    file, feeds = net.file(*pooled(net, *made)), next(requests())
    loud = feeds | {"x": feeds["x"] * np.where(feeds["mask"], 1, 1e6)[..., None].astype("f4")}
    (got,), (want,), (quiet,) = (
        pw.Model(file).run(loud).values(),
        *(reference(file, f).values() for f in (loud, feeds)),
    )
    assert abs(got - want).max() < 0.01 * abs(quiet - want).max()


def test_new_shapes_and_masks_need_no_new_plan():
    net, *made = encoder()
    model, planned = pw.Model(net.file(*pooled(net, *made))), planned_runs["planned"]
    for feeds in list(requests())[:16]:
        model.run(feeds)
    assert planned_runs["planned"] - planned == 1
