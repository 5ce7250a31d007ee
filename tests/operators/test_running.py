"""Arrays as callers hold them, threads, and what an operator shares through the cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packwell as pw
from packwell.operators import OPERATORS, Source, create
from packwell_kernels.codegen import compiler
from tests.operators.checks import assert_matches, random_tensor
from tests.support import reference

RNG = np.random.default_rng(0)
WEIGHTS, X = (random_tensor(RNG, shape, "f32") for shape in ((6, 3, 3, 6), (2, 7, 7, 6)))
SCALES = {"input_scale": 1, "weights_scale": 1, "output_scale": 100}


def misaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "sliced": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "big-endian": lambda array: array.astype(">f4"),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_memory_layout(layout):
    plain, other = pw.Deconvolution2D(WEIGHTS), pw.Deconvolution2D(layout(WEIGHTS))
    assert other.entry.key == plain.entry.key
    np.testing.assert_array_equal(other(layout(X)), plain(X))
    if (out := layout(np.zeros_like(plain(X)))).flags.writeable:
        assert plain(X, out=out) is out
        np.testing.assert_array_equal(out, plain(X))


def test_the_output_may_be_the_input():
    operator, x = pw.Convolution2D(WEIGHTS, padding=1), X.copy()
    np.testing.assert_array_equal(operator(x, out=x), operator(X))


def test_unused_channels_of_a_new_output_are_zero():
    y = pw.Convolution2D(WEIGHTS, output_pixel_stride=9)(X)
    assert y[..., :6].all() and not y[..., 6:].any()


def test_an_operator_is_immutable_and_keeps_no_array_of_the_caller():
    weights = WEIGHTS.copy()
    operator = pw.Convolution2D(weights)
    before = operator(X)
    weights[:] = 0
    operator.parameters["stride"] = 2
    np.testing.assert_array_equal(operator(X), before)
    with pytest.raises(AttributeError, match="immutable"):
        operator.entry = None


def test_a_setup_option_overrides_its_default_for_that_call():
    operator = pw.Deconvolution2D(WEIGHTS, stride=3, adjustment=1)
    sizes = [operator(X, **each).shape[1:3] for each in ({}, {"adjustment": "0,2"}, {})]
    assert sizes == [(22, 22), (21, 23), (22, 22)]


def test_many_threads_share_one_operator_and_one_pool():
    operator, pool = pw.Deconvolution2D(WEIGHTS, stride=2), pw.ThreadPool(3)
    inputs = [random_tensor(RNG, (1, 60 + size, 70, 6), "f32") for size in range(4)]
    expected = [operator(x, pool=pw.ThreadPool(1)) for x in inputs]
    with ThreadPoolExecutor(12) as callers:
        outputs = list(callers.map(lambda x: operator(x, pool=pool), inputs * 60))
    for actual, wanted in zip(outputs, expected * 60, strict=True):
        np.testing.assert_array_equal(actual, wanted)


EVERY_TYPE = {
    "deconvolution2d": ({"weights": WEIGHTS}, {"stride": 2, "adjustment": [1, 0]}),
    "convolution2d": ({"weights": WEIGHTS[..., :1]}, {"groups": 6, "output_min": 0}),
    "fully_connected": ({"weights": WEIGHTS[:, 0, 0]}, {}),
    "max_pooling2d": ({}, {"pool_size": 2, "padding": "same"}),
    "average_pooling2d": ({}, {"pool_size": "3,2", "count_include_pad": True}),
    "argmax_pooling2d": ({}, {"pool_size": 2}),
    "unpooling2d": ({}, {"pool_size": 2, "padding": 1}),
    "resize_bilinear2d": ({}, {"output_size": 5}),
}


@pytest.mark.parametrize("kind", OPERATORS)
def test_parameters_make_the_same_operator_again(kind):
    tensors, parameters = EVERY_TYPE[kind]
    first = create(kind, tensors, parameters)
    second = create(kind, tensors, json.loads(json.dumps(first.parameters)))
    inputs = [X, np.ones(X.shape, np.uint32)][: len(first.inputs)]
    assert second.parameters == first.parameters
    np.testing.assert_equal(second(*inputs), first(*inputs))


@pytest.mark.parametrize("kind", OPERATORS)
def test_a_new_input_size_compiles_nothing(kind):
    operator = create(kind, *EVERY_TYPE[kind])
    if not operator.weighted:
        operator.setup(X.shape)  # the first input tells it the channels
    kernels = compiler.loaded.kernels
    for shape in ((1, 3, 3, 6), (5, 200, 31, 6), (0, 9, 1000, 6)):
        operator.setup(shape)
    assert compiler.loaded.kernels == kernels


def test_a_hit_neither_reads_the_weights_nor_grows_the_cache():
    cache = pw.WeightsCache()
    first = pw.Deconvolution2D(WEIGHTS, stride=2, cache=cache)
    size = cache.stats().bytes
    unread = Source(WEIGHTS.shape, WEIGHTS.dtype, Source.of(WEIGHTS).digest, load=pytest.fail)
    second = pw.Deconvolution2D(
        unread, stride=2, padding=(1, 0, 2, 1), output_min=0, output_pixel_stride=8, cache=cache
    )
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.bytes, stats.bytes_saved) == (1, 1, size, size)
    np.testing.assert_array_equal(second(X)[..., :6], first(X)[:, 1:-2, 1:].clip(0))


def test_whatever_changes_the_packed_bytes_changes_the_key():
    cache, signed = pw.WeightsCache(), (WEIGHTS * 50 + 50).astype(np.int8)
    definitions = [
        (WEIGHTS, {}),
        (WEIGHTS, {"dtype": "f16"}),
        (WEIGHTS, {"bias": np.ones(6, np.float32)}),
        (WEIGHTS, {"stride": (1, 2)}),
        (WEIGHTS, {"dilation": (1, 2)}),
        (WEIGHTS, {"groups": 2}),
        (WEIGHTS.reshape(6, 1, 9, 6), {}),
        (signed, {"dtype": "qs8", **SCALES}),
        (signed, {"dtype": "qs8", "input_zero_point": 1, **SCALES}),
        (signed, {"dtype": "qs8", "weights_zero_point": 1, **SCALES}),
        (signed.view(np.uint8), {"dtype": "qu8", **SCALES}),
    ]
    for kind in (pw.Deconvolution2D, pw.Convolution2D):
        for weights, parameters in definitions:
            kind(weights, cache=cache, **parameters)
    assert (cache.stats().hits, cache.stats().misses) == (0, 2 * len(definitions))


def test_equal_weights_in_other_words_are_hits():
    cache, signed = pw.WeightsCache(), (WEIGHTS * 100).astype(np.int8)
    for weights in (WEIGHTS, WEIGHTS.astype(np.float16)):
        pw.Deconvolution2D(weights, dtype="f16", cache=cache)
    for zero, scale in ((3, 1), ([3] * 6, 2)):
        scales = {**SCALES, "input_scale": scale, "output_zero_point": scale}
        pw.Deconvolution2D(signed, dtype="qs8", weights_zero_point=zero, cache=cache, **scales)
    assert (cache.stats().hits, cache.stats().misses) == (2, 2)


def test_the_key_never_changes(target):
    weights = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    key = pw.Deconvolution2D(weights, np.float32([1]), stride=2).entry.key
    assert key == "a86f1f95974833e2925d3dbbfac2ab2eab24ed35d628e8d65b483b310c7186ee"


def test_a_plan_outlives_its_operator_and_hard_finalization():
    cache = pw.WeightsCache()
    plan = pw.Deconvolution2D(WEIGHTS, stride=2, cache=cache).setup(X.shape)
    cache.finalize("hard")
    assert cache.stats().entries == 1
    assert_matches(plan.run(X), reference.deconvolution(X, WEIGHTS, (2, 2), (1, 1), (0,) * 4), 1e-4)
