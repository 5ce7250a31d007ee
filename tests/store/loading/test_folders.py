"""A store keeps Hugging Face folders and their adapters, and they answer as `pw.Encoder` does."""

import json
import shutil

import numpy as np
import onnx
import pytest

import packwell as pw
from packwell.formats.huggingface.archive import FolderArchive, archived
from packwell.formats.huggingface.importer import FolderImporter
from packwell.store import Store, pack, provide, verify
from packwell.tasks.limits import Limits
from packwell.tasks.pipeline import Pipeline
from tests.cache.weights import packed_files
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder, lora_folder
from tests.models import tenants
from tests.store.samples import source_files
from tests.support.encoder import Encoder
from tests.tasks.folders import sentence_files, text_folder, write

TEXTS = ["a b c", "", "query: ab " * 30]


def pipeline(store, name, version=None):
    return Pipeline(store.get(name, version).runner, Limits())


@pytest.fixture
def folders(tmp_path):
    """A repository with a base and two tenants, and the answers that each must give."""
    models = tmp_path / "models"
    base = bert_folder(models / "encoder")
    answers = {"encoder": pw.Encoder(base).embed(TEXTS).tolist()}
    for seed, name in enumerate(["acme", "zeta"]):
        adapter = adapter_folder(models / name, 2 + seed, seed)
        answers[name] = pw.Encoder(base, adapter=adapter).classify(TEXTS)
    return models, answers


def answers_of(store):
    tenants = {name: pipeline(store, name).classify(TEXTS) for name in ("acme", "zeta")}
    return {"encoder": pipeline(store, "encoder").embed(TEXTS).tolist()} | tenants


def test_a_packed_store_needs_neither_its_folders_nor_an_import(folders, tmp_path, monkeypatch):
    models, answers = folders
    pack(tmp_path / "store", models, finalize="hard")
    shutil.rmtree(models)
    monkeypatch.delattr(FolderImporter, "graph")
    with Store(tmp_path / "store", read_only=True) as store:
        assert answers_of(store) == answers
        base, *tenants = (store.get(name).runner for name in answers)
        for tenant in tenants:
            assert {each.key for each in base.entries} < {each.key for each in tenant.entries}
            assert tenant.task_and_reader()[1].shared is base.task_and_reader()[1].shared


def test_lost_entries_are_packed_again_and_tenants_outlast_their_base(folders, tmp_path):
    models, answers = folders
    pack(tmp_path / "store", models)
    for file in packed_files(tmp_path / "store"):
        file.unlink()
    with Store(tmp_path / "store") as store:
        assert answers_of(store) == answers
        assert verify(store) == []
        store.delete("encoder")
    with Store(tmp_path / "store") as store:
        assert pipeline(store, "acme").classify(TEXTS) == answers["acme"]
        store.put_model("encoder", models / "encoder")  # An adapter's graph is not the base's.
        assert answers_of(store) == answers
        for name in answers:
            store.delete(name)
    assert not source_files(tmp_path / "store")


def test_a_scan_sees_a_changed_setting(folders, tmp_path):
    models, _ = folders

    def changed():
        return {each.name for each in store.sync_models(models) if each.action != "unchanged"}

    with Store(tmp_path / "store") as store:
        assert (len(changed()), changed()) == (3, set())
        write(models / "acme", {"packwell.json": {"labels": ["ham", "spam"]}})
        assert changed() == {"acme"}
        assert pipeline(store, "acme").labels == ("ham", "spam")
        write(models / "encoder", {"tokenizer_config.json": {"model_max_length": 9}})
        assert changed() == {"encoder", "acme", "zeta"}
        assert pipeline(store, "zeta").max_tokens == 9


def test_a_classifier_on_an_embedding_model_has_none_of_its_prompts(folders):
    models, answers = folders
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    write(models / "encoder", sentence_files() | {"config_sentence_transformers.json": prompts})
    write(models / "encoder", {"sentence_bert_config.json": {"max_seq_length": 8}})
    assert (
        pw.Encoder(models / "encoder", adapter=models / "acme").classify(TEXTS) == answers["acme"]
    )


def exported_folder(folder, encoder, labels):
    model = onnx.load_from_string(encoder.content)
    names = {"ids": "input_ids", "mask": "attention_mask"}
    for port in model.graph.input:
        port.name = names[port.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    config = {
        "architectures": ["BertForSequenceClassification"],
        "id2label": dict(enumerate(labels)),
    }
    return text_folder(folder, {"model.onnx": model.SerializeToString()}, **config)


def test_an_adapter_on_an_export_takes_texts_with_its_own_labels(tmp_path):
    merged = Encoder().adapter(tmp_path / "adapter")
    write(tmp_path / "adapter", {"config.json": {"id2label": dict(enumerate("xyz"))}})
    expected = pw.Encoder(exported_folder(tmp_path / "merged", merged, "xyz")).classify(TEXTS)
    with Store(tmp_path / "store") as store:
        store.put_model("encoder", exported_folder(tmp_path / "base", Encoder(), "abc"))
        store.put_adapter("acme", tmp_path / "adapter")
        for actual, wanted in zip(pipeline(store, "acme").classify(TEXTS), expected, strict=True):
            assert (actual.label, actual.labels) == (wanted.label, ("x", "y", "z"))
            np.testing.assert_allclose(actual.probs, wanted.probs, rtol=0, atol=1e-4)


def test_providing_a_model_never_replaces_one(tmp_path):
    first, second = (bert_folder(tmp_path / f"f{seed}", seed=seed) for seed in range(2))
    for folder in (first, first, second, first):
        provide(tmp_path / "store", {"net": str(folder)})
    with Store(tmp_path / "store") as store:
        assert store.catalogue.versions("net") == [1, 2, 3]
        for version, folder in enumerate((first, second, first), 1):
            expected = pw.Encoder(folder).embed(TEXTS)
            np.testing.assert_array_equal(pipeline(store, "net", version).embed(TEXTS), expected)
        with pytest.raises(pw.InvalidState, match="came as a folder"):
            store.onnx_file("net")


def test_a_damaged_tokenizer_is_refused_and_an_absent_one_leaves_tensors(tmp_path):
    folder = write(bert_folder(tmp_path / "net"), {"tokenizer.json": "{"})
    with Store(tmp_path / "store") as store:
        with pytest.raises(pw.InvalidParameter, match="cannot load the tokenizer"):
            store.put_model("net", folder)
        assert not source_files(tmp_path / "store")
        for name in ("tokenizer.json", "vocab.txt"):
            (folder / name).unlink()
        assert "task" not in store.put_model("net", folder).registration.parameters
        with pytest.raises(pw.InvalidParameter, match=r"takes only tensors.*no tokenizer"):
            pipeline(store, "net")


def test_the_bytes_of_an_archive_never_change():
    files = {"a": np.frombuffer(b"xyz", np.uint8), "b/c": np.frombuffer(b"!", np.uint8)}
    start = b'\x12\0\0\0\0\0\0\0{"a": 3, "b/c": 1}'
    assert archived(files) == start.ljust(64, b"\0") + b"xyz".ljust(64, b"\0") + b"!"


@pytest.mark.parametrize(
    ("offsets", "cut", "message"), [([2, 6], 0, "overlap"), ([4, 8], 1, "not as long as its index")]
)
def test_a_damaged_archive_is_refused(offsets, cut, message):
    entry = {"dtype": "F32", "shape": [1]}
    header = json.dumps(
        {"x": entry | {"data_offsets": [0, 4]}, "y": entry | {"data_offsets": offsets}}
    )
    file = len(header).to_bytes(8, "little") + header.encode() + bytes(offsets[1])
    archive = archived({"model.safetensors": np.frombuffer(file, np.uint8)})
    with pytest.raises(pw.InvalidParameter, match=message):
        FolderArchive.split(archive[: len(archive) - cut])


def test_adapters_and_fine_tunes_of_one_kind_share_an_import(store, tmp_path, monkeypatch):
    root = tenants.write_tenants(tmp_path / "models")
    store.sync_models(root)
    more = {
        name: lora_folder(tmp_path / name, seed=99, **options)
        for name, options in tenants.ADAPTERS.items()
    }
    expected = {name: pw.Encoder(root / "encoder", adapter=more[name]) for name in more}
    whole = bert_folder(
        tmp_path / "whole",
        "SequenceClassification",
        "ab",
        layers=tenants.LAYERS,
        own=["enc", "cla"],
    )
    of_whole = pw.Encoder(whole).classify(TEXTS)
    monkeypatch.delattr("packwell.formats.huggingface.importer.simplified_graph")
    for name, encoder in expected.items():
        store.put_adapter("more", more[name])
        call = "embed" if name in tenants.EMBEDDERS else "classify"
        np.testing.assert_equal(
            *(list(getattr(way, call)(TEXTS)) for way in (pipeline(store, "more"), encoder))
        )
    store.put_model("whole", whole)
    assert pipeline(store, "whole").classify(TEXTS) == of_whole
