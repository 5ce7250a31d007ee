"""Adapters on packwell's own graphs agree with PEFT, and share their base's cache entries."""

import copy
import json
import os
import random

import numpy as np
import peft
import pytest
import torch
import transformers

import packwell as pw
from packwell.formats.huggingface.families.base import TextFamily
from packwell.formats.huggingface.families.table import FAMILIES
from tests.formats.huggingface.against_libraries.checks import (
    TEXT_CLASSES,
    VOCABULARY,
    assert_close,
    random_model,
)
from tests.formats.huggingface.folders import load, text_inputs

pytestmark = pytest.mark.libraries

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 1,
}
WIDE = {"intermediate_size": 40}
SETTINGS = {
    "deberta-v2": WIDE | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"hidden_dim": 40},
    "modernbert": WIDE | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id"], 2),
    "qwen3": WIDE | {"num_key_value_heads": 1, "head_dim": 8},
}
SETTINGS["deberta-v2"] |= {"share_att_key": True, "position_buckets": 8, "pooler_hidden_size": 32}
TEXT_FAMILIES = [name for name, family in FAMILIES.items() if issubclass(family, TextFamily)]
PEFT_TASKS = {"sequence_classification": "SEQ_CLS", "token_classification": "TOKEN_CLS"}
IDS = [[5, 6, 7, 8, 9, 30, 31], [10, 11, 12], list(range(40, 75))]
CONFIGURATIONS = int(os.environ.get("ADAPTERS", "60"))


def save_base(path, model_type, kind, labels):
    """Saves an encoder with no head of a task, and returns it under a new random head."""
    settings = SMALL | SETTINGS.get(model_type, WIDE) | {"num_labels": labels}
    model = random_model(TEXT_CLASSES[kind], model_type, **settings)
    model.base_model.save_pretrained(path)
    return model


def save_adapter(path, model, kind, **options):
    base_modules = {name for name, _ in model.base_model.named_children()}
    heads = [name for name, module in model.named_children() if [*module.parameters()]]
    heads = [name for name in heads if name not in {model.base_model_prefix, *base_modules}]
    options["modules_to_save"] = [*options.get("modules_to_save", ()), *heads] or None
    config = peft.LoraConfig(task_type=PEFT_TASKS.get(kind), **options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(path, save_embedding_layers=False)
    return adapted.eval()


def random_options(rng, model):
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    by_type = {kind: [] for kind in (torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm)}
    for name, module in model.base_model.named_modules():
        # DeBERTa reads this table's weight itself, which PEFT's wrapper does not change.
        if type(module) in by_type and "rel_embeddings" not in name and "relative_" not in name:
            by_type[type(module)].append(prefix + name)
    linear, embeddings, norms = by_type.values()
    targets = rng.sample(linear, rng.randint(1, len(linear)))
    others = sorted({*linear, *norms} - set(targets))
    return {
        "r": rng.choice([1, 4, 8, 17]),
        "lora_alpha": rng.choice([1, 8, 16.5]),
        "target_modules": targets + rng.sample(embeddings, rng.randint(0, 1)),
        "use_dora": rng.random() < 0.4,
        "use_rslora": rng.random() < 0.3,
        "bias": rng.choice(["none", "none", "all", "lora_only"]),
        "rank_pattern": {rng.choice(targets): 3} if rng.random() < 0.3 else {},
        "alpha_pattern": {rng.choice(targets): 5} if rng.random() < 0.3 else {},
        "modules_to_save": rng.sample(others, min(len(others), rng.choice([0, 0, 1, 2]))),
    }


@torch.no_grad()
def check(adapted, model, task):
    outputs = [adapted(input_ids=torch.tensor([ids])) for ids in IDS]
    (actual,) = model.run(text_inputs(task, IDS)).values()
    if task.kind == "embedding":
        expected = [output.last_hidden_state.mean(1) for output in outputs]
    else:
        expected = [output.logits.reshape(-1, len(task.labels)) for output in outputs]
    assert_close(actual, torch.cat(expected))


@pytest.mark.parametrize("seed", range(CONFIGURATIONS))
def test_random_configurations(seed, tmp_path):
    rng = random.Random(seed)
    model_type, kind = TEXT_FAMILIES[seed % len(TEXT_FAMILIES)], rng.choice(list(TEXT_CLASSES))
    base = save_base(tmp_path / "base", model_type, kind, rng.randint(1, 5))
    adapted = save_adapter(tmp_path / "adapter", base, kind, **random_options(rng, base))
    model, task = load(tmp_path / "base", tmp_path / "adapter")
    assert task.kind == kind
    check(adapted, model, task)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "bias": "all"}], ids=["lora", "dora"])
@pytest.mark.parametrize("model_type", ["vit", "dinov2"])
def test_a_classifier_of_pictures_on_an_encoder(model_type, options, tmp_path):
    settings = SMALL | WIDE | {"image_size": 16, "patch_size": 8, "num_labels": 4}
    base = random_model(transformers.AutoModelForImageClassification, model_type, **settings)
    base.base_model.save_pretrained(tmp_path / "base")
    adapted = save_adapter(tmp_path / "adapter", base, "", target_modules="all-linear", **options)
    model, task = load(tmp_path / "base", tmp_path / "adapter")
    pixels = torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        expected = adapted(pixel_values=pixels).logits
    assert (task.kind, len(task.labels)) == ("image_classification", 4)
    assert_close(model.run({"pixel_values": pixels.numpy()})["logits"], expected)


def test_lora_on_a_convolution_is_refused_by_name(tmp_path):
    base = random_model(transformers.AutoModel, "vit", **SMALL | WIDE | {"image_size": 16})
    base.save_pretrained(tmp_path / "base")
    save_adapter(tmp_path / "adapter", base, "", target_modules=["projection"])
    with pytest.raises(pw.UnsupportedParameter, match="projection' has a LoRA, and is no linear"):
        load(tmp_path / "base", tmp_path / "adapter")


@pytest.fixture
def tenant(tmp_path):
    """Saves a BERT with a classifier's adapter, and returns a function that loads them."""
    kind = "sequence_classification"
    options = {"target_modules": ["query", "dense"], "use_dora": True, "bias": "all"}
    save_adapter(
        tmp_path / "adapter", save_base(tmp_path / "base", "bert", kind, 3), kind, **options
    )
    return lambda **given: load(tmp_path / "base", tmp_path / "adapter", **given)


def test_dora_and_trained_biases_pack_none_of_the_bases_layers_again(tenant, tmp_path):
    cache = pw.WeightsCache()
    base, _ = load(tmp_path / "base", cache=cache)
    model, _ = tenant(cache=cache)
    assert {entry.key for entry in base.entries} < {entry.key for entry in model.entries}
    assert len(model.entries) == len(base.entries) + 3  # the pooler, the head, and the factors


def test_labels_come_from_a_config_beside_the_adapter(tenant, tmp_path):
    assert tenant()[1].labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    settings = {"id2label": dict(enumerate("abc")), "problem_type": "regression"}
    (tmp_path / "adapter/config.json").write_text(json.dumps(settings))
    _, task = tenant()
    assert (task.labels, task.problem_type) == (("a", "b", "c"), "regression")
    (tmp_path / "adapter/config.json").write_text(json.dumps({"id2label": {0: "a"}}))
    with pytest.raises(pw.InvalidParameter, match="names 1 labels, and its head has 3"):
        tenant()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "cannot be applied whole.*encoder.layer.1"),
        ({"intermediate_size": 44}, r"has shape \[40\], and the base needs \[44\]"),
    ],
)
def test_another_base_is_refused(tenant, tmp_path, changes, message):
    other = random_model(transformers.AutoModel, "bert", **SMALL | WIDE | changes)
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(pw.Error, match=message):
        tenant()


def test_a_head_that_neither_has_is_never_drawn_at_random(tmp_path):
    kind = "sequence_classification"
    model = save_base(tmp_path / "base", "bert", kind, 2)
    save_adapter(tmp_path / "adapter", model, kind, target_modules=["query"])
    encoder = transformers.BertModel(model.config, add_pooling_layer=False)
    encoder.save_pretrained(tmp_path / "base")
    with pytest.raises(pw.InvalidParameter, match=r"no tensor 'pooler.dense.weight'"):
        load(tmp_path / "base", tmp_path / "adapter")


def test_a_trainers_checkpoint_folder_is_read_as_it_is(tenant, tmp_path):
    model, task = tenant()
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
        (tmp_path / "adapter" / name).write_bytes(b"never opened")
    feeds = text_inputs(task, IDS)
    np.testing.assert_array_equal(tenant()[0].run(feeds)["logits"], model.run(feeds)["logits"])
