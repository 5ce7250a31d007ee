"""Trying a model on texts and pictures in the console, and running the calls that it writes."""

import json
import sys
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.ops.browser import expect
from tests.ops.console.user import HOSTILE, assert_in_view, assert_markup_stays_text
from tests.ops.support import run, shell_environment
from tests.tasks.folders import encoded, feature_graph, photo, picture_folder, write

pytestmark = pytest.mark.cluster

PRINTING = "\nimport json\nprint(json.dumps(answer, default=lambda each: each.model_dump()))"


def scores(section):
    """The text, the score and the bar's part of its row, of each item."""
    return [
        (
            item.locator("span").first.text_content(),
            float(item.locator(".number").text_content()),
            item.locator("i").bounding_box()["width"] / item.bounding_box()["width"],
        )
        for item in section.locator(".scores li").all()
    ]


def as_bars(pairs):
    """What `scores` gives for these texts and scores."""
    best = sorted(pairs, key=lambda pair: -pair[1])
    return [
        (text, pytest.approx(value, abs=6e-4), pytest.approx(abs(value), abs=0.01))
        for text, value in best
    ]


def assert_the_calls_give_the_answer(user, folder):
    pytest.importorskip("openai", reason="install the cluster extra")
    shown = json.loads(user.save("Save answer.json", folder).read_text())
    curl, python = user.written_calls()
    options = {"cwd": folder, "env": shell_environment()}
    for command in (("sh", "-c", curl), (sys.executable, "-c", python + PRINTING)):
        answer = json.loads(run(*command, **options).splitlines()[-1])
        items = (each.get("data") or each["results"] for each in (answer, shown))
        for found, expected in zip(*items, strict=True):
            vectors = [np.float32(each.get("embedding", 0)) for each in (found, expected)]
            np.testing.assert_array_equal(*vectors)
            assert found | {"embedding": 0} == expected | {"embedding": 0}


def test_a_sentence_gets_its_labels_as_bars(user, server, tmp_path):
    labels = [HOSTILE, *"bcdefghij"]
    server.client.push_model("net", bert_folder(tmp_path, "SequenceClassification", labels))
    if user.device != "phone":
        user.page.set_viewport_size({"width": 1366, "height": 650})
    user.open("Try net:1")
    expect(user.field("Text")).to_be_focused()
    user.run("the best 8 of 10 labels")  # The example works as it is.
    assert_in_view(user.dialog.locator(".scores li").first)

    user.type("Text", text := f'a "b" 100%s \U0001f600\nc {HOSTILE}')
    user.type("A second text", "b a")
    user.run("read only a part of it")
    answer = server.client.classify("net", {"text": text, "text_pair": "b a"})
    assert scores(user.dialog) == as_bars(zip(answer.labels, answer.probs, strict=True))[:8]
    assert_the_calls_give_the_answer(user, tmp_path)
    assert_markup_stays_text(user)

    user.choose("Task", "1")
    user.run("logits FP32 [1, 10]")


def test_entities_are_marked_in_the_text(user, server, tmp_path):
    labels = ["O", "B-<img src=x>", "B-Y"]
    server.client.push_model("net", bert_folder(tmp_path, "TokenClassification", labels))
    user.open("Try net:1")
    user.type("Text", text := "\U0001f600\U0001f600 a  b <script> c\n\U0001d4b3 d")
    user.run()
    entities = server.client.classify("net", text).entities
    assert len(entities) > 2
    marks = user.dialog.locator("mark")
    assert marks.locator("span").all_text_contents() == [text[e.start : e.end] for e in entities]
    assert marks.locator("bdi").all_text_contents() == [each.label for each in entities]
    marks.locator("small").evaluate_all("(all) => all.forEach((each) => each.remove())")
    assert user.dialog.locator(".tagged").text_content() == text
    assert_markup_stays_text(user)


def test_documents_come_in_their_new_order(user, server, tmp_path):
    server.client.push_model("net", bert_folder(tmp_path, "SequenceClassification", ["score"]))
    documents = ["a b", "<img src=x>", "c c d", "b"]
    user.open("Try net:1")
    user.type("Query", "a c")
    user.type("Documents", "\n".join(documents) + "\n\n")
    user.run()
    ranking = server.client.rerank("net", "a c", documents)
    assert [rank.index for rank in ranking] != [0, 1, 2, 3]
    shown = [
        (f"{documents[rank.index]}(document {rank.index + 1})", rank.score) for rank in ranking
    ]
    assert scores(user.dialog) == as_bars(shown)
    assert_the_calls_give_the_answer(user, tmp_path)
    assert_markup_stays_text(user)


def unit_vectors(client, model, inputs):
    vectors = np.asarray(client.embed(model, inputs), float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def likeness(client, model, names, inputs):
    pairs = combinations(zip(names, unit_vectors(client, model, inputs), strict=True), 2)
    return as_bars((a + b, float(x @ y)) for (a, x), (b, y) in pairs)


def test_how_alike_texts_are_in_two_precisions(user, server, tmp_path):
    client, texts = server.client, ["a b", "<img src=x>", "c d d"]
    for precision in (None, "int8"):
        client.push_model("net", bert_folder(tmp_path), precision=precision)
    user.open("Try net:1")
    user.type("Texts", "\n".join("a" * 11))
    user.run("at most 10")
    user.type("Texts", "\n".join(texts))
    user.run()
    assert_the_calls_give_the_answer(user, tmp_path)
    user.activate(user.dialog.get_by_text("Compare with"))
    user.choose("Another model", "net:2")  # It counts without Add, too.
    wide, narrow = (unit_vectors(client, f"net:{version}", texts) for version in "12")
    user.run("net:2 int8", f"a cosine of at least {(wide * narrow).sum(1).min():.4f}")
    for section, model in zip(user.dialog.locator("section").all(), "12", strict=True):
        assert scores(section) == likeness(client, f"net:{model}", texts, texts)
    assert_markup_stays_text(user)


def test_tenants_side_by_side(user, server, tmp_path):
    client = server.client
    client.push_model("encoder", bert_folder(tmp_path / "encoder"))
    for seed, name in enumerate("abcd"):
        client.push_adapter(name, adapter_folder(tmp_path / name, labels=2 + seed, seed=seed))
    user.open("Try a:1")
    user.type("Text", "a b c")
    user.activate(user.dialog.get_by_text("Compare with"))
    expect(user.field("Another model").locator("option")).to_have_count(4)  # Not the embedder.
    for name in "bcd":
        user.choose("Another model", f"{name}:1")
        user.press("Add")
    user.press("Remove b:1")
    client.delete_model("d")
    user.run("there is no model or operator named 'd'")
    sections = user.dialog.locator("section").all()
    for section, name in zip(sections[:2], "ac", strict=True):
        answer = client.classify(name, "a b c")
        assert scores(section) == as_bars(zip(answer.labels, answer.probs, strict=True))
    tops = {section.bounding_box()["y"] for section in sections}
    assert len(tops) == (3 if user.device == "phone" else 1)


def test_a_picture_gets_its_labels(user, server, tmp_path):
    server.client.push_model("net", picture_folder(tmp_path / "net"))
    name, content = "it's <b> 100%s.jpg", encoded(Image.new("RGB", (900, 600), "blue"), "JPEG")
    user.open("Try net:1")
    user.attach("Picture", {"notes.png": b"Hello"})
    user.run("notes.png cannot be read as a picture")
    user.attach("Picture", {name: content})
    user.run(name)
    answer = server.client.classify("net", content)
    assert answer.label == "blue"
    assert sorted(scores(user.dialog)) == sorted(
        as_bars(zip(answer.labels, answer.probs, strict=True)), key=lambda bar: bar[0]
    )
    write(tmp_path, {name: content})
    assert_the_calls_give_the_answer(user, tmp_path)


def test_how_alike_pictures_are(user, server, tmp_path):
    files = {"config.json": {"model_type": "resnet"}, "model.onnx": feature_graph("pooler_output")}
    server.client.push_model("net", write(picture_folder(tmp_path / "net", size=1), files))
    pictures = {f"{seed}.png": encoded(photo(30, 20, seed)) for seed in range(3)}
    user.open("Try net:1")
    user.attach("Pictures", pictures)
    user.run("cosine")
    assert scores(user.dialog) == likeness(server.client, "net", pictures, [*pictures.values()])
    write(tmp_path, pictures)
    assert_the_calls_give_the_answer(user, tmp_path)
