"""An f16 operator whose result is finite does not overflow on the way to it."""

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.codegen import compiler
from tests.graph.models import Net, noise

OWN = {"domain": "com.microsoft"}


class Builder:
    """Makes one model in f16 or in f32, of values that f16 holds exactly."""

    def __init__(self, dtype, opset):
        self.net, self.dtype = Net(opset), dtype

    def constant(self, values, *shape):
        spread = np.broadcast_to(np.float16(values), shape or np.shape(values))
        return spread.astype(self.dtype)

    def given(self, values, *shape):
        return self.net.input(self.constant(values, *shape))

    def heads(self, *shape):
        """Return queries and keys whose products are 102,400, and values."""
        return self.given(40, *shape, 64), self.given(40, *shape, 64), self.given(noise(*shape, 64))

    def large_rows(self):
        return self.given(abs(noise(1, 2, 8)).clip(0, 2) * 1e4 + 4e4)


def attention_with(mode):
    def build(b):
        made = b.net.Attention(*b.heads(1, 2, 3), qk_matmul_output_mode=mode, outputs=4)
        return [made[0], made[3]]

    return build


def skip_normalization(op):
    return lambda b: getattr(b.net, op)(b.large_rows(), b.large_rows(), b.constant(1, 8), **OWN)


def integer_weights(b):
    return b.net.input(np.full((1, 2, 64), 255, np.uint8)), np.full((64, 3), 127, np.int8)


def labels(b, count):
    return b.net.input(np.zeros(count, np.int64))


CASES = {
    "Attention with its scores": attention_with(0),
    "Attention with its weights": attention_with(3),
    "Attention": lambda b: b.net.Attention(*b.heads(1, 2, 3), is_causal=1),
    "MultiHeadAttention": lambda b: b.net.MultiHeadAttention(*b.heads(1, 3), num_heads=1, **OWN),
    "MultiHeadAttention with a bias": lambda b: b.net.MultiHeadAttention(
        b.given(6e4, 1, 3, 64), *b.heads(1, 3)[1:], b.constant(6e3, 192), num_heads=1, **OWN
    ),
    "the vendor's Attention": lambda b: b.net.Attention(
        b.given(40, 1, 3, 64), b.constant(np.tile(np.eye(64), 3)), num_heads=1, **OWN
    ),
    "a projection by given weights": lambda b: b.net.Attention(
        b.given(300, 1, 3, 2), b.given([[300, 1, 1]] * 2), num_heads=1, **OWN
    ),
    "QAttention": lambda b: b.net.QAttention(
        *integer_weights(b), b.constant(0, 3), *b.constant([0.01, 0.01]), num_heads=1, **OWN
    ),
    "MatMulIntegerToFloat": lambda b: b.net.MatMulIntegerToFloat(
        *integer_weights(b), *b.constant([1e-4, 1e-4]), **OWN
    ),
    "SkipLayerNormalization": skip_normalization("SkipLayerNormalization"),
    "SkipSimplifiedLayerNormalization": skip_normalization("SkipSimplifiedLayerNormalization"),
    "a residual after a layer": lambda b: b.net.SkipLayerNormalization(
        b.net.MatMul(b.large_rows(), b.constant(np.eye(8))), b.large_rows(), b.constant(1, 8), **OWN
    ),
    "EmbedLayerNormalization": lambda b: b.net.EmbedLayerNormalization(
        b.net.input(np.int32([[0, 1]])),
        "",
        *[b.constant(4e4 + 1e3 * np.arange(8), 2, 8)] * 2,
        "",
        *[b.constant(1, 8)] * 2,
        **OWN,
    ),
    "LpNormalization": lambda b: b.net.LpNormalization(b.large_rows(), p=1),
    "MeanVarianceNormalization": lambda b: b.net.MeanVarianceNormalization(
        b.large_rows(), axes=[2]
    ),
    "Mean": lambda b: b.net.Mean(*(b.large_rows() for _ in range(9))),
    "Sum": lambda b: b.net.Sum(*(b.given(sign * 6e4, 3) for sign in [1] * 5 + [-1] * 4)),
    "Celu": lambda b: b.net.Celu(b.given([6e4, -6e4, -1]), alpha=0.5),
    "Gemm with alpha": lambda b: b.net.Gemm(b.given(300, 2, 4), b.given(300, 4, 2), alpha=0.01),
    "Gemm with C": lambda b: b.net.Gemm(b.given(300, 2, 1), b.given(300, 1, 2), b.given([-6e4])),
    "Gemm of a transposed A": lambda b: b.net.Gemm(
        b.given(300, 4, 2), b.constant(300, 4, 2), alpha=0.01, transA=1
    ),
    "Gemm as a layer": lambda b: b.net.Gemm(b.given(300, 2, 4), b.constant(300, 4, 2), alpha=0.01),
    "FusedGemm": lambda b: b.net.FusedGemm(
        b.given(300, 2, 4), b.given(300, 4, 2), activation="Softsign", **OWN
    ),
    "FusedMatMul": lambda b: b.net.FusedMatMul(*b.heads(3)[:2], transB=1, alpha=0.125, **OWN),
    "FusedConv": lambda b: b.net.FusedConv(
        b.given(300, 1, 1, 2), b.given(300, 1, 1, 1), "", b.given(-6e4, 1, 1, 2), **OWN
    ),
    "Conv of three axes": lambda b: b.net.Conv(
        b.given(300, 1, 1, 1, 1, 2), b.given(300, 1, 1, 1, 1, 1), b.given([-6e4])
    ),
    "Einsum": lambda b: b.net.Einsum(
        b.given(300, 2, 4), b.given(300, 4, 2), b.given(0.01, 2, 2), equation="ab,bc,cd->ad"
    ),
    "Einsum that sums first": lambda b: b.net.Einsum(
        b.given(6e4, 4, 2), b.given(0.01, 2, 3), equation="ab,bc->c"
    ),
    "NegativeLogLikelihoodLoss": lambda b: b.net.NegativeLogLikelihoodLoss(
        b.given(-100, 1000, 2), labels(b, 1000)
    ),
    "SoftmaxCrossEntropyLoss": lambda b: b.net.SoftmaxCrossEntropyLoss(
        b.given([0, 100], 1000, 2), labels(b, 1000), b.constant([100, 1]), ignore_index=1
    ),
    "Col2Im": lambda b: b.net.Col2Im(
        b.given([[[0, 0, 6e4], [0, 6e4, 0], [-6e4, 0, 0]]]), [1, 5], [1, 3]
    ),
    "RoiAlign": lambda b: b.net.RoiAlign(
        b.given(6e4, 1, 1, 4, 4), b.given([[0, 0, 3, 3]]), [0], sampling_ratio=2
    ),
}
OPSETS = {"Celu": 28}


@pytest.mark.breadth
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_f32(name):
    results = []
    for dtype in (np.float16, np.float32):
        builder = Builder(dtype, OPSETS.get(name, 23))
        made = CASES[name](builder)
        model = pw.Model(builder.net.file(*([made] if isinstance(made, str) else made)))
        kernels = compiler.loaded.kernels
        results.append(model.run(builder.net.feeds).values())
        assert compiler.loaded.kernels == kernels or "Conv" in name
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == np.float16 and np.isfinite(actual).all()
        np.testing.assert_allclose(actual, expected, atol=2e-3 * abs(expected).max())
