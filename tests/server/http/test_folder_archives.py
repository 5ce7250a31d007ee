"""Folders that are uploaded as tar archives."""

import gzip
import io
import json
import tarfile

import numpy as np
import onnx
import pytest

from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import assert_refused, tar_of
from tests.server.task_folders import write_task_folders
from tests.support.server import Server
from tests.tasks.folders import text_folder, write

TAR = {"content-type": "application/x-tar"}
LIMIT = 1 << 22


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("archives")
    with Server(root / "store", "--max-model-bytes", LIMIT) as server:
        server.client.push_model("encoder", bert_folder(root / "encoder"))
        yield server


def put(server, name, content, headers=TAR, **query):
    path = f"/api/v1/models/{name}"
    return server.http.put(path, content=content, headers=headers, params=query)


def archive_of(*members, **options):
    """Each member is its name, and its content or the fields of its header."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as archive:
        for name, given in members:
            member = tarfile.TarInfo(name)
            content = given if isinstance(given, bytes) else b""
            for field, value in ({"size": len(content)} if content else dict(given)).items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("top", [".", "my model", "runs/é/" + "long" * 40])
def test_an_archive_is_the_same_version_as_its_pushed_folder(server, tmp_path, top):
    for folder in sorted(write_task_folders(tmp_path).iterdir()):
        name = f"same-{folder.name}"
        pushed = server.client.push_model(name, folder)
        write(folder, {"._config.json": b"attributes", "README.md": "A model."})
        answer = put(server, name, tar_of(folder, top), version="auto")
        assert (answer.status_code, answer.json()["version"]) == (200, pushed["version"])
        assert answer.json()["task"] == pushed["task"]
    assert not (server.store / "unpacked").exists()


def test_what_was_pulled_can_be_put_back(server):
    pulled = server.http.get("/api/v1/models/encoder/files")
    headers = TAR | {"content-encoding": "gzip"}
    answer = put(server, "narrow", gzip.compress(pulled.content), headers, precision="int8")
    assert answer.json()["precision"] == "int8"
    assert server.http.get("/api/v1/models/narrow/files").content == pulled.content


def test_an_export_with_external_data(server, tmp_path):
    server.client.push_model("inline", text_folder(tmp_path))
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert put(server, "external", tar_of(tmp_path)).status_code == 201
    np.testing.assert_array_equal(*(server.client.embed(n, "a b") for n in ("inline", "external")))
    (tmp_path / "w").unlink()
    assert_refused(put(server, "external", tar_of(tmp_path)), 400, "'w', which is missing")


def test_an_adapter_with_its_labels(server, tmp_path):
    options = {"labels": ["<b>", "é", "c"], "problem_type": "multi_label_classification"}
    pushed = server.client.push_adapter("tenant", adapter_folder(tmp_path), **options)
    query = options | {"labels": "<b>, é,c", "version": "auto"}
    answer = put(server, "tenant", tar_of(tmp_path, "checkpoint-5"), **query)
    assert (answer.status_code, answer.json()["task"]) == (200, pushed["task"])
    assert_refused(put(server, "tenant", tar_of(tmp_path), labels="a,a,b"), 400, "distinct")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    assert_refused(put(server, "tenant", tar_of(tmp_path)), 400, "is a pickle")
    (tmp_path / "adapter_model.bin").unlink()
    assert_refused(put(server, "tenant", tar_of(tmp_path)), 400, "safetensors is missing")


def test_a_packwell_json_gives_the_options_that_the_query_does_not(server, tmp_path):
    whole = write(bert_folder(tmp_path / "whole"), {"packwell.json": {"precision": "int8"}})
    assert put(server, "whole", tar_of(whole)).json()["precision"] == "int8"
    assert put(server, "whole", tar_of(whole), precision="bf16").json()["precision"] == "bf16"
    write(whole, {"packwell.json": {"precison": "int8"}})
    assert_refused(put(server, "whole", tar_of(whole)), 400, "precison")

    stored = {"base": "whole", "base_version": 7, "labels": ["a, b", "c", "d"]}
    adapter = tar_of(write(adapter_folder(tmp_path / "adapter"), {"packwell.json": stored}))
    assert_refused(put(server, "own", adapter), 404, "no version 7")
    assert put(server, "own", adapter, base="encoder").json()["task"]["labels"] == stored["labels"]
    answer = put(server, "own", adapter, base="encoder", labels="x,y,z")
    assert answer.json()["task"]["labels"] == ["x", "y", "z"]


def test_an_adapters_options_are_refused_for_a_whole_model(server, tmp_path):
    for option in ("labels", "base"):
        answer = put(server, "whole", tar_of(bert_folder(tmp_path)), **{option: "a"})
        assert_refused(answer, 400, "is for an adapter")


SOUND = archive_of(("config.json", b"{}"), ("model.safetensors", b"x" * 600))
BAD = {
    "empty": (b"", 400, "no whole tar archive"),
    "text": (b"Hello\n" * 200, 400, "no whole tar archive"),
    "gzip": (gzip.compress(SOUND), 400, "Content-Encoding"),
    "cut in a file": (SOUND[:1800], 400, "no whole tar archive"),
    "cut between files": (SOUND[:1024], 400, "cut short"),
    "no files": (archive_of(), 400, "config.json"),
    "outside": (archive_of(("../outside", b"x")), 400, "outside its folder"),
    "absolute": (archive_of(("/outside", b"x")), 400, "outside its folder"),
    "link": (archive_of(("a", {"type": tarfile.SYMTYPE, "linkname": "b"})), 400, "--dereference"),
    "file in a file": (archive_of(("a", b"x"), ("a/b", b"x")), 400, "'a/b'"),
    "long name": (archive_of(("a", b"x"), ("b" * 300, b"x")), 400, "too long"),
    "long header": (archive_of(("a", {"pax_headers": {"k": "1" * 10**6}})), 413, "header"),
    "many files": (archive_of(*((str(n), {}) for n in range(5000))), 413, "too many files"),
    "checkpoints": (
        archive_of(("checkpoint-1/config.json", b"{}"), ("checkpoint-2/config.json", b"{}")),
        400,
        "such as checkpoint-2",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(server, case):
    content, status, words = BAD[case]
    assert_refused(answer := put(server, "bad", content), status, words)
    assert str(server.store) not in answer.text
    assert not {"unpacked", "outside"} & {path.name for path in server.store.iterdir()}


def test_a_file_that_is_named_in_many_ways_counts_each_time(server, tmp_path):
    (bert_folder(tmp_path) / "model.safetensors").rename(tmp_path / "shard.safetensors")
    shards = {str(n): "./" * n + "shard.safetensors" for n in range(200)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused(put(server, "many", tar_of(tmp_path)), 413, "--max-model-bytes")


def test_a_start_removes_what_a_crash_left_unpacked(tmp_path):
    with Server(tmp_path) as server:
        server.stop()
        write(tmp_path / "unpacked", {"model.safetensors": b"half"})
        server.start()
        assert not (tmp_path / "unpacked").exists()
