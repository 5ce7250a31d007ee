"""Small inputs that other runtimes got wrong. A flat list is one row of one channel."""

import numpy as np
import pytest

import packwell as pw

pytestmark = pytest.mark.usefixtures("target")


def row(values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def pixel(values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def flat(y):
    return y.ravel().tolist()


def scales(input_scale=1, weights_scale=1, output_scale=1):
    return {
        "input_scale": input_scale,
        "weights_scale": weights_scale,
        "output_scale": output_scale,
    }


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"padding": "same"}, [1, 10, 102, 20]),
        ({"padding": (0, 0, 0, 1)}, [10, 102, 20, 200]),
        ({"dilation": (1, 3)}, [1, 0, 2, 10, 0, 20, 100, 0, 200]),
    ],
)
def test_deconvolution_crops_and_dilates(parameters, expected):
    operator = pw.Deconvolution2D(row([1, 10, 100]), stride=(1, 2), **parameters)
    assert flat(operator(row([1, 2]))) == expected


def test_deconvolution_groups():
    weights = np.float32([1, 2, 3, 4]).reshape(4, 1, 1, 1)
    assert flat(pw.Deconvolution2D(weights, groups=2)(pixel([1, 2]))) == [1, 2, 6, 8]


def test_deconvolution_scales_go_by_output_channel():
    weights = np.int8([[1, 3], [2, 4]]).reshape(2, 1, 1, 2)
    operator = pw.Deconvolution2D(weights, dtype="qs8", **scales(weights_scale=[1, 10]))
    assert flat(operator(pixel([1, 1], np.int8))) == [4, 60]


def test_same_padding_with_dilation():
    operator = pw.Convolution2D(row([1, 1, 1]), dilation=2, padding="same")
    assert flat(operator(row([1, 2, 3, 4, 5]))) == [4, 6, 9, 6, 8]


def test_dilated_depthwise():
    operator = pw.Convolution2D(np.ones((4, 3, 3, 1), np.float32), groups=4, dilation=2, padding=2)
    y, taps = operator(np.ones((1, 5, 5, 4), np.float32)), [2, 2, 3, 2, 2]
    np.testing.assert_array_equal(y[0], np.dstack([np.outer(taps, taps)] * 4))


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    operator = pw.MaxPooling2D((1, 2), padding=(0, 1, 0, 1), ceil_mode=True)
    assert flat(operator(row([1, 2, 3, 4, 5]))) == [1, 3, 5]


def test_a_window_without_a_finite_value():
    x = np.full((1, 2, 2, 1), -np.inf, np.float32)
    assert flat(pw.MaxPooling2D(2)(x)) == [-np.inf]
    assert [flat(y) for y in pw.ArgmaxPooling2D(2)(x)] == [[-np.inf], [0]]


def test_indices_are_local_to_the_window():
    x = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2).transpose(0, 2, 3, 1)
    assert [flat(y) for y in pw.ArgmaxPooling2D(2)(x)] == [[3, 7], [3, 3]]


def test_unpooling_to_the_centre():
    x, index = np.float32([5, 0, 0, 0]).reshape(1, 2, 2, 1), np.full((1, 2, 2, 1), 3, np.uint32)
    y = pw.Unpooling2D(2, padding=(0, 1, 1, 0))(x, index)
    assert flat(y) == [0, 0, 0, 0, 5, 0, 0, 0, 0]


def test_resizing_rounds_integers():
    operator = pw.ResizeBilinear2D("align_corners", dtype="qu8", output_size=(1, 6))
    assert flat(operator(row([1, 2], np.uint8))) == [1, 1, 1, 2, 2, 2]


def test_resizing_samples_by_size():
    assert flat(pw.ResizeBilinear2D()(row([1, 2, 3, 4]), output_size=(1, 2))) == [1.5, 3.5]


@pytest.mark.parametrize(
    ("dtype", "stored", "zero"), [("qu8", np.uint8, 0), ("qs8", np.int8, -128)]
)
def test_pair_sums_do_not_saturate(dtype, stored, zero):
    parameters = {"dtype": dtype, "input_zero_point": zero, **scales(output_scale=512)}
    operator = pw.Convolution2D(pixel([127, 127], stored), **parameters)
    assert flat(operator(pixel([255 + zero] * 2, stored))) == [127]


def test_zero_points_by_channel():
    operator = pw.Convolution2D(
        np.full((2, 2, 2, 1), 100, np.uint8),
        dtype="qu8",
        input_zero_point=128,
        weights_zero_point=[5, 90],
        output_zero_point=128,
        **scales(0.05, 0.02, 0.1),
    )
    assert flat(operator(np.full((1, 2, 2, 1), 130, np.uint8))) == [136, 129]


@pytest.mark.parametrize(
    ("x", "output_scale", "expected"),
    [([0, 1, 100], 0.25, [0, 4, 255]), ([23], 16, [1]), ([1, 3, 5], 2, [0, 2, 2])],
)
def test_requantization_rounds_once_and_to_even(x, output_scale, expected):
    operator = pw.Convolution2D(row([1], np.uint8), dtype="qu8", **scales(1, 1, output_scale))
    assert flat(operator(row(x, np.uint8))) == expected


def test_f16_accumulates_in_f32():
    operator = pw.Convolution2D(pixel([1, 1, 1]), dtype="f16")
    assert flat(operator(pixel([60000, 60000, -60000], np.float16))) == [60000]


def test_non_finite_values_pass_a_clamp_of_infinite_bounds():
    x = row([1, np.nan, np.inf])
    assert pw.Convolution2D(row([1]), output_max=np.inf)(x).tobytes() == x.tobytes()
    assert pw.MaxPooling2D(1)(x).tobytes() == x.tobytes()


def test_every_f16_value_survives_conversion_and_comparison():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 1, -1, 32)
    np.testing.assert_array_equal(pw.AveragePooling2D(1, dtype="f16")(x), x)
    assert pw.MaxPooling2D(1, dtype="f16")(x).tobytes() == x.tobytes()
    with np.errstate(invalid="ignore"):
        halves = x.astype(np.float32).reshape(1, 1, -1, 2, 32).mean(axis=3).astype(np.float16)
    np.testing.assert_array_equal(pw.AveragePooling2D((1, 2), dtype="f16")(x), halves)
