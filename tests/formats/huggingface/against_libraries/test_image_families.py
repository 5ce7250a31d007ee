"""ViT, DINOv2 and ResNet, as small random models with each of their settings."""

import numpy as np
import pytest
import torch
import transformers

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.importer import FolderImporter
from tests.formats.huggingface.against_libraries.checks import assert_close, random_model
from tests.formats.huggingface.folders import load
from tests.support import zoo

pytestmark = pytest.mark.libraries

ENCODER, CLASSIFIER = transformers.AutoModel, transformers.AutoModelForImageClassification
each_class = pytest.mark.parametrize("model_class", [ENCODER, CLASSIFIER])

TRANSFORMER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_labels": 3}
VIT = TRANSFORMER | {"intermediate_size": 70, "image_size": 24, "patch_size": 8}
DINOV2 = TRANSFORMER | {"image_size": 28, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 26], "depths": [2, 1, 2], "num_labels": 3}
ATTENTION_SETTINGS = [
    {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1, "num_channels": 1},
    {"head_dim": 7, "hidden_act": "relu", "num_hidden_layers": 1},
    {"num_attention_heads": 5},
]


def random_resnet(model_class, **settings):
    reference = random_model(model_class, "resnet", **RESNET | settings)
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.5)
            module.running_var.uniform_(2, 6)
    return reference


def own_output(output):
    return output.logits if "logits" in output else output.pooler_output.flatten(1)


@torch.no_grad()
def check(reference, path, sizes, expected_of=own_output, **saving):
    """Saves a model, and compares it with the library on pictures alone and in one batch."""
    reference.save_pretrained(path, **saving)
    importer = FolderImporter(LocalFolder(path))
    graph, task = importer.graph(), importer.task
    model = pw.Model(graph)
    assert model.rare_path == ()
    operations = [node.op for node in graph.graph().nodes]
    assert not {"BatchNormalization", "Conv", "MatMul", "Softmax"} & set(operations)
    assert operations.count("Attention") == getattr(reference.config, "num_hidden_layers", 0)
    name = "logits" if task.kind == "image_classification" else "embedding"
    for size in sizes:
        pixels = zoo.noise((3, reference.config.num_channels, *size))
        expected = expected_of(reference(torch.from_numpy(pixels))).numpy()
        for pictures in (slice(1, 2), slice(None)):
            actual = model.run({"pixel_values": pixels[pictures]})[name]
            assert actual.shape == expected[pictures].shape
            assert_close(actual, expected[pictures])


@each_class
@pytest.mark.parametrize("settings", [{}, *ATTENTION_SETTINGS], ids=str)
def test_vit(model_class, settings, tmp_path):
    check(random_model(model_class, "vit", **VIT | settings), tmp_path, [(24, 24)])


def test_vit_with_pairs_of_sizes_and_another_pooler(tmp_path):
    settings = {"image_size": [19, 32], "patch_size": [4, 6]}
    settings |= {"pooler_output_size": 10, "pooler_act": "silu"}
    check(random_model(ENCODER, "vit", **VIT | settings), tmp_path, [(19, 32)])


def test_vit_without_a_pooler_embeds_its_class_token(tmp_path):
    reference = random_model(ENCODER, "vit", **VIT)
    reference.pooler = None
    check(reference, tmp_path, [(24, 24)], lambda output: output.last_hidden_state[:, 0])


@each_class
def test_dinov2_interpolates_its_positions_to_any_size(model_class, tmp_path):
    sizes = [(28, 28), (12, 12), (4, 4), (31, 29), (28, 9), (5, 196), (64, 45), (12, 12)]
    check(random_model(model_class, "dinov2", **DINOV2), tmp_path, sizes)


@each_class
@pytest.mark.parametrize(
    "settings",
    [
        *ATTENTION_SETTINGS,
        {"use_swiglu_ffn": True, "mlp_ratio": 3, "hidden_size": 50, "layerscale_value": 0.1},
        {"image_size": [8, 33], "patch_size": [4, 4], "mlp_ratio": 1},
        {"use_mask_token": False, "apply_layernorm": False, "drop_path_rate": 0.5},
    ],
    ids=str,
)
def test_dinov2(model_class, settings, tmp_path):
    check(random_model(model_class, "dinov2", **DINOV2 | settings), tmp_path, [(16, 16), (8, 33)])


@pytest.mark.parametrize(
    ("model_type", "settings"), [("vit", VIT), ("dinov2", DINOV2 | {"use_swiglu_ffn": True})]
)
def test_the_names_that_modules_have_once_loaded(model_type, settings, tmp_path):
    reference = random_model(CLASSIFIER, model_type, **settings)
    check(reference, tmp_path, [(24, 24)], save_original_format=False)
    assert b"q_proj" in (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (ENCODER, {}),
        (CLASSIFIER, {"downsample_in_bottleneck": True, "hidden_act": "gelu", "num_channels": 1}),
        (CLASSIFIER, {"downsample_in_first_stage": True, "embedding_size": 16}),
        (ENCODER, {"embedding_size": 16, "hidden_sizes": [16], "depths": [1]}),
    ],
)
def test_resnet(layer_type, model_class, settings, tmp_path):
    reference = random_resnet(model_class, layer_type=layer_type, **settings)
    check(reference, tmp_path, [(64, 64), (37, 70), (1, 1)])


@pytest.mark.parametrize(
    ("model_type", "settings", "shape"),
    [("vit", VIT, (3, 16, 36)), ("dinov2", DINOV2, (3, 3, 28)), ("dinov2", DINOV2, (1, 28, 28))],
)
def test_a_picture_that_the_library_refuses_is_refused(model_type, settings, shape, tmp_path):
    reference = random_model(ENCODER, model_type, **settings)
    reference.save_pretrained(tmp_path)
    pixels = np.zeros((1, *shape), np.float32)
    with pytest.raises((RuntimeError, ValueError)):
        reference(torch.from_numpy(pixels))
    with pytest.raises(pw.InvalidParameter):
        load(tmp_path)[0].run({"pixel_values": pixels})
