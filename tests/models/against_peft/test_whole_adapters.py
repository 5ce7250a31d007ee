"""Adapters that PEFT has saved are applied whole to real exports, or refused with the modules."""

import json

import numpy as np
import pytest
import safetensors.numpy
import transformers as tf

import packwell as pw
from tests.models.against_peft import families
from tests.models.against_peft.adapters import train
from tests.models.against_peft.families import EXPORTERS, FAMILIES, STEPS, TRANSFORMERS, exported

pytestmark = pytest.mark.peft

# Their exporter folds DeBERTa's second calls, while they are small. ONNX Runtime does at any size.
_FOLDED = {("deberta-v2", "dynamo", "plain"), ("deberta-v2", "legacy", "basic")}


def usual(family, folder, **options):
    return train(family, folder, target_modules=FAMILIES[family].usual_targets, **options)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_the_usual_adapter_is_served(family, tmp_path):
    adapter = usual(family, tmp_path)
    exports = [("dynamo", "plain"), *(("legacy", step) for step in ("plain", "basic", "quantized"))]
    for export in exports:
        if (family, *export) in _FOLDED:
            with pytest.raises(pw.UnsupportedParameter, match=r"layer\.0\.attention\.self\.query_"):
                adapter.error(*export)
        elif (family, *export) != ("deberta-v2", "legacy", "quantized"):
            assert adapter.error(*export) < 1, export


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("albert", {"target_modules": ["query"], "modules_to_save": ["full_layer_layer_norm"]}),
        ("called-twice", {"target_modules": ["fc"]}),
        ("a-table-of-labels", {"target_modules": ["fc"]}),
        ("numbered-names", {"target_modules": ["fc"], "modules_to_save": ["fc_1"]}),
        ("an-offset", {"target_modules": ["fc"], "modules_to_save": ["head", "norm"]}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}),
        ("bert", {"target_modules": ["query"], "init_lora_weights": "mica"}),
        ("bert", {"target_modules": ["query"], "init_lora_weights": "nora"}),
        ("bert", {"target_modules": ["query"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_agrees_with_peft(family, options, exporter, tmp_path):
    assert train(family, tmp_path, **options).error(exporter) < 1


@pytest.mark.parametrize("export", ["legacy plain", "legacy basic", "dynamo plain"])
def test_normalizations_whose_equal_gains_were_merged_are_parted(export, tmp_path):
    adapter = usual("electra", tmp_path, modules_to_save=["LayerNorm"], trained_base=False)
    assert adapter.error(*export.split()) < 1


@pytest.mark.parametrize("export", ["legacy plain", "dynamo plain", "legacy quantized"])
def test_a_square_weights_layout_is_the_modules_own(export, tmp_path):
    options = {"target_modules": ["c_attn", "score"], "modules_to_save": ["attn.c_proj"]}
    adapter = train("gpt2", tmp_path, task_type=None, **options)
    assert not json.loads((tmp_path / "adapter_config.json").read_text())["fan_in_fan_out"]
    assert adapter.error(*export.split()) < 1


@pytest.mark.parametrize("labels", [1, 2, 40])
@pytest.mark.parametrize("family", ["bert", "bert-tagger", "roberta", "gpt2", "qwen3"])
def test_a_head_has_any_number_of_labels(family, labels, tmp_path):
    adapter = usual(family, tmp_path, labels=labels)
    for exporter, step in [("legacy", "plain"), ("dynamo", "plain"), ("legacy", "quantized")]:
        assert adapter.error(exporter, step) < 1
        model = pw.Model(exported(family, exporter, step), adapter=tmp_path)
        assert model.outputs[0].shape[-1] == labels


@pytest.mark.parametrize(
    ("family", "options", "exports", "module"),
    [
        ("heads-in-a-dict", {"modules_to_save": ["right.head"]}, ["legacy plain"], "right.head"),
        (
            "multihead-attention",
            {"modules_to_save": ["out_proj"]},
            ["legacy plain", "dynamo plain"],
            "attention.out_proj",
        ),
        (
            "called-on-a-table",
            {"target_modules": ["key"]},
            ["legacy quantized", "legacy basic", "dynamo plain"],
            "key",
        ),
        (
            "read-by-its-parent",
            {"target_modules": ["first"], "modules_to_save": ["fc"]},
            [f"{exporter} {step}" for exporter in EXPORTERS for step in STEPS[:2]],
            "fc",
        ),
        ("a-shared-block", {}, ["dynamo plain"], "first.fc"),
        ("a-cosine-head", {"modules_to_save": ["head"]}, ["legacy plain", "dynamo plain"], "head"),
        ("a-subclass", {"target_modules": ["scaled"]}, ["legacy plain", "dynamo plain"], "scaled"),
    ],
    ids=str,
)
def test_what_cannot_be_applied_whole_is_refused(family, options, exports, module, tmp_path):
    adapter = train(family, tmp_path, **{"target_modules": ["fc"]} | options)
    for export in exports:
        with pytest.raises(pw.UnsupportedParameter, match=f"'{module}'"):
            adapter.error(*export.split())


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("trained", "base"), [("bert-tagger", "bert"), ("bert", "bert-tagger")])
def test_a_head_of_another_task_is_refused(trained, base, exporter, tmp_path):
    usual(trained, tmp_path)
    with pytest.raises(pw.UnsupportedParameter, match="'classifier': it was trained to label each"):
        pw.Model(exported(base, exporter), adapter=tmp_path)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_modules_with_the_names_of_another_release_are_refused(exporter, tmp_path):
    usual("vit", tmp_path, modules_to_save=["classifier"])
    file = tmp_path / "adapter_model.safetensors"
    older = {
        key.replace("vit.layers", "vit.encoder.layer").replace("q_proj", "attention.query"): tensor
        for key, tensor in safetensors.numpy.load_file(file).items()
    }
    safetensors.numpy.save_file(older, file)
    with pytest.raises(pw.UnsupportedParameter, match=r"'vit\.encoder\.layer\.0\.attention\.att"):
        pw.Model(exported("vit", exporter), adapter=tmp_path)
    model = pw.Model(exported("vit", exporter), adapter=tmp_path, ignore_modules=["vit.encoder"])
    assert len(model.absent_modules) == 4


@pytest.mark.parametrize("ties", [False, True])
def test_a_tied_head_follows_saved_embeddings_only_where_peft_ties_them(
    ties, tmp_path, monkeypatch
):
    def build(_):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 90}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
        config = tf.Qwen3Config(tie_word_embeddings=True, use_cache=False, **sizes | heads)
        return tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    monkeypatch.setitem(FAMILIES, "tied", families.Family(build, usual_targets=["q_proj"]))
    adapter = usual("tied", tmp_path, modules_to_save=["embed_tokens"], ensure_weight_tying=ties)
    assert np.ptp(adapter.expected) > 1
    for exporter in EXPORTERS:
        assert adapter.error(exporter) < 1
