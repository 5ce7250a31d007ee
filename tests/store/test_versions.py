"""Which version answers, which ones take memory, and how old ones go."""

import gc
import shutil

import pytest

import packwell as pw
from packwell.cache.mapping import mapping_count
from packwell.store import Store, pack, provide
from tests.server.samples import scaler
from tests.store.repositories import ONLY_1, factor, in_service, write
from tests.support.paths import STORE_FIXTURES


def push(store, *factors, **options):
    for each in factors:
        store.put_model("net", scaler(each), version="auto", **options)
    return store.catalogue.versions("net")


def test_rollback_goes_to_what_answered_before_and_skips_what_never_did_or_was_undone(store, other):
    push(store, 1, 2, 3)
    assert store.versions.rollback("net").version == 2
    push(store, 4, 5)
    store.versions.promote("net", 5)
    assert factor(other, "net") == 5
    assert [store.versions.rollback("net").version for _ in range(2)] == [2, 1]
    assert factor(other, "net") == 1
    with pytest.raises(pw.InvalidState, match="no version that answered before 1"):
        store.versions.rollback("net")
    store.versions.promote("net", None)
    assert store.versions.rollback("net").version == 1


def test_rollback_does_not_guess_once_the_earlier_default_is_deleted(store):
    push(store, 1)
    store.versions.promote("net", 1)
    push(store, 2, 3)
    store.versions.promote("net", 3)
    store.delete("net", version=1)
    with pytest.raises(pw.InvalidState, match="promote the one that you want"):
        store.versions.rollback("net")


def test_a_deleted_name_leaves_no_default(store):
    push(store, 1, 2)
    store.versions.promote("net", 1)
    store.delete("net")
    push(store, 3, 4)
    assert factor(store, "net") == 4


def test_a_version_that_cannot_load_is_not_promoted(store, path):
    push(store, 1)
    files = [*path.glob("sources/*"), *path.glob("caches/*/entries/*/*")]
    push(store, 2)
    for file in files:
        file.unlink()
    with pytest.raises(pw.InvalidState, match="cannot be restored"):
        store.versions.rollback("net")
    assert store.registration("net").version == 2


def test_only_versions_that_are_called_take_memory(path):
    def mapped(*stores):
        for each in stores:
            each.refresh()
        gc.collect()
        return mapping_count() - before

    gc.collect()
    before = mapping_count()
    with Store(path) as store, Store(path) as other:
        for number in range(1, 9):
            push(store, number)
            assert factor(other, "net") == number
            if number == 1:
                of_one = mapped(store, other)
        assert mapped(store, other) == of_one > 0
        store.versions.promote("net", 8)
        push(store, 9)
        assert mapped(store, other) == of_one
        assert factor(store, "net", 3) == 3
        assert mapped(store, other) > of_one
    with Store(path) as store:
        assert (store.restore_all(), store.load_counts["loads"]) == ([], 1)
        assert (factor(store, "net"), store.load_counts["loads"]) == (8, 1)
        assert in_service(store, "net") == list(range(1, 10))


def test_old_versions_go_only_when_asked_and_the_default_stays(store, path):
    assert push(store, 1, 2, 3, 4) == [1, 2, 3, 4]
    store.versions.promote("net", 2)
    assert store.versions.prune("net", 1) == [1, 3]
    assert push(store, 5, 6, keep=2) == [2, 5, 6]
    assert store.put_model("net", scaler(7), version=3, keep=1).pruned == [5]
    with pytest.raises(pw.InvalidParameter):
        store.put_model("net", b"no model", version="auto", keep=1)
    with pytest.raises(pw.InvalidParameter, match="keep is 0"):
        store.versions.prune("net", 0)
    assert [factor(store, "net", n) for n in store.catalogue.versions("net")] == [2, 7, 6]


def test_a_promoted_version_outlasts_a_policy_of_the_latest(store, tmp_path):
    models = write(tmp_path / "models", {"net/1/model.onnx": 1, "net/2/model.onnx": 2})
    store.sync_models(write(models, {"net/config.pbtxt": ""}))
    assert store.versions.rollback("net").version == 1
    store.sync_models(write(models, {"net/3/model.onnx": 3}))
    push(store, 4)
    assert (factor(store, "net"), in_service(store, "net")) == (1, [1, 4])
    assert store.versions.prune("net", 1) == []  # The folder's would only come back.
    store.versions.promote("net", None)
    assert (factor(store, "net"), in_service(store, "net")) == (4, [4])
    store.sync_models(write(models, {"net/config.pbtxt": ONLY_1}))
    with pytest.raises(pw.InvalidState, match="outside the version policy"):
        store.versions.promote("net", 2)


def test_no_other_version_stands_in_for_a_promoted_one_whose_file_is_gone(store, path, tmp_path):
    models = write(tmp_path / "models", {"net/1/model.onnx": 1})
    store.sync_models(models)
    store.versions.promote("net", 1)
    shutil.rmtree(models / "net/1")
    store.sync_models(write(models, {"net/2/model.onnx": 2}))
    pack(path, models)
    with pytest.raises(pw.NotFound, match="'net:1' is unavailable: its file is gone"):
        store.get("net")
    assert store.versions.promote("net", 2).version == factor(store, "net") == 2


def test_the_files_of_a_load_serve_in_place_of_the_default_for_a_while(store):
    push(store, 1, 2)
    store.versions.promote("net", 1)
    store.load_files("net", {1: scaler(7), 5: scaler(8)})
    assert factor(store, "net") == 8
    with pytest.raises(pw.InvalidState, match="files of a load"):
        store.versions.promote("net", 5)
    store.load("net")
    assert factor(store, "net") == 1


@pytest.mark.parametrize("fixture", ["format-3", "format-6", "folders-of-format-5"])
def test_the_models_of_earlier_stores_are_pulled_and_pushed_again(fixture, path, tmp_path):
    shutil.copytree(STORE_FIXTURES / fixture / "store", path)
    with Store(path) as store:
        models = store.registrations("model")
        store.caches.put("open")
        for model in models:
            _, files, is_folder = store.versions.files(model.name, model.version)
            contents = {name: content.tobytes() for name, content in files.items()}
            folder = write(tmp_path / model.label, contents)
            if adapter := model.parameters.get("adapter"):
                again = store.put_adapter("again", folder, base=adapter["base"], cache="open")
                keys = [
                    {use.key for use in each.uses}
                    for each in (again.registration, store.get(model.name).registration)
                ]
                assert keys[0] == keys[1]
                assert again.registration.parameters.get("task") == model.parameters.get("task")
            elif not is_folder:
                assert contents == {"model.onnx": store.onnx_file(model.name, model.version)}
        assert any("adapter" in model.parameters for model in models)


def test_a_new_version_never_takes_the_number_of_a_deleted_one(store):
    push(store, 1, 2)
    store.delete("net", version=2)
    assert push(store, 3) == [1, 3]


def test_a_restart_undoes_no_push_and_other_files_are_still_a_release(store, tmp_path):
    def start_with(scale):
        (tmp_path / "net.onnx").write_bytes(scaler(scale))
        provide(store.path, {"net": str(tmp_path / "net.onnx")})
        return factor(store, "net")

    assert start_with(1) == 1
    push(store, 2, keep=1)
    assert [start_with(scale) for scale in (1, 3, 1, 1)] == [2, 3, 1, 1]
    assert store.catalogue.versions("net") == [2, 3, 4]
