"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import pytest

import packwell as pw
from packwell.formats.onnx.translations import TRANSLATIONS
from tests.graph.models import Net, integers, noise

OWN = {"domain": "com.microsoft"}
BATCH, TOKENS, WIDTH, HEADS, PAST = 2, 7, 24, 3, 4


def tokens(net, seed=0, count=TOKENS):
    return net.input(noise(BATCH, count, WIDTH, seed=seed))


def mask_of(form, keys):
    rng = np.random.default_rng(keys)
    raw = {"2-D": (BATCH, keys), "3-D": (BATCH, TOKENS, keys)}
    if form in raw:
        return np.int32((rng.random(raw[form]) < 0.7) | (np.arange(keys) == 0))
    return np.int32({"ends": [keys, 3], "ends and starts": [keys, 5, 2, 0]}[form])


def test_activations():
    net = Net()
    x, bias = tokens(net), noise(WIDTH)
    made = [net.Gelu(x, **OWN), net.BiasGelu(x, bias, **OWN), net.QuickGelu(x, **OWN)]
    made += [
        net.FastGelu(x, **OWN),
        net.FastGelu(x, bias, **OWN),
        net.QuickGelu(x, alpha=1.0, **OWN),
    ]
    net.check_cached(*made, layers=0)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("Relu", []), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])],
)
def test_fused_layers(name, numbers):
    net, given = Net(), {"activation": name, **OWN}
    x, residual = net.input(noise(1, 4, 6, 6)), net.input(noise(1, 5, 6, 6))
    listed = {"activation_params": numbers} if numbers else {}
    made = [
        net.FusedConv(x, noise(5, 4, 3, 3), noise(5), residual, pads=[1] * 4, **listed, **given)
    ]
    if name != "Clip":
        named = dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
        rows = net.input(noise(3, 4))
        made.append(
            net.FusedGemm(rows, noise(5, 4), noise(5), transB=1, alpha=0.5, **named, **given)
        )
    assert set(net.ops(*made)) == {"Layer"}
    net.check_cached(*made, layers=len(made))


def test_fused_products():
    net = Net()
    x, y = net.input(noise(4, 4, 4)), net.input(noise(4, 4, 4, seed=1))
    names = ["transA", "transB", "transBatchA", "transBatchB"]
    made = [
        net.FusedMatMul(x, y, alpha=0.3, **dict.fromkeys(names[n:], 1), **OWN) for n in range(5)
    ]
    net.check_cached(*made, net.FusedMatMul(x, noise(9, 4), transB=1, alpha=2.0, **OWN), layers=1)


def test_normalizations():
    net = Net(12)
    x, skip, scale, shift, bias = (
        tokens(net),
        tokens(net, 1),
        *(noise(WIDTH, seed=n) for n in range(3)),
    )
    whole = net.SkipLayerNormalization(x, skip, scale, shift, bias, epsilon=1e-3, outputs=4, **OWN)
    made = [whole[0], whole[3], net.SkipLayerNormalization(x, noise(TOKENS, WIDTH), scale, **OWN)]
    made += [net.SkipSimplifiedLayerNormalization(x, skip, scale, bias, **OWN)]
    made += [net.LayerNormalization(x, scale, shift), net.SimplifiedLayerNormalization(x, scale)]
    net.check_cached(*made, layers=0)


@pytest.mark.parametrize("quantized", [False, True])
def test_embeddings(quantized):
    net, rng = Net(), np.random.default_rng(0)
    ids, kinds = (
        net.input(rng.integers(count, size=(BATCH, TOKENS), dtype="i4")) for count in (50, 2)
    )
    mask = net.input(np.int32(np.arange(TOKENS) < [[TOKENS], [3]]))
    shapes = [(50, WIDTH), (16, WIDTH), (2, WIDTH), (WIDTH,), (WIDTH,)]
    if quantized:
        inputs = [ids, kinds, *(integers("u1", *shape) for shape in shapes), mask]
        inputs += [*np.float32([1, 2, 3, 4, 5]) / 100, *np.uint8([120, 125, 130, 100, 140])]
        made = net.QEmbedLayerNormalization(*inputs, outputs=2, **OWN)
    else:
        tables = [noise(*shape, seed=n) for n, shape in enumerate(shapes)]
        made = net.EmbedLayerNormalization(ids, kinds, *tables, mask, outputs=3, **OWN)
    net.check_cached(*made, layers=0)


@pytest.mark.parametrize("form", [None, "ends", "ends and starts", "2-D", "3-D"])
@pytest.mark.parametrize("decodes", [False, True])
def test_attention(form, decodes):
    net, keys = Net(), TOKENS + PAST * decodes
    inputs = [tokens(net), noise(WIDTH, 3 * WIDTH) / 4, noise(3 * WIDTH)]
    inputs += [net.input(mask_of(form, keys)) if form else ""]
    if decodes:
        inputs.append(net.input(noise(2, BATCH, HEADS, PAST, WIDTH // HEADS)))
        made = net.Attention(*inputs, num_heads=HEADS, unidirectional=1, outputs=2, **OWN)
    else:
        bias = net.input(noise(1, HEADS, TOKENS, keys))
        made = [net.Attention(*inputs, "", bias, num_heads=HEADS, scale=0.2, **OWN)]
    net.check_cached(*made, layers=1)


def test_attention_with_narrower_values():
    net = Net()
    inputs = tokens(net), noise(WIDTH, 60) / 4, noise(60)
    net.check(net.Attention(*inputs, num_heads=HEADS, qkv_hidden_sizes=[24, 24, 12], **OWN))


@pytest.mark.parametrize("form", [None, "ends", "2-D"])
def test_multi_head_attention(form):
    net = Net()
    inputs = [tokens(net), tokens(net, 1, 9), tokens(net, 2, 9), noise(3 * WIDTH)]
    crossed = net.MultiHeadAttention(
        *inputs, net.input(mask_of(form, 9)) if form else "", num_heads=HEADS, **OWN
    )
    pasts = [net.input(noise(BATCH, HEADS, PAST, WIDTH // HEADS, seed=n)) for n in range(2)]
    own = [tokens(net, seed) for seed in range(3)]
    step = net.MultiHeadAttention(
        *own, "", "", "", *pasts, num_heads=HEADS, unidirectional=1, outputs=3, **OWN
    )
    net.check_cached(crossed, *step, layers=0)


def test_integer_products():
    net = Net()
    x, w = tokens(net), integers("i1", WIDTH, 3 * WIDTH, halved=True)
    scales, zeros, bias = abs(noise(3 * WIDTH)) / 300, np.zeros(3 * WIDTH, "i1"), noise(3 * WIDTH)
    steps, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    mask, rows = net.input(mask_of("2-D", TOKENS)), net.input(integers("u1", 5, WIDTH))
    made = [
        net.DynamicQuantizeMatMul(x, w, scales, zeros, bias, **OWN),
        net.MatMulIntegerToFloat(steps, w, scale, 0.01, zero, np.int8(3), **OWN),
        net.QAttention(steps, w, bias, scale, scales, mask, zero, zeros, num_heads=HEADS, **OWN),
        net.QGemm(rows, 0.1, np.uint8(7), w.T, scales, zeros, np.int32(bias * 99), transB=1, **OWN),
    ]
    net.check_cached(*made, layers=4)


def test_quantized_elementwise_operators():
    """A tie may round either way, so these agree within one step."""
    net, zero = Net(), np.uint8(100)
    x, y = (
        [net.input(integers("u1", 2, 5, 6, 7, seed=n)), 0.013 * (n + 1), zero] for n in range(2)
    )
    made = [
        net.QLinearWhere(net.input(noise(2, 5, 6, 7) > 0), *x, *y, 0.021, zero, **OWN),
        net.QLinearGlobalAveragePool(*x, 0.003, zero, channels_last=1, **OWN),
        net.QLinearAveragePool(*x, 0.011, zero, kernel_shape=[2, 3], channels_last=1, **OWN),
        net.QLinearAdd(*x, *y, 0.037, zero, **OWN),
        net.QuantizeLinear(net.DequantizeLinear(*x, **OWN), 0.017, zero, **OWN),
    ]
    net.check(*(net.Cast(each, to=1) for each in made), tolerance=1 / 100)


@pytest.mark.parametrize("op", [op for op in TRANSLATIONS if op.startswith("com.microsoft.")])
def test_malformed_nodes_get_an_error_or_a_result(op):
    rng = np.random.default_rng(len(op))
    choices = [noise(2, 2), noise(2), integers("i1", 2, 2), np.int32([1, 0]), np.float32(1), None]
    refused = 0
    for count in [*range(20), *rng.integers(1, 9, 25)]:
        net, arrays = Net(), [choices[n] for n in rng.integers(len(choices), size=count)]
        inputs = ["" if x is None else net.input(x) for x in arrays]
        needed = {"num_heads": 1} if op.endswith("Attention") else {}
        try:
            net.run(getattr(net, op.rpartition(".")[2])(*inputs, **needed, **OWN))
        except (pw.InvalidParameter, pw.UnsupportedParameter):
            refused += 1
    assert refused > 20
