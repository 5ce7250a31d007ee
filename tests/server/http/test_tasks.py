"""The routes for texts and pictures answer as `pw.Encoder` does on the same folders."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import packwell as pw
from packwell.cli import main
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import scaler
from tests.server.task_folders import write_task_folders
from tests.support.server import Server, clean_environment
from tests.tasks.folders import (
    WORDS,
    encoded,
    photo,
    sentence_files,
    write,
)

TEXTS = ["a b c", "", "query: ab é 字 🙂 " * 30]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = write_task_folders(tmp_path_factory.mktemp("folders"))
    bert_folder(root / "reranker", "SequenceClassification", ["score"])
    return root


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    flags = ["--max-inputs", 8, "--max-input-tokens", 200, "--max-pixels", 10000]
    flags += ["--max-characters", 1000, "--model", folders / "encoder"]
    with Server(tmp_path_factory.mktemp("tasks") / "store", *flags) as running:
        for name in ("reranker", "classifier", "tagger", "export", "pictures"):
            running.client.push_model(name, folders / name)
        running.client.push_model("tensors", scaler(2))
        yield running


@pytest.mark.parametrize("name", ["encoder", "export"])
def test_embeddings(server, folders, name):
    for options in ({}, {"dimensions": 2}):
        expected = pw.Encoder(folders / name).embed(TEXTS, **options)
        actual = server.client.embed(f"{name}:1", TEXTS, **options)
        np.testing.assert_array_equal(actual, expected)
        assert (actual.tokens, actual.truncated) == (expected.tokens, (False, False, True))
    body = {"model": name, "input": TEXTS[0], "dimensions": 2}
    (row,) = server.http.post("/v1/embeddings", json=body).json()["data"]
    np.testing.assert_allclose(row["embedding"], expected[0], atol=1e-6)


@pytest.mark.parametrize("name", ["classifier", "tagger"])
def test_labels(server, folders, name):
    assert server.client.classify(name, TEXTS) == pw.Encoder(folders / name).classify(TEXTS)


def test_ranks(server, folders):
    expected = pw.Encoder(folders / "reranker").rerank("a", TEXTS, top_n=2)
    assert server.client.rerank("reranker", "a", TEXTS, top_n=2) == expected
    body = {"query": "a", "texts": TEXTS, "return_text": True}
    best = {
        "index": expected[0].index,
        "score": expected[0].score,
        "text": TEXTS[expected[0].index],
    }
    assert server.http.post("/tei/reranker", json=body).json()[0] == best


def test_pictures_are_sent_and_never_read_from_the_servers_disk(server, folders, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(encoded(photo(30, 20)))
    expected = pw.Encoder(folders / "pictures").classify([path] * 3)
    assert server.client.classify("pictures", [path, path.read_bytes(), photo(30, 20)]) == expected
    with pytest.raises(pw.InvalidParameter, match="must be a data URL"):
        server.client.classify("pictures", str(path))
    with pytest.raises(pw.TooLarge, match="101 x 100"):
        server.client.classify("pictures", photo(101, 100))


def test_tei_reads_two_strings_as_a_pair(server, folders):
    def top(inputs):
        return server.http.post("/tei/classifier/predict", json={"inputs": inputs}).json()

    pair, text = pw.Encoder(folders / "classifier").classify([("a", "b"), "c"])
    assert top(["a", "b"])[0]["score"] == pytest.approx(max(pair.probs))
    assert [row[0]["label"] for row in top([["a", "b"], ["c"]])] == [pair.label, text.label]


def test_tei_gives_cosines(server, folders):
    vectors = pw.Encoder(folders / "encoder").embed(TEXTS).vectors
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    inputs = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
    for path in ("/tei/encoder/similarity", "/tei/encoder"):
        answer = server.http.post(path, json={"inputs": inputs, "parameters": {}})
        np.testing.assert_allclose(answer.json(), vectors[1:] @ vectors[0], atol=1e-6)


def test_a_tenant_is_pushed_with_its_labels(server, folders, tmp_path):
    command = [sys.executable, "-m", "packwell", "push", "acme", adapter_folder(tmp_path)]
    environment = clean_environment(PACKWELL_URL=server.url)
    printed = subprocess.check_output([*command, "--labels", "x, y,z"], env=environment, text=True)
    assert "sequence classification; labels: x, y, z" in printed
    expected = pw.Encoder(folders / "encoder", adapter=tmp_path, labels=list("xyz")).classify(TEXTS)
    assert server.client.classify("acme", TEXTS) == expected
    with pytest.raises(pw.InvalidParameter, match="names 2 labels, and its head has 3"):
        server.client.push_adapter("acme", tmp_path, labels=["x", "y"])
    with pytest.raises(pw.InvalidParameter, match="distinct names"):
        server.client.push_adapter("acme", tmp_path, labels=["x", "y", ""])
    headless = adapter_folder(tmp_path / "headless", labels=0)
    for base in ("encoder", "export"):
        with pytest.raises(pw.InvalidParameter, match="would have no effect"):
            server.client.push_adapter("acme", headless, base=base, labels=["x", "y"])


def test_a_tenant_keeps_the_tokenizer_and_the_pooling_that_it_was_trained_with(
    server, folders, tmp_path
):
    own = sentence_files(pooling={"pooling_mode": "max"})
    own |= {"vocab.txt": "\n".join(WORDS[::-1]), "tokenizer_config.json": {"do_lower_case": False}}
    bare = adapter_folder(tmp_path / "bare", labels=0)
    tenant = write(adapter_folder(tmp_path / "tenant", labels=0), own)
    alike = write(bert_folder(tmp_path / "alike"), own)
    expected = pw.Encoder(alike, adapter=bare).embed("a B c")
    assert (
        np.abs(expected - pw.Encoder(folders / "encoder", adapter=bare).embed("a B c")).max() > 0.01
    )
    np.testing.assert_array_equal(
        pw.Encoder(folders / "encoder", adapter=tenant).embed("a B c"), expected
    )
    server.client.push_adapter("own", tenant)
    np.testing.assert_array_equal(server.client.embed("own", "a B c"), expected)
    write(tenant, sentence_files("Dense"))
    with pytest.raises(pw.UnsupportedParameter, match="Dense"):
        server.client.push_adapter("own", tenant)


def test_a_model_that_gives_nan_has_no_answer(server, tmp_path):
    weights = adapter_folder(tmp_path) / "adapter_model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(weights).items()}, weights)
    server.client.push_adapter("diverged", tmp_path)
    with pytest.raises(pw.InvalidState, match="NaN"):
        server.client.classify("diverged", "a")


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_the_command_line_takes_texts_and_pictures(server, tmp_path, as_json):
    def infer(*arguments):
        result = CliRunner().invoke(main, ["infer", *arguments, "--url", server.url, *as_json])
        assert result.exit_code == 0, result.output
        return result.output

    photo(30, 20).save(path := tmp_path / "photo.PNG")
    assert server.client.classify("pictures", path).label in infer("pictures", str(path))
    assert server.client.classify("classifier", "a").label in infer("classifier", "--text", "a")
    assert ("entities" if as_json else "TEXT") in infer("tagger", "--text", "a b c")
    score = server.client.rerank("reranker", "a", ["b"])[0].score
    shown = str(score) if as_json else f"{score:.4g}"
    assert shown in infer("reranker", "--query", "a", "--text", "b")
    infer("encoder", "--text", "a", "--text", "b", "--output", str(tmp_path / "v.npy"))
    expected = server.client.embed("encoder", ["a", "b"])
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), expected)


def test_a_push_sends_only_what_the_server_lacks(server, folders):
    again = server.client.push_model("again", folders / "classifier")
    assert (again["cache"]["misses"], again["task"]["labels"]) == (0, ["ham", "spam"])
    assert again["bytes_sent"] < (folders / "classifier/model.safetensors").stat().st_size / 10


def test_a_folder_takes_the_tensors_of_its_export(server, folders):
    ids = np.array([[2, 5, 6, 7, 3], [2, 3, 0, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": 0 * ids}
    expected = pw.Encoder(folders / "encoder").embed(TEXTS[:2])
    np.testing.assert_array_equal(server.client.infer("encoder", inputs)["embedding"], expected)
    logits = server.client.infer("tagger", inputs)["logits"]
    np.testing.assert_array_equal(logits.any(-1), ids > 0)
    for wrong in (
        {"attention_mask": np.int64(ids == 0)},
        {"input_ids": ids + 40},
        {"input_ids": -ids},
        {"input_ids": ids[:1]},
    ):
        with pytest.raises(pw.InvalidParameter):
            server.client.infer("encoder", inputs | wrong)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": []}, 400, "empty"),
        ({"input": None}, 400, "takes a string"),
        ({"input": ["a"] * 9}, 413, "max_inputs"),
        ({"input": "a" * 1001}, 413, "max_characters"),
        ({"input": TEXTS[2:] * 6}, 413, "max_input_tokens"),
        ({"input": TEXTS[2], "truncate": False}, 413, "limit of 40 tokens"),
        ({"pooling": "cls"}, 400, "pooling is not a known field"),
        ({"model": "classifier"}, 400, "cannot embed"),
        ({"model": "tensors"}, 400, "takes only tensors"),
        ({"model": "encoder:2"}, 404, "no version 2"),
    ],
)
def test_refusals_have_the_shape_of_their_api(server, fields, status, message):
    response = server.http.post("/v1/embeddings", json={"model": "encoder", "input": "a"} | fields)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_the_client_raises_the_errors_of_every_api(server):
    for call, arguments in (("embed", ["a"]), ("classify", ["a"]), ("rerank", ["a", ["b"]])):
        with pytest.raises(pw.NotFound, match="absent"):
            getattr(server.client, call)("absent", *arguments)


def test_every_example_works(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    names = {"rerank": "reranker", "predict": "classifier"}
    for path in (p for p in paths if p.startswith(("/v1/", "/v2/rerank", "/tei/"))):
        ((method, operation),) = paths[path].items()
        forms = operation.get("requestBody", {}).get("content", {})
        url = path.format(name=names.get(path.rpartition("/")[2], "encoder"))
        body = forms["application/json"]["example"] if forms else None
        assert (response := server.http.request(method, url, json=body)).is_success, response.text
    listed = {model["id"] for model in server.http.get("/v1/models").json()["data"]}
    assert listed & {"encoder", "pictures", "tensors"} == {"encoder", "pictures"}
    assert server.http.get("/v2/models/encoder/stats").json()["model_stats"][0]["inference_count"]
