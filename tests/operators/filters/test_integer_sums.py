"""No 8-bit sum wraps: it is right, or its weights are refused."""

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store
from tests.graph.models import Net
from tests.operators.checks import TYPES
from tests.support import reference

OWN = {"domain": "com.microsoft"}


def scales(taps):
    """With these, so many products of 255 x 255 give 128."""
    return {"input_scale": 1, "weights_scale": 1, "output_scale": taps * 255 * 255 / 128}


@pytest.mark.parametrize("taps", [33_025, 33_026, 66_050])
def test_the_largest_products(taps):
    full = np.full((1, taps), 255, np.uint8)
    assert pw.FullyConnected(full, dtype="qu8", **scales(taps))(full).item() == 128


@pytest.mark.parametrize("dtype", ["qs8", "qu8"])
@pytest.mark.parametrize(
    ("transposed", "groups", "shape"),
    [
        (False, 1, (5, 3, 3, 7000)),
        (False, 1, (1, 3, 3, 7040)),  # few outputs
        (False, 3, (3, 250, 250, 1)),  # depthwise
        (True, 1, (2, 5, 1, 20_000)),  # phases of three taps and of two
    ],
)
def test_extreme_sums_with_extreme_biases(target, dtype, transposed, groups, shape):
    low, high = np.iinfo(TYPES[dtype]).min, np.iinfo(TYPES[dtype]).max
    is_positive = np.arange(shape[0]) % 2 == 0
    weights = np.empty(shape, TYPES[dtype])
    weights[:] = np.where(is_positive, high, low)[:, None, None, None]
    zero_points = np.where(is_positive, low, high)
    bias = np.int32([2**31 - 1, -(2**31), -(2**31), 2**31 - 1, 7][: shape[0]])
    x = np.empty((2, *shape[1:3], groups * shape[3]), TYPES[dtype])
    x[0], x[1] = high, low
    operator = (pw.Deconvolution2D if transposed else pw.Convolution2D)(
        weights,
        bias,
        stride=2,
        groups=groups,
        dtype=dtype,
        input_scale=1,
        weights_scale=1,
        output_scale=2**26,
        input_zero_point=low + 9,
        weights_zero_point=zero_points,
        output_zero_point=low + 128,
    )
    centred = x.astype(np.int64) - (low + 9), weights - zero_points[:, None, None, None]
    if groups > 1:  # One window, for which the reference's loop over taps would be slow.
        sums = np.einsum("nyxc,cyxi->nc", *centred)[:, None, None]
    else:
        definition = reference.deconvolution if transposed else reference.convolution
        sums = definition(*centred, (2, 2), (1, 1), (0,) * 4)
    assert abs(sums).max() > 2**31
    expected = np.rint(np.float32(sums + bias) * 2.0**-26) + (low + 128)
    np.testing.assert_array_equal(operator(x), expected)


def test_only_weights_that_could_overflow_are_refused():
    cache, weights = pw.WeightsCache(), np.full((2, 100_000), 160, np.uint8)
    x = np.full(100_000, 255, np.uint8)
    assert pw.FullyConnected(weights, dtype="qu8", **scales(100_000))(x).tolist() == [80, 80]
    weights[1] = 170
    with pytest.raises(pw.UnsupportedParameter, match=r"channel 1 can range over 4,335,000,000"):
        pw.FullyConnected(weights, dtype="qu8", cache=cache, **scales(100_000))
    assert cache.stats().misses == 0


def test_a_stored_operator_is_right_or_fails_by_name(tmp_path, monkeypatch):
    depths = {"deep": 40_000, "too-deep": 70_000}
    with Store(tmp_path) as store, monkeypatch.context() as earlier_release:
        earlier_release.setattr("packwell.operators.filters.integer_sums.SAFE_PRODUCTS", 10**9)
        for name, taps in depths.items():
            tensors = {"weights": np.full((1, taps), 255, np.uint8)}
            store.put_operator(name, "fully_connected", {"dtype": "qu8", **scales(taps)}, tensors)
        store.caches.finalize("default", "hard")
    with Store(tmp_path) as store:
        assert [each.name for each in store.restore_all()] == ["too-deep"]
        assert store.get("deep").runner(np.full(depths["deep"], 255, np.uint8)).item() == 128
        with pytest.raises(pw.InvalidState, match=r"too-deep.*32 bits"):
            store.get("too-deep")


def integer_product(op, value, is_constant):
    """A model of 40,000 products of 255 and `value`, and its output's name."""
    net, shape = Net(), (1, 40_000, 1, 1) if op == "ConvInteger" else (40_000, 1)
    weights = np.full(shape, value, np.uint8)
    x = net.input(np.full(shape if op == "ConvInteger" else (1, 40_000), 255, np.uint8))
    given = x, weights if is_constant else net.input(weights)
    if op == "MatMulIntegerToFloat":
        return net, net.MatMulIntegerToFloat(*given, 1.0, 1.0, **OWN)
    return net, getattr(net, op)(*given)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("op", ["ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"])
def test_integer_layers_of_models(op, is_constant):
    net, y = integer_product(op, 200, is_constant)
    assert net.run(y).item() == 40_000 * 255 * 200
    net, y = integer_product(op, 255, is_constant)
    refusal = pw.UnsupportedParameter if is_constant else pw.InvalidParameter
    with pytest.raises(refusal, match="2,601,000,000"):
        net.run(y)


@pytest.mark.parametrize("taps", [33_026, 70_000])
def test_a_statically_quantized_layer(taps):
    net, zero = Net(), np.uint8(0)
    x, weights = net.input(np.full((1, taps), 255, np.uint8)), np.full((taps, 1), 255, np.uint8)
    y = net.QLinearMatMul(x, 1.0, zero, weights, 1.0, zero, scales(taps)["output_scale"], zero)
    assert net.run(y).item() == 128


def test_the_largest_pooling_window():
    x = np.full((1, 2048, 4096, 1), 255, np.uint8)
    assert pw.AveragePooling2D((2048, 4096), dtype="qu8")(x).item() == 255
