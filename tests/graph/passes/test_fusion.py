"""What is fused, that fusing keeps the result, and that equal layers stay equal."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.models.inspection import inspect
from tests.graph.models import Net, noise


def convolved(net, channels=8, seed=0, **attributes):
    x = net.input(noise(2, 3, 7, 6))
    return net.Conv(x, noise(channels, 3, 3, 3, seed=seed) / 3, pads=[1] * 4, **attributes)


def normalized(net, x, seed=0):
    return net.BatchNormalization(x, *noise(3, 8, seed=seed), abs(noise(8)) + 0.1)


def stages(net, y):
    (layer,) = import_onnx(net.file(y)).graph().nodes
    return [name for name, *_ in layer.attributes["stages"]]


def _gate(net, x):
    return net.Clip(net.Add(3.0, x), 0.0, 6.0)


def _erf(net, x):
    return net.Add(net.Erf(net.Div(x, math.sqrt(2))), 1.0)


def _tanh(net, x):
    inner = net.Add(x, net.Mul(0.044715, net.Pow(x, 3.0)))
    return net.Add(1.0, net.Tanh(net.Mul(inner, math.sqrt(2 / math.pi))))


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("hard_swish", lambda n, x: n.Div(n.Mul(x, _gate(n, x)), 6.0)),
        ("hard_swish", lambda n, x: n.Mul(n.Div(_gate(n, x), [6.0]), x)),
        ("hard_swish", lambda n, x: n.Mul(n.Mul(x, _gate(n, x)), 0.16666667)),
        ("hard_swish", lambda n, x: n.Mul(x, n.HardSigmoid(x, alpha=1 / 6))),
        ("silu", lambda n, x: n.Mul(n.Sigmoid(x), x)),
        ("gelu", lambda n, x: n.Mul(n.Mul(x, _erf(n, x)), 0.5)),
        ("gelu", lambda n, x: n.Mul(n.Mul(x, 0.5), _erf(n, x))),
        ("gelu_tanh", lambda n, x: n.Mul(x, n.Mul(0.5, _tanh(n, x)))),
    ],
)
def test_spelt_out_activations_join_the_epilogue(name, spell):
    net = Net()
    y = spell(net, convolved(net))
    assert stages(net, y) == [name]
    net.check(y)


def test_a_near_miss_is_not_taken_for_an_activation():
    net = Net()
    x = convolved(net)
    y = net.Div(net.Mul(x, _gate(net, x)), 5.9)
    assert net.ops(y) == ["Layer", "Map"]
    net.check(y)


def test_a_whole_block_is_one_layer():
    net = Net()
    x = net.Pad(net.input(noise(1, 3, 7, 6)), [0, 0, 0, 1, 0, 0, 2, 1])
    y = normalized(net, net.Add(net.Conv(x, noise(8, 3, 3, 3)), noise(1, 8, 1, 1)))
    y = net.Relu(net.Add(net.input(noise(1, 8, 7, 6)), net.Mul(0.5, y)))
    y = net.Sub(1.0, net.Div(net.Add(y, noise(8, 1, 1)), 3.0))
    assert stages(net, y) == ["residual", "relu", "affine"]
    net.check(y)


@pytest.mark.parametrize("other", [(1, 8, 1, 1), (6,), (3, 2, 8, 7, 6)])
def test_a_residual_may_broadcast_either_way(other):
    net = Net()
    y = net.PRelu(net.Add(convolved(net), net.input(noise(*other))), noise(8, 1, 1))
    assert net.ops(y) == ["Layer"]
    net.check(y)


def test_an_output_in_the_middle_of_a_chain_keeps_its_value():
    net = Net()
    x = convolved(net)
    y = normalized(net, x)
    net.check(x, y, net.Relu(y))


def test_casts_still_round_when_merged():
    net = Net()
    x = net.Mul(net.input(noise(50)), 10.0)
    for element in (TensorProto.INT32, TensorProto.FLOAT16, TensorProto.BOOL):
        y = net.Neg(net.Cast(net.Cast(x, to=element), to=TensorProto.FLOAT))
        dtype = {TensorProto.INT32: "i4", TensorProto.FLOAT16: "f2", TensorProto.BOOL: "?"}[element]
        assert (net.run(y) == -(noise(50) * 10).astype(dtype).astype("f4")).all()


def test_a_sum_of_many_tensors():
    net = Net()
    net.check(net.Sum(*(net.input(noise(5, 9, seed=seed)) for seed in range(20))))


@pytest.mark.parametrize("given", [np.int8, np.uint8])
@pytest.mark.parametrize("weights", [np.int8, np.uint8])
@pytest.mark.parametrize("made", [np.int8, np.uint8])
def test_quantized_convolutions_run_exactly_on_integers(given, weights, made):
    net, rng = Net(), np.random.default_rng(0)

    def integers(dtype, *shape):
        return rng.integers(0, 256, shape).astype(dtype)

    x, w, w_zero = integers(given, 1, 5, 4, 4), integers(weights, 8, 5, 1, 1), integers(weights, 8)
    bias, w_scale = rng.integers(-9999, 9999, 8, np.int32), rng.uniform(0.01, 0.02, 8).astype("f")
    x_scale, y_scale = np.float32(0.05), np.float32(0.4)
    y = net.Conv(
        net.DequantizeLinear(net.input(x), x_scale, given(7)),
        net.DequantizeLinear(w, w_scale, w_zero, axis=0),
        net.DequantizeLinear(bias, x_scale * w_scale, axis=0),
    )
    y = net.QuantizeLinear(net.Relu(y), y_scale, made(20))
    layer = import_onnx(net.file(y)).graph().nodes[0]
    assert layer.attributes["weights"].dtype == given

    centred = w[..., 0, 0].astype(int) - w_zero[:, None]
    sums = np.einsum("nchw,oc->nhwo", x.astype(int) - 7, centred) + bias
    multiplier = np.float32(np.float64(x_scale) * w_scale / np.float64(y_scale))
    expected = np.clip(np.rint(np.float32(sums) * multiplier) + 20, 20, np.iinfo(made).max)
    assert (net.run(y) == expected.transpose(0, 3, 1, 2)).all()


def test_f16_weights_are_not_scaled_out_of_range():
    net = Net()
    x = net.input(np.full((1, 1, 1, 1), 1e-3, np.float16))
    y = net.Mul(net.Conv(x, np.full((1, 1, 1, 1), 1000, np.float16)), np.float16(1000))
    assert net.run(y).item() == pytest.approx(1000, 1e-3)


def backbone(head_seed, statistics_seed=0, decoy=False):
    net = Net()
    outputs = [convolved(net, seed=9)] if decoy else []  # shifts every name and position
    features = net.Relu(normalized(net, convolved(net), statistics_seed))
    features = net.Flatten(net.GlobalAveragePool(features))
    return net.file(*outputs, net.Gemm(features, noise(5, 8, seed=head_seed), transB=1))


def test_equal_layers_hit_whatever_their_names_and_order():
    cache = pw.WeightsCache()
    first = pw.Model(backbone(1), cache=cache)
    second = pw.Model(backbone(2, decoy=True), cache=cache)
    retrained = pw.Model(backbone(1, statistics_seed=5), cache=cache)
    assert [entry.hit for entry in first.entries] == [False, False]
    assert [entry.hit for entry in second.entries] == [False, True, False]
    assert [entry.hit for entry in retrained.entries] == [False, True]
    assert (cache.stats().hits, cache.stats().misses) == (2, 5)


def test_a_layer_shares_its_entry_with_the_equal_operator():
    cache, net, w, bias = pw.WeightsCache(), Net(), noise(8, 3, 3, 3), noise(8)
    operator = pw.Convolution2D(w.transpose(0, 2, 3, 1), bias, cache=cache)
    y = net.Relu(net.Conv(net.input(noise(1, 3, 5, 5)), w, bias, pads=[1] * 4))
    (entry,) = pw.Model(net.file(y), cache=cache).entries
    assert (entry.hit, entry.key) == (True, operator.entry.key)


def test_inspection_finds_what_is_shared_and_the_first_difference(tmp_path):
    net = Net()
    files = [backbone(1), backbone(2), backbone(1, 5), net.file(net.Unheard(net.input(noise(2))))]
    paths = [tmp_path / f"{n}.onnx" for n in range(4)]
    for path, content in zip(paths, files, strict=True):
        path.write_bytes(content)
    report = inspect(paths)
    body, head = 4 * (8 * 27 + 8), 4 * 5 * 8
    assert (report.bytes, report.bytes_shared) == (3 * (body + head), body + head)
    assert [file.bytes_shared for file in report.files] == [body + head, body, head, 0]
    assert [file.first_difference for file in report.files] == [None, "c5", "c1", None]
    assert report.files[0].operators["Conv"] == 1
    assert "Unheard" in report.files[3].unsupported[0]
