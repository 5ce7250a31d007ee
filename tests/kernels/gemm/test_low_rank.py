"""A layer whose rows have adapters of their own, against NumPy and beside guard pages."""

from itertools import accumulate

import numpy as np
import pytest
from ml_dtypes import bfloat16

from packwell.graph.lowering.layer import layer_filter
from packwell.operators import Source, find_target
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell_kernels.gemm.adapter_table import Group, Term, TermShape, adapter_table
from packwell_kernels.gemm.epilogue import LOW_RANK, RESIDUAL
from packwell_kernels.gemm.low_rank import LowRank
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location, address_of
from packwell_kernels.runtime.reshape import program_of
from tests.graph.models import noise
from tests.support.guard import GuardedWeights, guarded, poisoned, run_with_guarded_scratch

SLOT, MOST_RANK = 2, 40


class Adapter:
    def __init__(self, inputs, outputs, rank, is_affine=False, is_narrow=False, seed=0):
        self.down, self.up = noise(rank, inputs, seed=seed), noise(rank, outputs, seed=seed + 1)
        self.affine = noise(2, outputs, seed=seed + 2) if is_affine else (1, 0)
        shape = TermShape(rank, inputs, outputs, is_affine, is_narrow)
        self.packed = guarded(np.zeros(shape.nbytes, np.uint8))
        shape.pack([self.down, self.up, self.affine][: 2 + is_affine], self.packed)
        self.terms = guarded(np.zeros((SLOT + 1, len(Term._fields)), np.int64))
        self.terms[SLOT] = shape.term(address_of(self.packed))
        if is_narrow:
            self.down, self.up = (np.float32(x.astype(bfloat16)) for x in (self.down, self.up))

    def apply(self, x, sums):
        scale, shift = self.affine
        return sums * scale + shift + x @ np.float64(self.down.T) @ self.up


class Layer:
    def __init__(self, inputs, outputs):
        self.weights = noise(outputs, inputs)
        checked = layer_filter(
            self.weights.dtype,
            kind="fully_connected",
            weights=Source.of(self.weights),
            bias=None,
            groups=1,
            window={},
            stages=[[LOW_RANK], ["relu"], [RESIDUAL]],
        )
        self.kernels = FilterKernels(checked.filter, find_target(), checked.stages)
        self.packed = GuardedWeights().acquire(*self.kernels.request("", checked.sources)[:4]).data
        self.constants = self.kernels.constants(checked.stages)

    def run(self, x, residual, adapters, lengths, threads=1):
        """`lengths` has the tokens of each adapter's one sequence."""
        starts = [0, *accumulate(lengths)]
        addresses = [address_of(each.terms) if each else 0 for each in adapters]
        groups = list(map(Group, starts, range(len(lengths)), addresses))
        table = adapter_table(groups, starts[-1], len(lengths))
        images = [Image(1, 1, len(x), n, n) for n in self.weights.shape[::-1]]
        low_rank = LowRank(3, SLOT, MOST_RANK, 0, x.shape[1])
        steps = self.kernels.steps(
            self.packed, self.constants, *images, (0, 0), threads, False, low_rank, True
        )
        arrays = list(map(guarded, (x, poisoned(residual.shape, np.float32), residual, table)))
        program = program_of((step, list(map(Location, range(4)))) for step in steps)
        run_with_guarded_scratch(program, arrays)
        return arrays[1]

    def expected(self, x, residual, adapter):
        sums = x @ np.float64(self.weights.T)
        return np.maximum(adapter.apply(x, sums) if adapter else sums, 0) + residual


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"),
    [
        (1, 1, 1, 1),
        (1, 70, 300, 8),
        (7, 33, 3, 5),
        (29, 16, 70, 4),
        (9, 5, 17, 40),
        (1100, 48, 99, 8),
    ],
)
@pytest.mark.parametrize(("is_affine", "is_narrow"), [(False, False), (True, False), (True, True)])
def test_one_adapter_against_numpy(rows, inputs, outputs, rank, is_affine, is_narrow, target):
    layer, adapter = (
        Layer(inputs, outputs),
        Adapter(inputs, outputs, rank, is_affine, is_narrow, seed=1),
    )
    x, residual = noise(rows, inputs, seed=4), noise(rows, outputs, seed=5)
    expected = layer.expected(x, residual, adapter)
    for threads in (1, 2):
        actual = layer.run(x, residual, [adapter], [rows], threads)
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("rows_of", ["tokens", "sequences", "pictures"])
@pytest.mark.parametrize(("inputs", "outputs"), [(33, 70), (16, 3)])
def test_a_sequence_has_the_same_bits_among_any_others(inputs, outputs, rows_of, target):
    layer, rng = Layer(inputs, outputs), np.random.default_rng(0)
    kinds = [(1, False), (MOST_RANK, True), (0, True), (7, False, True), (8, False), (5, True)]
    choices = [None, *(Adapter(inputs, outputs, *kind, seed=n) for n, kind in enumerate(kinds))]
    choices[-1].packed.view(np.float32)[:] = np.nan
    adapters = [choices[n] for n in rng.integers(len(choices), size=60)]
    lengths = [*rng.integers(1, 14, 59), 700] if rows_of != "pictures" else [1] * 60
    counts = {"tokens": lengths, "sequences": [1] * 60, "pictures": [11] * 60}[rows_of]
    x, residual = noise(sum(counts), inputs), noise(sum(counts), outputs, seed=1)
    together = [layer.run(x, residual, adapters, lengths, threads) for threads in (1, 2)]
    for adapter, end, count in zip(adapters, accumulate(counts), counts, strict=True):
        if adapter is not choices[-1]:
            own = slice(end - count, end)
            alone = layer.run(x[own], residual[own], [adapter], [count])
            expected = layer.expected(x[own], residual[own], adapter)
            np.testing.assert_allclose(alone, expected, atol=1e-5 * abs(expected).max())
            assert {each[own].tobytes() for each in together} == {alone.tobytes()}
