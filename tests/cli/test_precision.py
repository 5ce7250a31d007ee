"""`--precision` in `push`, `serve` and `inspect`, and the options of a folder that is pushed."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto

import packwell as pw
from tests.cli.test_commands import packwell
from tests.formats.huggingface.wide_bert import NARROWED, wide_adapter, wide_folder
from tests.graph.models import Net
from tests.server.samples import scaler
from tests.store.loading.test_folders import exported_folder
from tests.support.encoder import Encoder
from tests.support.server import Server
from tests.tasks.folders import encoded, photo, picture_folder, write

TEXTS = ["a b c", "query: ab é", "c c b a"]
CLEAN = "\n".join(TEXTS) + "\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wide_folder(Path("encoder"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    flags = "--model", wide_folder(folder / "served"), "--precision", "int8"
    with Server(folder / "store", *flags) as server:
        yield server


def test_serve(server):
    assert server.client.model("served")["precision"] == "int8"
    assert "is for --model" in packwell("serve", "--precision", "int8", status=1)
    wrong = packwell("serve", "--model", "encoder", "--precision", "fp16", status=1)
    assert "'int8' or 'bf16'" in wrong


def test_push_takes_a_folders_options_unless_flags_replace_them(server):
    def push(*arguments, **options):
        return packwell("push", *arguments, "--url", server.url, **options)

    write(Path("encoder"), {"packwell.json": {"precision": "bf16"}})
    assert f"Precision: bf16; {NARROWED} layers and tables" in push("encoder", "encoder")
    assert push("encoder", "encoder", "--precision", "int8", "--json")["precision"] == "int8"
    assert push("plain", "encoder", "--precision", "none", "--json")["precision"] is None
    for wrong in ("INT8", ""):
        assert "'int8' or 'bf16'" in push("encoder", "encoder", "--precision", wrong, status=1)
    write(Path("encoder"), {"packwell.json": {"labels": ["a"]}})
    assert "sets labels, which is only for an adapter" in push("encoder", "encoder", status=1)
    Path("convolution.onnx").write_bytes(scaler(2))
    assert "nothing is narrowed" in push("net", "convolution.onnx", "--precision", "int8")

    push("second", wide_folder(Path("second")), "--version", 7)
    wide_adapter(Path("acme/1"))
    write(Path("acme"), {"packwell.json": {"base": "second", "base_version": 7}})
    write(Path("acme/1"), {"packwell.json": {"labels": ["x", "y", "z"]}})
    tenant = push("acme", "acme/1", "--json")
    assert (tenant["adapter"]["base"], tenant["task"]["labels"]) == ("second", ["x", "y", "z"])
    assert "'second:7' has none" in push("acme", "acme/1", "--precision", "int8", status=1)
    tenant = push("acme", "acme/1", "--base", "encoder", "--labels", "p,q,r", "--json")
    assert (tenant["precision"], tenant["task"]["labels"]) == ("int8", ["p", "q", "r"])


def test_push_says_which_adapters_follow(server):
    def push(*arguments, **options):
        return packwell("push", *arguments, "--url", server.url, **options)

    push("base", "encoder")
    push("tenant", wide_adapter(Path("acme")), "--base", "base")
    replaced = push("base", "encoder", "--version", "1", "--precision", "int8")
    assert "Adapters that took this precision: 1" in replaced
    refusal = push("base", wide_folder(Path("other"), seed=1), "--version", "1", status=1)
    assert "1 of its adapters kept their precision, such as tenant:1: it has the weights" in refusal


def test_infer_takes_f32_for_bf16(server):
    net = Net()
    model = net.proto(net.Neg(net.input(np.zeros(2, bfloat16))))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    server.client.push_model("negate", model.SerializeToString())
    np.save("x.npy", np.float32([1, 0.1]))
    assert "float32" in packwell("infer", "negate", "x.npy", "-o", "y.npy", "--url", server.url)
    assert np.load("y.npy").tolist() == [-1, -0.10009765625]


def inspect(source, content, *flags, **options):
    write(Path(), {"texts.txt": content})
    flags = "--precision", "int8", "--texts", "texts.txt", *flags
    return packwell("inspect", source, *flags, **options)


def answers(*arguments):
    return inspect(*arguments, "--json")["files"][0]["narrowing"]["answers"]


def test_inspect_without_texts_gives_the_bytes():
    Path("convolution.onnx").write_bytes(scaler(2))
    arguments = "inspect", "encoder", "convolution.onnx", "--precision", "int8"
    wide, convolution = (file["narrowing"] for file in packwell(*arguments, "--json")["files"])
    for precision, field in ((None, "bytes_without"), ("int8", "bytes_with")):
        cache = pw.WeightsCache()
        kept = pw.Encoder("encoder", precision=precision, cache=cache)
        assert (wide[field], kept.model.precision) == (cache.stats().bytes, precision)
    assert (wide["narrowed"], wide["answers"], convolution["narrowed"]) == (NARROWED, None, 0)
    printed = packwell(*arguments)
    ratio = wide["bytes_with"] / wide["bytes_without"]
    assert ratio < 0.3
    assert re.search(f"int8 +.* packed, {ratio:.2f} of .*; {NARROWED} layers and tables", printed)
    assert re.search("int8 +nothing is narrowed", printed)


def test_inspect_gives_the_cosines_and_the_line_of_the_worst():
    a, b = (np.float64(pw.Encoder("encoder", precision=p).embed(TEXTS)) for p in (None, "int8"))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    line = 2 * cosines.argmin() + 2
    shown = f"{cosines.mean():.6f} on average, {cosines.min():.6f} at worst (line {line})"
    assert cosines.max() < 1
    assert shown in inspect("encoder", "\n" + "\n\n".join(TEXTS))


def test_a_file_as_people_write_it():
    clean = answers("encoder", CLEAN)
    for content in (
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\xa0\n") + "\n \n",
        CLEAN.replace("a b", "a\u2028b").strip(),
    ):
        assert answers("encoder", content) == clean
    assert "4 inputs, of which 1 truncated" in inspect("encoder", CLEAN + "a b " * 10**6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("\ufeff\r\n \n", "is empty"),
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
        ("a b\n".encode("utf-16-le"), "as UTF-16 does"),
        ("a\n\n" + "a" + " " * 10**6 + "b", "line 3: .*long runs of blanks"),
    ],
    ids=["empty", "blank", "cp1252", "utf-16", "utf-16 with no mark", "blanks"],
)
def test_a_file_that_cannot_be_used(content, words):
    assert re.search(f"^Error: texts.txt.*{words}", inspect("encoder", content, status=1))


def test_a_reranker():
    wide_folder(Path("ranker"), "SequenceClassification", ["score"])
    pairs = "query\ta b\nb \t c\nquery\t\tc\t\n"
    assert re.search(r"top document kept for \d+% of 1 queries", inspect("ranker", pairs))
    assert "3 pairs of texts" in inspect("ranker", pairs)
    assert "repeat each query" in inspect("ranker", "a\tb\n")
    assert "a query, a tab and a document" in inspect("ranker", CLEAN)
    assert "line 4 has one text, and line 1 a tab" in inspect("ranker", pairs + "a\t", status=1)
    assert "line 4 has 3 texts" in inspect("ranker", pairs + "a\tb\t1", status=1)


def test_a_tagger():
    wide_folder(Path("tagger"), "TokenClassification", ["O", "B-X", "B-Y"])
    count = sum(len(each.entities) for each in pw.Encoder("tagger").classify(TEXTS))
    assert re.search(rf"entities +[\d.]+% of {count} kept, \d+ added", inspect("tagger", CLEAN))


def test_an_adapter_with_its_base():
    wide_adapter(Path("acme"))
    models = (pw.Encoder("encoder", adapter="acme", precision=p) for p in (None, "int8"))
    before, after = (np.array([each.probs for each in model.classify(TEXTS)]) for model in models)
    found = answers("encoder", CLEAN, "--adapter", "acme")
    assert 0 < found["largest_score_change"] == np.abs(after - before).max()
    assert re.search("top label +kept for", inspect("encoder", CLEAN, "--adapter", "acme"))
    assert "as --adapter" in inspect("acme", CLEAN, status=1)


def test_an_onnx_file_with_a_tokenizer_beside_it():
    export = Encoder(width=128)
    exported_folder(Path("export"), export, "xyz")
    found = answers("export/model.onnx", CLEAN)
    assert found == answers("export", CLEAN)
    assert found["largest_score_change"] > 0
    export.adapter(Path("tenant"))
    assert answers("export", CLEAN, "--adapter", "tenant") != found
    Path("export/onnx").mkdir()
    Path("export/model.onnx").rename("export/onnx/model_O2.onnx")
    assert answers("export/onnx/model_O2.onnx", CLEAN) == found
    Path("export/vocab.txt").unlink()
    assert "needs a model with a tok" in inspect("export/onnx/model_O2.onnx", CLEAN, status=1)


def test_a_list_of_pictures():
    picture_folder(Path("colours"))
    write(Path(), {"photos/one.png": encoded(photo(9, 9)), "photos/list.txt": "one.png\r\n"})
    printed = packwell("inspect", "colours", "--precision", "bf16", "--texts", "photos/list.txt")
    assert re.search("1 inputs\n +top label +kept for 100%", printed)
    assert re.search("line 1: .*takes pictures", inspect("colours", "a sentence " * 99, status=1))


def test_wrong_flags():
    write(Path(), {"texts.txt": CLEAN})
    assert "give --precision" in packwell("inspect", "encoder", "--texts", "texts.txt", status=1)
    for wrong in ("INT8", "f32", ""):
        assert "'int8' or 'bf16'" in packwell("inspect", "encoder", "--precision", wrong, status=1)
