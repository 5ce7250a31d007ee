"""The text families other than BERT's, with the settings and spellings that checkpoints have."""

import json

import numpy as np
import pytest
import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from packwell.formats.huggingface.families.text.disentangled import log_buckets
from tests.formats.huggingface.against_libraries.checks import (
    TEXT_CLASSES,
    VOCABULARY,
    assert_close,
    check_text_model,
    random_model,
)
from tests.formats.huggingface.folders import load, text_inputs

pytestmark = pytest.mark.libraries

EMBEDDING, SEQUENCE, TOKEN = TEXT_CLASSES
FULL, SLIDING = "full_attention", "sliding_attention"
COMMON = {"vocab_size": VOCABULARY, "max_position_embeddings": 150, "num_labels": 3}
SIZES = COMMON | {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 70,
}
NO_SPECIAL_IDS = {f"{name}_token_id": None for name in ("pad", "bos", "eos", "cls", "sep")}
SMALL = {
    "distilbert": COMMON | {"dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 70},
    "mpnet": SIZES,
    "modernbert": SIZES | NO_SPECIAL_IDS | {"local_attention": 16},
    "qwen3": SIZES | {"num_key_value_heads": 2, "head_dim": 16},
    "deberta-v2": SIZES
    | {
        "relative_attention": True,
        "position_buckets": 32,
        "max_relative_positions": 100,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    },
}


def small_model(model_type, kind, **settings):
    return random_model(TEXT_CLASSES[kind], model_type, **SMALL[model_type] | settings)


@pytest.mark.parametrize("kind", TEXT_CLASSES)
@pytest.mark.parametrize("model_type", SMALL)
def test_each_head(model_type, kind, tmp_path):
    check_text_model(small_model(model_type, kind), tmp_path, kind)


BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
WINDOW = {"use_sliding_window": True, "sliding_window": 8}


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("distilbert", TOKEN, {"activation": "relu", "sinusoidal_pos_embds": True}),
        (
            "mpnet",
            TOKEN,
            {"relative_attention_num_buckets": 40, "pad_token_id": 5, "layer_norm_eps": 0.1},
        ),
        (
            "modernbert",
            SEQUENCE,
            BIASES
            | {"classifier_pooling": "mean", "classifier_activation": "silu", "norm_eps": 0.1},
        ),
        (
            "modernbert",
            TOKEN,
            {"layer_types": [SLIDING, FULL], "local_attention": 7, "hidden_activation": "relu"},
        ),
        (
            "qwen3",
            TOKEN,
            WINDOW
            | {"max_window_layers": 1, "attention_bias": True, "token_classification_bias": False},
        ),
        ("qwen3", TOKEN, WINDOW | {"layer_types": [SLIDING, FULL], "is_causal": False}),
        (
            "qwen3",
            TOKEN,
            {
                "num_key_value_heads": None,
                "rms_norm_eps": 0.1,
                "hidden_act": "gelu",
                "max_position_embeddings": 1500,
            },
        ),
        (
            "deberta-v2",
            TOKEN,
            {
                "share_att_key": False,
                "norm_rel_ebd": "none",
                "position_buckets": -1,
                "max_relative_positions": 20,
            },
        ),
        (
            "deberta-v2",
            TOKEN,
            {"pos_att_type": ["c2p"], "position_buckets": 33, "max_relative_positions": 22},
        ),
        (
            "deberta-v2",
            TOKEN,
            {"pos_att_type": ["p2c"], "share_att_key": False, "max_relative_positions": -1},
        ),
        (
            "deberta-v2",
            SEQUENCE,
            {
                "relative_attention": False,
                "position_biased_input": True,
                "type_vocab_size": 2,
                "embedding_size": 20,
                "pooler_hidden_act": "tanh",
            },
        ),
        ("deberta-v2", TOKEN, {"conv_kernel_size": 3, "conv_act": "gelu"}),
        (
            "deberta-v2",
            SEQUENCE,
            {"conv_kernel_size": 5, "conv_groups": 2, "num_hidden_layers": 1, "pos_att_type": None},
        ),
    ],
)
def test_other_settings(model_type, kind, settings, tmp_path):
    check_text_model(small_model(model_type, kind, **settings), tmp_path, kind, (9, 1, 20, 70))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "distilbert",
            {
                "layer_norm_eps": 0.5,
                "hidden_act": "relu",
                "num_attention_heads": 2,
                "sinusoidal_pos_embds": True,
            },
        ),
        (
            "modernbert",
            {
                "global_rope_theta": 500,
                "local_rope_theta": 20.0,
                "global_attn_every_n_layers": 2,
                "position_embedding_type": "sans_pos",
            },
        ),
        (
            "modernbert",
            {
                "rope_parameters": {FULL: {"rope_theta": 50.0}},
                "global_rope_theta": 500,
                "sliding_window": 3,
            },
        ),
        (
            "qwen3",
            {
                "rope_theta": 1000000,
                "rope_scaling": None,
                "sliding_window": 4,
                "max_window_layers": 0,
            },
        ),
        ("qwen3", {"rope_parameters": {"rope_theta": 50.0}, "rope_theta": 1000000}),
        ("deberta-v2", {"pos_att_type": "P2C | c2p", "attention_head_size": 12}),
    ],
)
def test_files_as_other_versions_write_them(model_type, settings, tmp_path, monkeypatch):
    small_model(model_type, TOKEN).save_pretrained(tmp_path)
    written = {"model_type": model_type, "architectures": ["ForTokenClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(written | SMALL[model_type] | settings))
    reference = TEXT_CLASSES[TOKEN].from_pretrained(tmp_path)
    monkeypatch.setattr(reference, "save_pretrained", lambda path: None)
    check_text_model(reference, tmp_path, TOKEN)


@pytest.mark.parametrize("model_type", ["mpnet", "qwen3"])
@torch.no_grad()
def test_padding_tokens_within_a_text(model_type, tmp_path):
    reference = small_model(model_type, SEQUENCE, pad_token_id=1).to(torch.bfloat16)
    reference.save_pretrained(tmp_path)
    reference = TEXT_CLASSES[SEQUENCE].from_pretrained(tmp_path, dtype=torch.float32)
    ids = [[5, 6, 7, 1, 1], [1, 1, 1], [8, 1, 9, 10], [1, 11, 1]]
    model, task = load(tmp_path)
    expected = torch.cat([reference(torch.tensor([each])).logits for each in ids])
    assert_close(model.run(text_inputs(task, ids))["logits"], expected)


@pytest.mark.parametrize(("buckets", "farthest"), [(256, 512), (256, 513), (256, 24528), (32, 129)])
def test_log_buckets(buckets, farthest):
    expected = make_log_bucket_position(torch.arange(farthest + 50), buckets, farthest)
    np.testing.assert_array_equal(log_buckets(farthest + 50, buckets, farthest), expected)
