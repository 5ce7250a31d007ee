"""Uploading folders, adapters and files in the console."""

import gzip
import re

import numpy as np
import pytest

from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.graph.models import Net
from tests.ops.browser import expect
from tests.ops.console.user import assert_markup_stays_text, factors, start_upload, variant
from tests.server.samples import IMAGE, create_upsampler, scaler
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.server import wait_until
from tests.tasks.folders import write

pytestmark = pytest.mark.cluster

FOLDER = "A Hugging Face folder"
LARGE = np.ones(1 << 21, np.float32)


def test_a_folder_with_its_precision_and_without_what_no_model_needs(user, server, tmp_path):
    folder = bert_folder(tmp_path / "My encoder")
    unneeded = [
        "optimizer.pt",
        "pytorch_model.bin",
        ".git/lfs/x",
        "best/model.safetensors",
        "a.csv",
    ]
    write(folder, dict.fromkeys(unneeded, bytes(1 << 20)) | {"é" * 100 + ".txt": "A long name."})
    user.open("Upload a model")
    user.attach(FOLDER, folder)
    expect(user.dialog).to_contain_text(re.compile(r"A model in 6 files, of [\d.]+ KiB"))
    expect(user.field("Base")).to_have_count(0)
    user.choose("Precision", "int8")
    user.confirm("Upload", "My-encoder version 1 is serving")
    assert server.client.push_model("My-encoder", folder, precision="int8")["versions"] == [1]
    expect(user.cell("registrations", "My-encoder:1", "Type")).to_have_text("embeddings, int8")

    # What is downloaded can be uploaded again.
    user.open("My-encoder:1")
    user.open("Download…")
    archive = user.save("Download", tmp_path)
    expect(user.page.locator("dialog")).to_have_count(0)
    start_upload(user, f"{archive.name}.gz", gzip.compress(archive.read_bytes()))
    user.confirm("Upload", "My-encoder-1 version 1 is serving")
    assert server.client.push_model("My-encoder-1", folder)["versions"] == [1]


def test_a_folder_that_holds_no_model_is_refused_with_the_cause(user, tmp_path):
    for step in (90, 500):
        bert_folder(tmp_path / f"run/checkpoint-{step}")
    pickled = bert_folder(tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    user.open("Upload a model")
    user.attach(FOLDER, tmp_path / "run")
    expect(user.dialog).to_contain_text("Choose one within it, such as checkpoint-500")
    user.attach(FOLDER, pickled)
    expect(user.field("Name")).to_have_value("pickled")
    user.press("Upload")
    expect(user.dialog.locator("output")).to_contain_text(
        "pytorch_model.bin, and packwell loads no"
    )


def test_an_adapter_joins_its_base_from_a_list_with_its_labels(user, server, tmp_path):
    client = server.client
    for name in ("alpha", "archive"):
        client.create_cache(name)
    client.finalize("hard", "archive")
    for seed, name in enumerate(["another", "encoder"]):
        client.push_model(name, bert_folder(tmp_path / name, seed=seed), precision="bf16")
    folder = adapter_folder(tmp_path / "billing", base="my-org/encoder")
    labels = ["<img src=x>", "é", "c"]
    client.push_adapter("twin", folder, labels=labels)
    user.open("Upload a model")
    user.attach(FOLDER, folder)
    expect(user.field("Base")).to_have_value("encoder:1")
    listed = ["Choose one", "encoder:1 (embeddings, bf16)", "another:1 (embeddings, bf16)"]
    expect(user.field("Base").locator("option")).to_have_text(listed)
    expect(user.field("Precision")).to_have_count(0)
    user.type("Labels", ", ".join(labels))
    user.press("Upload")
    expect(user.notices).to_contain_text("billing version 1 is serving")
    assert client.classify("billing", "a b") == client.classify("twin", "a b")
    assert (client.model("billing")["cache"]["misses"], client.cache("alpha")["entries"]) == (0, 0)
    user.open("Try it", user.notices)
    user.run("<img src=x>")
    assert_markup_stays_text(user)
    user.close()

    options = {"base": "another", "labels": ["x, or", "y", "z"], "problem_type": "regression"}
    user.open("Upload a model")
    user.attach(FOLDER, write(adapter_folder(tmp_path / "other"), {"packwell.json": options}))
    expect(user.field("Base")).to_have_value("another:1")
    user.type("Search the list", "ENC")
    expect(user.field("Base")).to_have_value("encoder:1")
    user.confirm("Upload", "other version 1 is serving")
    other = client.model("other")
    assert (other["adapter"]["base"], other["task"]["labels"]) == ("encoder", options["labels"])
    assert other["task"]["problem_type"] == "regression"


def test_a_new_version_keeps_the_labels_and_the_precision(user, server, tmp_path):
    client, labels = server.client, ["other", "billing", "refund"]
    client.push_model("encoder", bert_folder(tmp_path / "old"), precision="int8")
    client.push_adapter("billing", adapter_folder(tmp_path / "first"), labels=labels)
    user.open("Upload a model")
    user.attach(FOLDER, adapter_folder(tmp_path / "checkpoint-10", seed=1))
    expect(user.field("Base")).to_have_value("encoder:1")
    expect(user.field("Name")).to_have_value("")
    user.type("Name", "billing")
    user.open("Upload")
    expect(user.dialog).to_contain_text("this upload, with the labels other, billing, refund")
    user.confirm("Add a version", "billing version 2 is serving")
    assert client.model("billing")["task"]["labels"] == labels

    user.open("Upload a model")
    mistyped = {"packwell.json": {"precision": "bf16", "lables": []}}
    user.attach(FOLDER, write(bert_folder(tmp_path / "Modèle"), mistyped))
    expect(user.field("Precision")).to_have_value("bf16")
    expect(user.field("Name")).to_have_value("Modele")
    user.press("Upload")
    expect(user.dialog.locator("output")).to_contain_text("lables")
    (bert_folder(tmp_path / "encoder", seed=1) / "vocab.txt").unlink()
    user.attach(FOLDER, tmp_path / "encoder")
    expect(user.field("Precision")).to_have_value("int8")
    user.open("Upload")
    user.confirm("Add a version", "version 2 is serving", "as a folder with its tokenizer")
    assert client.model("encoder")["precision"] == "int8"


def test_an_adapters_files_as_a_browser_numbers_them(user, server, tmp_path):
    merged = Encoder().adapter(tmp_path)
    server.client.push_model("base", Encoder().content)
    files = {path.name.replace(".", " (1)."): path.read_bytes() for path in tmp_path.iterdir()}
    start_upload(user, "adapter_config.json", files["adapter_config (1).json"])
    user.type("Name", "tenant")
    user.choose("Base", "base:1")
    user.press("Upload")
    expect(user.dialog).to_contain_text("adapter_model.safetensors is missing")
    user.attach("Or files", files)
    expect(user.dialog).to_contain_text(f"An adapter in {len(files)} files")
    user.choose("Base", "base:1")
    user.confirm("Upload", "tenant version 1 is serving")
    assert_logits(server.client.infer("tenant", FEEDS), merged.logits)
    user.open("tenant:1", user.page.locator("#registrations"))
    expect(user.dialog).to_contain_text("Adapter onbase:1")


def test_an_upload_takes_over_no_name_and_no_version_unasked(user, server):
    server.client.push_model("net", scaler(1))
    start_upload(user, "net.onnx", scaler(3))
    user.open("Upload")
    expect(user.dialog).to_contain_text(re.compile("takes x.*fail if it takes other inputs"))
    user.close()
    expect(user.dialog.locator("output")).to_have_text("Nothing was uploaded.")
    server.client.push_model("net", scaler(2), version=2)
    user.open("Upload")
    user.confirm("Add a version", "net version 3 is serving")
    assert factors(server) == [1, 2, 3]

    start_upload(user, "net.onnx", scaler(5))
    user.type("Version", "4")
    user.open("Upload")
    server.client.push_model("net", scaler(4), version=4)
    user.press("Add a version")
    expect(user.dialog).to_contain_text("nothing was done")
    user.close()
    user.open("Upload")
    expect(user.dialog).to_contain_text("Version 4 is replaced")
    assert factors(server) == [1, 2, 3, 4]
    user.confirm("Replace", "net version 4 is serving")
    assert factors(server) == [1, 2, 3, 5]


def test_a_name_changes_no_other_field_and_a_dialog_opens_empty(user, server):
    server.client.create_cache("second")
    start_upload(user, "My net (2).onnx", b"no model")
    expect(user.field("Name")).to_have_value("My-net-2")
    user.choose("Cache", "second")
    user.type("Version", "7")
    user.type("Name", "net ")
    user.press("Upload")
    expect(user.dialog.locator("output")).to_contain_text("ONNX")
    user.attach("Or files", {"other.onnx": scaler(2)})
    user.confirm("Upload", "net version 7 is serving")

    start_upload(user, "net.onnx", scaler(2))
    expect(user.dialog.locator("output")).to_be_empty()
    expect(user.field("Version")).to_have_value("")
    user.open("Upload")
    user.confirm("Add a version", "net version 7 was the same already")
    start_upload(user, "net.onnx", scaler(3))
    user.open("Upload")
    user.confirm("Add a version", "net version 8 is serving. Already packed: 0 of 1 entry")
    assert server.client.model("net")["cache"]["name"] == "second"


def test_a_refusal_says_what_to_do_next(user, server):
    server.client.create_cache("full", max_bytes=2048)
    server.client.create_cache("soft")
    server.client.finalize("soft", "soft")
    create_upsampler(server.client, "up")
    start_upload(user, "net.onnx", variant(0, 1))
    for cache, name, message in (
        ("full", "net", r"That cache is full: this needs \d+ KiB more, and its limit is 2 KiB\. "),
        ("soft", "net", r"That cache is soft-finalized, .* Choose another cache"),
        ("default", "up", r"The operator up has that name\. Choose another name"),
    ):
        user.choose("Cache", cache)
        user.type("Name", name)
        user.press("Upload")
        expect(user.dialog.locator("output")).to_have_text(re.compile(f"^{message}"))
    user.type("Version", "1" * 20)
    assert user.field("Version").evaluate("(field) => field.validity.patternMismatch")


@pytest.mark.parametrize("closes", [False, True])
def test_an_upload_shows_its_progress_and_can_be_stopped(user, server, closes):
    network = user.page.context.new_cdp_session(user.page)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 1 << 17}
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", slow)
    net = Net()
    start_upload(user, "net.onnx", net.file(net.Add(net.input(IMAGE[0, 0, 0, :1]), LARGE)))
    user.choose("Cache", ".new")
    user.type("The new cache's name", "next")
    user.press("Upload")
    expect(user.dialog.locator(".activity")).to_contain_text(re.compile(r"KiB of 8 MiB"))
    assert 0 < user.dialog.locator("progress").evaluate("(bar) => bar.value") < 1
    if closes:
        user.close()
    user.press("Stop")
    expect(user.notices if closes else user.dialog).to_contain_text("It was stopped")
    wait_until(lambda: len(server.client.caches()) == 1, "the new cache to go")
    assert server.client.models() == []


def test_an_upload_that_fails_after_its_dialog_is_closed_says_so_as_text(user):
    net, held = Net(), []
    net.Relu(net.input(IMAGE))
    net.nodes[0].op_type = "<b>Bold</b>"
    user.page.route("**/api/v1/models/*?*", lambda route: held.append(route))
    start_upload(user, "<i>é.onnx", net.file("t0_0"))
    user.type("Version", "1")
    with user.page.expect_request(lambda request: request.method == "PUT"):
        user.press("Upload")
    user.close()
    expect(user.notices).to_contain_text("still under way")
    held[0].continue_()
    expect(user.notices.locator("p")).to_contain_text(["<b>Bold</b>"])
    expect(user.notices.locator("p")).to_have_count(1)
    assert user.notices.locator("b").count() == 0
