"""An adapted model gives what ONNX Runtime gives for the same model with the adapter merged in."""

import json
import struct
from functools import partial

import numpy as np
import onnx
import pytest

import packwell as pw
from packwell.graph.module_paths import match_modules
from packwell.operators.process import planned_runs
from packwell_kernels.codegen import compiler
from tests.graph.models import Net, noise, reference
from tests.support.encoder import FEEDS, Encoder, assert_logits, edit_adapter, save_adapter

LINEAR = [
    f"layer.{n}.{part}"
    for n in range(2)
    for part in ("query", "key", "value", "output", "up", "down")
]
ADAPTERS = {
    "usual": {},
    "no saved module": {"saved": ()},
    "only saved modules": {
        "modules": (),
        "saved": ("classifier", "layer.0.down", "layer.1.output"),
    },
    "every layer": {"modules": [*LINEAR, "classifier"], "saved": (), "r": 5},
    "patterns": {"rank_pattern": {"query": 1}, "alpha_pattern": {"value": 3}, "use_rslora": True},
    "both on one module": {"modules": ["layer.0.down"], "saved": ("layer.0.down",), "r": 33},
    "norms and words": {"saved": ("words", "layer.0.norm")},
    "options that change nothing": {"merge_weights": True, "ensure_weight_tying": True},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora", "task_type": "SEQ_CLS"},
}


@pytest.mark.parametrize("style", ["legacy", "dynamo"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_results(name, style, tmp_path, pools):
    base = Encoder(style)
    merged = base.adapter(tmp_path, **ADAPTERS[name])
    assert abs(merged.logits - base.logits).max() > 0.1
    model = pw.Model(base.content, adapter=tmp_path, pool=pools[style == "legacy"])
    kernels = compiler.loaded.kernels
    assert_logits(model.run(FEEDS), merged.logits)
    assert (model.absent_modules, compiler.loaded.kernels) == ((), kernels)


@pytest.mark.parametrize("name", ["usual", "only saved modules", "every layer"])
def test_on_an_integer_base(name, tmp_path, target):
    base = Encoder()
    merged, file = base.adapter(tmp_path, **ADAPTERS[name]), base.quantized
    errors = [
        abs(pw.Model(file, adapter=adapter).run(FEEDS)["logits"] - expected.logits).max()
        for adapter, expected in ((None, base), (tmp_path, merged))
    ]
    assert errors[1] < 3 * errors[0] < abs(merged.logits - base.logits).max()


def test_the_base_is_hit_and_the_products_join_their_layers_steps(tmp_path):
    cache, base = pw.WeightsCache(), Encoder()
    plain = pw.Model(base.content, cache=cache)
    base.adapter(tmp_path)
    model = pw.Model(base.content, cache=cache, adapter=tmp_path)
    assert [entry.hit for entry in (*model.tables, *model.entries)] == [True] * 13 + [False] * 2
    assert model.plan(FEEDS).labels == plain.plan(FEEDS).labels


def test_adapters_of_one_shape_share_one_plan(tmp_path, pools):
    base, planned = Encoder(width=48), planned_runs["planned"]
    merged = [base.adapter(tmp_path / str(seed), seed) for seed in range(3)]
    models = [
        pw.Model(base.content, adapter=tmp_path / str(seed), pool=pools[0]) for seed in range(3)
    ]
    for model, expected in [*zip(models, merged, strict=True)] * 2:
        assert_logits(model.run(FEEDS), expected.logits)
    assert planned_runs["planned"] - planned == 1


def test_it_sets_a_bias_that_the_exporter_dropped(tmp_path):
    base = Encoder(tensors={"classifier.bias": np.zeros(3, np.float32)})
    merged = base.adapter(tmp_path)
    assert_logits(pw.Model(base.content, adapter=tmp_path).run(FEEDS), merged.logits)


def test_an_unused_pooler_is_only_listed(tmp_path):
    merged = Encoder().adapter(tmp_path, modules=["layer.0.key", "pooler.dense"])
    model = pw.Model(Encoder().content, adapter=tmp_path)
    assert model.absent_modules == ("pooler.dense",)
    assert_logits(model.run(FEEDS), merged.logits)


@pytest.mark.parametrize("ignored", [["decoder"], "fc,out", ["decoder.0.fc", "1.out"]])
def test_a_module_that_the_graph_lacks_must_be_ignored_by_name(ignored, tmp_path):
    merged = Encoder().adapter(tmp_path, modules=["layer.0.key", "decoder.0.fc", "decoder.1.out"])
    with pytest.raises(pw.UnsupportedParameter, match=r"'decoder.0.fc', 'decoder.1.out'"):
        pw.Model(Encoder().content, adapter=tmp_path)
    with pytest.raises(
        pw.UnsupportedParameter, match=r"base. 'decoder.1.out': it is not in the base"
    ):
        pw.Model(Encoder().content, adapter=tmp_path, ignore_modules=["decoder.0", "ou", "layer"])
    model = pw.Model(Encoder().content, adapter=tmp_path, ignore_modules=ignored)
    assert model.absent_modules == ("decoder.0.fc", "decoder.1.out")
    assert_logits(model.run(FEEDS), merged.logits)


@pytest.mark.parametrize("form", ["content", "quantized"])
@pytest.mark.parametrize("labels", [1, 2, 37])
def test_a_saved_head_has_its_own_number_of_labels(labels, form, tmp_path):
    head = {"classifier.weight": noise(labels, 40) / 6, "classifier.bias": noise(labels)}
    merged = Encoder(tensors=head).adapter(tmp_path)
    model = pw.Model(getattr(Encoder(), form), adapter=tmp_path)
    assert model.run(FEEDS)["logits"].shape == (3, labels)
    error = abs(model.run(FEEDS)["logits"] - merged.logits).max()
    assert error < (1e-4 if form == "content" else 0.1) * abs(merged.logits).max()


def classifier_before(finish):
    net = Net()
    y = net.Gemm(net.input(noise(6, 20), "x"), noise(3, 20), noise(3), transB=1)
    net.nodes[-1].name = "/classifier/Gemm"
    made = finish(net, y)
    for node in net.nodes[1:]:
        node.name = f"/{node.name}"
    return net.file(made)


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda net, y: net.Softmax(net.Div(y, 2.0)), lambda y: softmax(y / 2)),
        (lambda net, y: net.ArgMax(y, axis=1, keepdims=0), lambda y: y.argmax(1)),
        (lambda net, y: net.Reshape(y, [-1, 3]), None),
        (lambda net, y: net.Mul(y, noise(3)), None),
        (lambda net, y: net.Gather(y, 1, axis=1), None),
        (lambda net, y: net.MatMul(net.Relu(y), noise(3, 3)), None),
    ],
)
def test_other_labels_are_refused_where_the_base_relies_on_its_own(finish, expected, tmp_path):
    weight, bias, x = noise(6, 20, seed=1), noise(6), noise(5, 20)
    tensors = {"classifier.weight": weight, "classifier.bias": bias}
    save_adapter(tmp_path, {"peft_type": "LORA"}, tensors)
    if expected is None:
        with pytest.raises(pw.InvalidParameter, match=r"'classifier': it has 6 outputs.*needs.* 3"):
            pw.Model(classifier_before(finish), adapter=tmp_path)
    else:
        (y,) = pw.Model(classifier_before(finish), adapter=tmp_path).run({"x": x}).values()
        np.testing.assert_allclose(y, expected(x @ weight.T + bias), atol=1e-5)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_pattern_may_be_any_expression_that_ends_in_time(tmp_path):
    merged = Encoder().adapter(tmp_path, alpha_pattern={"value": 3})
    patterns = {r"(.*)*x": 5, r"(?!.*query)(layer\.\d+\.)+(value|key)": 3, "value": 99}
    edit_adapter(tmp_path, setting(alpha_pattern=patterns))
    assert_logits(pw.Model(Encoder().content, adapter=tmp_path).run(FEEDS), merged.logits)


@pytest.mark.parametrize(
    ("tower", "ignored", "is_served"),
    [
        ("bert", [], True),
        ("text_model", [], True),
        ("model.encoder", [], True),
        ("vision_model", [], False),
        ("model.decoder", [], False),
        ("teacher", ["teacher"], False),
    ],
)
def test_one_towers_adapter_is_not_applied_to_another(tower, ignored, is_served, tmp_path):
    merged = Encoder().adapter(tmp_path, saved=())
    edit_adapter(tmp_path, renamed("layer.", f"{tower}.layer."))
    alone = onnx.load_from_string(Encoder().content)
    for node in alone.graph.node:
        node.name = node.name.removeprefix("/model")
    load = partial(pw.Model, alone.SerializeToString(), adapter=tmp_path, ignore_modules=ignored)
    if is_served:
        assert_logits(load().run(FEEDS), merged.logits)
    else:
        with pytest.raises(pw.InvalidParameter, match="matches no module"):
            load()


def test_a_saved_module_must_have_all_the_parts_that_the_bases_has(tmp_path):
    _, file = one_layer(["/head/head.0/Gemm", "/head/head.2/Gemm"], noise(20, 20), transB=1)
    tensors = {"head.0.weight": noise(20, 20, seed=1), "head.0.bias": noise(20)}
    save_adapter(tmp_path, {"peft_type": "LORA", "modules_to_save": ["head.0"]}, tensors)
    assert len(pw.Model(file, adapter=tmp_path).entries) == 2
    edit_adapter(tmp_path, setting(modules_to_save=["head"]))
    with pytest.raises(pw.UnsupportedParameter, match=r"'head\.0': .* lacks the base's 'head\.2'"):
        pw.Model(file, adapter=tmp_path)


def test_a_base_with_static_ranges_is_refused(tmp_path):
    net = Net()
    y = net.MatMul(net.input(noise(5, 20), "x"), noise(20, 20))
    net.nodes[-1].name = "/fc/MatMul"
    y = net.DequantizeLinear(net.QuantizeLinear(y, 0.1), 0.1)
    tensors = {"fc.lora_A.weight": noise(8, 20), "fc.lora_B.weight": noise(20, 8)}
    save_adapter(tmp_path, {"peft_type": "LORA"}, tensors)
    with pytest.raises(pw.UnsupportedParameter, match="'fc': the ranges of the static quant"):
        pw.Model(net.file(y), adapter=tmp_path)


def one_layer(names, weights, **gemm):
    net = Net()
    y = net.input(noise(5, len(weights)), "x")
    for name in names:
        y = net.Gemm(y, weights, noise(len(weights)), **gemm)
        net.nodes[-1].name = name
    return net, net.file(y)


def test_a_module_that_is_called_twice_is_adapted_twice(tmp_path):
    weights, down, up = noise(20, 20), noise(2, 20), noise(20, 2)
    names = ["/shared/dense/Gemm", "/shared/dense_1/Gemm"]
    tensors = {"shared.dense.lora_A.weight": down, "shared.dense.lora_B.weight": up}
    save_adapter(tmp_path, {"peft_type": "LORA", "r": 2, "lora_alpha": 2}, tensors)
    (net, file), (_, merged) = (
        one_layer(names, w, transB=1) for w in (weights, weights + up @ down)
    )
    (got,), (want,) = (
        pw.Model(file, adapter=tmp_path).run(net.feeds).values(),
        reference(merged, net.feeds).values(),
    )
    np.testing.assert_allclose(got, want, atol=1e-5 * np.ptp(want))


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("outputs_first", [0, 1])
def test_a_saved_weights_layout_follows_from_the_graph(outputs_first, flag, tmp_path):
    new = noise(20, 20, seed=1)
    config = {"peft_type": "LORA", "fan_in_fan_out": flag}
    save_adapter(tmp_path, config, {"c_proj.weight": new, "c_proj.bias": noise(20)})
    (net, file), (_, merged) = (
        one_layer(["/c_proj/Gemm"], w, transB=outputs_first) for w in (noise(20, 20), new)
    )
    (got,), (want,) = (
        pw.Model(file, adapter=tmp_path).run(net.feeds).values(),
        reference(merged, net.feeds).values(),
    )
    np.testing.assert_allclose(got, want, atol=1e-5 * np.ptp(want))


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_narrow_floats(dtype, tmp_path):
    merged, header, data = Encoder().adapter(tmp_path), {}, []

    def narrow(_, tensors):
        for name, x in tensors.items():
            data.append(
                (x.view(np.uint32) >> 16).astype("u2") if dtype == "BF16" else x.astype("f2")
            )
            ends = [sum(each.nbytes for each in own) for own in (data[:-1], data)]
            header[f"base_model.model.{name}"] = {
                "dtype": dtype,
                "shape": x.shape,
                "data_offsets": ends,
            }

    edit_adapter(tmp_path, narrow)
    text = json.dumps(header).encode()
    (tmp_path / "adapter_model.safetensors").write_bytes(
        b"".join([struct.pack("<Q", len(text)), text, *data])
    )
    assert_logits(pw.Model(Encoder().content, adapter=tmp_path).run(FEEDS), merged.logits, 0.02)


def renamed(old, new):
    def change(_, tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return change


def setting(**options):
    return lambda config, _: config.update(options)


def holding(name, *shape):
    return lambda _, tensors: tensors.update({name: noise(*shape)})


UNSUPPORTED, INVALID = pw.UnsupportedParameter, pw.InvalidParameter
REFUSALS = {
    "'IA3'": (UNSUPPORTED, setting(peft_type="IA3")),
    "use_dora": (UNSUPPORTED, setting(use_dora=True)),
    "bias to 'all'": (UNSUPPORTED, setting(bias="all")),
    "layer_replication": (UNSUPPORTED, setting(layer_replication=[[0, 2]])),
    "'pissa'": (UNSUPPORTED, setting(init_lora_weights="pissa")),
    "some_future_option": (UNSUPPORTED, setting(some_future_option=0.5)),
    "need not backtrack": (pw.TooLarge, setting(rank_pattern={".?" * 40 + "!": 2})),
    "not valid": (INVALID, setting(rank_pattern={"(": 2})),
    "the rank 4": (INVALID, setting(r=4)),
    "must be a number": (INVALID, setting(lora_alpha="16")),
    "no peft_type": (INVALID, lambda config, _: config.clear()),
    "lora_embedding_A": (UNSUPPORTED, holding("words.lora_embedding_A", 8, 500)),
    "lora_B.bias": (UNSUPPORTED, holding("layer.0.query.lora_B.bias", 40)),
    "only one of": (INVALID, lambda _, tensors: tensors.pop("layer.0.query.lora_B.weight")),
    "both its weight and its bias": (INVALID, lambda _, tensors: tensors.pop("classifier.bias")),
    r"query.*\[40, 41\].*\[40, 40\]": (INVALID, holding("layer.0.query.lora_A.weight", 8, 41)),
    r"classifier.*\[3, 41\].*\[3, 40\]": (INVALID, holding("classifier.weight", 3, 41)),
    r"classifier.*bias.*\[3\].*\[4\]": (INVALID, holding("classifier.weight", 4, 40)),
    "'layer.7.query': it is not in the base": (UNSUPPORTED, renamed("1.query", "7.query")),
    "trained to label each token": (UNSUPPORTED, setting(task_type="TOKEN_CLS")),
    "twice": (INVALID, holding("classifier.base_layer.bias", 3)),
    r"has the shape \[0, 40\]": (INVALID, holding("classifier.weight", 0, 40)),
    "matches no module": (INVALID, renamed("l", "L")),
    "not as a linear layer": (UNSUPPORTED, renamed("0.query", "0.norm")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause_and_leave_nothing(message, tmp_path):
    (error, change), cache = REFUSALS[message], pw.WeightsCache()
    Encoder().adapter(tmp_path)
    edit_adapter(tmp_path, change)
    with pytest.raises(error, match=message):
        pw.Model(Encoder().content, adapter=tmp_path, cache=cache)
    assert cache.stats().entries == 0


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("adapter_config.json", b"{", "not JSON"),
        ("adapter_model.safetensors", b"version https://git-lfs", "git lfs pull"),
        ("adapter_model.safetensors", b"\0" * 20, "damaged"),
        ("adapter_model.safetensors", None, "cannot read .*adapter_model"),
    ],
)
def test_bad_files(file, content, message, tmp_path):
    Encoder().adapter(tmp_path)
    (tmp_path / file).write_bytes(content) if content else (tmp_path / file).unlink()
    with pytest.raises(pw.InvalidParameter, match=message):
        pw.Model(Encoder().content, adapter=tmp_path)


def test_paths_gain_or_lose_one_prefix():
    assert match_modules(["a.q", "head"], {"m.a.q", "m.head", "m.aux.head"}) == {
        "a.q": "m.a.q",
        "head": "m.head",
    }
    assert match_modules(["encoder.a.q", "decoder.b.q"], {"a.q"}) == {"encoder.a.q": "a.q"}
    for wanted, present in [(["a.q"], {"left.a.q", "right.a.q"}), (["x.q", "y.q"], {"q"})]:
        with pytest.raises(pw.InvalidParameter, match="ambiguously"):
            match_modules(wanted, present)


@pytest.mark.parametrize(
    ("module", "saved"), [("layer.0.query", ()), ("layer.0.norm", ["layer.0.norm"])]
)
def test_a_module_whose_nodes_have_lost_their_names_is_not_taken_for_absent(
    module, saved, tmp_path
):
    model = onnx.load_from_string(Encoder().content)
    for number, node in enumerate(model.graph.node):
        node.name = f"fused_{number}" if module.replace("0.", "0/") in node.name else node.name
    Encoder().adapter(tmp_path, saved=saved)
    with pytest.raises(pw.UnsupportedParameter, match=f"{module}.*before any optimizer"):
        pw.Model(model.SerializeToString(), adapter=tmp_path)
