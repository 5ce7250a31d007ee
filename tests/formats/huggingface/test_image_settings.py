"""The settings of the picture families that are refused, each by its name."""

import pytest

import packwell as pw
from packwell.formats.huggingface.families.table import FAMILIES


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("vit", "hidden_act", "mish"),
        ("vit", "pooler_act", "mish"),
        ("vit", "is_causal", True),
        ("vit", "image_size", [224]),
        ("vit", "image_size", None),
        ("vit", "patch_size", [16, 0]),
        ("vit", "patch_size", 225),
        ("vit", "num_attention_heads", 769),
        ("dinov2", "patch_size", [7, 28]),
        ("dinov2", "image_size", [224, 448]),
        ("dinov2", "mlp_ratio", float("inf")),
        ("dinov2", "mlp_ratio", float("nan")),
        ("resnet", "layer_type", "preactivation"),
        ("resnet", "depths", [2, 2]),
        ("resnet", "depths", [2, 2, 0, 2]),
        ("resnet", "hidden_sizes", []),
        ("resnet", "hidden_sizes", [3, 8, 8, 8]),
    ],
)
def test_a_refusal_names_its_setting(model_type, name, value):
    with pytest.raises(pw.UnsupportedParameter, match=name):
        FAMILIES[model_type].read({name: value}, "config.json")
