"""Random graphs of any rank, with sizes that coincide and extreme constants, against float64.

Each model is loaded once, and runs at five shapes without compiling. The CPU's targets take turns.
"""

import math
import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import packwell as pw
from packwell_kernels.codegen import compiler
from packwell_kernels.targets import runnable_targets
from tests.graph import bounded
from tests.graph.bounded import Bounded, add, bilinear, pointwise
from tests.graph.models import Net

SIZES = (1, 2, 3, 8, 8, 16)
EXTREMES = (0, -0.0, 1e-30, -1e-20, 1e20, -1e30, 3e38, -3.4e38, np.inf, -np.inf, np.nan, 12582912)
RUNS = 5
_erf = np.vectorize(math.erf, otypes=[float])

# The function, and the error that its approximation may have.
UNARY = {
    "Relu": (lambda x: np.maximum(x, 0), None),
    "Neg": (np.negative, None),
    "Abs": (np.abs, None),
    "Floor": (np.floor, None),
    "Sqrt": (np.sqrt, 0),
    "Tanh": (np.tanh, 1e-6),
    "Erf": (_erf, 1e-6),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1e-6),
}
BINARY = {
    "Add": add,
    "Sub": lambda x, y: add(x, Bounded(-y.value, y.error)),
    "Mul": lambda x, y: pointwise(np.multiply, x, y),
    "Div": lambda x, y: pointwise(np.divide, x, y, poles=[1]),
    "Max": lambda x, y: pointwise(np.maximum, x, y, exact=True),
    "Min": lambda x, y: pointwise(np.minimum, x, y, exact=True),
}


class UnsuitableError(Exception):
    """The operation does not fit the tensor's shapes."""


def require(condition):
    if not condition:
        raise UnsuitableError


class Grower:
    """Builds a graph, and beside it each tensor's reference for each run."""

    def __init__(self, seed):
        self.rng, self.net, self.references = np.random.default_rng(seed), Net(), {}
        self.sizes = [int(size) for size in self.rng.choice(SIZES, 2)] + [1]
        self.free = [self.pick(*self.sizes), *(self.pick(*SIZES) for _ in range(RUNS - 1))]
        self.feeds = [{} for _ in range(RUNS)]
        self.last = self.input([self.size(None) for _ in range(self.rng.integers(6))])
        self.made = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, *others):
        return self.pick(*self.sizes, *others)

    def input(self, declared):
        while math.prod(size or max(self.free) for size in declared) > 5000:
            declared[self.rng.integers(len(declared))] = 1
        arrays = [self.values([size or free for size in declared]) for free in self.free]
        name = self.net.input(arrays[0], shape=declared)
        for feeds, array in zip(self.feeds, arrays, strict=True):
            feeds[name] = array
        self.references[name] = [Bounded.exactly(array) for array in arrays]
        return name

    def values(self, shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def constant(self, shape, extreme=0.3, array=None):
        array = self.values(shape) if array is None else np.asarray(array, np.float32)
        if array.size and self.rng.random() < extreme:
            where = self.pick(..., np.unravel_index(self.rng.integers(array.size), array.shape))
            array[where] = self.pick(*EXTREMES)
        name = self.net.constant(array)
        self.references[name] = [Bounded.exactly(array)] * RUNS
        return name

    def shape(self, x):
        """With None for an axis that differs between runs."""
        axes = zip(*(reference.shape for reference in self.references[x]), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]

    def axis(self, x):
        require(self.shape(x))
        return int(self.rng.integers(len(self.shape(x))))

    def node(self, op, tensors, reference, *more, **attributes):
        try:
            made = [
                reference(*each) for each in zip(*map(self.references.get, tensors), strict=True)
            ]
        except ValueError as error:  # NumPy's word for shapes that do not fit.
            raise UnsuitableError from error
        require(all(0 < each.value.size < 50_000 and each.value.ndim < 6 for each in made))
        name = getattr(self.net, op)(*tensors, *more, **attributes)
        self.references[name] = made
        return name

    def move(self, op, x, function, *more, **attributes):
        return self.node(op, [x], lambda t: t.moved(function), *more, **attributes)

    def unary(self, op, x):
        function, floor = UNARY[op]
        return self.node(
            op, [x], lambda t: pointwise(function, t, exact=floor is None, floor=floor or 0)
        )

    def binary(self, op, *operands):
        return self.node(op, operands, BINARY[op])

    def grow(self):
        kinds = [name for name in dir(self) if name.startswith("_grow_")]
        kinds += ["_grow_constant_operand"] * 4 + ["_grow_product", "_grow_convolution"] * 2
        kinds += ["_grow_concat"] * 2 + ["_grow_layer_and_followers"] * 5
        while True:
            x = self.pick(*[self.last] * 3, *self.made[-3:])
            try:
                self.last = getattr(self, self.pick(*kinds))(x, self.shape(x))
            except UnsuitableError:
                continue
            self.made.append(self.last)
            return

    def _grow_unary(self, x, shape):
        return self.unary(self.pick(*UNARY), x)

    def _grow_constant_operand(self, x, shape, extreme=0.3):
        kept = self.pick(None, 1, len(shape) - 1, int(self.rng.integers(5)))
        sizes = [size or 1 if axis == kept else 1 for axis, size in enumerate(shape)]
        sizes = sizes[self.rng.integers(len(sizes) + 1) :] if self.pick(0, 1) else sizes
        constant = self.constant(self.pick(sizes, sizes, sizes, [self.size(), *sizes]), extreme)
        return self.binary(self.pick(*BINARY), *self.pick((x, constant), (constant, x)))

    def _grow_layer_and_followers(self, x, shape):
        """What the passes fuse, and the planner writes in place."""
        x = self.pick(self._grow_product, self._grow_convolution)(x, shape)
        for _ in range(self.rng.integers(3)):
            x = self._grow_constant_operand(x, self.shape(x), extreme=0.6)
        return self._grow_concat(x, self.shape(x)) if self.pick(0, 0, 1) else x

    def _grow_tensor_operand(self, x, shape):
        other = self.pick(*self.made, next(iter(self.references)))
        return self.binary(self.pick("Add", *BINARY), *self.pick((x, other), (other, x)))

    def _grow_clip(self, x, shape):
        def clip(x, low, high):
            return np.where(np.isnan(x), x, np.fmin(np.fmax(x, low), high))

        bounds = self.constant(()), self.constant(())
        return self.node("Clip", [x, *bounds], lambda *t: pointwise(clip, *t, exact=True))

    def _grow_power(self, x, shape):
        exponent = self.constant((), 0, self.pick(0.5, 1, 2, 3, 4, -1, 1.5))
        return self.node("Pow", [x, exponent], lambda *t: pointwise(np.float_power, *t, poles=[0]))

    def _grow_gate(self, x, shape):
        return self.binary("Mul", x, self.unary("Sigmoid", x))

    def _grow_product(self, x, shape):
        require(shape and shape[-1])
        weights = self.constant((shape[-1], self.size()), extreme=0.1)
        return self.node("MatMul", [x, weights], lambda *t: bilinear(_matmul, *t))

    def _grow_activation_product(self, x, shape):
        require(len(shape) > 1)
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        flipped = self.move("Transpose", x, lambda t: t.transpose(order), perm=order)
        return self.node("MatMul", [x, flipped], lambda *t: bilinear(_matmul, *t))

    def _grow_convolution(self, x, shape):
        require(len(shape) in (3, 4) and shape[1])
        transposed, groups = self.pick(False, False, True), self.pick(1, 1, shape[1])
        outputs = self.size() if groups == 1 else self.pick(1, 2)
        taps, strides = ([self.pick(1, 1, 2, most) for _ in shape[2:]] for most in (3, 1))
        require(
            transposed
            or all(min(t.shape[2 + n] for t in self.references[x]) >= k for n, k in enumerate(taps))
        )
        channels = (shape[1], outputs) if transposed else (groups * outputs, shape[1] // groups)
        weights = self.constant((*channels, *taps), extreme=0.1 * (max(taps) == 1))

        def reference(x, w):
            y = bilinear(lambda *t: bounded.correlate(*t, strides, groups, transposed), x, w)
            if len(taps) == 2 and taps[0] == taps[1] > 1:
                return Bounded(y.value, y.error + 1e-4 * abs(x.value).max() * abs(w.value).max())
            return y

        op = "ConvTranspose" if transposed else "Conv"
        return self.node(op, [x, weights], reference, strides=strides, group=groups)

    def _grow_batch_normalization(self, x, shape):
        require(len(shape) > 1 and shape[1])
        parameters = [self.constant((shape[1],), 0.1) for _ in range(3)]
        variance = self.constant((), 0.1, abs(self.values((shape[1],))))

        def reference(x, *vectors):
            spread = (v.moved(lambda t: t.reshape(-1, *[1] * (len(shape) - 2))) for v in vectors)
            gain, bias, mean, variance = spread
            root = pointwise(lambda v: np.sqrt(v + np.float32(1e-5)), variance)
            scaled = BINARY["Mul"](BINARY["Sub"](x, mean), BINARY["Div"](gain, root))
            # Within one node, a product need not overflow before the sum that follows it.
            overflowed = np.isinf(scaled.value) & np.isfinite(x.value * gain.value / root.value)
            return add(scaled._replace(error=np.where(overflowed, np.inf, scaled.error)), bias)

        return self.node("BatchNormalization", [x, *parameters, variance], reference)

    def _grow_layer_normalization(self, x, shape):
        require(shape and shape[-1])

        def reference(x, gain):
            centred = BINARY["Sub"](x, bounded.total(x, -1, mean=True))
            variance = bounded.total(pointwise(np.square, centred), -1, mean=True)
            inverse = pointwise(lambda v: 1 / np.sqrt(np.maximum(v, 0) + 1e-5), variance)
            return BINARY["Mul"](BINARY["Mul"](centred, inverse), gain)

        return self.node("LayerNormalization", [x, self.constant((shape[-1],), 0.1)], reference)

    def _grow_softmax(self, x, shape):
        axis = self.axis(x)

        def reference(x):
            largest = bounded.extreme(lambda t: t.max(axis, keepdims=True), x)
            powers = pointwise(np.exp, pointwise(np.subtract, x, largest), floor=1e-6)
            return BINARY["Div"](powers, bounded.total(powers, axis))

        return self.node("Softmax", [x], reference, axis=axis)

    def _grow_reduction(self, x, shape):
        axes, keep = tuple({self.axis(x), self.axis(x)}), self.pick(0, 1)
        op = self.pick("Sum", "Mean", "Max", "Min")

        def reference(x):
            if op in ("Sum", "Mean"):
                return bounded.total(x, axes, bool(keep), op == "Mean")
            return bounded.extreme(lambda t: getattr(t, op.lower())(axes, keepdims=bool(keep)), x)

        return self.node(f"Reduce{op}", [x], reference, list(axes), keepdims=keep)

    def _grow_max_pool(self, x, shape):
        require(len(shape) in (3, 4))
        window, spatial = [self.pick(1, 2, 3) for _ in shape[2:]], range(2, len(shape))

        def pool(t):
            return sliding_window_view(t, window, spatial).max(
                tuple(-n - 1 for n in range(len(window)))
            )

        return self.node("MaxPool", [x], lambda t: bounded.extreme(pool, t), kernel_shape=window)

    def _grow_concat(self, x, shape):
        axis = self.axis(x)
        sizes = [self.size() if n == axis else size for n, size in enumerate(shape)]
        other = self.constant(sizes) if all(sizes) and self.pick(0, 1) else self.pick(x, *self.made)
        if self.pick(0, 0, 1):
            other = self.input(sizes)

        def reference(*parts):
            return Bounded(*(np.concatenate(each, axis) for each in zip(*parts, strict=True)))

        return self.node("Concat", self.pick((x, other), (other, x)), reference, axis=axis)

    def _grow_transpose(self, x, shape):
        require(len(shape) > 1)
        order = self.rng.permutation(len(shape)).tolist()
        return self.move("Transpose", x, lambda t: t.transpose(order), perm=order)

    def _grow_reshape(self, x, shape):
        sizes = [self.size() for _ in range(self.rng.integers(4))]
        sizes.insert(self.rng.integers(len(sizes) + 1), -1)
        return self.move("Reshape", x, lambda t: t.reshape(sizes), sizes)

    def _grow_unsqueeze(self, x, shape):
        axis = int(self.rng.integers(len(shape) + 1))
        return self.move("Unsqueeze", x, lambda t: np.expand_dims(t, axis), [axis])

    def _grow_slice(self, x, shape):
        axis, (start, end, step) = self.axis(x), self.pick((1, 99, 1), (0, 99, 2), (-1, -99, -1))
        at = (slice(None),) * axis + (slice(start, end, step),)
        return self.move("Slice", x, lambda t: t[at], [start], [end], [axis], [step])

    def _grow_pad(self, x, shape):
        require(shape)
        pads = self.rng.choice([0, 0, 1, 2], (2, len(shape))) * (
            np.arange(len(shape)) >= self.pick(0, 2)
        )
        mode = self.pick("constant", "constant", "edge", "wrap")
        return self.move("Pad", x, lambda t: np.pad(t, pads.T, mode), pads.ravel(), mode=mode)

    def _grow_gather(self, x, shape):
        axis, at = self.axis(x), self.rng.integers(-1, 1, self.pick((), (self.size(),)))
        return self.move("Gather", x, lambda t: t.take(at, axis), np.asarray(at), axis=axis)

    def _grow_repeat(self, x, shape):
        require(shape)
        counts = [self.pick(1, 1, 2) for _ in shape]
        if self.pick(0, 1):
            return self.move("Tile", x, lambda t: np.tile(t, counts), counts)

        def enlarge(t):
            for axis, count in enumerate(counts):
                t = t.repeat(count, axis)
            return t

        return self.move("Resize", x, enlarge, "", np.float32(counts))

    def _grow_expand(self, x, shape):
        sizes = [self.size() if size == 1 else 1 for size in self.pick(shape, [1, *shape])]
        require(sizes)
        return self.move("Expand", x, lambda t: t * np.ones(sizes), sizes)


def _matmul(x, y):
    """Without BLAS, which may skip a zero beside an infinity."""
    return np.einsum("i,io->o" if x.ndim == 1 else "...ri,...io->...ro", x, y)


def check(seed, pools):
    """Return the share of the outputs' elements that the reference holds to a narrow range."""
    with np.errstate(all="ignore"):
        grower = Grower(seed)
        for _ in range(2 + seed % 5):
            grower.grow()
        outputs = list(dict.fromkeys([grower.last, grower.pick(*grower.made, *[grower.last] * 5)]))
        targets = runnable_targets()
        target = targets[seed // 5 % len(targets)].name
        model, narrow = pw.Model(grower.net.file(*outputs), pool=pools[seed % 2], target=target), []
        kernels = compiler.loaded.kernels
        for run, feeds in enumerate(grower.feeds):
            for name, actual in model.run(feeds).items():
                expected = grower.references[name][run]
                assert actual.shape == expected.shape, f"seed {seed}"
                wrong = expected.disagrees(actual)
                found = actual[wrong][:3], expected.value[wrong][:3], expected.error[wrong][:3]
                assert not wrong.any(), f"seed {seed}, {name} on {target}: {found}"
                scale = np.where(np.isfinite(expected.value), abs(expected.value), 0)
                narrow.append(np.mean(expected.error <= 1e-3 * (1 + scale)))
    assert compiler.loaded.kernels == kernels, f"seed {seed} compiled after load"
    return np.mean(narrow)


def _batches(start, stop, size, *marks):
    return [
        pytest.param(range(n, n + size), marks=marks, id=str(n)) for n in range(start, stop, size)
    ]


SOAK = _batches(100, 100 + int(os.environ.get("GRAPHS", "2000")), 50, pytest.mark.soak)


@pytest.mark.breadth
@pytest.mark.parametrize("seeds", _batches(0, 100, 25) + SOAK)
def test_random_graphs(seeds, pools):
    assert np.mean([check(seed, pools) for seed in seeds]) > 0.7
