import numpy as np
import pytest
from hypothesis import example, given, settings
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

sizes = st.tuples(st.integers(1, 12), st.integers(1, 40))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@settings(max_examples=20)
@example(mode="half_pixel", batch=2, size=(30, 30), output=(91, 77), channels=21, spare=0)
@given(
    mode=st.sampled_from(["half_pixel", "align_corners", "tensorflow_legacy"]),
    batch=st.sampled_from([1, 2, 0]),
    size=sizes,
    output=sizes,
    channels=st.sampled_from([1, 3, 8, 21]),
    spare=st.sampled_from([0, 2]),
)
def test_resize(target, dtype, layout, pools, mode, batch, size, output, channels, spare):
    x = random_tensor(np.random.default_rng(channels), (batch, *size, channels), dtype)
    expected, axis = reference.resize(x, output, mode), layout.index("c")
    x, expected = (np.moveaxis(tensor, 3, axis) for tensor in (x, expected))
    operator = pw.ResizeBilinear2D(
        mode,
        layout,
        dtype=dtype,
        channels=channels,
        input_pixel_stride=channels + spare,
        output_pixel_stride=channels + spare // 2,
    )
    x = widened(x, channels + spare, axis)
    for (actual,) in guarded_runs(operator, [x], pools, output_size=output):
        assert_matches(actual, expected, TOLERANCES[dtype], axis=axis)


def test_the_same_size_keeps_every_value():
    x = np.float32([1, np.inf, -np.inf, np.nan, 3e38, 5]).reshape(1, 2, 3, 1)
    np.testing.assert_array_equal(pw.ResizeBilinear2D()(x, output_size=(2, 3)), x)
