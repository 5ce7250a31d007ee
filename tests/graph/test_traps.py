"""Small inputs that other runtimes have got wrong, through ONNX import."""

import numpy as np
import pytest

from tests.graph.models import Net


def row(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def channels(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, -1, 1, 1)


@pytest.fixture(params=["constant", "supplied"])
def weights(request):
    """Puts weights into a net as an initializer, or as an input."""
    return Net.constant if request.param == "constant" else Net.input


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [1, 10, 102, 20]),
        ({"auto_pad": "SAME_LOWER"}, [10, 102, 20, 200]),
        ({"dilations": [1, 3]}, [1, 0, 2, 10, 0, 20, 100, 0, 200]),
    ],
)
def test_strided_deconvolution(weights, attributes, expected):
    net = Net()
    x, w = net.input(row(1, 2)), weights(net, row(1, 10, 100))
    assert net.run(net.ConvTranspose(x, w, strides=[1, 2], **attributes)).tolist() == [[[expected]]]


def test_grouped_deconvolution(weights):
    net = Net()
    w = weights(net, np.float32([1, 2, 3, 4]).reshape(2, 2, 1, 1))
    y = net.ConvTranspose(net.input(channels(1, 2)), w, group=2)
    assert net.run(y).ravel().tolist() == [1, 2, 6, 8]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_deconvolutions_scales_are_on_axis_1(wrapped):
    net, one, zero = Net(), np.float32(1), np.int8(0)
    x = net.input(channels(1, 1))
    w = np.int8([1, 2, 3, 4]).reshape(2, 2, 1, 1)
    w = net.DequantizeLinear(w, [1.0, 10.0], np.int8([0, 0]), axis=1)
    if wrapped:
        x = net.DequantizeLinear(net.QuantizeLinear(x, one, zero), one, zero)
    y = net.ConvTranspose(x, w)
    y = net.QuantizeLinear(y, one, zero) if wrapped else y
    assert net.run(y).ravel().tolist() == [4, 60]


def test_same_padding_with_dilation(weights):
    net = Net()
    x, w = net.input(row(1, 2, 3, 4, 5)), weights(net, row(1, 1, 1))
    y = net.Conv(x, w, auto_pad="SAME_UPPER", dilations=[1, 2])
    assert net.run(y).ravel().tolist() == [4, 6, 9, 6, 8]


def test_dilated_depthwise(weights):
    net = Net()
    x, w = net.input(np.ones((1, 4, 5, 5), "f")), weights(net, np.ones((4, 1, 3, 3), "f"))
    y = net.run(net.Conv(x, w, group=4, dilations=[2, 2], pads=[2] * 4))
    assert y.tolist() == [[np.outer([2, 2, 3, 2, 2], [2, 2, 3, 2, 2]).tolist()] * 4]


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    net = Net()
    geometry = {"kernel_shape": [1, 2], "strides": [1, 2], "pads": [0, 1, 0, 1]}
    y = net.MaxPool(net.input(row(1, 2, 3, 4, 5)), ceil_mode=1, **geometry)
    assert net.run(y).ravel().tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("x", "maxima", "indices"),
    [
        (np.full((1, 1, 2, 2), -np.inf), [-np.inf], [0]),
        (np.arange(8).reshape(1, 2, 2, 2), [3, 7], [3, 7]),
    ],
)
def test_max_pool_indices(x, maxima, indices):
    net = Net()
    results = net.run(*net.MaxPool(net.input(np.float32(x)), kernel_shape=[2, 2], outputs=2))
    assert [result.ravel().tolist() for result in results] == [maxima, indices]


def test_max_unpool_with_output_shape():
    net = Net()
    x, indices = net.input(row(5)), net.input(row(4, dtype=np.int64))
    y = net.MaxUnpool(x, indices, [1, 1, 3, 3], kernel_shape=[2, 2], strides=[2, 2])
    assert net.run(y).tolist() == [[[[0, 0, 0], [0, 5, 0], [0, 0, 0]]]]


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (1, 2)])
def test_resize_rounds_integers(shape):
    net = Net()
    x, mode = net.input(np.uint8([1, 2]).reshape(shape)), "align_corners"
    y = net.Resize(x, "", "", [*shape[:-1], 6], mode="linear", coordinate_transformation_mode=mode)
    assert net.run(y).ravel().tolist() == [1, 1, 1, 2, 2, 2]


def test_scales_and_sizes_sample_differently():
    net = Net()
    x = net.input(row(1, 2, 3, 4))
    by_scale, by_size = net.run(
        net.Resize(x, "", [1, 1, 1, 0.6], mode="linear"),
        net.Resize(x, "", "", [1, 1, 1, 2], mode="linear"),
    )
    np.testing.assert_allclose(by_scale.ravel(), [4 / 3, 3], 1e-6)
    assert by_size.ravel().tolist() == [1.5, 3.5]


def test_a_size_from_a_scale_is_rounded_in_f32():
    net = Net()
    assert net.run(net.Resize(net.input(row(*range(10))), "", [1, 1, 1, 0.7])).shape[-1] == 7


@pytest.mark.parametrize(
    ("x", "w", "scales", "zeros", "expected"),
    [
        # Sums of pairs must not saturate.
        (channels(255, 255), channels(127, 127, dtype=np.int8), (1, 1, 512), (0, 0, 0), [127]),
        # A zero point for each channel.
        (
            np.full((1, 1, 2, 2), 130),
            np.full((2, 1, 2, 2), 100, np.uint8),
            (0.05, [0.02, 0.02], 0.1),
            (128, [5, 90], 128),
            [136, 129],
        ),
        # A multiplier above 1.
        (row(0, 1, 100), row(1, dtype=np.uint8), (1, 1, 0.25), (0, 0, 0), [0, 4, 255]),
        # Rounding once, and half to even.
        (row(23), row(1, dtype=np.uint8), (1, 1, 16), (0, 0, 0), [1]),
        (row(1, 3, 5), row(1, dtype=np.uint8), (1, 1, 2), (0, 0, 0), [0, 2, 2]),
    ],
)
def test_quantized_convolution(weights, x, w, scales, zeros, expected):
    net = Net()
    x_scale, w_scale, y_scale = map(np.float32, scales)
    given = (net.input(np.uint8(x)), x_scale, np.uint8(zeros[0]))
    filter_ = (weights(net, w), w_scale, np.array(zeros[1], w.dtype))
    y = net.QLinearConv(*given, *filter_, y_scale, np.uint8(zeros[2]))
    assert net.run(y).ravel().tolist() == expected


def test_f16_accumulates_in_f32(weights):
    net = Net()
    x = net.input(channels(60000, 60000, -60000, dtype=np.float16))
    y = net.run(net.Conv(x, weights(net, channels(1, 1, 1, dtype=np.float16))))
    assert (y.dtype, y.item()) == (np.float16, 60000)


def test_values_that_are_not_finite_pass_through():
    net = Net()
    y = net.run(net.Relu(net.Conv(net.input(row(1, np.nan, np.inf)), row(1))))
    np.testing.assert_array_equal(y.ravel(), [1, np.nan, np.inf])
