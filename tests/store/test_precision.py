"""A store keeps each model at its precision, and it then answers as `pw.Encoder` does at that."""

import shutil
from functools import cache

import numpy as np
import pytest

import packwell as pw
from packwell.formats.huggingface.importer import FolderImporter
from packwell.store import Store, pack, provide, verify
from tests.cache.weights import packed_files
from tests.formats.huggingface.small_bert import bert_folder
from tests.formats.huggingface.wide_bert import NARROWED, wide_adapter, wide_folder
from tests.store.loading.test_folders import TEXTS, pipeline
from tests.store.samples import source_files
from tests.support.encoder import FEEDS, Encoder
from tests.tasks.folders import write

EXPORT = Encoder(width=128)
WRONG = ["INT8", "fp16", "f32", "", 8, False]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    wide_folder(models / "encoder")
    wide_adapter(models / "acme")
    return models


@pytest.fixture
def models(folders, tmp_path):
    return shutil.copytree(folders, tmp_path / "models")


@pytest.fixture(scope="module")
def check(folders):
    """Asserts that a store's `encoder`, or a tenant, has a precision, and the answers of that."""

    def answers(model):
        return model.classify(TEXTS) if model.labels else model.embed(TEXTS).tolist()

    @cache
    def expected(is_base, precision):
        adapter = None if is_base else folders / "acme"
        return answers(pw.Encoder(folders / "encoder", adapter=adapter, precision=precision))

    def check(store, precision, *names):
        for name in names or ("encoder", "acme"):
            assert store.registration(name).precision == precision
            assert answers(pipeline(store, name)) == expected(name == "encoder", precision)

    assert expected(True, "int8") != expected(True, None) != expected(True, "bf16")
    return check


def keys(registration):
    return [use.key for use in registration.uses]


def put_both(store, models, precision):
    store.put_model("encoder", models / "encoder", precision=precision)
    store.put_adapter("acme", models / "acme")


def test_each_precision_is_another_model_of_the_same_source(store, other, models, check):
    plain = store.put_model("encoder", models / "encoder").registration
    sources, digests = source_files(store.path), {plain.digest}
    for precision in ("int8", "bf16"):
        new = store.put_model("encoder", models / "encoder", precision=precision).registration
        assert new.misses == new.parameters["narrowed"] == NARROWED
        assert len(source_files(store.path)) <= len(sources) + 1  # the graph that they share
        check(other, precision, "encoder")
        digests.add(new.digest)
    assert len(digests) == 3
    again = store.put_model("encoder", models / "encoder").registration
    assert (again.digest, keys(again)) == (plain.digest, keys(plain))
    check(other, None, "encoder")


def test_only_the_same_precision_passes_a_finalized_cache(store, models, check):
    put_both(store, models, "int8")
    before = store.registration("encoder")
    store.caches.finalize("default", "hard")
    again = store.put_model("encoder", models / "encoder", precision="int8").registration
    assert again.digest == before.digest
    for precision in (None, "bf16"):
        with pytest.raises(pw.InvalidState, match="finalized"):
            store.put_model("encoder", models / "encoder", precision=precision)
    check(store, "int8")


@pytest.mark.parametrize("value", WRONG)
def test_a_wrong_precision_is_refused_with_the_choices(store, models, value):
    store.put_model("encoder", models / "encoder")
    for put, name in ((store.put_model, "encoder"), (store.put_adapter, "acme")):
        with pytest.raises(pw.InvalidParameter, match=r"precision is .*'int8' or 'bf16'"):
            put(name, models / name, precision=value)
    for name in ("encoder", "acme"):
        write(models / name, {"packwell.json": {"precision": value}})
    for result in store.sync_models(models):
        assert "packwell.json" in str(result.error)
        assert "'int8' or 'bf16'" in str(result.error)


def test_a_model_with_nothing_to_narrow_says_so(store, tmp_path):
    folder = bert_folder(tmp_path / "small")
    plain = store.put_model("plain", folder).registration
    small = store.put_model("small", folder, precision="int8").registration
    assert (small.precision, small.parameters["narrowed"], keys(small)) == ("int8", 0, keys(plain))


@pytest.mark.parametrize(("base", "shown"), [("bf16", "'bf16'"), (None, "none")])
def test_an_adapter_has_no_precision_but_its_bases(store, models, check, base, shown):
    store.put_model("encoder", models / "encoder", precision=base)
    with pytest.raises(pw.InvalidParameter, match=f"is 'int8', .* base 'encoder:1' has {shown}"):
        store.put_adapter("acme", models / "acme", precision="int8")
    tenant = store.put_adapter("acme", models / "acme", precision=base).registration
    assert set(keys(store.registration("encoder"))) < set(keys(tenant))
    check(store, base)


def test_adapters_follow_a_base_that_gets_another_precision(store, other, models, check):
    put_both(store, models, None)
    store.put_adapter("resting", models / "acme")
    store.unload("resting")
    store.put_model("twin", models / "encoder")
    store.put_adapter("on-twin", models / "acme", base="twin")
    for precision in ("int8", "bf16", None, "int8"):
        store.put_model("encoder", models / "encoder", precision=precision)
        check(other, precision)
        assert other.registration("resting").state == "unloaded"
    store.load("resting")
    check(other, "int8", "resting")
    check(other, None, "on-twin")
    store.put_model("encoder", models / "encoder", version="next", precision="bf16")
    other_weights = wide_folder(models / "other", seed=1)
    left = store.put_model("encoder", other_weights, version=1, precision="bf16").adapters
    assert left.followed == 0 and "weights of an earlier base" in left.left_behind["acme:1"]
    check(other, "int8", "acme")  # Neither of those is the base that it was put on.
    assert verify(store) == []


def test_adapters_follow_a_base_whose_settings_were_saved_anew(store, models, check):
    put_both(store, models, None)
    config = models / "encoder/config.json"
    config.write_text(config.read_text().replace("{", '{"transformers_version": "9", ', 1))
    assert store.put_model("encoder", models / "encoder", precision="int8").adapters == (1, {})
    check(store, "int8")


def test_an_adapter_that_cannot_follow_keeps_serving(store, models, check, caplog):
    put_both(store, models, None)
    store.caches.put("fixed")
    store.put_adapter("held", models / "acme", cache="fixed")
    store.caches.finalize("fixed", "soft")
    followed, left = store.put_model("encoder", models / "encoder", precision="int8").adapters
    assert (followed, list(left)) == (1, ["held:1"]) and "finalized" in left["held:1"]
    check(store, "int8")
    check(store, None, "held")
    assert "held:1 cannot take the precision of its base encoder:1" in caplog.text


def test_pushing_a_base_again_finishes_an_interrupted_change(store, models, check, monkeypatch):
    put_both(store, models, None)
    with monkeypatch.context() as patch:
        patch.delattr("packwell.store.adapters.follow_base")
        with pytest.raises(AttributeError):
            store.put_model("encoder", models / "encoder", precision="int8")
    check(store, None, "acme")
    store.put_model("encoder", models / "encoder", precision="int8")
    check(store, "int8")


def test_an_export_and_its_adapter(store, tmp_path):
    EXPORT.adapter(tmp_path / "tenant")
    store.put_model("encoder", EXPORT.content)
    store.put_adapter("tenant", tmp_path / "tenant")
    plain = store.get("tenant").runner.run(FEEDS)
    store.put_model("encoder", EXPORT.content, precision="int8")
    expected = pw.Model(EXPORT.content, adapter=tmp_path / "tenant", precision="int8").run(FEEDS)
    assert not np.array_equal(plain["logits"], expected["logits"])
    assert store.onnx_file("encoder") == EXPORT.content
    store.delete("encoder")
    for file in packed_files(store.path):
        file.unlink()
    with Store(store.path) as restarted:
        np.testing.assert_equal(restarted.get("tenant").runner.run(FEEDS), expected)


def test_fine_tunes_share_their_equal_layers_only_at_one_precision(store, models, monkeypatch):
    tuned = wide_folder(models / "tuned", own=["encoder.layer.1.output.dense"])
    retrained = wide_folder(models / "retrained", own=["embeddings.word"])
    expected = [pw.Encoder(each, precision="int8").embed(TEXTS) for each in (tuned, retrained)]
    store.put_model("plain", models / "encoder")
    monkeypatch.delattr(FolderImporter, "graph")  # One import serves every precision.
    store.put_model("encoder", models / "encoder", precision="int8")
    for folder, vectors in zip((tuned, retrained), expected, strict=True):
        assert store.put_model(folder.name, folder, precision="int8").registration.misses == 1
        np.testing.assert_array_equal(pipeline(store, folder.name).embed(TEXTS), vectors)
    trunks = {
        name: store.get(name).runner.stages.trunk_key for name in ("plain", "encoder", "tuned")
    }
    assert trunks["plain"] != trunks["encoder"] == trunks["tuned"]
    listing, families = store.catalogue.families()
    family = {listing[serial].name: family for serial, family in families.items()}
    assert family["plain"] is not family["encoder"] is family["tuned"] is family["retrained"]


def test_lost_entries_are_narrowed_again_from_the_sources(path, models, check):
    retrained = wide_folder(models / "retrained", own=["embeddings.word"])
    with Store(path) as store:
        put_both(store, models, "int8")
        store.put_model("retrained", retrained, precision="int8")
        vectors = pipeline(store, "retrained").embed(TEXTS)
        store.delete("encoder")
        store.caches.prune("default")
        store.caches.finalize("default", "hard")
    for file in packed_files(path):
        file.write_bytes(file.read_bytes()[:-1])
    with Store(path) as store:
        assert {finding.repaired for finding in verify(store)} == {True}
        assert verify(store) == []
        check(store, "int8", "acme")
        np.testing.assert_array_equal(pipeline(store, "retrained").embed(TEXTS), vectors)
        store.delete("acme")
        store.delete("retrained")
    assert not source_files(path)


def test_a_packed_store_serves_with_nothing_to_rebuild(path, models, check, monkeypatch):
    write(models / "encoder", {"packwell.json": {"precision": "int8"}})
    pack(path, models, finalize="hard")
    with Store(path, read_only=True) as store:
        assert {each.action for each in store.sync_models(models)} == {"unchanged"}
        check(store, "int8")
        assert not any(store.caches.stats("default").rebuilt.values())


def test_the_budget_counts_the_narrow_bytes(path, models, check):
    with Store(path) as store:
        plain = store.put_model("encoder", models / "encoder").registration
        store.delete("encoder")
    with Store(path, memory_budget=plain.bytes // 2) as store:
        with pytest.raises(pw.TooLarge):
            store.put_model("encoder", models / "encoder")
        put_both(store, models, "int8")
        check(store, "int8")


def changed(store, models, **options):
    results = store.sync_models(models, **options)
    assert [each.error for each in results if each.error] == []
    return {each.name for each in results if each.action != "unchanged"}


def test_a_scan_follows_the_options_of_a_folder(store, models, check):
    assert changed(store, models) == {"encoder", "acme"}
    store.put_adapter("pushed", models / "acme")
    for precision in ("int8", "bf16", None):
        write(models / "encoder", {"packwell.json": {"precision": precision}})
        assert (changed(store, models), changed(store, models)) == ({"encoder", "acme"}, set())
        check(store, precision, "encoder", "acme", "pushed")
    write(models / "encoder", {"packwell.json": {"precision": "int8"}})
    assert changed(store, models, only="encoder") == {"encoder"}
    check(store, "int8", "encoder", "acme", "pushed")
    store.put_model("encoder", models / "encoder", precision="bf16")
    check(store, "bf16")
    assert "encoder" in changed(store, models)  # The folder has the last word.
    check(store, "int8", "encoder", "acme", "pushed")


@pytest.mark.parametrize("file", ["model.onnx", "model.onnx/model.onnx", "model.safetensors"])
def test_a_models_options_hold_for_the_versions_that_have_none(store, tmp_path, file):
    net = tmp_path / "models/net"
    for version in ("1", "2"):
        if file.endswith("onnx"):
            write(net / version, {file: EXPORT.content})
        else:
            wide_folder(net / version)

    def precisions():
        assert (changed(store, net.parent), changed(store, net.parent)) == ({"net"}, set())
        return [each.precision for each in store.registrations()]

    assert precisions() == [None, None]
    write(net, {"packwell.json": {"precision": "int8"}})
    assert precisions() == ["int8", "int8"]
    write(net, {"2/packwell.json": {"precision": None}})
    assert precisions() == ["int8", None]
    (net / "packwell.json").unlink()
    assert precisions() == [None, None]


def test_providing_the_same_files_changes_only_a_precision_that_is_named(path, models, check):
    with Store(path) as store:
        put_both(store, models, "int8")
    for given, in_folder, expected in [
        (None, None, "int8"),
        (None, "bf16", "bf16"),
        ("none", "bf16", None),
        ("int8", "bf16", "int8"),
    ]:
        write(models / "encoder", {"packwell.json": {"precision": in_folder}})
        provide(path, {"encoder": str(models / "encoder")}, precision=given)
        with Store(path) as store:
            assert store.catalogue.versions("encoder") == [1]
            check(store, expected)
