"""Models, their versions, and folders of them."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import packwell as pw
from packwell.formats import parts as file_parts
from packwell.formats.onnx import parts as onnx_parts
from packwell.store import Store
from tests.cache.weights import packed_files
from tests.store.samples import Network, noise, size_of, source_files


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


def actions(store, models):
    return {f"{each.name}:{each.version}": each.action for each in store.sync_models(models)}


def test_versions(store, other):
    assert store.put_model("net", Network(1).content).registration.version == 1
    assert store.put_model("net", Network(5).content, version=5).created
    replaced = store.put_model("net", Network(6).content)
    assert (replaced.created, replaced.registration.version) == (False, 5)
    Network(6).check(other, "net")
    Network(1).check(other, "net", 1)
    with pytest.raises(pw.NotFound, match="no version 2; it has 1, 5"):
        other.get("net", 2)
    store.delete("net", version=5)
    Network(1).check(other, "net")
    for version in (0, 2**63):
        with pytest.raises(pw.InvalidParameter, match="version"):
            store.put_model("net", Network(1).content, version=version)


def test_the_store_holds_one_backbone_for_many_variants(store):
    variants = [Network(seed, width=512) for seed in range(20)]
    for seed, variant in enumerate(variants):
        registration = store.put_model(f"net{seed}", variant.content).registration
        assert (registration.hits, registration.misses) == ((1, 1) if seed else (0, 2))
    backbone = variants[0].tensors["backbone"].nbytes
    assert registration.bytes > registration.bytes_shared >= backbone
    for files in (source_files(store.path), packed_files(store.path)):
        assert sum(path.stat().st_size >= backbone for path in files) == 1
        assert size_of(files) < 2.2 * backbone
    for seed, variant in enumerate(variants[:-1]):
        variant.check(store, f"net{seed}")
        store.delete(f"net{seed}")
    assert store.onnx_file("net19") == variants[-1].content


def test_unloading_frees_a_model_in_every_worker(store, other):
    store.put_model("net", Network(1).content)
    runners = []
    for worker in (store, other):
        Network(1).check(worker, "net")
        runners.append(weakref.ref(worker.get("net").runner))
    store.unload("net")
    other.refresh()
    assert [runner() for runner in runners] == [None, None]
    assert [each.loaded for each in other.registrations()] == [False]


def test_a_model_that_fails_halfway_leaves_nothing(store):
    store.caches.put("default", Network(1).tensors["backbone"].nbytes + 2048)
    with pytest.raises(pw.StorageFull):
        store.put_model("net", Network(1).content)
    assert store.caches.stats("default").misses == 2
    assert store.registrations() == source_files(store.path) == packed_files(store.path) == []


def test_the_same_file_again_is_a_restore(store):
    with store.uploads.temporary_file() as file:
        file.write(Network(1).content)
        store.put_model("net", file)
    store.caches.finalize("default", "hard")
    assert not store.put_model("net", Network(1).content).created
    with pytest.raises(pw.InvalidState):
        store.put_model("net", Network(1).content, version=2)
    stats = store.caches.stats("default")
    assert (stats.hits, stats.misses, stats.rejected) == (0, 2, 1)


def test_each_folder_layout_is_found(store, models):
    files = ["loose.onnx", "triton/1/model.onnx", "triton/12/net.onnx", "flat/model.onnx"]
    ignored = ["triton/007/model.onnx", "triton/old/model.onnx", ".hidden.onnx", "notes.txt"]
    for seed, file in enumerate([*files, "3/model.onnx", *ignored]):
        Network(seed).save(models / file)
    found = ["flat:1", "loose:1", "models:3", "triton:1", "triton:12"]
    assert actions(store, models) == dict.fromkeys(found, "added")
    Network(2).check(store, "triton")


def test_the_folder_has_the_last_word_on_its_own_models(store, models):
    for name in ("same", "touched", "changed", "removed", "overwritten", "unloaded"):
        Network(1).save(models / f"{name}.onnx")
    store.sync_models(models)
    store.put_model("uploaded", Network(1).content)
    store.put_model("overwritten", Network(3).content)
    store.unload("unloaded")
    (models / "touched.onnx").touch()
    (models / "removed.onnx").unlink()
    Network(2).save(models / "changed.onnx")
    Network(2).save(models / "uploaded.onnx")
    assert actions(store, models) == {
        "same:1": "unchanged",
        "touched:1": "unchanged",
        "unloaded:1": "unchanged",
        "changed:1": "replaced",
        "overwritten:1": "replaced",
        "removed:1": "removed",
        "uploaded:1": "failed",
    }
    Network(2).check(store, "changed")
    for name in ("overwritten", "uploaded", "unloaded"):
        Network(1).check(store, name)


def test_a_rescan_of_moved_files_is_allowed_when_hard_and_read_only(store, models, tmp_path):
    Network(1).save(models / "net.onnx")
    store.sync_models(models)
    store.caches.finalize("default", "hard")
    moved = shutil.copytree(models, tmp_path / "moved")
    with Store(store.path, read_only=True) as reader:
        assert actions(reader, moved) == {"net:1": "unchanged"}
        Network(2).save(moved / "net.onnx")
        assert "read-only" in str(reader.sync_models(moved)[0].error)
    (models / "net.onnx").touch()
    assert actions(store, models) == {"net:1": "unchanged"}


def test_a_bad_file_stops_no_other_and_keeps_what_it_would_replace(store, models):
    Network(1).save(models / "cut.onnx")
    store.sync_models(models)
    (models / "cut.onnx").write_bytes(Network(2).content[:5000])
    for file in ("good.onnx", "bad name.onnx", "twice.onnx", "twice/1/model.onnx"):
        Network(1).save(models / file)
    (models / "link.onnx").symlink_to("nowhere")
    failed = {each.name for each in store.sync_models(models) if each.error}
    assert failed == {"cut", "bad name", "twice", "link"}
    for name in ("cut", "good"):
        Network(1).check(store, name)
    with pytest.raises(pw.NotFound, match="model folder"):
        store.sync_models(models / "mistyped")
    assert len(store.registrations()) == 2


def test_a_change_to_external_data_alone_is_noticed(store, models, tmp_path):
    Network(1).save(models / "net/1/model.onnx", location="weights.bin")
    assert actions(store, models) == {"net:1": "added"}
    assert actions(store, models) == {"net:1": "unchanged"}
    Network(2).save(tmp_path / "model.onnx", location="weights.bin")
    shutil.move(tmp_path / "weights.bin", models / "net/1/weights.bin")
    assert actions(store, models) == {"net:1": "replaced"}
    Network(2).check(store, "net")


def test_workers_that_start_together_register_each_file_once(path, models):
    for seed in range(3):
        Network(seed).save(models / f"net{seed}.onnx")

    def start(_):
        with Store(path) as store:
            return [each.action for each in store.sync_models(models)]

    with ThreadPoolExecutor(4) as threads:
        done = [action for worker in threads.map(start, range(4)) for action in worker]
    assert sorted(done) == ["added"] * 3 + ["unchanged"] * 9
    with Store(path) as store:
        stats = store.caches.stats("default")
    assert (stats.hits, stats.misses) == (2, 4)


def test_weights_are_cut_out_wherever_exporters_put_them():
    arrays = [noise(seed, 2000) for seed in range(3)]
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(arrays[0]))
    raw = numpy_helper.from_array(arrays[1], "raw")
    typed = helper.make_tensor("typed", raw.data_type, [2000], arrays[2].tolist())
    graph = helper.make_graph([constant], "g", [], [], [raw, typed])
    frame, *pieces = onnx_parts.split(helper.make_model(graph).SerializeToString())
    assert len(frame) < 200
    np.testing.assert_array_equal([piece.view(np.float32) for piece in pieces], arrays)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 400), st.binary(max_size=12), st.integers(0, 9000))
def test_any_bytes_are_put_back_exactly(position, inserted, cut):
    content = Network(1, width=40).content
    content = (content[:position] + inserted + content[position + len(inserted) :])[: 9000 - cut]
    assert file_parts.join(onnx_parts.split(content)) == content
    assert onnx_parts.external_files(content) == []
