"""Pooling and unpooling against the reference."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import packwell as pw
from tests.operators.checks import (
    TOLERANCES,
    TYPES,
    assert_matches,
    guarded_runs,
    random_tensor,
    widened,
)
from tests.support import reference

pytestmark = pytest.mark.parametrize("dtype", TYPES)


@st.composite
def cases(draw, dtype, tiled=False):
    """An input, the parameters, and the windows along each axis."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    channels, spare = draw(st.sampled_from([37, 1, 64, 5])), draw(st.sampled_from([0, 3]))
    shape = draw(st.sampled_from([1, 2, 0])), draw(st.integers(1, 7)), draw(st.integers(1, 40))
    x = random_tensor(rng, (*shape, channels), dtype)
    size = draw(st.integers(1, 4)), draw(st.sampled_from([3, 2, 1, 9]))
    top, bottom, left, right = (draw(st.integers(0, n - 1)) for n in size for _ in range(2))
    parameters = {"pool_size": size, "padding": (top, right, bottom, left), "dtype": dtype}
    parameters |= {"channels": channels, "input_pixel_stride": channels + spare}
    parameters |= {"output_pixel_stride": channels + 2 * spare}
    if not tiled:
        parameters["stride"] = draw(st.integers(1, 3)), draw(st.sampled_from([2, 1, 5]))
        parameters["dilation"] = draw(st.sampled_from([(1, 1), (2, 1), (1, 2)]))
        parameters["ceil_mode"] = draw(st.booleans())
    windows = [
        reference.pooling_windows(
            shape[1 + axis],
            size[axis],
            parameters.get("stride", size)[axis],
            parameters.get("dilation", (1, 1))[axis],
            *sides,
            parameters.get("ceil_mode", False),
        )
        for axis, sides in enumerate([(top, bottom), (left, right)])
    ]
    for length, axis in zip(shape[1:], windows, strict=True):
        assume(axis and all(any(0 <= i < length for i in window) for window in axis))
    return x, parameters, windows


def with_special_values(x):
    """Many ties, and for floats some NaN and much negative infinity."""
    if x.dtype.kind != "f":
        return x & x.dtype.type(0xC0 - 256 * (x.dtype.kind == "i"))
    return np.select([x > 0.97, x < 0], [np.nan, -np.inf], np.round(x, 1)).astype(x.dtype)


def runs(kind, parameters, x, pools, *others):
    inputs = [widened(x, parameters["input_pixel_stride"]), *others]
    return guarded_runs(kind(**parameters), inputs, pools)


@settings(max_examples=12)
@given(data=st.data(), special=st.booleans(), clamped=st.booleans())
def test_max_pooling(target, dtype, pools, data, special, clamped):
    x, parameters, windows = data.draw(cases(dtype))
    x = with_special_values(x) if special else x
    expected = reference.pool(x, *windows, lambda values, *_: values.max(axis=0))
    if clamped:
        low, high = (0.5, 0.75) if TOLERANCES[dtype] else (90, 120)
        parameters |= {"output_min": low, "output_max": high}
        expected = np.clip(expected, low, high)
    for (actual,) in runs(pw.MaxPooling2D, parameters, x, pools):
        assert_matches(actual, expected, 0)


@settings(max_examples=12)
@given(data=st.data(), counts_padding=st.booleans())
def test_average_pooling(target, dtype, pools, data, counts_padding):
    x, parameters, windows = data.draw(cases(dtype))
    _, right, bottom, _ = parameters["padding"]
    zero = 0 if TOLERANCES[dtype] else 9
    bounds = (-0.5, 0.25) if TOLERANCES[dtype] else (3, 125)

    def mean(values, taps, ys, xs):
        padded = sum(y < x.shape[1] + bottom for y in ys) * sum(i < x.shape[2] + right for i in xs)
        count = padded if counts_padding else len(taps)
        average = (values.sum(axis=0) + zero * (count - len(taps))) / count
        return np.clip(average if TOLERANCES[dtype] else np.rint(average), *bounds)

    parameters |= {"count_include_pad": counts_padding, **({"input_zero_point": 9} if zero else {})}
    parameters |= {"output_min": bounds[0], "output_max": bounds[1]}
    expected = reference.pool(x, *windows, mean)
    for (actual,) in runs(pw.AveragePooling2D, parameters, x, pools):
        assert_matches(actual, expected, TOLERANCES[dtype])


@settings(max_examples=8)
@given(data=st.data())
def test_argmax_pooling(target, dtype, pools, data):
    x, parameters, windows = data.draw(cases(dtype, tiled=True))
    x = with_special_values(x)

    def position(values, taps, ys, xs):
        return np.array([kx * len(ys) + ky for ky, kx in taps])[values.argmax(axis=0)]

    largest = reference.pool(x, *windows, lambda values, *_: values.max(axis=0))
    where = reference.pool(x, *windows, position)
    for values, index in runs(pw.ArgmaxPooling2D, parameters, x, pools):
        assert_matches(values, largest, 0)
        assert index.dtype == np.uint32
        np.testing.assert_array_equal(index, where)


@settings(max_examples=12)
@given(data=st.data())
def test_unpooling(target, dtype, pools, data):
    x, parameters, _ = data.draw(cases(dtype, tiled=True))
    x, size, padding = x[:, :3, :4], parameters["pool_size"], parameters["padding"]
    assume(x.shape[1] * size[0] > sum(padding[::2]) and x.shape[2] * size[1] > sum(padding[1::2]))
    index = np.random.default_rng(0).integers(0, size[0] * size[1], x.shape, np.uint32)
    if zero := 0 if TOLERANCES[dtype] else 100:
        parameters["output_zero_point"] = zero
    expected = reference.unpool(x, index, size, padding, zero)
    for (actual,) in runs(pw.Unpooling2D, parameters, x, pools, index):
        assert_matches(actual, expected, 0)


def test_threads_share_a_large_image(dtype, pools):
    x = random_tensor(np.random.default_rng(0), (2, 64, 66, 64), dtype)
    expected = x.reshape(2, 32, 2, 33, 2, 64).max(axis=(2, 4))
    for (actual,) in guarded_runs(pw.MaxPooling2D(2, dtype=dtype), [x], pools):
        np.testing.assert_array_equal(actual, expected)
