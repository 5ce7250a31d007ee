import glob
from contextlib import nullcontext

import huggingface_hub
import pytest

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.sources import onnx_file, open_folder
from packwell.formats.peft.files import check_base
from tests.tasks.folders import sentence_files, write

BERT = {"config.json": {"model_type": "bert"}}
OTHER = {"config.json": {"model_type": "nomic_bert"}}


def named(*names):
    return dict.fromkeys(names, "content")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (BERT | named("net.onnx", "._net.onnx", "model.safetensors"), "net.onnx"),
        (named("model.onnx", "model_int8.onnx", "onnx/model.onnx"), "model.onnx"),
        (BERT | named("model.safetensors", "onnx/model.onnx"), None),
        (BERT | named("onnx/model.onnx"), "onnx/model.onnx"),
        (OTHER | named("model.safetensors", "onnx/model.onnx"), "onnx/model.onnx"),
    ],
)
def test_which_graph_a_folder_is_served_as(tmp_path, files, chosen):
    assert onnx_file(LocalFolder(write(tmp_path, files))) == chosen


@pytest.mark.parametrize(
    ("files", "message"),
    [(named("a.onnx", "b.onnx"), "name the one"), (named("adapter_config.json"), "an adapter")],
)
def test_folders_that_are_not_one_model(tmp_path, files, message):
    with pytest.raises(pw.Error, match=message):
        pw.Encoder(write(tmp_path, files))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/absent", "write hf://acme/absent"),
        ("hf://a/b/c", "not hf://ORG/NAME"),
        ("hf://a/b@", "not hf://ORG/NAME"),
        (__file__, "is a file"),
        pytest.param("a" * 5000, "too long", id="long"),
        (None, "must be a path"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(pw.Error, match=message):
        open_folder(source)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of `acme/net` at `v1`, in place of the Hub, which is down while there are none."""
    files = {}

    def list_repo_files(repository, revision):
        if not files:
            raise ConnectionError("no route")
        return list(files)

    def snapshot_download(repository, revision, allow_patterns, local_files_only):
        assert (repository, revision) == ("acme/net", "v1")
        if local_files_only and not any(tmp_path.iterdir()):
            raise FileNotFoundError
        return write(tmp_path, {n: c for n, c in files.items() if glob.escape(n) in allow_patterns})

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return files


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (
            BERT
            | sentence_files("Dense")
            | named("model.safetensors", "tokenizer.json", "2_Dense/model.safetensors"),
            ["vocab.txt", "onnx/model.onnx", "pytorch_model.bin", "2_Dense/pytorch_model.bin"],
        ),
        (
            BERT | named("model.safetensors.index.json", "model-1-of-1.safetensors", "vocab.txt"),
            ["README.md", "checkpoint-5/config.json"],
        ),
        (
            OTHER | named("onnx/model.onnx", "onnx/model.onnx_data"),
            ["model.safetensors", "onnx/model_quantized.onnx"],
        ),
        (OTHER, ["model.safetensors"]),
    ],
)
def test_only_the_files_needed_are_downloaded(hub, needed, others):
    hub |= needed | named(*others)
    path = open_folder("hf://acme/net@v1").path
    assert {str(f.relative_to(path)) for f in path.rglob("*") if f.is_file()} == needed.keys()
    hub.clear()
    assert open_folder("hf://acme/net@v1").path == path


def test_downloads_that_fail(hub):
    with pytest.raises(pw.Unavailable, match="no route"):
        open_folder("hf://acme/net@v1")
    hub |= BERT | named("pytorch_model.bin")
    with pytest.raises(pw.UnsupportedParameter, match="pickle"):
        open_folder("hf://acme/net@v1")


@pytest.mark.parametrize(
    ("source", "named", "fits"),
    [
        ("google-bert/bert-base-uncased", "Google-BERT/bert-base-uncased", True),
        ("google-bert/bert-base-uncased", "bert-base-uncased", True),
        ("bert-base-uncased", "google-bert/bert-base-uncased", True),
        ("google-bert/bert-base-uncased", "/models/another", True),
        ("google-bert/bert-base-uncased", "./another", True),
        ("google-bert/bert-base-uncased", None, True),
        ("", "google-bert/bert-base-uncased", True),
        ("google-bert/bert-base-uncased", "bert-base-cased", False),
        ("google-bert/bert-base-uncased", "other/bert-base-uncased", False),
        ("distilbert/distilbert-base-uncased", "bert-base-uncased", False),
    ],
)
def test_an_adapter_may_not_name_another_model_of_the_hub(source, named, fits):
    with nullcontext() if fits else pytest.raises(pw.InvalidParameter, match="allow_other_base"):
        check_base({"base_model_name_or_path": named}, source)
