"""In every family, a base and its random adapters keep their bits when they share a run."""

import random

import numpy as np
import pytest
import transformers

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.items import Item
from packwell.models.folders import folder_checkpoint
from packwell.operators import Budget
from packwell.tasks.folder_model import FolderModel, run_items
from tests.formats.huggingface.against_libraries import test_adapters as adapters
from tests.formats.huggingface.against_libraries import test_image_families as images
from tests.formats.huggingface.against_libraries.checks import TEXT_CLASSES, random_model
from tests.support import zoo

pytestmark = pytest.mark.libraries


def load_all(base, adapter_folders):
    cache, pool, folder, models = pw.WeightsCache(), pw.ThreadPool(2), LocalFolder(base), []
    for adapter in (None, *map(LocalFolder, adapter_folders)):
        checkpoint, task = folder_checkpoint(folder, adapter)
        models.append(
            FolderModel(checkpoint, folder, task, may_lack_reader=True, cache=cache, pool=pool)
        )
    return models


def check_merged(models, items):
    pairs = [(model, item) for model in models for item in items]
    alone = {pair: run_items([pair], Budget(), 1)[0].tobytes() for pair in pairs}
    pool = pw.ThreadPool(2)
    for model in models:  # Plans that were made for single items would also serve many.
        model._pool = pool
    rng = random.Random(0)
    for size in (len(pairs), 1, 2, 3, 5):
        chosen = rng.sample(pairs, size)
        merged = run_items(chosen, Budget(), 4096)
        assert [rows.tobytes() for rows in merged] == [alone[pair] for pair in chosen]


@pytest.mark.parametrize("model_type", adapters.TEXT_FAMILIES)
def test_texts(model_type, tmp_path):
    rng, folders = random.Random(model_type), []
    for number, kind in enumerate([*TEXT_CLASSES, "sequence_classification"]):
        model = adapters.save_base(tmp_path / f"base{number}", model_type, kind, 1 + number)
        options = adapters.random_options(rng, model)
        if number:  # Most have nothing of their own in the trunk, and so go through it together.
            options |= {"modules_to_save": [], "bias": "all" if number % 2 else "lora_only"}
        adapters.save_adapter(tmp_path / str(number), model, kind, **options)
        folders.append(tmp_path / str(number))
    models = load_all(tmp_path / "base3", folders)
    blocks = model.config.num_hidden_layers
    assert {each.stages.spans.first_in_head for each in models} == {1 + blocks}
    if model_type != "deberta-v2":  # Its adapters also change the rows for its positions.
        assert len({model.stages.trunk_key for model in models[2:]}) == 1
    ids = np.random.default_rng(0).integers(2, 100, 60)
    check_merged(models, [models[0]._own_task.text_item(ids[:n]) for n in (1, 2, 9, 17, 60)])


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "resnet"])
def test_pictures(model_type, tmp_path):
    classifier = transformers.AutoModelForImageClassification
    if model_type == "resnet":
        base, modules = images.random_resnet(classifier), []
    else:
        base = random_model(classifier, model_type, **images.VIT)
        modules = ["all-linear"] * 2
    base.save_pretrained(tmp_path / "base")
    for rank, targets in enumerate(modules, 3):
        bias = "all" if rank % 2 else "none"
        adapters.save_adapter(
            tmp_path / str(rank), base, "", target_modules=targets, r=rank, bias=bias
        )
    models = load_all(tmp_path / "base", [tmp_path / str(3 + n) for n in range(len(modules))])
    assert len({model.stages.trunk_key for model in models}) == 1
    side = 70 if model_type == "resnet" else 24
    check_merged(models, list(map(Item.of_picture, zoo.noise((5, 3, side, side)))))
