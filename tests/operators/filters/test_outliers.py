"""An outlier in a filter's input changes only the outputs whose windows hold it."""

import numpy as np
import pytest

import packwell as pw
from tests.graph.models import Net, noise
from tests.operators.checks import TYPES, guarded_runs
from tests.support import reference
from tests.support.guard import GuardedWeights

# name: transposed, groups, a group's inputs and outputs, kernel, stride, padding
WINOGRAD = {
    "4 x 4 tiles": (False, 1, 24, 43, 3, 1, (1, 1, 1, 1)),
    "wide padding": (False, 1, 9, 8, 3, 1, (4, 0, 3, 5)),
    "2 x 2 tiles": (False, 1, 150, 131, 3, 1, (0, 2, 1, 1)),
    "merged phases": (True, 1, 50, 3, 4, 2, (1, 2, 3, 1)),
    "phases of 3 taps": (True, 1, 10, 5, 6, 2, (2, 2, 2, 2)),
    "separate phases": (True, 1, 70, 67, 4, 2, (1, 0, 2, 3)),
}
KARATSUBA = {
    "shared on one axis and on both": (True, 1, 17, 64, 3, 2, (1, 0, 0, 1)),
    "shared by many phases": (True, 1, 16, 5, 8, 4, (2, 3, 1, 2)),
    "shared across a stride": (False, 1, 20, 50, 3, 2, (1, 1, 1, 1)),
}
OTHERS = {
    "stem": (False, 1, 3, 10, 5, 2, (2, 2, 2, 2)),
    "few outputs": (False, 1, 24, 1, 3, 1, (1, 1, 1, 1)),
    "small groups": (False, 8, 2, 2, 3, 1, (1, 1, 1, 1)),
    "groups": (False, 3, 5, 7, 3, 1, (1, 1, 1, 1)),
    "depthwise": (False, 11, 1, 2, 3, 2, (1, 1, 1, 1)),
    "lanes to a column": (True, 1, 18, 1, 2, 2, (0, 0, 0, 0)),
    "uneven phases": (True, 1, 6, 3, 5, 3, (1, 0, 0, 1)),
    "gaps": (True, 2, 3, 2, 2, 3, (0, 0, 0, 0)),
    "depthwise phases": (True, 9, 1, 1, 3, 2, (1, 1, 1, 1)),
}
OUTLIERS = {
    "f32": [np.nan, np.inf, -np.inf, -3.4e38, 1e20, 1e9, -1e6, 1e4, 300],
    "f16": [np.nan, np.inf, -65504, 3000, 100],
}
TOLERANCES = {"f32": 2e-4, "f16": 3e-2}  # of the size that its own window gives a sum


class Layer:
    def __init__(self, geometry, dtype):
        transposed, self.groups, inputs, outputs, kernel, stride, self.padding = geometry
        self.dtype, self.stride, self.channels = dtype, stride, self.groups * inputs
        weights = noise(self.groups * outputs, kernel, kernel, inputs) / (4 * kernel * inputs)
        self.weights = weights.astype(TYPES[dtype])
        self.definition = reference.deconvolution if transposed else reference.convolution
        self.operator = (pw.Deconvolution2D if transposed else pw.Convolution2D)(
            self.weights,
            stride=stride,
            padding=self.padding,
            groups=self.groups,
            dtype=dtype,
            cache=GuardedWeights(),
        )

    def sums(self, x, weights):
        return self.definition(x, weights, (self.stride,) * 2, (1, 1), self.padding, self.groups)

    def check(self, x, pools):
        """Each output is as accurate as its own window allows, whatever lies outside it."""
        x = x.astype(TYPES[self.dtype])
        finite = np.where(np.isfinite(x), x, 0)
        is_spoilt = self.sums(~np.isfinite(x) * 1.0, np.ones_like(self.weights)) > 0
        expected = self.sums(finite, self.weights)
        squares = np.full(self.weights.shape, np.square(self.weights, dtype=float).mean())
        size = np.sqrt(self.sums(np.square(finite, dtype=float), squares))
        allowed = TOLERANCES[self.dtype] * size + np.finfo(x.dtype).smallest_subnormal
        results = [y.copy() for (y,) in guarded_runs(self.operator, [x], pools)]
        np.testing.assert_array_equal(~np.isfinite(results[0]), is_spoilt)
        np.testing.assert_array_less((abs(results[0] - expected) / allowed)[~is_spoilt], 1)
        for other in results[1:]:
            np.testing.assert_array_equal(other, results[0])


@pytest.mark.parametrize("dtype", OUTLIERS)
@pytest.mark.parametrize("name", [*WINOGRAD, *KARATSUBA, *OTHERS])
def test_an_outlier_stays_in_its_windows(target, name, dtype, pools):
    layer, rng = Layer((WINOGRAD | KARATSUBA | OTHERS)[name], dtype), np.random.default_rng(0)
    height = 40 if name in KARATSUBA else 13  # A smaller image would not take that method.
    x = noise(len(OUTLIERS[dtype]), height, 18, layer.channels)
    for image, outlier in zip(x, OUTLIERS[dtype], strict=True):
        image[rng.integers(height), rng.integers(9), rng.integers(layer.channels)] = outlier
        image[rng.integers(height), 9 + rng.integers(9)] = outlier
    layer.check(x, pools)


@pytest.mark.parametrize("name", WINOGRAD)
def test_an_outlier_is_judged_by_the_data_round_it(name, pools):
    layer = Layer(WINOGRAD[name], "f32")
    scales = np.float32([0, 1e-26, 1e-22, 1e-15, 1e-9, 1e9, 1e17, 1e25])
    x = noise(len(scales), 9, 10, layer.channels) * scales[:, None, None, None]
    x[:, 5, 4] = np.where(scales, scales * 1e7, 1e9)[:, None]
    layer.check(x, pools)


@pytest.mark.parametrize("dtype", OUTLIERS)
@pytest.mark.parametrize("name", WINOGRAD)
def test_regions_without_data(name, dtype, pools):
    layer, fillers = Layer(WINOGRAD[name], dtype), [0, np.nan, np.finfo(TYPES[dtype]).min]
    x = np.maximum(noise(len(fillers), 21, 30, layer.channels), 0)
    for image, filler in zip(x, fillers, strict=True):
        image[np.add.outer(2 * np.arange(21), np.arange(30)) < 33] = filler
        image[12:, 25] = filler
        image[2, 7, -1] = 1  # Not every tile of the region is uniform.
    layer.check(x, pools)


@pytest.mark.parametrize("dtype", OUTLIERS)
@pytest.mark.parametrize("tap", range(9))
def test_a_zero_weight_hides_an_outlier(tap, dtype):
    weights = noise(16, 3, 3, 16).astype(TYPES[dtype]) / 12
    weights[:, tap // 3, tap % 3] = 0
    x = noise(1, 3, 4, 16).astype(TYPES[dtype])
    expected = reference.convolution(x, weights, (1, 1), (1, 1), (0,) * 4)
    x[0, tap // 3, tap % 3] = np.finfo(x.dtype).min
    x[0, :, 3] = expected[0, 0, 1] = np.nan
    actual = pw.Convolution2D(weights, dtype=dtype)(x)
    np.testing.assert_allclose(actual, expected, atol=5e-3 if dtype == "f16" else 1e-5)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -3.4e38, 1e9])
def test_an_outlier_in_a_model_with_a_residual(outlier):
    net, x = Net(), noise(1, 64, 32, 32)
    x[0, 5, 13, 18] = outlier
    y = net.Conv(net.input(x), noise(64, 64, 3, 3) / 24, noise(64), pads=[1] * 4)
    y = net.Relu(net.Add(y, net.input(noise(1, 64, 32, 32, seed=1))))
    assert net.ops(y) == ["Layer"]
    actual = net.run(y)
    x[0, 5, 13, 18] = 0
    expected = net.run(y)
    actual[:, :, 12:15, 17:20] = expected[:, :, 12:15, 17:20]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "size"), [({"mode": "linear", "antialias": 1}, 10), ({"mode": "cubic"}, 72)]
)
def test_a_nan_in_a_resize_reaches_only_the_outputs_that_weigh_it(attributes, size):
    net, x = Net(), np.zeros((1, 1, 1, 24), np.float32)
    y = net.Resize(net.input(x), "", "", [1, 1, 1, size], **attributes)
    for place in (0, 7, 12):
        x[..., place] = 1
        is_weighed = net.run(y) != 0
        x[..., place] = np.nan
        np.testing.assert_array_equal(np.isnan(net.run(y)), is_weighed)
        x[..., place] = 0
