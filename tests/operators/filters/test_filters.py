"""Convolutions, deconvolutions and fully connected layers against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packwell as pw
from tests.operators.checks import TOLERANCES, TYPES, assert_matches, guarded_runs, random_tensor
from tests.operators.problems import Problem
from tests.support import reference

every_type = pytest.mark.parametrize("dtype", TYPES)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def problems(draw, transposed, depthwise=False):
    channels = st.integers(1, 3) | st.integers(4, 70)
    groups = draw(st.sampled_from([2, 5, 19, 32]) if depthwise else st.sampled_from([1, 1, 2, 3]))
    group_in = 1 if depthwise else draw(channels)
    group_out = draw(st.sampled_from([1, 1, 2, 3, 17]) if depthwise else channels)
    kernel, stride = draw(pairs(1, 5)), draw(pairs(1, 3) | pairs(1, 7))
    dilation = draw(st.just((1, 1)) | pairs(1, 4))
    size = list(draw(pairs(1, 13)))
    before, after = list(draw(pairs(0, 4))), list(draw(pairs(0, 4)))
    adjustment = tuple(
        draw(st.integers(0, max(each) - 1)) for each in zip(stride, dilation, strict=True)
    )
    for axis in (0, 1):
        extent = (kernel[axis] - 1) * dilation[axis] + 1
        if transposed:
            spare = stride[axis] * (size[axis] - 1) + adjustment[axis] + extent - 1
            before[axis] = min(before[axis], spare)
            after[axis] = min(after[axis], spare - before[axis])
        else:
            size[axis] += max(0, extent - before[axis] - after[axis] - 1)
    spare_in, spare_out = draw(st.just((0, 0)) | pairs(0, 5))
    return Problem(
        transposed,
        ((draw(st.sampled_from([1, 2, 1, 3, 0])), *size), (1, size[0] + 1, size[1] + 9)),
        group_in,
        group_out,
        kernel,
        stride,
        dilation,
        (before[0], after[1], after[0], before[1]),
        groups,
        adjustment,
        groups * group_in + spare_in,
        groups * group_out + spare_out,
        # An epilogue multiplies the kernels to compile, so depthwise keeps to one.
        clamp=draw(st.sampled_from([(40, 200)] if depthwise else [(0, 255), (40, 200)])),
        bias=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.breadth
@every_type
@pytest.mark.parametrize("transposed", [True, False], ids=["deconvolution", "convolution"])
@settings(max_examples=25)
@given(data=st.data())
def test_random_geometries(target, dtype, transposed, pools, data):
    data.draw(problems(transposed)).check(dtype, pools)


@pytest.mark.breadth
@every_type
@pytest.mark.parametrize("transposed", [True, False], ids=["deconvolution", "convolution"])
@settings(max_examples=10)
@given(data=st.data())
def test_random_depthwise_geometries(target, dtype, transposed, pools, data):
    data.draw(problems(transposed, depthwise=True)).check(dtype, pools)


LARGE = {
    "winograd-4": Problem(False, ((2, 37, 45), (1, 1, 1)), 24, 43, (3, 3), padding=(1, 1, 1, 1)),
    "winograd-2": Problem(
        False, ((1, 9, 7),), 150, 131, (3, 3), padding=(0, 2, 1, 1), clamp=(9, 99)
    ),
    "winograd-wide": Problem(
        False, ((1, 14, 700),), 9, 12, (3, 3), input_pixel_stride=11, output_pixel_stride=13
    ),
    "stem": Problem(False, ((1, 150, 131),), 3, 32, (7, 7), (2, 2), padding=(3, 3, 3, 3), seed=1),
    "pointwise": Problem(False, ((3, 40, 41),), 48, 40, (1, 1), seed=2),
    "few-rows": Problem(False, ((1, 3, 3),), 300, 520, (1, 1), (2, 2)),
    "audio": Problem(
        False, ((1, 1, 5000),), 16, 16, (1, 7), dilation=(1, 12), padding=(0, 36, 0, 36)
    ),
    "far-taps": Problem(False, ((1, 5, 9),), 4, 4, (3, 3), dilation=(40, 70), padding=(40, 70) * 2),
    "fcn": Problem(True, ((1, 9, 11),), 21, 21, (16, 16), (8, 8), padding=(4, 3, 4, 5), seed=4),
    "decoder": Problem(True, ((2, 50, 60),), 16, 12, (3, 3), (2, 2), padding=(1, 1, 1, 1)),
    "to-rgb": Problem(True, ((1, 40, 33),), 32, 3, (9, 9), (3, 3), padding=(4, 4, 4, 4), seed=5),
    "winograd-2-taps": Problem(True, ((2, 20, 23),), 50, 3, (4, 4), (2, 2), padding=(1, 2, 3, 1)),
    "winograd-phases": Problem(True, ((1, 5, 4),), 70, 130, (6, 3), (2, 1), padding=(3, 0, 1, 1)),
    "winograd-apart": Problem(True, ((2, 5, 6),), 70, 67, (4, 4), (2, 2), padding=(1, 0, 2, 3)),
    "from-one-pixel": Problem(True, ((2, 1, 1), (1, 2, 3)), 20, 40, (6, 4), dilation=(2, 1)),
    "depthwise-long": Problem(True, ((1, 3, 300),), 1, 1, (4, 4), (2, 2), groups=40),
    "depthwise": Problem(False, ((2, 45, 47),), 1, 1, (3, 3), padding=(1,) * 4, groups=40, seed=1),
    "depthwise-wide": Problem(False, ((1, 12, 30),), 1, 1, (2, 9), groups=40),
}


@every_type
@pytest.mark.parametrize("name", LARGE)
def test_layers_of_many_blocks(target, dtype, name, pools):
    LARGE[name].check(dtype, pools)


@every_type
@settings(max_examples=12)
@given(
    rows=st.sampled_from([(), (1,), (0,), (2,), (5,), (7,), (2, 3, 9)]),
    inputs=st.integers(1, 90),
    outputs=st.integers(1, 90),
)
def test_fully_connected(target, dtype, pools, rows, inputs, outputs):
    rng = np.random.default_rng(inputs)
    weights, x = (random_tensor(rng, (*n, inputs), dtype) for n in ((outputs,), rows))
    expected, scales = x.astype(np.float64) @ weights.T.astype(np.float64), {}
    if not TOLERANCES[dtype]:
        scales = {"input_scale": 1, "weights_scale": 1, "output_scale": 128 * inputs}
        limits = np.iinfo(x.dtype)
        expected = reference.requantize(expected, 1 / (128 * inputs), 0, limits.min, limits.max)
    for (actual,) in guarded_runs(pw.FullyConnected(weights, dtype=dtype, **scales), [x], pools):
        assert_matches(actual, expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("kind", "weights", "parameters", "path"),
    [
        (pw.Deconvolution2D, (4, 3, 3, 4), {"stride": 2}, "subconv2d"),
        (pw.Deconvolution2D, (4, 1, 1, 4), {"stride": (1, 3)}, "subconv2d"),
        (pw.Deconvolution2D, (4, 3, 3, 4), {}, "igemm"),
        (pw.Deconvolution2D, (4, 3, 3, 4), {"stride": 2, "dilation": 2}, "igemm"),
        (pw.Convolution2D, (4, 3, 3, 4), {}, "igemm"),
        (pw.Convolution2D, (4, 1, 1, 4), {}, "gemm"),
        (pw.Convolution2D, (8, 3, 3, 1), {"groups": 4}, "depthwise"),
        (pw.Convolution2D, (16, 3, 3, 16), {}, "winograd"),
    ],
)
def test_paths(kind, weights, parameters, path):
    operator = kind(np.ones(weights, np.float32), **parameters)
    assert operator.setup((1, 5, 5, operator.inputs[0].shape[3])).path == path


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 2, (0, 1, 1, 0)), (4, 1, (1, 2, 2, 1)), (2, 3, (0,) * 4)]
)
def test_same_padding_of_a_deconvolution(kernel, stride, padding):
    rng = np.random.default_rng(0)
    weights, x = (random_tensor(rng, s, "f32") for s in ((5, kernel, kernel, 3), (1, 4, 6, 3)))
    extra = (max(0, stride - kernel),) * 2
    expected = reference.deconvolution(x, weights, (stride,) * 2, (1, 1), padding, 1, extra)
    assert expected.shape == (1, 4 * stride, 6 * stride, 5)
    assert_matches(pw.Deconvolution2D(weights, stride=stride, padding="same")(x), expected, 1e-4)


def test_same_padding_of_a_convolution():
    rng = np.random.default_rng(0)
    weights, x = (random_tensor(rng, shape, "f32") for shape in ((5, 3, 3, 3), (1, 6, 7, 3)))
    expected = reference.convolution(x, weights, (2, 2), (1, 1), (0, 1, 1, 1))
    assert_matches(pw.Convolution2D(weights, stride=2, padding="same")(x), expected, 1e-4)


def test_an_infinite_input_reaches_only_its_own_outputs(target):
    x = np.zeros((1, 5, 5, 2), np.float32)
    x[0, 2, 2, 0] = np.inf
    expected = np.zeros((1, 11, 11, 3))
    expected[0, 4:7, 4:7] = np.inf
    y = pw.Deconvolution2D(np.ones((3, 3, 3, 2), np.float32), stride=2)(x)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("size", [60_000, 1e-4])
def test_f16_weights_at_the_ends_of_their_range_survive_winograd(size):
    rng = np.random.default_rng(0)
    weights = (random_tensor(rng, (16, 3, 3, 16), "f32") * size).astype(np.float16)
    x = (random_tensor(rng, (1, 9, 9, 16), "f32") * 0.1 / size**0.5).astype(np.float16)
    expected = reference.convolution(x, weights, (1, 1), (1, 1), (0,) * 4)
    assert_matches(pw.Convolution2D(weights, dtype="f16")(x), expected, 2e-3)


def test_a_stride_far_above_the_kernel_packs_no_more_than_the_kernel():
    operator = pw.Deconvolution2D(np.ones((1, 1, 1, 1), np.float32), np.float32([7]), stride=10**6)
    assert operator.entry.nbytes < 1024
    y = operator(np.float32([1, 2]).reshape(1, 1, 2, 1)).ravel()
    assert (len(y), y[0], y[-1], set(y[1:-1])) == (10**6 + 1, 8, 9, {7})


@every_type
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "kernel"),
    [(1, 32, 1, 5), (1, 24, 2, 3), (1, 12, 1, 9), (8, 2, 2, 3), (12, 4, 4, 2), (4, 8, 8, 3)],
)
def test_filters_with_few_outputs_in_a_group(target, dtype, pools, groups, inputs, outputs, kernel):
    for seed, stride, dilation in [(inputs, (1, 1), (1, 1)), (outputs, (2, 2), (1, 2))]:
        shapes = (2, 19, 23), (1, 11, 140)
        geometry = (kernel, kernel), stride, dilation, (1, 2, 0, 3), groups, (0, 0)
        pitches = groups * inputs + 3, groups * outputs + 1
        problem = Problem(False, shapes, inputs, outputs, *geometry, *pitches, (40, 200), seed=seed)
        problem.check(dtype, pools)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize(
    ("transposed", "groups", "inputs", "outputs", "kernel"),
    [(True, 1, 24, 1, 2), (True, 1, 18, 2, 3), (False, 1, 52, 1, 1), (False, 3, 16, 2, 2)],
)
def test_columns_of_several_lanes(
    target, dtype, pools, transposed, groups, inputs, outputs, kernel
):
    shapes, geometry = ((2, 9, 13), (1, 2, 2)), ((kernel, kernel), (2, 2), (1, 1), (1, 0, 0, 1))
    Problem(transposed, shapes, inputs, outputs, *geometry, groups).check(dtype, pools)


@every_type
def test_a_very_deep_filter(target, dtype, pools):
    geometry = (2, 2), (1, 1), (1, 1), (1, 0, 0, 1), 1, (0, 0)
    Problem(False, ((1, 7, 7),), 1031, 70, *geometry).check(dtype, pools)
