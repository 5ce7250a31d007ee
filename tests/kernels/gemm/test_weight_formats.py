"""Layers with narrow weights against NumPy, beside guard pages, on real and emulated targets."""

import re
from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest

from packwell.graph.lowering.layer import layer_filter
from packwell.operators import Source, find_target
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell_kernels.gemm.epilogue import RESIDUAL
from packwell_kernels.gemm.formats.int8_numbers import quantized_weights
from packwell_kernels.gemm.formats.low_bit import LowBit
from packwell_kernels.gemm.formats.table import PRECISION_FORMATS
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location
from packwell_kernels.runtime.reshape import program_of
from packwell_kernels.targets import TARGETS
from tests.graph.models import noise
from tests.kernels.gemm.emulation import emulate
from tests.support.guard import GuardedWeights, guarded, poisoned, run_with_guarded_scratch

INT8, BF16 = PRECISION_FORMATS["int8"], PRECISION_FORMATS["bf16"]
SHAPES = [(1, 1, 1), (1, 70, 83), (7, 33, 3), (8, 32, 24), (29, 95, 70), (41, 128, 128)]
shapes = pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)


@pytest.fixture
def target(target):
    if target.endswith("lowered"):
        pytest.skip("the emulation tests that target, and compiles ten times as fast")


class Layer:
    def __init__(self, weights, format_=None, bias=None, dtype=np.float32, target=None, **rest):
        checked = layer_filter(
            np.dtype(dtype),
            format_,
            kind="fully_connected",
            weights=Source.of(weights),
            bias=None if bias is None else Source.of(bias),
            groups=1,
            window={},
            **rest,
        )
        self.kernels = FilterKernels(checked.filter, find_target(target), checked.stages)
        self.packed = GuardedWeights().acquire(*self.kernels.request("", checked.sources)[:4]).data
        self.constants = self.kernels.constants(checked.stages)

    def __call__(self, x, *residual, threads=1):
        outputs = self.kernels.filter.channels
        images = [Image(1, 1, len(x), n, n) for n in (x.shape[1], outputs)]
        steps = self.kernels.steps(
            self.packed, self.constants, *images, (0, 0), threads, is_batch_invariant=True
        )
        arrays = list(map(guarded, (x, poisoned((len(x), outputs), x.dtype), *residual)))
        places = list(map(Location, range(len(arrays))))
        run_with_guarded_scratch(program_of((step, places) for step in steps), arrays)
        return arrays[1]


def assert_product(actual, x, weights, bias=0, tolerance=2e-6):
    x, weights = np.float64(x), np.float64(weights)
    bound = tolerance * (abs(x) @ abs(weights.T) + abs(bias))
    assert (abs(actual - (x @ weights.T + bias)) <= bound).all()


def check_int8(x, weights, threads=1, largest_norm=4):
    """Identity matrices show the numbers that it multiplies. Their products must be exact."""
    bias, identity = noise(len(weights), seed=3), np.eye(x.shape[1], dtype=np.float32)
    rounded_x, rounded_weights = Layer(identity, INT8)(x), Layer(weights, INT8)(identity).T
    actual = Layer(weights, INT8, bias)(x, threads=threads)
    assert_product(actual, rounded_x, rounded_weights, bias)
    # Where all 16 numbers of half a block are at its peak, their norm sets the scale.
    peaks = np.maximum.reduceat(abs(x), range(0, x.shape[1], 32), axis=1)
    steps = np.repeat(peaks, 32, axis=1)[:, : x.shape[1]] * largest_norm / 145
    assert (abs(rounded_x - x) <= 0.501 * steps + 2.0**-60).all()
    assert (abs(rounded_weights - weights) <= 0.501 * abs(weights).max(1)[:, None] / 54).all()
    return actual


def check_bf16(x, weights):
    bias, rounded = noise(len(weights), seed=3), weights.astype(ml_dtypes.bfloat16)
    inputs = x.astype(ml_dtypes.bfloat16) if find_target().has_bf16 else x
    assert_product(Layer(weights, BF16, bias)(x), inputs, rounded, bias)


def extremes():
    """Rows that fill the 16-bit sums and pairs as far as any can, when multiplied by themselves."""
    rng = np.random.default_rng(0)
    counts = [[1.0] * n + [0.0] * (16 - n) for n in range(1, 17)]
    halves = [*counts, *(np.roll(np.reshape(row, (8, 2)).T.ravel(), 3) for row in counts)]
    rows = np.tile(halves, 4) * rng.uniform(0.99, 1, (32, 64))
    return np.float32([*rows, *-rows, *(rows * rng.choice([-1, 1], rows.shape))])


@shapes
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_widened_exactly(rows, inputs, outputs, narrow, target):
    x, weights, bias = noise(rows, inputs), noise(outputs, inputs).astype(narrow), noise(outputs)
    layer, wide = Layer(weights, bias=bias), Layer(np.float32(weights), bias=bias)
    assert_product(layer(x), x, weights, bias)
    if outputs > 8:  # With fewer, f32 adds in another order.
        assert layer(x).tobytes() == wide(x).tobytes()
        assert layer.packed.nbytes < 0.6 * wide.packed.nbytes


@shapes
@pytest.mark.parametrize("threads", [1, 2])
def test_int8(rows, inputs, outputs, threads, target):
    check_int8(noise(rows, inputs, seed=1), noise(outputs, inputs), threads)


def test_int8_sums_neither_saturate_nor_overflow(target):
    check_int8(extremes(), extremes())


@pytest.mark.parametrize("inputs", [64, 70])
def test_a_rows_outlier_is_exact_and_coarsens_nothing(inputs, target):
    small, identity = noise(inputs, inputs), np.eye(inputs, dtype=np.float32)
    x = small + 1000 * identity
    np.testing.assert_allclose(Layer(identity, INT8)(x), x, 0, 0.04)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1e18])
def test_int8_takes_inputs_of_any_size(scale, target):
    check_int8(noise(9, 40, seed=1) * np.float32(scale), noise(20, 40))


def test_inputs_whose_squares_overflow_count_as_having_the_norm_of_three_pairs(target):
    check_int8(noise(9, 40, seed=1) * np.float32(1e25), noise(20, 40), largest_norm=6)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_only_its_own_row_or_column(odd, target):
    x, weights = noise(9, 70), noise(20, 70, seed=1)
    clean = Layer(weights, INT8)(x)
    x[4, 69] = weights[7, 3] = odd
    actual = Layer(weights, INT8)(x)
    is_spoilt = (np.arange(9) == 4)[:, None] | (np.arange(20) == 7)
    np.testing.assert_array_equal(~np.isfinite(actual), is_spoilt)
    np.testing.assert_array_equal(actual[~is_spoilt], clean[~is_spoilt])


def test_the_integers_of_weights_never_change():
    """Every CPU and every release must pack a stored model alike."""
    weights = np.float32([[1] * 16, [127, -3.4, 2.5] + [0] * 13, [0] * 16])
    integers, scales = quantized_weights(weights)
    assert integers[:, 0, :3].tolist() == [[55, 55, 55], [127, -3, 2], [0, 0, 0]]
    np.testing.assert_allclose(scales[:2], [(4 + 2 / 1023) / 220, 1], 1e-6)


@shapes
def test_bf16(rows, inputs, outputs, target):
    check_bf16(noise(rows, inputs, seed=1), noise(outputs, inputs))


@pytest.mark.parametrize("format_", [INT8, BF16])
def test_a_row_has_the_same_bits_among_any_others(format_, target):
    layer = Layer(noise(70, 100), format_, stages=[["relu"], [RESIDUAL]])
    x, residual = noise(700, 100) * abs(noise(700, 1)) ** 4, noise(700, 70, seed=1)
    together = layer(x, residual)
    assert layer(x, residual, threads=2).tobytes() == together.tobytes()
    for own in (slice(0, 1), slice(3, 8), slice(50, 63), slice(691, 700)):
        assert layer(x[own], residual[own]).tobytes() == together[own].tobytes()


@pytest.mark.parametrize("format_", [INT8, BF16])
def test_inputs_in_f16(format_, target):
    x, weights = noise(29, 95, dtype=np.float16), noise(70, 95, dtype=np.float16)
    expected = Layer(weights, format_)(np.float32(x)).astype(np.float16)
    np.testing.assert_array_equal(Layer(weights, format_, dtype=np.float16)(x), expected)


@shapes
@pytest.mark.parametrize(
    "format_",
    [LowBit(4, 32, False), LowBit(4, 16, True), LowBit(8, 64, True), LowBit(2, 16, False)],
)
def test_low_bit(rows, inputs, outputs, format_, target):
    rng, bits, blocks = np.random.default_rng(0), format_.bits, -(-inputs // format_.block)
    codes = rng.integers(1 << bits, size=(outputs, blocks, format_.block))
    scales, bias = noise(outputs, blocks), noise(outputs)
    zeros = rng.integers(1 << bits, size=scales.shape) if format_.has_zero_points else None
    weights = (codes - (1 << bits - 1 if zeros is None else zeros[..., None])) * scales[..., None]
    in_bytes = codes.reshape(outputs, blocks, -1, 8 // bits) << np.arange(0, 8, bits)
    words = format_.words(in_bytes.sum(-1).astype(np.uint8), scales, zeros)
    layer = Layer(words, bias=bias, low_bit=[inputs, *asdict(format_).values()])
    x = noise(rows, inputs, seed=1)
    assert_product(layer(x), x, weights.reshape(outputs, -1)[:, :inputs], bias)


@pytest.mark.breadth
@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {"generic", "amx"}))
def test_each_targets_own_instructions_in_an_emulation(name, monkeypatch):
    cases = [(noise(41, 40, seed=1), noise(112, 40)), (extremes()[::5], extremes()[::5])]
    native = [check_int8(*case) for case in cases]
    faults = emulate(name, monkeypatch)
    for case, expected in zip(cases, native, strict=True):
        np.testing.assert_allclose(check_int8(*case), expected, 0, 1e-6 * abs(expected).max())
        if find_target().has_bf16:
            check_bf16(*case)
    assert not faults


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("name", "format_", "instruction"),
    [
        ("avx2", INT8, "vpmaddubsw.*ymm"),
        ("avx512bw", INT8, "vpmaddubsw.*zmm"),
        ("avx512", INT8, "vpdpbusd.*zmm"),
        ("amx", INT8, "vpdpbusd.*zmm"),
        ("amxbf16", INT8, "tdpbsud"),
        ("neon", INT8, "sdot"),
        ("avx512bf16", BF16, "vdpbf16ps.*zmm"),
        ("amxbf16", BF16, "tdpbf16ps"),
        ("amx", BF16, "vfmadd.*zmm"),
    ],
)
def test_each_target_compiles_to_its_own_instruction(name, format_, instruction):
    product, *others = Layer(noise(64, 64), format_, target=name).kernels.kernels
    assert len(re.findall(instruction, product.assembly())) >= 4
    assert not any(re.search(r"(?<!%)\b(callq?|blr?)\s", k.assembly()) for k in (product, *others))


def test_unproven_kernels_are_never_detected():
    detected = list(TARGETS)[: list(TARGETS).index("generic")]  # That one runs on every CPU.
    assert not any(TARGETS[name].has_bf16 or TARGETS[name].has_amx_bf16 for name in detected)
