"""The strided kernels against numpy in float64, with every buffer against a guard page."""

import math
import re
from functools import partial

import numpy as np
import pytest

from packwell.graph.lowering.actions import NativeAction
from packwell.graph.lowering.builder import IndexCheck
from packwell.graph.lowering.ops.images.pooling import max_unpool
from packwell.graph.lowering.ops.indexing import gather
from packwell.graph.lowering.ops.products import matrix_product
from packwell.graph.lowering.ops.quantization import dynamic_quantization
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View
from packwell.operators import Budget, find_target
from packwell.operators.budget import Meter
from packwell_kernels.elementwise import mapping
from packwell_kernels.runtime.program import Location
from packwell_kernels.runtime.reshape import program_of
from packwell_kernels.targets import TARGETS
from tests.support.guard import guarded, poisoned, run_with_guarded_scratch

SIZES = (1, 1, 2, 3, 4, 7, 8, 9, 17, 33, 70, 131)


class Bench:
    """Records steps on tensors in random layouts, and runs them in guarded memory."""

    def __init__(self, seed, pool):
        self.rng, self.at_end = np.random.default_rng(seed), bool(seed % 2)
        self.b = Recorder(Meter(Budget(1 << 30)), find_target(), pool)
        self.memory = {}
        self.array(self.b.status)[:] = 0

    def shape(self, least_rank=0):
        while True:
            sizes = self.rng.choice([*SIZES, 2051], self.rng.integers(least_rank, 5)).tolist()
            if math.prod(sizes) < 40_000:
                return tuple(sizes)

    def room(self, shape, dtype):
        """Any order of axes, and now and then gaps or a reversed axis."""
        order = tuple(self.rng.permutation(len(shape)).tolist())
        steps = self.rng.choice([1, 1, 1, 1, 1, 2, -1], len(shape)).tolist()
        spans = [(size - 1) * abs(step) + 1 for size, step in zip(shape, steps, strict=True)]
        view = View.dense(spans, np.dtype(dtype), order)
        for axis, (size, step) in enumerate(zip(shape, steps, strict=True)):
            view = view.sliced(axis, size - 1 if step < 0 else 0, size, step)
        return view

    def array(self, view):
        if view.buffer not in self.memory:
            blank = poisoned(view.buffer.nbytes // view.dtype.itemsize, view.dtype)
            contents = view.buffer.data if view.is_known else blank.view(np.uint8)
            self.memory[view.buffer] = guarded(contents, self.at_end)
        return view.array(self.memory[view.buffer])

    def tensor(self, shape, dtype, values=None):
        view = self.room(shape, dtype)
        if values is None:
            values = self.rng.uniform(0 if view.dtype.kind == "u" else -9, 9, shape)
        self.array(view)[...] = values
        return view, self.array(view).astype(np.float64)

    def run(self):
        for action in self.b.actions:
            if isinstance(action, NativeAction):
                arrays = [self.array(view) for view in action.tensors]
                places = [Location(slot) for slot in range(len(arrays))]
                program = program_of((step, places) for step in action.steps())
                run_with_guarded_scratch(program, arrays)

    def check(self, result, expected, tolerance=0.0):
        self.run()
        actual = self.array(result)
        tolerance = max(tolerance, 1e-3) if tolerance and result.dtype == "f2" else tolerance
        np.testing.assert_allclose(actual, expected, tolerance, tolerance)
        # What lies between the result's elements is untouched.
        actual[...] = poisoned((), result.dtype)
        whole = self.memory[result.buffer].view(result.dtype)
        np.testing.assert_array_equal(whole, poisoned(whole.shape, result.dtype))


@pytest.fixture
def benches(target, pools):
    return (Bench(seed, pools[seed // 2 % 2]) for seed in range(40))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_copy(benches, dtype):
    for bench in benches:
        source, values = bench.tensor(bench.shape(), dtype)
        result = bench.room(source.shape, dtype)
        bench.b.copy(source, result)
        bench.check(result, values)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
def test_copy_between_planes_and_pixels(target, pools, dtype):
    for seed, channels in enumerate([2, 3, 4, 5, 8, 9, 17, 40] * 2):
        bench, orders = Bench(seed + seed // 8, pools[1]), [(0, 1, 2), (0, 2, 1)]
        for order in (orders, orders[::-1]):
            source, result = (View.dense((2, channels, 1029), np.dtype(dtype), o) for o in order)
            values = bench.array(source)[...] = bench.rng.integers(0, 90, source.shape)
            bench.b.actions.clear()
            bench.b.copy(source, result)
            bench.check(result, values)


@pytest.mark.parametrize("dtypes", ["f4 f4 f4", "f2 i1 f2", "i2 i8 i4"])
def test_map_with_broadcasts(benches, dtypes):
    first, second, made = dtypes.split()
    for bench in benches:
        shape = bench.shape()
        x, x_values = bench.tensor(shape, first)
        y, y_values = bench.tensor(tuple(bench.rng.choice([n, n, 1]) for n in shape), second)
        result = bench.room(shape, made)
        formula = [["mul", 0, 2], ["sub", 3, 1], ["max", 4, 0]]
        bench.b.map(formula, [x, y.broadcast(shape), 3], result)
        bench.check(result, np.maximum(x_values * 3 - y_values, x_values), 1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("function", ["mean", "max"])
def test_reduce(benches, function, dtype):
    for bench in benches:
        x, values = bench.tensor(bench.shape(1), dtype)
        axes = [axis for axis in range(x.rank) if bench.rng.random() < 0.5] or [0]
        result = bench.b.reduced(function, x, axes, x.dtype)
        bench.check(result, getattr(values, function)(tuple(axes), keepdims=True), 1e-5)


def _scrambled(first, step, size, index):
    return (first + index * step) % (size + 1) - 1


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_gather_by_position(benches, dtype):
    for bench in benches:
        x, values = bench.tensor(bench.shape(1), dtype)
        positions = {}
        for axis, size in enumerate(x.shape):
            if bench.rng.random() < 0.6:
                first, step, count = bench.rng.integers(1, size + 3, 3).tolist()
                positions[axis] = partial(_scrambled, first, step, size)
                at = positions[axis](np.arange(count))
                border = [(0, int(n == axis)) for n in range(x.rank)]
                values = np.pad(values, border, constant_values=5).take(at, axis)
        alike = bench.b.new(values.shape, x.dtype, x.order)
        result = alike if bench.at_end else bench.room(values.shape, dtype)
        bench.b.gather(x, positions, result, 5)
        bench.check(result, values)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4"])
def test_product(benches, dtype):
    for bench in benches:
        rows, depth, columns = bench.rng.choice(SIZES, 3).tolist()
        x, left = bench.tensor((2, 1, rows, depth), dtype)
        y, right = bench.tensor((3, depth, columns), dtype)
        bench.check(matrix_product(bench.b, x, y), left @ right, 5e-4)


@pytest.mark.parametrize(("dtype", "index"), [("u1", "i4"), ("f4", "i8")])
def test_take(benches, dtype, index):
    for bench in benches:
        x, values = bench.tensor(bench.shape(1), dtype)
        axis = int(bench.rng.integers(x.rank))
        shape = [bench.rng.choice([size, 1]) for size in x.shape]
        shape[axis] = 5
        at = bench.rng.integers(-x.shape[axis], x.shape[axis], shape)
        expected = np.take_along_axis(values, at, axis)
        indices, _ = bench.tensor(at.shape, index, at)
        alike = bench.b.new(expected.shape, x.dtype, x.order)
        result = alike if bench.at_end else bench.room(expected.shape, dtype)
        bench.b.take(x, indices.broadcast(result.shape), result, IndexCheck(axis))
        bench.check(result, expected)
        assert not bench.array(bench.b.status).any()


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
def test_a_bad_index_is_reported_and_never_followed(target, pools, index):
    bench = Bench(0, pools[0])
    (x, values), (indices, _) = bench.tensor((3, 20), "f4"), bench.tensor((2,), "i8", [1, index])
    bench.check(gather(bench.b, x, indices), [values[1], np.full(20, np.nan)])
    assert bench.array(bench.b.status).tolist() == [1, index, 3]


def test_dynamic_quantization(benches):
    for bench in benches:
        x, values = bench.tensor(bench.shape(), "f4")
        values, low, high = np.float32(values), min(values.min(), 0), max(values.max(), 0)
        scale = (np.float32(high) - np.float32(low)) / np.float32(255)
        zero_point = np.rint(np.float32(-low) / scale)
        made, *parameters = dynamic_quantization(bench.b, x)
        bench.check(made, (np.rint(values / scale) + zero_point).clip(0, 255))
        assert [bench.array(each) for each in parameters] == [scale, zero_point]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_of_large_arguments(target, pools, name):
    bench = Bench(0, pools[0])
    spread = bench.rng.standard_normal(5000) * 10.0 ** bench.rng.uniform(-6, 8, 5000)
    x, values = bench.tensor((5003,), "f4", [*spread, 0, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        bench.check(bench.b.compute([name, x]), getattr(np, name)(values), 2e-7)


def test_scatter(benches):
    for bench in benches:
        count = int(bench.rng.choice(SIZES))
        at = bench.rng.integers(-2, 2 * count + 2, count)
        x, values = bench.tensor((1, 1, count), "f4")
        indices, _ = bench.tensor(x.shape, "i8", at)
        expected, inside = np.zeros(2 * count), (at >= 0) & (at < 2 * count)
        expected[at[inside]] = values.ravel()[inside]
        result = max_unpool(bench.b, x, indices, kernel_shape=[2], strides=[2])
        bench.check(result, expected[None, None])


EDGES = [0, 0.5, 1, 1.5, 2, 2.5, 3, 1e-4, 0.999, 17.25, 2**23 + 1, 1e30, np.inf, np.nan]


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("round", np.rint),
        ("floor", np.floor),
        ("ceil", np.ceil),
        ("log", np.log),
        ("expm1", np.expm1),
        ("log1p", np.log1p),
        ("softplus", lambda x: np.logaddexp(x, 0)),
        ("pow", np.power),
        ("min", np.minimum),
        ("max", np.maximum),
    ],
)
def test_functions_at_their_edges(target, pools, name, reference):
    bench = Bench(0, pools[0])
    edges = np.concatenate([EDGES, np.negative(EDGES)])
    grids = np.meshgrid(*[edges] * getattr(reference, "nin", 1))
    if name == "pow":  # beyond these, signed zeros and infinities have rules of their own
        grids = [
            np.where(np.isinf(grid) | np.signbit(grid) & (grid == 0), 4, grid) for grid in grids
        ]
    views, values = zip(*(bench.tensor(grid.shape, "f4", grid) for grid in grids), strict=True)
    with np.errstate(all="ignore"):
        expected = reference(*values).astype(np.float32)
    bench.check(bench.b.compute([name, *views]), expected, 2e-5)


def test_integer_division_never_traps(target, pools):
    bench, lowest = Bench(0, pools[0]), np.iinfo(np.int64).min
    x, _ = bench.tensor((4,), "i8", [7, lowest, -7, 7])
    y, _ = bench.tensor((4,), "i8", [0, -1, 2, -1])
    bench.check(bench.b.compute(["div", x, y], x.dtype), [0, lowest, -3, -7])


@pytest.mark.parametrize(
    ("name", "instruction"), [("avx512", r"vfmadd\w+ps.*zmm"), ("neon", r"fmla\s+v\d+\.4s")]
)
def test_other_targets_get_vector_code(name, instruction):
    single = np.dtype(np.float32)
    kernel = mapping._map(TARGETS[name], (("affine", 0, 1, 2),), (single,) * 4, single)
    assert re.search(instruction, kernel.assembly())
