"""A model that shares another's import is exactly what its own import would give."""

import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from packwell.formats.onnx.reader import import_onnx
from packwell.graph.ir import Value
from tests.graph.models import Net, integers, noise, reference
from tests.graph.test_random_graphs import Grower
from tests.store.loading.shared_imports import check_changed_tensors
from tests.support.encoder import FEEDS, Encoder, save_adapter

WIDTH = 20
FOLLOWERS = ["Add", "Add", "Add", "Mul", "Sub", "Max", "Relu", "Residual", "Norm"]
TENSORS = int(os.environ.get("TENSORS", 20_000))


def head_and_offset(offset):
    net = Net()
    y = net.MatMul(net.input(noise(2, WIDTH), "x"), noise(WIDTH, 3))
    net.nodes[-1].name = "/head/MatMul"
    y = net.Add(y, np.full(3, offset, np.float32))
    net.nodes[-1].name = "/Add"
    return net.file(y)


def per_channel_scales(factor):
    """The product of the input's scale and the weights' scales also scales a bias of integers."""
    net = Net()
    x, x_scale, zero = net.DynamicQuantizeLinear(net.input(noise(2, WIDTH), "x"), outputs=3)
    sums = net.MatMulInteger(x, integers(np.int8, WIDTH, WIDTH, halved=True), zero)
    scale = net.Mul(x_scale, np.float32(factor) * abs(noise(WIDTH)))
    bias = net.Mul(net.Cast(integers(np.int16, WIDTH).astype(np.int32), to=1), scale)
    return net.file(net.Add(net.Mul(net.Cast(sums, to=1), scale), bias))


def test_an_adapter_on_a_shared_import_gets_its_own_bases_offset(store, tmp_path):
    store.put_model("a", head_and_offset(100))
    store.put_model("b", head_and_offset(1))
    save_adapter(tmp_path, {"peft_type": "LORA"}, {"head.weight": (new := noise(3, WIDTH, seed=1))})
    store.put_adapter("tenant", tmp_path, base="b")
    (y,) = store.get("tenant").runner.run({"x": (x := noise(2, WIDTH))}).values()
    np.testing.assert_allclose(y, x @ new.T + 1, atol=1e-5)


def test_scales_that_have_a_second_reader_are_each_models_own(store):
    store.put_model("a", per_channel_scales(1))
    store.put_model("b", content := per_channel_scales(1000))
    feeds = {"x": noise(2, WIDTH)}
    (y,), (want,) = store.get("b").runner.run(feeds).values(), reference(content, feeds).values()
    np.testing.assert_allclose(y, want, rtol=1e-4)


def test_only_reading_its_values_marks_a_constant():
    value = Value.of(noise(3, 9))
    assert (value.is_constant, value.shape, value.is_learnt, value.is_moderate()) == (
        True,
        (3, 9),
        True,
        True,
    )
    assert value.converted(np.transpose).shape == (9, 3)
    assert not value.was_read
    assert value.data is not None
    assert value.was_read


def random_modules(seed, folder):
    """Return a chain of named modules whose values have second readers, and adapt some of them."""
    rng, net, tensors = np.random.default_rng(seed), Net(), {}
    values, vectors = [net.input(noise(3, WIDTH), "x")], []

    def vector():
        if vectors and rng.random() < 0.3:
            return str(rng.choice(vectors))
        vectors.append(net.constant(noise(WIDTH, seed=len(vectors))))
        return vectors[-1]

    def within(module, made):
        """Give the nodes that have no module yet to this one."""
        for node in (each for each in net.nodes if not each.name.startswith("/")):
            node.name = "/".join(["", *filter(None, [module]), f"{node.op_type}_{node.name}"])
        return made

    def product(x, number):
        if rng.random() < 0.7:
            return net.MatMul(x, noise(WIDTH, WIDTH, seed=number) / 4)
        x, x_scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
        sums = net.MatMulInteger(x, integers(np.int8, WIDTH, WIDTH, seed=number), zero)
        vectors.append(net.Mul(x_scale, noise(WIDTH, seed=20 + number) / 300))
        return net.Mul(net.Cast(sums, to=1), vectors[-1])

    for number in range(4):
        y = product(values[-1], number)
        y = within(name := f"fc{number}", net.Add(y, vector()) if rng.random() < 0.5 else y)
        for op in rng.choice(FOLLOWERS, rng.integers(1, 4)):
            if op == "Norm":
                y = within(f"norm{len(net.nodes)}", net.LayerNormalization(y, vector(), vector()))
            elif op == "Residual":
                y = within("", net.Add(y, str(rng.choice(values))))
            else:
                y = within("", net.Relu(y) if op == "Relu" else getattr(net, op)(y, vector()))
        values.append(y)
        if number == 0 or rng.random() < 0.4:
            tensors[f"{name}.lora_A.weight"] = noise(8, WIDTH, seed=number) / 4
            tensors[f"{name}.lora_B.weight"] = noise(WIDTH, 8, seed=number) / 4
        if rng.random() < 0.6:
            tensors[f"{name}.weight"], tensors[f"{name}.bias"] = noise(WIDTH, WIDTH), noise(WIDTH)
    save_adapter(folder, {"peft_type": "LORA"}, tensors)
    return net, values[-1:]


def random_layers(seed, _):
    grower = Grower(seed)
    for _ in range(6):
        grower.grow()
    return grower.net, list(grower.shapes)[-1:]


def quantized(content, feeds, kind, folder):
    from onnxruntime import quantization

    plain, narrow = folder / "plain.onnx", folder / "narrow.onnx"
    plain.write_bytes(content)
    if kind == "dynamic":
        quantization.quantize_dynamic(plain, narrow, per_channel=True, reduce_range=True)
    else:
        batches = iter([feeds])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        form = quantization.QuantFormat[kind]
        layers = ["Conv", "ConvTranspose", "MatMul"]
        quantization.quantize_static(plain, narrow, reader, form, layers, per_channel=True)
    return narrow.read_bytes()


KINDS = ["float", "dynamic", "float", "QDQ", "float", "QOperator"]


def check_random_graph(seed, folder, count):
    make, kind = (random_modules, random_layers)[seed % 2], KINDS[seed // 2 % len(KINDS)]
    folder.mkdir(exist_ok=True)
    net, outputs = make(seed, folder / "adapter")
    model = net.proto(*outputs)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    content = model.SerializeToString()
    content = content if kind == "float" else quantized(content, net.feeds, kind, folder)
    adapter = folder / "adapter" if make is random_modules else None
    return check_changed_tensors(content, net.feeds, folder / "store", seed, count, adapter)


@pytest.mark.breadth
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed, tmp_path):
    assert check_random_graph(seed, tmp_path, 20).total() == 20


@pytest.mark.breadth
@pytest.mark.parametrize("form", ["content", "quantized"])
def test_an_encoder(form, tmp_path):
    Encoder().adapter(tmp_path / "adapter", saved=("classifier", "layer.0.down", "layer.1.norm"))
    content = getattr(Encoder(), form)
    counts = check_changed_tensors(content, FEEDS, tmp_path / "store", 0, 30, tmp_path / "adapter")
    assert counts["shared"] > 0


@pytest.mark.soak
def test_many_more_changed_tensors(tmp_path):
    counts, seed = Counter(), 100
    while counts.total() < TENSORS:
        counts += check_random_graph(seed := seed + 1, tmp_path / str(seed), 50)
    print(counts)
    assert counts["shared"] > TENSORS // 10


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_usual_layers_of_a_fine_tune_need_no_import(dtype, path):
    net = Net()
    x = net.Pad(net.input(noise(1, 4, 6, 6, dtype=dtype)), [0, 0, 1, 1, 0, 0, 1, 1])
    y = net.Conv(x, noise(8, 4, 3, 3, dtype=dtype), noise(8, dtype=dtype))
    y = net.Gemm(
        net.Flatten(net.Relu(y)), noise(3, 288, dtype=dtype), noise(3, dtype=dtype), transB=1
    )
    records = import_onnx(net.file(y)).origins["tensors"]
    assert [each["role"] for each in records] == ["weights", "bias"] * 2
    assert check_changed_tensors(net.file(y), net.feeds, path, 0, 12)["shared"] > 0
