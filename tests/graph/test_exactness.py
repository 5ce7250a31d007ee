"""Graphs in which a coincidence of sizes or an extreme constant must not change the answer."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

import packwell as pw
from packwell_kernels.targets import runnable_targets
from tests.graph.models import Net, noise

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("target", [target.name for target in runnable_targets()])
@pytest.mark.parametrize("size", [8, 64])
def test_as_many_rows_as_channels(size, target):
    net, first, x, w = Net(), noise(1, 1, size), noise(1, size, 1), noise(1, size)
    y = net.Concat(net.input(first), net.MatMul(net.input(x), w), axis=1)
    np.testing.assert_allclose(net.run(y, target=target), np.hstack([first, x @ w]), 1e-6)


def quantized_convolution(value, bias, step):
    net, one, zero = Net(), np.float32(1), np.int8(0)
    pixel = np.full((1, 1, 1, 1), value, np.int8)
    x, w = (net.DequantizeLinear(each, one, zero) for each in (net.input(pixel), pixel))
    if bias.dtype == np.int32:
        bias = net.DequantizeLinear(bias, one, np.int32(0))
    return net.run(net.QuantizeLinear(net.Conv(x, w, bias), np.float32(step), zero)).item()


def test_a_quantized_bias_at_the_end_of_int32():
    assert quantized_convolution(100, np.int32([2**31 - 1]), 2**25) == 64
    layer = pw.FullyConnected(
        np.int8([[100]]),
        np.int32([2**31 - 1]),
        dtype="qs8",
        input_scale=1,
        weights_scale=1,
        output_scale=2**25,
    )
    assert layer(np.int8([[100]])).item() == 64


def test_a_float_bias_below_the_unit_of_the_sum():
    assert quantized_convolution(0, np.float32([0.4]), 0.01) == 40


def test_a_mask_is_not_folded_into_weights():
    net = Net()
    product = net.MatMul(net.input(np.float32([[0.5], [0.25]])), np.float32([[2]]))
    y = net.run(net.Mul(net.Sub(1.0, product), LOWEST))
    np.testing.assert_array_equal(y.ravel(), [0, LOWEST / 2])


@pytest.mark.parametrize("op", ["Max", "Min", "Mul", "Add", "Div"])
@pytest.mark.parametrize("constant", [np.nan, -3.4e38, np.inf, 1e-40, 0.0])
def test_fusion_keeps_special_values(op, constant):
    net = Net()
    convolved = net.Conv(net.input(noise(1, 3, 4, 4) / 4), noise(5, 3, 1, 1) * 2)
    y = getattr(net, op)(convolved, np.float32(constant))
    np.testing.assert_allclose(net.run(y), net.run(y, fuse=False), 1e-5, 1e-37)


@pytest.mark.parametrize("value", [777.7, -1e10, 3.3e-5])
def test_equal_values_have_no_variance(value):
    net = Net()
    x = net.input(np.full((2, 768), value, np.float32))
    assert not net.run(net.LayerNormalization(x, np.ones(768, np.float32))).any()


def test_constants_fold_in_their_own_type():
    net = Net()
    assert net.run(net.ArgMax(np.float64([1, 1 + 1e-12, 1]), keepdims=0)) == 1
    net = Net()
    assert net.run(net.Max(np.uint64([2**63 + 1]), np.uint64([2**63]))).item() == 2**63 + 1


@pytest.mark.parametrize("given", [Net.constant, Net.input])
def test_whole_powers_are_exact(given):
    net = Net()
    power = net.Pow(given(net, np.float32([7, 2, 10, -3])), np.float32([1, 15, 6, 5]))
    assert net.run(net.Cast(power, to=TensorProto.INT64)).tolist() == [7, 32768, 10**6, -243]


@pytest.mark.parametrize(("op", "end"), [("ReduceMax", "min"), ("ReduceMin", "max")])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_an_empty_reduction_of_integers(op, end, dtype):
    net = Net()
    y = net.run(getattr(net, op)(np.zeros((2, 0), dtype), np.int64([1]), keepdims=0))
    assert y.tolist() == [getattr(np.iinfo(dtype), end)] * 2


def leaky_function(opset=19, **attributes):
    """A model that calls a function of opset 18, which wraps LeakyRelu with a default of 0.5."""
    inner = helper.make_node("LeakyRelu", ["a"], ["b"])
    inner.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    function = helper.make_function(
        "local",
        "Leaky",
        ["a"],
        ["b"],
        [inner, helper.make_node("Identity", ["a"], ["unused"])],
        [helper.make_opsetid("", 18)],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    net = Net(opset)
    model = net.proto(net.Leaky(net.input(np.float32([0]), "x"), domain="local", **attributes))
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("opset", "attributes", "expected"), [(18, {}, -1), (21, {"slope": 0.25}, -0.5)]
)
def test_functions_keep_their_defaults_and_their_opset(opset, attributes, expected):
    (y,) = pw.Model(leaky_function(opset, **attributes)).run({"x": np.float32([-2])}).values()
    assert y.tolist() == [expected]


def test_an_output_listed_twice():
    net = Net()
    y = net.Neg(net.input(np.float32([1])))
    assert [spec.name for spec in pw.Model(net.file(y, y)).outputs] == [y]
    assert pw.Model(net.file(y, y)).run(net.feeds)[y].tolist() == [-1]
