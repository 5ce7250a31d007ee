"""Each stage after each kind of filter, against float64."""

import math

import numpy as np
import pytest

from packwell.operators import PackedFilter, find_target
from packwell_kernels.codegen.math_functions import FUNCTIONS
from packwell_kernels.datatypes import FLOAT32
from packwell_kernels.gemm.epilogue import RESIDUAL, Stage
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location
from packwell_kernels.runtime.reshape import program_of
from tests.operators.checks import assert_matches, random_tensor
from tests.support import reference
from tests.support.guard import GuardedWeights, guarded, poisoned, run_with_guarded_scratch

erf = np.vectorize(math.erf)
DEFINITIONS = {
    "add": ((2,), lambda x: x + 2),
    "mul": ((2,), lambda x: x * 2),
    "affine": ((2, 3), lambda x: x * 2 + 3),
    "relu": ((), lambda x: np.maximum(x, 0)),
    "clamp": ((-1, 6), lambda x: np.clip(x, -1, 6)),
    "prelu": ((0.25,), lambda x: np.where(x < 0, x / 4, x)),
    "hard_sigmoid": ((0.25, 0.5), lambda x: np.clip(x / 4 + 0.5, 0, 1)),
    "hard_swish": ((), lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "sigmoid": ((), lambda x: 1 / (1 + np.exp(-x))),
    "silu": ((), lambda x: x / (1 + np.exp(-x))),
    "gelu": ((), lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    "gelu_tanh": ((), lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2),
    "tanh": ((), np.tanh),
    "exp": ((), np.exp),
    "erf": ((), erf),
}


def apply(kind, weights, stages, x, shape, *residual, padding=0, **geometry):
    where = {"dtype": FLOAT32, "target": find_target(), "cache": GuardedWeights()}
    packed = PackedFilter(kind, weights, None, stages=stages, **where, **geometry)
    images = Image(*x.shape, x.shape[3]), Image(*shape, shape[3])
    arrays = [guarded(array) for array in (x, poisoned(shape, np.float32), *residual)]
    places = [Location(slot) for slot in range(len(arrays))]
    steps = packed.steps(*images, (padding, padding), threads=2)
    run_with_guarded_scratch(program_of((step, places) for step in steps), arrays)
    return arrays[1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    constants, definition = DEFINITIONS[name]
    x = np.float32([*np.linspace(-12, 12, 2001), -200, 80, 1e-10, np.nan]).reshape(1, 1, -1, 1)
    y = apply(
        "convolution2d", np.ones((1, 1, 1, 1), np.float32), [Stage(name, constants)], x, x.shape
    )
    np.testing.assert_allclose(y, definition(x.astype(np.float64)), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "shape", "groups"),
    [
        ("convolution2d", (21, 2, 2, 5), 1),
        ("convolution2d", (21, 3, 3, 9), 1),
        ("convolution2d", (21, 3, 3, 1), 21),
        ("convolution2d", (18, 3, 3, 1), 9),
        ("deconvolution2d", (3, 3, 3, 5), 1),
        ("deconvolution2d", (20, 4, 4, 5), 1),
        ("deconvolution2d", (5, 6, 6, 9), 1),
    ],
)
def test_a_residual_and_constants_by_channel(target, kind, shape, groups):
    rng, transposed = np.random.default_rng(0), kind == "deconvolution2d"
    weights, x = (random_tensor(rng, s, "f32") for s in (shape, (2, 6, 7, shape[3] * groups)))
    stride, define = (
        ((2, 2), reference.deconvolution) if transposed else ((1, 1), reference.convolution)
    )
    sums = define(x, weights, stride, (1, 1), (1,) * 4, groups)
    residual, slopes = (random_tensor(rng, s, "f32") for s in (sums.shape, shape[0]))
    stages = [Stage(RESIDUAL), Stage("prelu", (slopes,))]
    y = apply(
        kind, weights, stages, x, sums.shape, residual, padding=1, stride=stride, groups=groups
    )
    sums += residual
    assert_matches(y, np.where(sums < 0, sums * slopes, sums), 1e-4)
