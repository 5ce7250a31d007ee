"""A file that is not there is no order to delete: whatever comes back is served again."""

import os
import shutil

import pytest

import packwell as pw
from packwell.store import Store, pack
from tests.server.samples import scaler
from tests.store.repositories import ONLY_1, answer, factor, in_service, write
from tests.store.samples import source_files
from tests.support.server import Server, wait_until

FILES = {
    "held/1/model.onnx": 1,
    "held/2/model.onnx": 2,
    "held/config.pbtxt": ONLY_1,
    "net/1/model.onnx": 3,
    "net/2/model.onnx": 4,
    "loose.onnx": 5,
}
ANSWERS = {"held": 1, "net": 4, "loose": 5}


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", FILES)


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.breadth
@pytest.mark.parametrize("flags", [("--workers", 2), ("--read-only",)], ids=lambda f: f[0])
def test_a_server_on_an_empty_mount_waits_for_it(path, models, flags):
    pack(path, models, finalize="hard")
    sources = source_files(path)
    empty(models)
    workers = 2 if "--workers" in flags else 1
    server = Server(path, "--models", models, *flags).start(ready=False)
    try:
        wait_until(
            lambda: len(server.events("cannot become ready") + server.events("ready")) >= workers
        )
        assert (server.events("ready"), server.client.ready()) == ([], False)
        assert "holds no model" in server.events("cannot become ready")[0]["error"]
        assert answer(server, "held") == 1
        write(models, FILES)
        wait_until(lambda: len(server.events("ready")) == workers and server.client.ready())
        assert {name: answer(server, name) for name in ANSWERS} == ANSWERS
    finally:
        server.stop()
    assert source_files(path) == sources


@pytest.mark.parametrize("left", [{}, {"lost+found/x.onnx": 1}, {"net/1/.keep": "", "README": ""}])
def test_a_folder_without_models_changes_nothing(path, models, left):
    pack(path, models)
    empty(models)
    write(models, left)
    with pytest.raises(pw.NotFound, match="holds no model"):
        pack(path, models, finalize="hard")
    with Store(path) as store:
        with pytest.raises(pw.NotFound, match="holds no model"):
            store.sync_models(models, only="net")
        assert {name: factor(store, name) for name in ANSWERS} == ANSWERS
        for name in ANSWERS:
            store.delete(name)
        assert [each for each in store.sync_models(models) if each.error] == []


@pytest.mark.parametrize("state", ["open", "soft", "hard"])
def test_what_a_partial_mount_lacks_is_withheld_and_comes_back(store, other, models, state):
    store.sync_models(models)
    if state != "open":
        store.caches.finalize("default", state)
    sources = source_files(store.path)
    empty(models / "held")
    shutil.rmtree(models / "net/2")
    (models / "loose.onnx").unlink()
    store.sync_models(models)
    store.caches.prune("default")
    store.restore_all()
    assert source_files(store.path) == sources
    assert in_service(other, "net") == [1]
    for name in ("held", "loose"):
        with pytest.raises(pw.NotFound, match="file is gone"):
            other.get(name)
    results = store.sync_models(write(models, FILES))
    assert {each.action for each in results} == {"unchanged"}
    assert {name: factor(other, name) for name in ANSWERS} == ANSWERS


def test_a_folder_that_moves_on_leaves_no_old_versions(store, models):
    store.sync_models(models)
    store.put_model("net", scaler(9), version=2)
    for version in (1, 2):
        shutil.rmtree(models / f"net/{version}")
    store.sync_models(write(models, {"net/3/model.onnx": 6}))
    kept = [(each.version, each.ready) for each in store.registrations(name="net")]
    assert kept == [(2, False), (3, True)]  # No file could bring back what was uploaded as 2.


@pytest.mark.parametrize(("finalize", "is_kept"), [(None, False), ("hard", True)])
def test_pack_leaves_out_only_what_a_file_could_bring_back(path, models, finalize, is_kept):
    pack(path, models)
    (models / "loose.onnx").unlink()
    pack(path, models, finalize=finalize)
    with Store(path) as store:
        assert ("loose:1" in [each.label for each in store.registrations()]) == is_kept
        store.sync_models(write(models, FILES))
        assert factor(store, "loose") == 5


def test_a_push_over_a_version_whose_file_is_gone_is_an_upload(store, models):
    store.sync_models(models)
    (models / "loose.onnx").unlink()
    store.sync_models(models)
    store.put_model("loose", scaler(8))
    store.sync_models(models)
    assert factor(store, "loose") == 8


def spoil_link(models):
    (models / "held/config.pbtxt").unlink()
    (models / "held/config.pbtxt").symlink_to("nowhere")


def spoil_with_pipe(name):
    def spoil(models):
        (models / name).unlink()
        os.mkfifo(models / name)

    return spoil


def spoil_access(models):
    if os.geteuid() == 0:
        pytest.skip("root can read any folder")
    (models / "held").chmod(0)


@pytest.mark.parametrize(
    "spoil",
    [spoil_link, spoil_access, *map(spoil_with_pipe, ["held/config.pbtxt", "held/1/model.onnx"])],
)
def test_a_model_that_cannot_be_read_goes_on_and_stops_no_other(store, models, spoil):
    store.sync_models(models)
    spoil(models)
    try:
        results = store.sync_models(write(models, {"new.onnx": 6}))
    finally:
        (models / "held").chmod(0o755)
    assert {each.name for each in results if each.error} == {"held"}
    assert (factor(store, "held"), factor(store, "new")) == (1, 6)
