"""Random nodes of ONNX Runtime's own domain, over their attributes and optional inputs."""
# ruff: noqa: N802

import numpy as np

from tests.graph.models import Net

GEMM_ACTIVATIONS = {
    "Elu": ["alpha"],
    "HardSigmoid": ["alpha", "beta"],
    "LeakyRelu": ["alpha"],
    "ParametricSoftplus": ["alpha", "beta"],
    "Relu": [],
    "ScaledTanh": ["alpha", "beta"],
    "Selu": ["alpha", "gamma"],
    "Sigmoid": [],
    "Softplus": [],
    "Softsign": [],
    "Tanh": [],
    "ThresholdedRelu": ["alpha"],
}
_CONV_ACTIVATIONS = {
    "Clip": [-0.5, 1.5],
    "HardSigmoid": [0.3, 0.4],
    "HardSwish": [],
    "LeakyRelu": [0.2],
    "Relu": [],
    "Sigmoid": [],
    "Tanh": [],
}


class VendorNode:
    """A model of one node. Each method whose name is an operator's draws that node's arguments."""

    def __init__(self, op, seed):
        self.net, self.rng = Net(), np.random.default_rng([seed, *op.encode()])
        self.batch, self.tokens = self.pick(1, 2, 3), self.pick(1, 2, 5)
        self.heads, self.depth = self.pick(1, 2, 3), self.pick(2, 4)
        self.width, self.byte = self.heads * self.depth, self.pick("u1", "i1")
        inputs, attributes, count = getattr(self, op)()
        inputs = ["" if each is None else each for each in inputs]
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs.pop()
        is_standard = op in ("LayerNormalization", "SimplifiedLayerNormalization")
        self.net.opset = 12 if is_standard else 19
        given = {name: value for name, value in attributes.items() if value is not None}
        domain = "" if is_standard else "com.microsoft"
        made = getattr(self.net, op)(*inputs, outputs=count, domain=domain, **given)
        self.outputs = [made] if count == 1 else made

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(None, value)

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def given(self, *shape):
        return self.net.input(self.floats(*shape))

    def optional_input(self, array):
        return self.net.input(array) if self.pick(0, 1) else None

    def either(self, array):
        """Return an array as an input of the run, or as a constant."""
        return self.net.input(array) if self.pick(0, 0, 1) else array

    def bytes(self, *shape, dtype=None):
        limits = np.iinfo(dtype or self.byte)
        return self.rng.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)

    def weights(self, *shape, dtype=None):
        """Without VNNI, ONNX Runtime saturates unless weights are halved."""
        return np.asarray(self.bytes(*shape, dtype=dtype) // 2)

    def scales(self, *shape):
        return self.rng.uniform(0.005, 0.02, shape).astype(np.float32)

    def encoding(self):
        return [self.scales(), self.bytes()]

    def quantized(self, *shape):
        return [self.net.input(self.bytes(*shape)), *self.encoding()]

    def flags(self, *names):
        return {name: self.pick(None, 0, 1, 1) for name in names}

    def shape(self, rank):
        return [int(size) for size in self.rng.integers(1, 6, rank)]

    def mask(self, keys, *more_forms):
        batch, form = self.batch, self.pick(None, "ends", "2-D", "3-D", *more_forms)
        ends = self.rng.integers(0, keys + 2, batch)
        shapes = {"2-D": (batch, keys), "3-D": (batch, self.tokens, keys), "column": (batch, 1)}
        if form in shapes:
            mask = self.rng.choice([0, 1, 1, 1, 2, -1], shapes[form])
        elif form == "starts":
            mask = [*ends, *self.rng.integers(0, keys, batch)]
        elif form == "offsets":
            mask = [*ends, *np.arange(batch + 1) * self.tokens, *np.arange(batch + 1) * keys]
        else:
            mask = ends
        return form and self.net.input(np.int32(mask))

    def attention_attributes(self):
        return {
            "num_heads": self.heads,
            "scale": self.maybe(0.3),
            "mask_filter_value": self.pick(None, -2.0, -50.0),
            **self.flags("unidirectional"),
        }

    def score_bias(self, keys):
        leading = self.pick(1, self.batch), self.pick(1, self.heads)
        return self.optional_input(self.floats(*leading, self.tokens, keys))

    def Attention(self):
        past = self.pick(0, 0, 1, 3)
        sizes = None if past else self.maybe([self.width, self.width, 3 * self.heads])
        columns, keys = sum(sizes or [3 * self.width]), past + self.tokens
        inputs = [self.given(self.batch, self.tokens, 6), self.either(self.floats(6, columns) / 2)]
        inputs += [self.floats(columns), self.mask(keys, "starts", "column", "offsets")]
        if past:
            inputs.append(self.given(2, self.batch, self.heads, past, self.depth))
        else:
            inputs += [None, self.score_bias(keys)]
        count = 2 if past else 1 if sizes else self.pick(1, 2)
        return inputs, self.attention_attributes() | {"qkv_hidden_sizes": sizes}, count

    def QAttention(self):
        past, columns, by_column = (
            self.pick(0, 0, 2),
            3 * self.width,
            self.pick([], [3 * self.width]),
        )
        inputs = [self.net.input(self.bytes(self.batch, self.tokens, 6, dtype="u1"))]
        inputs += [self.weights(6, columns), self.floats(columns), self.scales()]
        inputs += [self.scales(*by_column), self.mask(past + self.tokens, "starts", "column")]
        inputs += [self.maybe(np.uint8(120)), self.maybe(self.weights(*by_column))]
        if past:
            inputs.append(self.given(2, self.batch, self.heads, past, self.depth))
        return inputs, self.attention_attributes(), 2 if past else 1

    def MultiHeadAttention(self):
        own, past = self.pick(self.tokens, self.tokens, 1, 4, 7), self.pick(0, 0, 3)
        in_heads = self.pick(0, 0, 0, 1)
        depths = self.depth, self.depth if past or in_heads else self.pick(self.depth, 3)
        if in_heads:
            past, shapes = 0, [(self.heads, own, depth) for depth in depths]
        else:
            shapes = [(own, self.heads * depth) for depth in depths]
        inputs = [self.given(self.batch, *each) for each in [(self.tokens, self.width), *shapes]]
        inputs += [self.maybe(self.floats(2 * self.width + self.heads * depths[1]))]
        inputs += [self.mask(past + own, "offsets"), self.score_bias(past + own)]
        if past:
            inputs += [self.given(self.batch, self.heads, past, depth) for depth in depths]
        count = 3 if past else 1 if in_heads else self.pick(1, 3)
        return inputs, self.attention_attributes(), count

    def embedding_inputs(self):
        ids, segments, mask = (
            np.int32(self.rng.integers(count, size=(self.batch, self.tokens)))
            for count in (9, 2, 3)
        )
        return self.net.input(ids), self.optional_input(segments), self.optional_input(mask)

    def EmbedLayerNormalization(self):
        ids, segments, mask = self.embedding_inputs()
        places = self.rng.integers(7, size=(self.pick(1, self.batch), self.tokens))
        inputs = [ids, segments, self.floats(9, 8), self.floats(7, 8)]
        inputs += [segments and self.floats(2, 8), self.floats(8), self.floats(8), mask]
        inputs += [self.optional_input(np.int32(places))]
        attributes = {"epsilon": self.maybe(0.1), **self.flags("mask_index_type")}
        return inputs, attributes, self.pick(2, 3)

    def QEmbedLayerNormalization(self):
        ids, segments, mask = self.embedding_inputs()
        shapes = [(9, 8), (7, 8), segments and (2, 8), (8,), (8,)]
        inputs = [ids, segments, *(each and self.bytes(*each) for each in shapes), mask]
        inputs += [each and self.scales() for each in shapes]
        inputs += [each and self.bytes() for each in shapes]
        return inputs, {"epsilon": self.maybe(0.1)}, 2

    def SkipLayerNormalization(self, vectors=2):
        shape = self.pick([self.batch, self.tokens, 8], [self.tokens, 8])
        skip = self.pick(shape, shape[-2:], [1, *shape[-2:]][-len(shape) :])
        inputs = [self.given(*shape), self.given(*skip), self.floats(8)]
        inputs += [self.maybe(self.floats(8)) for _ in range(vectors)]
        return inputs, {"epsilon": self.maybe(0.1)}, 1

    def SkipSimplifiedLayerNormalization(self):
        return self.SkipLayerNormalization(vectors=1)

    def LayerNormalization(self):
        shape, axis = [2, 3, 5], self.pick(None, 0, 1, -1, -2)
        vectors = [self.floats(*shape[-1 if axis is None else axis :]) for _ in range(2)]
        inputs = [self.given(*shape), vectors[0], self.maybe(vectors[1])]
        return inputs, {"axis": axis, "epsilon": self.maybe(0.1)}, self.pick(1, 3)

    def SimplifiedLayerNormalization(self):
        inputs, attributes, _ = self.LayerNormalization()
        return inputs[:2], attributes, 1

    def Gelu(self):
        return [self.given(*self.shape(self.pick(1, 3)))], {}, 1

    def BiasGelu(self):
        return [self.given(*self.shape(self.pick(0, 2)), 5), self.either(self.floats(5))], {}, 1

    def FastGelu(self):
        return self.pick(self.Gelu, self.BiasGelu)()

    def QuickGelu(self):
        return self.Gelu()[0], {"alpha": self.pick(None, 1.0, -0.5)}, 1

    def window(self, rank):
        kernel, auto_pad = self.rng.integers(1, 4, rank), self.pick(None, None, None, "VALID")
        auto_pad = self.pick(auto_pad, auto_pad, "SAME_UPPER", "SAME_LOWER")
        pads = None if auto_pad else self.maybe(self.rng.integers([*kernel, *kernel]).tolist())
        strides = self.rng.integers(1, kernel + (1 if auto_pad else 2)).tolist()
        strides = self.pick(None, strides, strides, strides)
        return {
            "kernel_shape": kernel.tolist(),
            "auto_pad": auto_pad,
            "pads": pads,
            "strides": strides,
        }

    def FusedConv(self):
        rank, groups, name = self.pick(1, 2, 2, 3), self.pick(1, 2), self.pick(*_CONV_ACTIVATIONS)
        window, sides = self.window(rank), [size + 2 for size in self.shape(rank)]
        inputs = [self.given(self.batch, 4, *sides)]
        inputs += [self.either(self.floats(6, 4 // groups, *window["kernel_shape"]))]
        inputs += [self.maybe(self.floats(6))]
        if window["auto_pad"] == "SAME_UPPER" and not window["strides"]:
            inputs.append(self.given(self.batch, 6, *sides))
        activation = {"activation": name, "activation_params": _CONV_ACTIVATIONS[name] or None}
        return inputs, window | activation | {"group": groups}, 1

    def matrices(self, flags):
        return [3, 4][:: -1 if flags["transA"] else 1], [4, 5][:: -1 if flags["transB"] else 1]

    def FusedGemm(self):
        flags, name = self.flags("transA", "transB"), self.pick(*GEMM_ACTIVATIONS)
        left, right = self.matrices(flags)
        addend = self.maybe(self.floats(*self.pick([], [5], [3, 1], [3, 5])))
        numbers = {f"activation_{each}": self.pick(0.3, 1.4) for each in GEMM_ACTIVATIONS[name]}
        numbers |= {"alpha": self.maybe(0.7), "beta": self.pick(None, 0.0, -2.0)}
        inputs = [self.given(*left), self.either(self.floats(*right)), addend]
        return inputs, flags | numbers | {"activation": name}, 1

    def FusedMatMul(self):
        ranks = self.pick((1, 2), (2, 1), (1, 1), (2, 2), (3, 2), (2, 4), (3, 3), (3, 3), (4, 4))
        names = ["transA", "transB"]
        if ranks[0] == ranks[1] > 2:
            names += ["transBatchA", "transBatchB"]
        if (
            ranks[1] == 1
        ):  # ONNX Runtime then reads A as if it were not transposed, whatever its shape.
            names.remove("transA")
        inputs = [self.given(*[3] * ranks[0]), self.either(self.floats(*[3] * ranks[1]))]
        return inputs, self.flags(*names) | {"alpha": self.maybe(0.7)}, 1

    def QGemm(self):
        flags, by_column = self.flags("transA", "transB"), self.pick([], [5])
        (left, right), kind = self.matrices(flags), self.pick(self.byte, "i1")
        addend = np.int32(999 * self.floats(*self.pick([], [5], [3, 1], [3, 5])))
        inputs = self.quantized(*left)
        inputs += [self.either(self.weights(*right, dtype=kind)), self.scales(*by_column)]
        inputs += [self.weights(*by_column, dtype=kind), self.maybe(addend)]
        inputs += self.pick([], [4 * self.scales(), self.bytes()])
        return inputs, flags | {"alpha": self.maybe(0.7)}, 1

    def integer_weights(self):
        """Draw a matrix or a batch of them, with its scales and zero points."""
        batch = self.pick([], [], [self.batch])
        by_column = self.pick([], [1], [*batch, 1, 5] if batch else [5])
        weights = self.either(self.weights(*batch, 4, 5))
        return weights, self.scales(*by_column), self.maybe(self.weights(*by_column))

    def DynamicQuantizeMatMul(self):
        weights, scales, zero_points = self.integer_weights()
        rows = self.pick([] if scales.ndim < 3 else [1], [self.tokens], [self.batch, self.tokens])
        return (
            [self.given(*rows, 4), weights, scales, zero_points, self.maybe(self.floats(5))],
            {},
            1,
        )

    def MatMulNBits(self):
        bits, block, inputs = self.pick(4, 8), self.pick(16, 32, 128), self.pick(1, 16, 33, 200)
        outputs, blocks = self.pick(1, 3, 20), -(-inputs // block)
        codes = self.bytes(outputs, blocks, block * bits // 8, dtype="u1")
        zero_points = self.maybe(self.bytes(outputs, -(-blocks * bits // 8), dtype="u1"))
        x, scales = self.given(self.batch, self.tokens, inputs), self.floats(outputs, blocks)
        bias = self.maybe(self.floats(outputs))
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
        return [x, codes, scales, zero_points, None, bias], sizes, 1

    def MatMulIntegerToFloat(self):
        weights, scales, zero_points = self.integer_weights()
        x = self.net.input(self.bytes(self.batch, self.tokens, 4, dtype="u1"))
        own = self.scales(*self.pick([], [1], [self.batch, self.tokens, 1]))
        inputs = [x, weights, self.either(own), scales, self.maybe(np.uint8(9)), zero_points]
        # ONNX Runtime multiplies the bias by each row's scale too, unlike the nodes that it fuses.
        return [*inputs, None if own.ndim > 1 else self.maybe(self.floats(5))], {}, 1

    def DynamicQuantizeLSTM(self):
        direction = self.pick("forward", "reverse", "bidirectional")
        count, hidden = 2 if direction == "bidirectional" else 1, 3
        lengths = np.int32(self.rng.integers(1, self.tokens + 1, self.batch))
        inputs = [self.given(self.tokens, self.batch, 4)]
        inputs += [self.weights(count, size, 4 * hidden, dtype="i1") for size in (4, hidden)]
        inputs += [self.maybe(self.floats(count, 8 * hidden)), self.optional_input(lengths)]
        inputs += [self.optional_input(self.floats(count, self.batch, hidden)) for _ in range(2)]
        inputs += [self.maybe(self.floats(count, 3 * hidden))]
        for _ in range(2):
            shape = self.pick([count], [count, 4 * hidden])
            inputs += [self.scales(*shape) / 2, np.zeros(shape, "i1")]
        attributes = {"direction": direction, "hidden_size": hidden, "clip": self.maybe(0.5)}
        return inputs, attributes | self.flags("input_forget"), 3

    def QuantizeLinear(self, dequantizes=False):
        shape, axis = [2, 3, 4], self.pick(None, 0, 1, -1)
        by_axis = self.pick([], [shape[1 if axis is None else axis]])
        x = self.net.input(self.bytes(*shape)) if dequantizes else self.given(*shape)
        return [x, self.scales(*by_axis), self.maybe(self.bytes(*by_axis))], {"axis": axis}, 1

    def DequantizeLinear(self):
        return self.QuantizeLinear(dequantizes=True)

    def QLinearAdd(self):
        shapes = (self.pick([2, 3, 4], [3, 1], [4], []) for _ in range(2))
        inputs = [each for shape in shapes for each in self.quantized(*shape)]
        return [*inputs, *self.encoding()], {}, 1

    QLinearMul = QLinearAdd

    def QLinearSigmoid(self):
        x, scale, zero_point = self.quantized(3, 9)
        return [x, scale, self.maybe(zero_point), *self.encoding()], {}, 1

    def QLinearLeakyRelu(self):
        return self.QLinearSigmoid()[0], {"alpha": self.pick(None, 0.3, 2.0)}, 1

    def QLinearSoftmax(self):
        inputs = self.quantized(2, 3, 4)
        inputs += self.pick(
            self.encoding(),
            [np.float32(1 / 256), np.array(np.iinfo(self.byte).min, self.byte)],
        )
        return inputs, {"axis": self.pick(None, 0, 1, -1, -2), "opset": self.pick(11, 13)}, 1

    def QLinearAveragePool(self):
        rank = self.pick(1, 2, 2, 3)
        sides = [size + 2 for size in self.shape(rank + 1)]
        inputs = self.quantized(self.batch, *sides)
        flags = self.flags("ceil_mode", "channels_last", "count_include_pad")
        return [*inputs, *self.encoding()], self.window(rank) | flags, 1

    def QLinearGlobalAveragePool(self):
        inputs = self.quantized(*self.shape(self.pick(3, 4, 5)))
        return [*inputs, *self.encoding()], self.flags("channels_last"), 1

    def QLinearConcat(self):
        parts = (self.quantized(3, 3) for _ in range(self.pick(1, 2, 3)))
        inputs = [*self.encoding(), *(each for part in parts for each in part)]
        return inputs, {"axis": self.pick(0, 1, -1)}, 1

    def QLinearWhere(self):
        condition, *shapes = (self.pick([2, 3, 4], [3, 1], [4]) for _ in range(3))
        inputs = [each for shape in shapes for each in self.quantized(*shape)]
        inputs += self.encoding()
        return [self.net.input(self.floats(*condition) > 0), *inputs], {}, 1
