"""Models that share a trunk compute it once, and keep the bits that they have alone."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import packwell as pw
from packwell.graph.plan.region import Region
from packwell.graph.plan.runner import GraphRunner
from packwell.operators import Budget
from packwell.tasks.folder_model import run_items
from packwell_kernels.codegen import compiler
from tests.formats.huggingface.small_bert import lora_folder
from tests.models import tenants


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tenants.write_tenants(tmp_path_factory.mktemp("tenants"))


@pytest.fixture(scope="module")
def models(root):
    return load(root)


def load(root, pool=None):
    cache = pw.WeightsCache()
    names = sorted(path.name for path in root.iterdir())
    return {name: tenants.encoder_of(root, name, cache=cache, pool=pool).model for name in names}


def item_for(model, length, seed=0):
    return model.task_and_reader()[0].text_item(np.random.default_rng(seed).integers(0, 40, length))


def run(pairs, max_tokens=512):
    return [rows.tobytes() for rows in run_items(pairs, Budget(), max_tokens)]


@pytest.fixture
def spans_run(monkeypatch):
    """The layers and the rows of each span that runs."""
    seen, run_graph = [], GraphRunner.run

    def noting(runner, arrays, state):
        layers = sum(node.op == "Layer" for node in runner.only_region.graph.nodes)
        seen.append((layers, len(arrays[0])))
        return run_graph(runner, arrays, state)

    monkeypatch.setattr(GraphRunner, "run", noting)
    return seen


@pytest.mark.parametrize("threads", [1, 2])
def test_an_answer_has_the_same_bits_alone_and_merged(root, threads, target):
    models, rng = list(load(root, pw.ThreadPool(threads)).values()), np.random.default_rng(threads)
    items = [item_for(models[0], n, seed=n) for n in (1, 1, 2, 3, 7, 12, 13, 33, 40)]
    alone = {(model, item): run([(model, item)])[0] for model in models for item in items}
    pairs = list(alone)
    pool = pw.ThreadPool(threads)
    for model in models:  # Plans that were made for single items would also serve many.
        model._pool = pool
    for size in (30, 1, 2, 2, 3, 5, 9, len(pairs)):
        chosen = [pairs[n] for n in rng.permutation(len(pairs))[:size]]
        assert run(chosen, rng.choice([50, 4096])) == [alone[pair] for pair in chosen]


def test_a_neighbour_with_nan_weights_changes_nothing(root, models, tmp_path):
    weights = lora_folder(tmp_path, tenants.EVERY, use_dora=True) / "adapter_model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(weights).items()}, weights)
    cache = pw.WeightsCache()
    diverged = pw.Encoder(root / "encoder", adapter=tmp_path, cache=cache).model
    for name in ("encoder", "everywhere"):
        sound = tenants.encoder_of(root, name, cache=cache).model
        assert sound.stages.trunk_key == diverged.stages.trunk_key
        pair = sound, item_for(sound, 5)
        before, own, after = run([(diverged, item_for(sound, 3)), pair, (diverged, pair[1])])
        assert [own] == run([pair])
        assert np.isnan(np.frombuffer(before + after, np.float32)).all()


def test_all_but_a_stranger_have_the_bases_trunk(models):
    key = models["encoder"].stages.trunk_key
    assert [name for name, model in models.items() if model.stages.trunk_key != key] == ["stranger"]


def test_adapters_of_any_rank_and_placement_share_one_pass(models, spans_run):
    names = ["queries", "everywhere", "wide", "dora", "biases", "norms", "top", "head"]
    run([(models[name], item_for(models[name], 5)) for name in names])
    assert spans_run == [(6 * tenants.LAYERS + 1, 5 * len(names)), *[(1, 1)] * len(names)]


def test_one_text_is_computed_once_until_its_models_differ(models, spans_run):
    item = item_for(models["head"], 9)
    run([(models[name], item) for name in ("head", "pooler", "top", "two_layers")])
    # The lower half for all; the fine-tune's own; the upper half with and without an adapter.
    assert spans_run[0] == (12, 9)
    tokens = sum(layers * rows for layers, rows in spans_run if rows >= 9)
    assert tokens == 12 * 9 + 14 * 9 + 12 * 2 * 9


def test_a_change_of_tenant_plans_compiles_and_reshapes_nothing_of_the_trunk(models, monkeypatch):
    item, reshaped = item_for(models["queries"], 9), []
    run([(models["queries"], item)])
    kernels, reshape = compiler.loaded.kernels, Region._reshape

    def noting(region, arrays, state):
        reshaped.append(len(region.graph.nodes))
        return reshape(region, arrays, state)

    monkeypatch.setattr(Region, "_reshape", noting)
    for name in ("alike", "everywhere", "dora", "biases", "top"):
        run([(models[name], item)])
    assert max(reshaped, default=1) == 1  # That is a head's one layer.
    assert compiler.loaded.kernels == kernels


def test_short_texts_of_a_few_lengths_need_no_reshape(models, monkeypatch):
    pairs = [(models["encoder"], item_for(models["encoder"], n)) for n in range(5, 15)]
    expected = [run([pair]) for pair in pairs]
    monkeypatch.delattr(Region, "_reshape")
    assert [run([pair]) for pair in pairs] == expected


def test_an_adapter_for_features_takes_the_head_off_a_classifier(root, tmp_path):
    adapter = lora_folder(tmp_path, tenants.QUERIES, labels=0, task_type="FEATURE_EXTRACTION")
    on_classifier, on_encoder = (
        pw.Encoder(root / n, adapter=adapter) for n in ("pooler", "encoder")
    )
    np.testing.assert_array_equal(on_classifier.embed("a b"), on_encoder.embed("a b"))
