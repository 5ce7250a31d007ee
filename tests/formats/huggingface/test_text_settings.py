"""A text family refuses, by name, a setting whose result it would not give."""

import pytest

from packwell.errors import UnsupportedParameter
from packwell.formats.huggingface.families.table import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("bert", "is_causal", True),
        ("bert", "num_attention_heads", 7),
        ("distilbert", "activation", "mish"),
        ("distilbert", "dim", 0),
        ("mpnet", "relative_attention_num_buckets", 16),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "global_attn_every_n_layers", 0),
        ("modernbert", "layer_types", ["full_attention"]),
        ("modernbert", "local_rope_theta", None),
        ("modernbert", "rope_parameters", {"full_attention": YARN}),
        ("modernbert", "rope_parameters", {"rope_theta": 10.0}),
        ("modernbert", "rope_scaling", YARN),
        ("qwen3", "layer_types", ["chunked_attention"] * 32),
        ("qwen3", "layer_types", ["sliding_attention"] * 32),
        ("qwen3", "num_key_value_heads", 5),
        ("qwen3", "per_layer_config", {"0": {"head_dim": 8}}),
        ("qwen3", "rope_parameters", YARN),
        ("qwen3", "rope_parameters", {"full_attention": {"rope_theta": 10.0}}),
        ("qwen3", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("qwen3", "rope_theta", float("nan")),
        ("deberta-v2", "conv_groups", 7),
        ("deberta-v2", "conv_kernel_size", 4),
        ("deberta-v2", "max_position_embeddings", 1 << 20),
        ("deberta-v2", "pos_att_type", 3),
        ("deberta-v2", "position_buckets", 1),
        ("deberta-v2", "position_buckets", 1024),
    ],
)
def test_refused(model_type, name, value):
    with pytest.raises(UnsupportedParameter, match=name):
        FAMILIES[model_type].read({"relative_attention": True, name: value}, "config.json")
