"""Seeded random graphs agree with ONNX Runtime, with fusion on and off."""

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.targets import runnable_targets
from tests.graph.models import Net, reference

# Few channel counts, because each is a kernel to compile.
CHANNELS = (1, 3, 8, 20)


class Grower:
    """Each `_grow_` method adds nodes to a tensor of the given NCHW shape."""

    def __init__(self, seed):
        self.rng, self.net = np.random.default_rng(seed), Net()
        shape = (self.pick(1, 2), self.pick(*CHANNELS), *self.rng.integers(4, 14, 2))
        self.shapes = {self.net.input(self.values(*shape)): shape}

    def grow(self):
        x = self.pick(*list(self.shapes)[-2:])
        kinds = [name for name in dir(self) if name.startswith("_grow_")]
        kind = self.pick(*kinds, *["_grow_convolution", "_grow_activation", "_grow_affine"] * 3)
        y = getattr(self, kind)(self.net, x, [int(size) for size in self.shapes[x]])
        self.shapes[y] = reference(self.net.file(y), self.net.feeds)[y].shape

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def picks(self, count, *choices):
        return [self.pick(*choices) for _ in range(count)]

    def values(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def _filter(self, shape):
        kernel = [min(size, self.pick(1, 2, 3)) for size in shape[2:]]
        groups = self.pick(1, 1, shape[1])
        outputs = self.pick(*CHANNELS, shape[1]) if groups == 1 else groups
        bias = [self.values(outputs)] * self.pick(0, 1)
        return kernel, groups, outputs, bias

    def _grow_convolution(self, net, x, shape):
        kernel, groups, outputs, bias = self._filter(shape)
        w = self.values(outputs, shape[1] // groups, *kernel)
        padding = self.pick(
            {"auto_pad": "SAME_UPPER"},
            {"auto_pad": "SAME_LOWER", "strides": self.picks(2, 1, 2)},
            {"pads": self.picks(4, 0, 1), "strides": self.picks(2, 1, 2)},
            {"pads": [2] * 4, "dilations": [2, 2]},
        )
        return net.Conv(x, w / np.float32(w[0].size ** 0.5), *bias, group=groups, **padding)

    def _grow_deconvolution(self, net, x, shape):
        kernel, groups, outputs, bias = self._filter(shape)
        w = self.values(shape[1], outputs // groups, *kernel) / 2
        pads = [*(self.pick(0, size - 1) for size in kernel), 0, 0]
        geometry = {"strides": [2, 2], "pads": pads, "output_padding": self.picks(2, 0, 1)}
        return net.ConvTranspose(x, w, *bias, group=groups, **geometry)

    def _grow_activation(self, net, x, shape):
        return self.pick(
            lambda: net.Relu(x),
            lambda: net.Tanh(x),
            lambda: net.Clip(x, -0.5, 1.5),
            lambda: net.Max(0.1, x),
            lambda: net.LeakyRelu(x, alpha=0.2),
            lambda: net.PRelu(x, self.values(shape[1], 1, 1)),
            lambda: net.Mul(net.Sigmoid(x), x),
            lambda: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
            lambda: net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5),
        )()

    def _grow_affine(self, net, x, shape):
        sizes = self.pick((), (1, shape[1], 1, 1), (shape[1], 1, 1), (shape[3],), shape[2:])
        constant = np.asarray(abs(self.values(*sizes)) + np.float32(0.5))
        if self.pick(False, False, True):
            statistics = self.values(4, shape[1])
            return net.BatchNormalization(x, *statistics[:3], abs(statistics[3]) + 0.5)
        op = self.pick("Add", "Sub", "Mul", "Div")
        operands = (x, constant) if op == "Div" else self.pick((x, constant), (constant, x))
        return getattr(net, op)(*operands)

    def _alike(self, shape, axes):
        alike = (y for y, own in self.shapes.items() if all(own[n] == shape[n] for n in axes))
        return self.pick(*alike)

    def _grow_residual(self, net, x, shape):
        y = net.Conv(x, self.values(shape[1], shape[1], 1, 1) / 3)
        return net.Add(*self.rng.permutation([y, self._alike(shape, range(4))]).tolist())

    def _grow_context(self, net, x, shape):
        context = net.Conv(net.GlobalAveragePool(x), self.values(shape[1], shape[1], 1, 1))
        return self.pick(net.Add, net.Mul)(context, x)

    def _grow_spatial_gate(self, net, x, shape):
        return net.Mul(x, self.pick(net.ReduceMean, net.ReduceMax)(x, [1]))

    def _grow_concat(self, net, x, shape):
        axis = self.pick(1, 1, 1, 0, 2, 3)
        others = [n for n in range(4) if n != axis]
        return net.Concat(self._alike(shape, others), x, axis=axis - self.pick(0, 4))

    def _grow_slice(self, net, x, shape):
        axis = self.pick(1, 2, 3)
        start, end, step = self.pick((shape[axis] // 2, 99, 1), (0, 99, 2), (-1, -99, -1))
        return net.Slice(x, [start], [end], [axis], [step])

    def _grow_pool(self, net, x, shape):
        kernel = [min(size, self.pick(2, 3)) for size in shape[2:]]
        pads = [self.pick(0, size // 2) for size in kernel * 2]
        window = {"kernel_shape": kernel, "strides": self.picks(2, 1, 2), "pads": pads}
        window["ceil_mode"] = self.pick(0, 1)
        if self.pick(True, False):
            return net.MaxPool(x, **window)
        return net.AveragePool(x, count_include_pad=self.pick(0, 1), **window)

    def _grow_resize(self, net, x, shape):
        modes = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        attributes = {
            "mode": self.pick("nearest", "linear"),
            "coordinate_transformation_mode": self.pick(*modes),
            "nearest_mode": self.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        }
        if self.pick(True, False):
            return net.Resize(x, "", [1.0, 1.0, *self.picks(2, 1.0, 1.5, 2.0)], **attributes)
        sizes = net.Concat(net.Slice(net.Shape(x), [0], [2]), self.picks(2, 1, 5, 8, 12), axis=0)
        return net.Resize(x, "", "", sizes, **attributes)

    def _grow_pad(self, net, x, shape):
        pads = [0, 0, *(min(size - 1, self.pick(0, 1, 2)) for size in shape[2:])]
        return net.Pad(x, pads * 2, mode=self.pick("constant", "reflect", "edge"))

    def _grow_shuffle(self, net, x, shape):
        if shape[1] % 4:
            return net.Transpose(x, perm=[0, 1, 3, 2])
        if self.pick(True, False):
            return net.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD"))
        grouped = net.Reshape(x, [0, 2, -1, *shape[2:]])
        return net.Reshape(net.Transpose(grouped, perm=[0, 2, 1, 3, 4]), net.Shape(x))

    def _grow_normalization(self, net, x, shape):
        if self.pick(True, False):
            return net.Softmax(x, axis=self.pick(1, 2, 3))
        return net.InstanceNormalization(x, *self.values(2, shape[1]), epsilon=0.1)

    def _grow_channel_mixer(self, net, x, shape):
        outputs, last = self.pick(*CHANNELS), net.Transpose(x, perm=[0, 2, 3, 1])
        y = net.Add(net.MatMul(last, self.values(shape[1], outputs) / 3), self.values(outputs))
        return net.Transpose(y, perm=[0, 3, 1, 2])

    def _grow_attention(self, net, x, shape):
        return net.MatMul(net.Tanh(x), net.Transpose(x, perm=[0, 1, 3, 2]))


def check_random_graph(seed):
    grower = Grower(seed)
    for _ in range(8):
        grower.grow()
    _, *made = grower.shapes
    targets = runnable_targets()
    target = targets[seed // 8 % len(targets)] if seed % 8 == 0 else targets[0]
    outputs = dict.fromkeys([made[-1], made[-2], grower.pick(*made)])
    grower.net.check(*outputs, pool=pw.ThreadPool(1 + seed % 2), target=target.name)


@pytest.mark.breadth
@pytest.mark.parametrize("seed", range(40))
def test_random_graph(seed):
    check_random_graph(seed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(40, 1000))
def test_many_more_random_graphs(seed):
    check_random_graph(seed)
