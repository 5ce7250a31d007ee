"""Each refusal names the operator, the value and the rule, and leaves nothing in the cache."""

import numpy as np
import pytest

import packwell as pw
from packwell.operators import create
from packwell_kernels.targets import TARGETS

WEIGHTS = np.ones((4, 3, 3, 2), np.float32)
BYTES = {"weights": WEIGHTS.astype(np.int8), "dtype": "qs8"}
BYTES |= {"input_scale": 1, "weights_scale": 1, "output_scale": 1}


@pytest.mark.parametrize("kind", [pw.Deconvolution2D, pw.Convolution2D])
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"weights": WEIGHTS[:, :0]}, "kernel height is 0"),
        ({"weights": WEIGHTS[..., :0]}, "input channel count is 0"),
        ({"weights": WEIGHTS[:0]}, "output channel count is 0"),
        ({"weights": WEIGHTS[0]}, r"shape of weights is \(3, 3, 2\)"),
        ({"weights": WEIGHTS.astype(np.float64)}, "dtype float64: with dtype='f32'"),
        ({"weights": None}, "weights is missing"),
        ({"weights": WEIGHTS * 1e6, "dtype": "f16"}, "1000000.0: it must be within the range"),
        ({"bias": np.ones(3, np.float32)}, r"bias is \(3,\): it must be \(4,\)"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": 1.5}, "stride is 1.5: it must be a whole number"),
        ({"stride": True}, "stride is True"),
        ({"stride": (1, 2, 3)}, r"\(height, width\)"),
        ({"dilation": (1, 0)}, "dilation is 0"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": (1, 1)}, "top, right, bottom, left"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 3}, "groups is 3: it must be a divisor of the 4"),
        ({"input_pixel_stride": 1}, "input_pixel_stride is 1: it must be at least the 2"),
        ({"output_pixel_stride": 3}, "output_pixel_stride is 3: it must be at least the 4"),
        ({"output_min": np.nan}, "output_min is nan"),
        ({"output_min": 1, "output_max": 1}, "below output_max"),
        ({"dtype": "f64"}, "dtype is 'f64': it must be one of f32, f16, qs8, qu8"),
        ({"strides": 2}, "'strides' is unknown"),
        ({"input_scale": 1}, "'input_scale' is unknown"),
        ({**BYTES, "output_scale": None}, "output_scale is missing"),
        *(({**BYTES, "input_scale": s}, "positive, finite") for s in (0, -1, np.inf, 1e-40)),
        ({**BYTES, "weights_scale": [1, 1]}, "one for each of 4"),
        ({**BYTES, "weights_scale": [1, 1, 0, 1]}, r"weights_scale\[2\] is 0"),
        ({**BYTES, "input_zero_point": 128}, "128: it must be a whole number from -128 to 127"),
        ({**BYTES, "output_max": 200}, "output_max is 200"),
        ({**BYTES, "bias": np.ones(4, np.float32)}, "must be int32"),
    ],
)
def test_at_creation(kind, parameters, message):
    cache = pw.WeightsCache()
    with pytest.raises(pw.InvalidParameter, match=f"^{kind.__name__}: .*{message}"):
        kind(**{"weights": WEIGHTS, **parameters}, cache=cache)
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.entries) == (0, 0, 0)


def up(**parameters):
    return pw.Deconvolution2D(WEIGHTS, **parameters)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: up(stride=2, adjustment=2), r"adjustment is \(2, 2\)"),
        (lambda: up(stride=2, dilation=(3, 1)).setup((1, 4, 4, 2), adjustment=2), "adjustment"),
        (lambda: up(stride=2, padding="same").setup((1, 4, 4, 2), adjustment=1), '"same"'),
        (lambda: up().setup((1, 0, 4, 2)), "input height is 0"),
        (lambda: up().setup((1, 4, 0, 2)), "input width is 0"),
        (lambda: up().setup((-1, 4, 4, 2)), "is -1"),
        (lambda: up().setup((4, 4, 2)), "4 axes"),
        (lambda: up().setup((1, 4, 4, 3)), "channel axis is 3"),
        (lambda: up().setup((1, 4, 4, 2), output_size=3), "'output_size' is unknown"),
        (lambda: up().setup((1, 4, 4, 2), pool=2), "ThreadPool"),
        (lambda: up(padding=2).setup((1, 2, 4, 2)), "output is empty"),
        (lambda: pw.Convolution2D(WEIGHTS).setup((1, 2, 4, 2)), "output is empty"),
        (lambda: up()(zeros(1, 4, 4, 2, dtype=np.float64)), "dtype float64: it must be float32"),
        (lambda: up().setup((1, 4, 4, 2)).run(zeros(1, 4, 5, 2)), r"shape \(1, 4, 5, 2\)"),
        (lambda: up()(zeros(1, 1, 1, 2), out=zeros(1, 3, 3, 5)), "out has shape"),
        (lambda: up()(zeros(1, 1, 1, 2), out=zeros(1, 3, 3, 4, dtype=int)), "out has dtype"),
        (lambda: up()(zeros(1, 1, 1, 2), out=[]), "out is list"),
        (lambda: up()(zeros(1, 1, 1, 2), out=np.broadcast_to(zeros(4), (1, 3, 3, 4))), "read-only"),
        (lambda: up()(zeros(1, 1, 1, 2), zeros(1, 3, 3, 4)), "it takes 1"),
        (lambda: pw.FullyConnected(zeros(2, 3)).setup(()), "one axis or more"),
        (lambda: pw.MaxPooling2D(), "pool_size is missing"),
        (lambda: pw.MaxPooling2D(0), "pool_size is 0"),
        (lambda: pw.MaxPooling2D(2, ceil_mode="no"), "true or false"),
        (lambda: pw.MaxPooling2D(2, padding=2), "wholly in the padding"),
        (lambda: pw.AveragePooling2D(2, padding=(0, 2, 0, 0))(zeros(1, 2, 2, 1)), "wholly in"),
        (lambda: pw.MaxPooling2D(2, 1, 2, 1)(zeros(1, 1, 1, 1)), "wholly in the padding"),
        (lambda: pw.MaxPooling2D(2, channels=0), "channels is 0"),
        (lambda: pw.MaxPooling2D(2)(zeros(1, 2, 2, 0)), "channel count is 0"),
        (lambda: pw.MaxPooling2D(2, output_pixel_stride=2)(zeros(1, 2, 2, 3)), "the 3 channels"),
        (lambda: pw.ArgmaxPooling2D(2, stride=1), "'stride' is unknown"),
        (lambda: pw.Unpooling2D(2, padding=(0, 0, 2, 0)), "below pool_size"),
        (lambda: pw.Unpooling2D(2)(zeros(1, 1, 1, 1)), r"takes 2 \(input, index\)"),
        (lambda: pw.Unpooling2D(2)(zeros(1, 1, 1, 1), np.uint32([[[[4]]]])), "index is 4"),
        (lambda: pw.ResizeBilinear2D(mode="cubic"), "mode is 'cubic'"),
        (lambda: pw.ResizeBilinear2D()(zeros(1, 2, 2, 1)), "output_size is missing"),
        (lambda: pw.ResizeBilinear2D(output_size=(0, 3)), "output_size is 0"),
        (lambda: pw.ThreadPool(0), "threads is 0"),
        (lambda: create("softmax", {}, {}), "type is 'softmax'"),
        (lambda: create("max_pooling2d", {"weights": WEIGHTS}, {}), "'weights' is unknown"),
        (lambda: create("convolution2d", {"weights": WEIGHTS}, {"cache": 1}), "'cache' is unknown"),
    ],
)
def test_invalid(attempt, message):
    with pytest.raises(pw.InvalidParameter, match=message):
        attempt()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: up(stride=1 << 24),
        lambda: up(dilation=1 << 23),
        lambda: up().setup((1, 1 << 24, 1, 2)),
        lambda: up(stride=1 << 12).setup((1, 1, 1 << 13, 2)),
        lambda: pw.ResizeBilinear2D(output_size=(1, 1 << 24)),
    ],
)
def test_a_side_of_2_to_the_24(attempt):
    with pytest.raises(pw.UnsupportedParameter, match=r"below 2\^24"):
        attempt()


@pytest.mark.parametrize(
    ("shape", "budget", "message"),
    [
        ((1, 9000, 9000, 2), pw.Budget(bytes=1 << 30), "bytes of outputs"),
        ((1, 100, 100, 2), pw.Budget(multiply_adds=1000), "749,088 multiply-adds"),
        ((1 << 60, 1, 1, 2), None, "bytes of outputs"),
    ],
)
def test_past_a_budget(shape, budget, message):
    with pytest.raises(pw.TooLarge, match=message):
        up().setup(shape, budget=budget)


@pytest.mark.parametrize(("name", "message"), [("sse9", "is unknown"), (None, "cannot run")])
def test_a_target_that_this_cpu_lacks(monkeypatch, name, message):
    name = name or next(name for name, row in TARGETS.items() if not row.runs_here)
    monkeypatch.setenv("PACKWELL_TARGET", name)
    with pytest.raises(pw.InvalidParameter, match=f"{name}.*{message}"):
        up()
