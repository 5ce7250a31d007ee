"""int8 as it is shipped: dynamic quantization and the QOperator forms, on the integer kernels."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.models.inspection import inspect
from tests.graph.models import Net, assert_agree, integers, noise, reference
from tests.models.test_pretrained import Calibration


def exactly(net, *outputs, **options):
    """ONNX's reference multiplies in int32, which ONNX Runtime does not on every CPU."""
    model = pw.Model(net.file(*outputs), **options)
    expected = ReferenceEvaluator(net.proto(*outputs)).run(None, net.feeds)
    assert_agree(model.run(net.feeds), dict(zip(outputs, expected, strict=True)), 0)
    assert len(model.entries) == len(outputs) and not model.rare_path


def test_the_padding_is_the_zero_point():
    net = Net()
    x, _, zero_point = net.DynamicQuantizeLinear(net.input(np.float32([[[-55, 200]]])), outputs=3)
    y = net.ConvInteger(x, np.uint8([[[1, 2]]]), zero_point, pads=[1, 0])
    assert net.run(y).tolist() == [[[-110, 345]]]


@pytest.mark.parametrize(("given", "weights"), [("u1", "i1"), ("i1", "u1")])
def test_products_are_exact(target, pools, given, weights):
    net, outputs = Net(), []
    zero_point = net.input(integers(given))
    for shape, columns, zeros in [((2, 29, 1027), 35, (35,)), ((1, 6), 16, ()), ((9,), 3, None)]:
        offsets = [] if zeros is None else [zero_point, integers(weights, *zeros, seed=1)]
        x = net.input(integers(given, *shape))
        outputs.append(net.MatMulInteger(x, integers(weights, shape[-1], columns), *offsets))
    exactly(net, *outputs, pool=pools[1])


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((10, 6, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((6, 1, 3, 3), {"group": 6, "pads": [1] * 4}),
        ((12, 1, 2, 2), {"group": 6, "dilations": [2, 2]}),
        ((4, 3, 2, 3, 3), {"group": 2, "pads": [1] * 6}),
    ],
)
def test_convolutions_are_exact(target, shape, window):
    net = Net()
    x, zero_point = (
        net.input(integers("u1", 2, 6, *[7] * (len(shape) - 2))),
        net.input(np.uint8(91)),
    )
    exactly(net, net.ConvInteger(x, integers("u1", *shape), zero_point, np.uint8(120), **window))


def test_scaling_a_bias_an_activation_and_a_residual_join_the_layer(target):
    net = Net(20)
    given = net.input(noise(3, 11, 40))
    x, scale, zero_point = net.DynamicQuantizeLinear(given, outputs=3)
    sums = net.MatMulInteger(x, integers("i1", 40, 40, halved=True), zero_point, np.zeros(40, "i1"))
    y = net.Mul(net.Cast(sums, to=TensorProto.FLOAT), net.Mul(scale, abs(noise(40)) / 100))
    y = net.Add(net.Gelu(net.Add(noise(40, seed=1), y)), given)
    assert net.ops(y) == ["DynamicQuantize", "Layer"]
    net.check_cached(y, layers=1)


@pytest.mark.parametrize("x", [np.zeros(5), np.full(5, 3.0), np.full(5, -3.0)])
def test_degenerate_ranges(x):
    net = Net()
    net.check(*net.DynamicQuantizeLinear(net.input(np.float32(x)), outputs=3), tolerance=1e-7)


def network():
    """Build a model with every kind of node that ONNX Runtime's quantizer has an operator for."""
    net = Net(17)
    x = net.Conv(
        net.input(noise(2, 3, 12, 12), shape=[2, 3, 12, 12]),
        noise(8, 3, 3, 3) / 4,
        noise(8),
        pads=[1] * 4,
    )
    gate = net.Sigmoid(net.Conv(x, noise(8, 1, 3, 3) / 3, pads=[1] * 4, group=8))
    y = net.Concat(net.Add(net.Mul(x, gate), x), net.LeakyRelu(x, alpha=0.1), axis=1)
    y = net.AveragePool(net.MaxPool(y, kernel_shape=[2, 2]), kernel_shape=[3, 3], strides=[2, 2])
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(y)), noise(12, 16) / 3, noise(12), transB=1)
    return net, net.Softmax(net.MatMul(y, noise(12, 10) / 8))


def _quantized(tmp_path, quantize, **options):
    (net, y), plain, made = network(), tmp_path / "plain.onnx", tmp_path / "made.onnx"
    proto = net.proto(y)
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    plain.write_bytes(proto.SerializeToString())
    reader = [Calibration(net.feeds)] if quantize is quantization.quantize_static else []
    quantize(plain, made, *reader, reduce_range=True, **options)
    layers = [n.attributes for n in import_onnx(made).graph().nodes if n.op == "Layer"]
    assert [layer["weights"].dtype.itemsize for layer in layers] == [1] * 4
    # Three steps of 255: a value that rounds the other way spreads.
    assert_agree(pw.Model(made).run(net.feeds), reference(made, net.feeds), 1.2e-2)
    return set(inspect([made]).files[0].operators)


@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", True), ("QInt8", False)])
def test_the_operator_form_of_the_static_quantizer(tmp_path, activations, per_channel):
    operators = _quantized(
        tmp_path,
        quantization.quantize_static,
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )
    kinds = "Add AveragePool Concat Conv GlobalAveragePool LeakyRelu MatMul Mul Sigmoid Softmax"
    assert operators >= {"QGemm", *(f"QLinear{kind}" for kind in kinds.split())}


def test_the_dynamic_quantizer(tmp_path):
    weights = quantization.QuantType.QUInt8
    operators = _quantized(tmp_path, quantization.quantize_dynamic, weight_type=weights)
    assert operators >= {"ConvInteger", "MatMulInteger"}
