"""In a model folder, an ONNX file takes texts if a tokenizer lies beside it."""

import shutil

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store, pack
from packwell.store.repository import export_files
from tests.store import repositories
from tests.store.loading.test_folders import TEXTS, exported_folder, pipeline
from tests.support.encoder import Encoder
from tests.tasks.folders import TABLE, sentence_files, text_folder, text_graph, write

IDS = np.array([[5, 6]])


def actions(store, models):
    return {each.name: each.action for each in store.sync_models(models)}


def takes_texts(store):
    """Check that the model runs on tensors, and return whether it also has a task."""
    net = store.get("net")
    (rows,) = net.runner.run({"input_ids": IDS, "attention_mask": np.ones_like(IDS)}).values()
    np.testing.assert_array_equal(rows, TABLE[IDS])
    return "task" in net.registration.parameters


@pytest.mark.parametrize("place", ["net", "net/3"])
@pytest.mark.parametrize(
    "file", ["model.onnx", "a.onnx", "onnx/model.onnx", "model.onnx/model.onnx"]
)
def test_each_layout_takes_texts(store, tmp_path, place, file):
    expected = pw.Encoder(text_folder(tmp_path / "whole", sentence_files("Normalize"))).embed(TEXTS)
    files = {"model.onnx": None} | {file: text_graph()} | sentence_files("Normalize")
    text_folder(tmp_path / "models" / place, files)
    for action in ("added", "unchanged"):
        assert actions(store, tmp_path / "models") == {"net": action}
    np.testing.assert_array_equal(pipeline(store, "net").embed(TEXTS), expected)


def test_a_scan_follows_the_side_files(store, tmp_path):
    models, folder = tmp_path / "models", tmp_path / "models/net"
    text_folder(folder, {"vocab.txt": None})
    assert (actions(store, models), takes_texts(store)) == ({"net": "added"}, False)
    write(folder, {"config.json": "{", "README.md": "A model."})
    assert actions(store, models) == {"net": "unchanged"}
    for files in (
        {},
        {"tokenizer_config.json": {"model_max_length": 9}},
        sentence_files(),
        {"1_Pooling/config.json": {"pooling_mode": "max"}},
    ):
        text_folder(folder, files)
        assert (actions(store, models), takes_texts(store)) == ({"net": "replaced"}, True)
    assert pipeline(store, "net").max_tokens == 9
    for name in ("vocab.txt", "tokenizer_config.json"):
        (folder / name).unlink()
    assert (actions(store, models), takes_texts(store)) == ({"net": "replaced"}, False)


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": "{"},
        {"config.json": ""},
        {"config.json": [1]},
        {"config.json": {"id2label": 3}},
        {"config.json": " " * (1 + (1 << 24))},
        {"tokenizer.json": "version https://git-lfs"},
        {"tokenizer.json": {"words": 1}},
        {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": "own.Code"}}},
        {"modules.json": "{"},
        sentence_files("Dense"),
    ],
)
def test_faulty_side_files_leave_tensors(store, tmp_path, files):
    text_folder(tmp_path / "models/net", files)
    assert (actions(store, tmp_path / "models"), takes_texts(store)) == ({"net": "added"}, False)
    with pytest.raises(pw.InvalidParameter, match="takes only tensors: "):
        pipeline(store, "net")


def test_other_models_are_as_they_were(store, tmp_path):
    files = {"loose.onnx": 2, "vocab.txt": "a", "onnx/model.onnx": 3, "own/model.onnx": 4}
    models = repositories.write(tmp_path / "models", files | {"own/tokenizer.json": "{}"})
    assert actions(store, models) == dict.fromkeys(["loose", "onnx", "own"], "added")
    assert [repositories.factor(store, name) for name in ("loose", "onnx", "own")] == [2, 3, 4]


@pytest.mark.parametrize(
    ("finalize", "read_only", "action"),
    [
        (None, False, "replaced"),
        ("soft", False, "replaced"),
        ("hard", False, "unchanged"),
        (None, True, "unchanged"),
    ],
)
def test_a_store_from_before_side_files(path, tmp_path, monkeypatch, finalize, read_only, action):
    models = text_folder(tmp_path / "models/net").parent
    with monkeypatch.context() as earlier:
        earlier.setattr(export_files, "names", lambda place: [])
        pack(path, models, finalize=finalize)
    with Store(path, read_only=read_only) as store:
        assert actions(store, models) == {"net": action}
        assert actions(store, shutil.copytree(models, tmp_path / "copy")) == {"net": "unchanged"}
        assert takes_texts(store) == (action == "replaced")


def test_a_nested_export_that_was_stored_as_onnx_keeps_that_name(path, tmp_path):
    models = write(tmp_path / "models", {"net/onnx/model.onnx": text_graph()})
    pack(path, models, finalize="hard")
    text_folder(models / "net", {"model.onnx": None})
    with Store(path) as store:
        assert actions(store, models) == {"onnx": "unchanged"}
        assert repositories.in_service(store, "onnx") == [1]


def test_an_upload_of_the_same_file_gains_the_side_files(store, tmp_path):
    store.put_model("net", text_graph())
    models = text_folder(tmp_path / "models/net").parent
    assert (actions(store, models), takes_texts(store)) == ({"net": "replaced"}, True)


def test_an_adapters_labels_need_a_base_that_takes_texts(store, tmp_path):
    models = exported_folder(tmp_path / "models/encoder", Encoder(), "abc").parent
    for name, files in {
        "acme": {"packwell.json": {"labels": list("xyz")}},
        "dense": sentence_files("Dense"),
    }.items():
        Encoder().adapter(models / name)
        write(models / name, files)
    assert set(actions(store, models).values()) == {"added"}
    assert pipeline(store, "acme").labels == ("x", "y", "z")
    assert "task" not in store.get("dense").registration.parameters
    (models / "encoder/vocab.txt").unlink()
    (failed,) = (each for each in store.sync_models(models) if each.error)
    assert (failed.name, "would have no effect" in str(failed.error)) == ("acme", True)


def test_a_damaged_tokenizer_is_named_and_replaces_no_sound_one(store, tmp_path):
    folder = text_folder(tmp_path / "models/net")
    store.sync_models(folder.parent)
    text_folder(tmp_path / "models/new", {"tokenizer.json": "{"})
    write(folder, {"tokenizer.json": "{"})
    kept, added = store.sync_models(folder.parent)
    assert (kept.action, takes_texts(store)) == ("failed", True)
    assert "would take only tensors" in str(kept.error)
    assert (added.action, "tokenizer.json" in added.only_tensors) == ("added", True)
