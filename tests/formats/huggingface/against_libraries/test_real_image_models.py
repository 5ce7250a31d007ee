"""Published checkpoints of the picture families, beside transformers and an ONNX export."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import packwell as pw
from tests.formats.huggingface.against_libraries.checks import assert_close
from tests.formats.huggingface.folders import load
from tests.support import published, zoo

pytestmark = pytest.mark.large

DINOV2 = "facebook/dinov2-small"


def download(repository):
    zoo.from_hub(repository, "config.json")
    return Path(zoo.from_hub(repository, "model.safetensors")).parent


@pytest.mark.parametrize(
    ("repository", "sizes"),
    [
        (DINOV2, [(224, 224), (117, 170), (518, 518)]),
        ("google/vit-base-patch16-224", [(224, 224)]),
        ("microsoft/resnet-50", [(224, 224), (117, 170)]),
    ],
)
@torch.no_grad()
def test_it_agrees_with_transformers(repository, sizes):
    path = download(repository)
    model, task = load(path)
    assert model.rare_path == ()
    classifies = task.kind == "image_classification"
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    reference = auto.from_pretrained(path)
    for size in sizes:
        pixels = np.concatenate([zoo.centred_picture((1, 3, *size)), zoo.noise((1, 3, *size))])
        expected = reference(torch.from_numpy(pixels))["logits" if classifies else "pooler_output"]
        for pictures in (slice(1), slice(None)):
            (actual,) = model.run({"pixel_values": pixels[pictures]}).values()
            assert_close(actual, expected[pictures])


@pytest.mark.parametrize(
    ("export", "own_entries"), [("dinov2.legacy.eager", 0), ("dinov2.dynamo.sdpa", 1)]
)
def test_a_folder_and_its_export_share_their_entries(export, own_entries):
    """Every layer is shared. The dynamo exporter stores the table of positions transposed."""
    with pw.WeightsCache() as cache:
        model, _ = load(download(DINOV2), cache=cache)
        count = len(cache.entries())
        exported = pw.Model(published.exported(export), cache=cache)
        assert count == 12 * 6 + 2  # each layer's products, the patches' projection and the table
        assert len(cache.entries()) == count + own_entries
        feeds = {"pixel_values": zoo.centred_picture((1, 3, 224, 224))}
        (hidden,) = exported.run(feeds).values()
        assert_close(model.run(feeds)["embedding"], hidden[:, 0])
