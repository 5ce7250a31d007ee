"""A layer with a low-rank product, against NumPy and beside guard pages."""

import numpy as np
import pytest

from packwell.graph.lowering.layer import layer_filter
from packwell.operators import Source, find_target
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell_kernels.gemm.epilogue import LOW_RANK, RESIDUAL
from packwell_kernels.gemm.low_rank import Factors, LowRank
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location
from packwell_kernels.runtime.reshape import program_of
from tests.graph.models import noise
from tests.support.guard import GuardedWeights, guarded, poisoned, run_with_guarded_scratch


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
def test_against_numpy(rows, inputs, outputs, rank, target):
    weights, down, up = (
        noise(outputs, inputs),
        noise(rank, inputs, seed=1),
        noise(rank, outputs, seed=2),
    )
    x, residual, stages = (
        noise(rows, inputs, seed=3),
        noise(rows, outputs, seed=4),
        [[LOW_RANK], ["relu"], [RESIDUAL]],
    )
    checked = layer_filter(
        kind="fully_connected",
        weights=Source.of(weights),
        bias=None,
        groups=1,
        window={},
        stages=stages,
    )
    kernels, factors = (
        FilterKernels(checked.filter, find_target(), checked.stages),
        Factors(rank, inputs, outputs),
    )
    packed = GuardedWeights().acquire(*kernels.request("", checked.sources)[:4]).data
    factors.pack(down, up, both := guarded(np.zeros(factors.nbytes, np.uint8)))
    images, constants = (
        [Image(1, 1, rows, n, n) for n in (inputs, outputs)],
        kernels.constants(checked.stages),
    )
    expected = np.maximum(np.float64(x) @ (weights.T + down.T @ np.float64(up)), 0) + residual
    for threads in (1, 2):
        steps = kernels.steps(
            packed, constants, *images, (0, 0), threads, False, LowRank(factors, both, 0, inputs)
        )
        arrays = list(map(guarded, (x, poisoned(residual.shape, np.float32), residual)))
        program = program_of((step, list(map(Location, range(3)))) for step in steps)
        run_with_guarded_scratch(program, arrays)
        np.testing.assert_allclose(arrays[1], expected, atol=1e-5 * abs(expected).max())
