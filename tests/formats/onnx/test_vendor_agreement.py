"""ONNX Runtime's own operators give its answers, whatever their attributes and optional inputs."""

import numpy as np
import pytest

import packwell as pw
from packwell.formats.onnx.translations import TRANSLATIONS
from packwell.formats.onnx.vendor_schemas import DOMAIN
from tests.formats.onnx.vendor_nodes import GEMM_ACTIVATIONS, VendorNode
from tests.graph.models import Net, assert_agree, noise, reference

OWN = {"domain": "com.microsoft"}
OPERATORS = [op.removeprefix(DOMAIN) for op in TRANSLATIONS if op.startswith(DOMAIN)]
TOLERANCES = {
    # Where a whole row is masked, f32 holds each score less 10,000 in steps of 1e-3.
    **dict.fromkeys(["Attention", "MultiHeadAttention", "QAttention"], 1e-3),
    "DynamicQuantizeLSTM": 1e-2,  # Its state may round to the next of 256 steps.
}


@pytest.mark.breadth
@pytest.mark.parametrize("count", [6, pytest.param(300, marks=pytest.mark.soak)])
@pytest.mark.parametrize("op", OPERATORS)
def test_random_nodes(op, count):
    tolerance = TOLERANCES.get(op, 1e-4)
    for seed in range(count):
        node = VendorNode(op, seed)
        file, feeds = node.net.file(*node.outputs), node.net.feeds
        actual = pw.Model(file).run(feeds)
        for name, expected in reference(file, feeds).items():
            assert (actual[name].dtype, actual[name].shape) == (expected.dtype, expected.shape)
            is_quantized = expected.dtype.itemsize == 1  # A tie may round either way.
            allowed = 1 if is_quantized else tolerance * abs(expected).max(initial=1)
            np.testing.assert_allclose(
                actual[name].astype(float), expected, 0, allowed, err_msg=f"seed {seed}"
            )


@pytest.mark.parametrize(("queries", "means"), [(1, [2.5]), (3, [1, 1.5, 2.5])])
def test_the_last_query_sees_every_key(queries, means):
    net, values = Net(), np.float32([1, 2, 3, 4]).reshape(1, 4, 1)
    inputs = map(net.input, (np.ones((1, queries, 1), "f4"), np.ones_like(values), values))
    y = net.MultiHeadAttention(*inputs, num_heads=1, unidirectional=1, **OWN)
    np.testing.assert_allclose(net.run(y).ravel(), means, 1e-6)
    net.check(y)


def test_a_quantized_average_counts_what_overhangs():
    net, encoding = Net(), (1.0, np.uint8(0))
    x = net.input(np.full((1, 1, 3), 100, np.uint8))
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    y = net.QLinearAveragePool(x, *encoding, *encoding, **window, **OWN)
    assert net.run(y).ravel().tolist() == [100, 50]
    net.check(y)


def test_a_mask_of_lengths_and_offsets():
    net = Net()
    inputs = [net.input(noise(2, 5, 8, seed=seed)) for seed in range(3)]
    mask = net.input(np.int32([5, 2, 0, 5, 10, 0, 5, 10]))
    net.check_cached(net.MultiHeadAttention(*inputs, "", mask, num_heads=2, **OWN), layers=0)


def test_a_convolution_fused_with_hard_swish():
    net = Net()
    x, weights = net.input(noise(1, 2, 4, 4)), noise(3, 2, 2, 2)
    net.check_cached(net.FusedConv(x, weights, activation="HardSwish", **OWN), layers=1)


def test_one_bias_for_columns_with_their_own_scales():
    net, weights = Net(), np.int8([[1, 2], [3, 4]])
    x = net.input(np.uint8([[5, 6]])), 1.0, np.uint8(0)
    by_column = np.float32([1, 2]), np.int8([0, 0])
    for bias in (np.int32(7), np.int32([7])):
        y = net.QGemm(*x, weights, *by_column, bias, 1.0, np.uint8(0), **OWN)
        assert net.run(y).tolist() == [[30, 82]]


@pytest.mark.breadth
@pytest.mark.parametrize("name", [*GEMM_ACTIVATIONS, "Clip"])
def test_what_the_extended_level_fuses(name, tmp_path):
    import onnxruntime

    net = Net(18)
    numbers = dict(zip(GEMM_ACTIVATIONS.get(name, ()), (0.7, 1.3), strict=False))
    product = net.Gemm(net.input(noise(3, 4)), noise(4, 5), noise(5))
    image = net.Conv(net.input(noise(1, 2, 4, 4)), noise(3, 2, 2, 2))
    layers = [product] if name in ("ParametricSoftplus", "ScaledTanh") else [product, image]
    if len(layers) == 1:  # ONNX had these two only as experiments.
        net.opset = 9
    bounds = [-1.0, 1.0] if name == "Clip" else []
    made = [getattr(net, name)(layer, *bounds, **numbers) for layer in layers]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(net.file(*made), options)
    assert b"Fused" in path.read_bytes()
    assert_agree(pw.Model(path).run(net.feeds), reference(net.file(*made), net.feeds), 1e-5)
