"""Forms of operators that ONNX's conformance cases leave out, against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import packwell as pw
from packwell.graph.operations.resampling import COORDINATES, ROUNDINGS
from tests.graph.models import Net, assert_agree, noise, reference


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_resize(coordinates):
    net = Net(11 if coordinates == "tf_half_pixel_for_nn" else 19)
    x, empty, outputs = net.input(noise(2, 3, 7, 10)), np.float32([]), []
    region = np.float32([0, 0, 0.23, 0.1, 1, 1, 0.83, 1.3]) if "crop" in coordinates else empty
    modes = [
        {"mode": "linear"},
        {"mode": "cubic"},
        *({"nearest_mode": rounding} for rounding in ROUNDINGS),
    ]
    scales = [([1, 1, 2.0, 3.0],), ([1, 1, 0.5, 0.7],), ([1, 1, 1.0, 1.7],)]
    sizes = [(empty, [2, 3, *size]) for size in [(1, 1), (20, 3), (7, 25), (13, 19), (3, 4)]]
    if region.size:  # ONNX Runtime does not crop an axis whose size stays.
        scales, sizes = scales[:2], sizes[3:]
    for mode, size in product(modes, scales + sizes):
        outputs.append(
            net.Resize(x, region, *size, coordinate_transformation_mode=coordinates, **mode)
        )
    net.check(*outputs)


def test_linear_resize_of_other_axes():
    net = Net()
    net.check(
        net.Resize(net.input(noise(1, 4, 5, 3)), "", [1, 2.0, 1.5, 1], mode="linear"),
        net.Resize(net.input(noise(1, 2, 3, 4, 5)), "", [1, 1, 2.0, 2, 2], mode="linear"),
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_shape": [9, 14]},
        {"output_shape": [8, 13], "auto_pad": "SAME_UPPER"},
        {"output_shape": [10, 15], "output_padding": [1, 2]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID", "dilations": [2, 1]},
        {"pads": [3, 0, 0, 4]},
    ],
)
def test_deconvolution_sizes(attributes):
    net = Net()
    x = net.input(noise(2, 3, 4, 5))
    net.check(net.ConvTranspose(x, noise(3, 8, 3, 4), noise(8), strides=[2, 3], **attributes))


def test_one_dimensional_windows():
    net = Net()
    x = net.Conv(net.input(noise(2, 3, 20)), noise(8, 3, 4), auto_pad="SAME_LOWER", strides=[3])
    window = {"kernel_shape": [3], "pads": [1, 2], "strides": [2], "ceil_mode": 1}
    net.check(
        net.ConvTranspose(x, noise(8, 3, 4), strides=[2], pads=[1, 0], output_padding=[1]),
        net.AveragePool(x, **window),
        *net.MaxPool(x, outputs=2, **window),
        net.Resize(x, "", [1, 1, 2.0]),
        net.GlobalMaxPool(x),
    )


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices_with_ties_padding_and_dilation(storage_order):
    net = Net()
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1], "dilations": [1, 2], "strides": [2, 1]}
    x = net.input(noise(2, 9, 7, 6).round())
    net.check(*net.MaxPool(x, outputs=2, storage_order=storage_order, **window))


def test_a_window_wholly_in_the_padding_is_refused():
    for op in ("MaxPool", "AveragePool"):
        net = Net()
        y = getattr(net, op)(net.input(noise(1, 1, 4)), kernel_shape=[2], pads=[2, 0])
        with pytest.raises(pw.InvalidParameter, match="wholly in the padding"):
            net.run(y)


def test_shape_arithmetic_as_exporters_write_it():
    net = Net()
    x = net.input(noise(2, 6, 5, 7))
    height = net.Cast(net.Gather(net.Shape(x), 2), to=TensorProto.DOUBLE)
    height = net.Cast(net.Floor(net.Mul(height, np.array(1.5))), to=TensorProto.INT64)
    half = net.Div(net.Add(net.Shape(x, start=1, end=2), [1]), [2])
    sizes = net.Concat([2], half, net.Unsqueeze(height, [0]), [7], axis=0)
    y = net.Resize(net.Slice(x, [0], half, [1]), "", "", sizes)
    ones = net.ConstantOfShape([2], value=numpy_helper.from_array(np.int64([1])))
    wanted = net.Concat(net.Unsqueeze(height, [0]), [-1], axis=0)
    rows = net.Unsqueeze(net.Cast(net.Range(0, height, 1), to=TensorProto.FLOAT), [1])
    y = net.Add(y, net.Expand(rows, net.Where(net.Equal(wanted, net.Neg(ones)), ones, wanted)))
    net.check(y)
    assert len(pw.Model(net.file(y)).plan(net.feeds).segments) == 1


def test_a_model_in_f16_between_casts():
    def build(dtype):
        net, element = Net(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

        def values(*shape):
            return (noise(*shape, dtype=np.float16) / 2).astype(dtype)

        x = net.Cast(net.input(noise(1, 3, 8, 8)), to=element)
        x = net.HardSwish(net.Conv(x, values(8, 3, 3, 3), values(8)))
        x = net.InstanceNormalization(net.AveragePool(x, kernel_shape=[2, 2]), values(8), values(8))
        x = net.Resize(net.Pad(x, [0, 0, 1, 1] * 2, dtype(1)), "", [1, 1, 2.0, 2], mode="linear")
        x = net.ConvTranspose(net.Mul(x, net.GlobalMaxPool(x)), values(8, 3, 2, 2), strides=[2, 2])
        return net, net.Cast(net.Softmax(x, axis=1), to=TensorProto.FLOAT)

    (half, y), (single, _) = build(np.float16), build(np.float32)
    assert_agree({y: half.run(y)}, reference(single.file(y), single.feeds), 5e-3)


def test_integer_results():
    net = Net()
    labels = net.ArgMax(net.Conv(net.input(noise(2, 3, 9, 9)), noise(20, 3, 1, 1)), axis=1)
    colours = net.Gather(np.arange(60, dtype=np.uint8).reshape(20, 3), labels)
    net.check(net.Cast(net.Mul(labels, 12), to=TensorProto.UINT8), colours)
