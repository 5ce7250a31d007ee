"""Pixel values beside the image processors of transformers."""

import numpy as np
import pytest
import transformers

from packwell.formats.huggingface.folder import LocalFolder
from packwell.tasks.pictures.processor import ImageProcessor
from tests.tasks.folders import photo, published_settings, write

pytestmark = pytest.mark.libraries


def check(folder, name):
    theirs = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    ours = ImageProcessor(LocalFolder(folder))
    for size in [(640, 427), (301, 500), (224, 224), (17, 30)]:
        expected = theirs(photo(*size), return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(ours.pixel_values(photo(*size)), expected, rtol=1e-6, atol=1e-6)
    return theirs


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("google/vit-base-patch16-224", "ViT"),
        ("facebook/dinov2-small", "Bit"),
        ("microsoft/resnet-50", "ConvNext"),
    ],
)
def test_published_processors_and_their_saved_copies(tmp_path, repository, name):
    check(published_settings(repository), name).save_pretrained(tmp_path)
    check(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {}),
        ("ViT", {"size": {"height": 30, "width": 50}, "resample": 1, "do_normalize": False}),
        ("ViT", {"size": [30, 50], "do_rescale": False, "image_mean": 100, "image_std": 50}),
        ("ViT", {"do_resize": False, "do_center_crop": True, "crop_size": 45}),
        ("Bit", {}),
        ("Bit", {"size": 31, "crop_size": {"height": 40, "width": 20}}),
        ("Bit", {"size": 31, "do_center_crop": False, "rescale_factor": 0.01}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 100}, "crop_pct": 0.95}),
    ],
)
def test_settings(tmp_path, name, settings):
    settings = settings | {"image_processor_type": f"{name}ImageProcessor"}
    check(write(tmp_path, {"preprocessor_config.json": settings}), name)
