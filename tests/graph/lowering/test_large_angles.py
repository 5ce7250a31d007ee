"""Sin and Cos agree with NumPy at every finite angle."""

import numpy as np
import pytest

import packwell as pw
from tests.graph.models import Net


def assert_as_numpy(x):
    net = Net()
    given = net.input(x)
    model = pw.Model(net.file(net.Sin(given), net.Cos(given)))
    for actual, function in zip(model.run(net.feeds).values(), (np.sin, np.cos), strict=True):
        with np.errstate(invalid="ignore"):
            expected = function(x.astype(np.float64))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-7)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37)


def test_angles_of_every_size(target):
    anything = np.random.default_rng(0).integers(2**32, size=100_001, dtype=np.uint32).view("f4")
    named = [1e16, 1.7e18, 3.4028235e38, 2**22, 2**22 - 0.25, 0, np.inf, np.nan]
    # These come closest of all to a multiple of pi / 2, so their results need the most bits.
    named += [16367173 * 2.0**72, 16367173 * 2.0**73, 10741887 * 2.0**11, 252.89820861816406]
    assert_as_numpy(
        np.concatenate(
            [anything[np.isfinite(anything)], np.float32([named, np.negative(named)]).ravel()]
        )
    )


@pytest.mark.soak
@pytest.mark.parametrize("exponent", range(126, 255, 4))
def test_every_angle_of_one_exponent(exponent):
    assert_as_numpy((np.arange(2**23, dtype=np.uint32) + (exponent << 23)).view("f4"))
