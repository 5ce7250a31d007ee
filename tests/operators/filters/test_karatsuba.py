"""Filters whose neighbouring outputs share products give the plain method's answers."""

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.conv.karatsuba.task import multiply_tiles
from packwell_kernels.runtime.program import KERNEL
from tests.graph.models import Net, noise
from tests.operators.checks import guarded_runs
from tests.operators.problems import Problem
from tests.support import reference

SIZES = (2, 29, 34), (1, 2, 3), (1, 1, 301)  # The second is too small to repay the method.
STRIDED = (2, 61, 47), (1, 5, 4), (1, 3, 601)
PROBLEMS = {
    "merged phases": Problem(True, SIZES, 21, 7, (8, 8), (4, 4), padding=(2, 1, 3, 2)),
    "ragged columns": Problem(True, SIZES, 16, 3, (10, 10), (5, 5), output_pixel_stride=4),
    "one axis": Problem(True, SIZES, 18, 40, (2, 4), (2, 2), padding=(0, 1, 0, 1), clamp=(40, 200)),
    "unstrided": Problem(True, SIZES, 16, 56, (3, 3), padding=(1, 0, 0, 1), bias=False),
    "3 taps": Problem(False, STRIDED, 19, 50, (3, 3), (2, 2), padding=(1,) * 4, clamp=(40, 200)),
    "4 taps": Problem(False, STRIDED, 16, 37, (4, 4), (2, 2), padding=(3, 0, 0, 5)),
    "few tiles": Problem(False, ((1, 26, 26),), 70, 130, (3, 4), (2, 2), input_pixel_stride=73),
}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_against_the_reference(target, dtype, name, pools):
    problem = PROBLEMS[name]
    operator = problem.check(dtype, pools)
    plan = operator.setup((*problem.shapes[0], operator.inputs[0].shape[3]))
    assert plan._program.table[:, KERNEL].tolist() == [multiply_tiles.address]


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_phases_that_take_different_methods(target, dtype, pools):
    geometry = (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), 1, (1, 1)
    Problem(True, SIZES, 16, 64, *geometry).check(dtype, pools)


@pytest.mark.parametrize("outlier", [np.inf, -np.inf, 3e38])
def test_differences_neither_overflow_nor_make_nan(outlier, pools):
    weights = (abs(noise(12, 8, 8, 16)) + 1) / 64
    x = noise(2, 20, 23, 16)
    x[1, 6::5, 3::7, 2] = x[1, 5::5, 4::7, 2] = outlier
    with np.errstate(over="ignore"):
        expected = reference.deconvolution(x.clip(-3e38, 3e38), weights, (4, 4), (1, 1), (0,) * 4)
    expected[abs(expected) > 1e30] *= abs(outlier) / 3e38
    for (actual,) in guarded_runs(pw.Deconvolution2D(weights, stride=4), [x], pools):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_model_with_a_residual():
    net, x, residual = Net(), noise(2, 24, 45, 38), noise(2, 52, 23, 19)
    weights, bias = noise(52, 24, 3, 3) / 16, noise(52)
    y = net.Conv(net.input(x), weights, bias, pads=[1] * 4, strides=[2, 2])
    y = net.Relu(net.Add(y, net.input(residual)))
    assert net.ops(y) == ["Layer"]
    x, weights = (np.moveaxis(each, 1, -1) for each in (x, weights))
    sums = reference.convolution(x, weights, (2, 2), (1, 1), (1,) * 4) + bias
    expected = np.maximum(np.moveaxis(sums, -1, 1) + residual, 0)
    np.testing.assert_allclose(net.run(y), expected, rtol=0, atol=1e-5)
