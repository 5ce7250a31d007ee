"""Recurrent layers against ONNX Runtime: as native loops, with their weights in the cache."""

import numpy as np
import pytest

import packwell as pw
from packwell.operators.process import planned_runs
from tests.graph.models import Net, assert_agree, integers, noise, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, WIDTH = 19, 7


def layer(op, direction="forward", lengths=None, batch=3, dtype="f4", peepholes=False, **given):
    net = Net()
    count = 2 if direction == "bidirectional" else 1
    rows = GATES[op] * HIDDEN
    x = net.input(noise(5, batch, WIDTH, dtype=dtype))
    shapes = [(rows, WIDTH), (rows, HIDDEN), (2 * rows,)]
    weights = [noise(count, *shape, seed=1, dtype=dtype) / 3 for shape in shapes]
    states = [
        net.input(noise(count, batch, HIDDEN, seed=n, dtype=dtype))
        for n in range(2 if op == "LSTM" else 1)
    ]
    inputs = [x, *weights, net.input(np.int32(lengths)) if lengths else "", *states]
    inputs += [noise(count, 3 * HIDDEN)] * peepholes
    given |= {"hidden_size": HIDDEN, "direction": direction, "outputs": 1 + len(states)}
    return net, getattr(net, op)(*inputs, **given)


@pytest.mark.parametrize("lengths", [None, [5, 2, 0]])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "options", "layers"),
    [
        ("RNN", {}, 2),
        ("GRU", {}, 3),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}, 2),
        ("LSTM", {}, 2),
        ("LSTM", {"peepholes": True, "clip": 0.9, "input_forget": 1}, 2),
    ],
)
def test_forms(op, options, layers, direction, lengths):
    net, outputs = layer(op, direction, lengths, **options)
    net.check_cached(*outputs, layers=2 * layers if direction == "bidirectional" else layers)


def test_on_each_target_and_pool(target, pools):
    for batch, pool in zip((1, 70), pools, strict=True):
        net, outputs = layer("LSTM", "bidirectional", batch=batch)
        net.check(*outputs, pool=pool)


def test_other_activations():
    names = ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Elu"]
    parameters = {"activation_alpha": [0.3, 0.1, 1.5, 0.7], "activation_beta": [0.4, 0.6]}
    net, outputs = layer("LSTM", "bidirectional", activations=names, **parameters)
    net.check(*outputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 1e-2), ("f8", 1e-5)])
def test_other_types(dtype, tolerance):
    (net, outputs), (single, wanted) = layer("LSTM", dtype=dtype), layer("LSTM")
    expected = reference(single.file(*wanted), single.feeds).values()
    for got, want in zip(net.run(*outputs), expected, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, want, atol=tolerance)


def test_every_length_is_one_native_call_of_one_plan():
    net, outputs = layer("GRU", "bidirectional")
    model, planned = pw.Model(file := net.file(*outputs)), planned_runs["planned"]
    for steps in (9, 300, 2):
        feeds = net.feeds | {"x0": noise(steps, 3, WIDTH)}
        assert_agree(model.run(feeds), reference(file, feeds), 1e-4)
    assert planned_runs["planned"] - planned == 1 == len(model.plan(feeds).segments)
    empty = model.run(net.feeds | {"x0": noise(0, 3, WIDTH)})
    np.testing.assert_array_equal(empty[outputs[1]], net.feeds["x1"])


@pytest.mark.parametrize("limit", [{"loop_iterations": 9}, {"multiply_adds": 20_000}])
def test_every_turn_is_charged(limit):
    net, outputs = layer("LSTM", "bidirectional")
    with pytest.raises(pw.TooLarge):
        pw.Model(net.file(*outputs)).run(net.feeds, budget=pw.Budget(**limit))


@pytest.mark.parametrize("by_column", [False, True])
def test_dynamically_quantized(by_column):
    net, shape = Net(), (2, 4 * HIDDEN) if by_column else (2,)
    w, r = (integers(np.int8, 2, rows, 4 * HIDDEN, halved=True) for rows in (WIDTH, HIDDEN))
    parameters = [abs(noise(*shape)) / 200 + 1e-3, np.zeros(shape, np.int8)] * 2
    inputs = [
        net.input(noise(5, 2, WIDTH)),
        w,
        r,
        noise(2, 8 * HIDDEN),
        "",
        "",
        "",
        "",
        *parameters,
    ]
    options = {"hidden_size": HIDDEN, "direction": "bidirectional", "domain": "com.microsoft"}
    # A state that rounds the other way moves by a 255th of its range.
    net.check_cached(
        *net.DynamicQuantizeLSTM(*inputs, **options, outputs=3), layers=4, tolerance=4e-3
    )
