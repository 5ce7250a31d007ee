"""The figures of a comparison, on exports whose answers are the rows of a table."""

import numpy as np
import pytest

import packwell as pw
from packwell.tasks.comparison import compare
from tests.tasks.folders import WORDS, sentence_files, text_folder, text_graph


def expit(x):
    return 1 / (1 + np.exp(-x))


def encoder(folder, rows, head=None, labels=()):
    """Gives each word its row, and all other tokens zeros. Only a tagger does not sum them."""
    table = np.zeros((len(WORDS), len(rows["a"])), np.float32)
    for word, row in rows.items():
        table[WORDS.index(word)] = row
    if not head:
        files = sentence_files() | {"model.onnx": text_graph(table=table)}
        return pw.Encoder(text_folder(folder, files))
    graph = text_graph("logits", table, summed=head == "Sequence")
    config = {
        "architectures": [f"BertFor{head}Classification"],
        "id2label": dict(enumerate(labels)),
    }
    return pw.Encoder(text_folder(folder, {"model.onnx": graph}, **config))


@pytest.fixture
def two(tmp_path):
    def make(rows, changes, *head):
        return encoder(tmp_path / "1", rows, *head), encoder(tmp_path / "2", rows | changes, *head)

    return make


def test_embeddings(two):
    models = two({"a": [1, 0], "b": [0, 1]}, {"b": [3, 4]})
    found = compare(*models, ["a", "b", "a " * 99], lines=[2, 5, 7])
    assert (found.inputs, found.truncated, found.worst_line) == (3, 1, 5)
    assert (found.mean_cosine, found.worst_cosine) == pytest.approx((2.8 / 3, 0.8))


def test_labels(two):
    models = two({"a": [2, 0], "b": [1, 0]}, {"a": [9, 0], "b": [0, 1]}, "Sequence", "xy")
    found = compare(*models, ["a", "a", "b", ("a", "b")])
    assert (found.top_labels_kept, found.worst_line) == (0.75, 3)
    assert found.largest_score_change == pytest.approx(expit(1) - expit(-1))


def test_ranks(two):
    models = two({"a": [1], "b": [2], "c": [0]}, {"b": [0.5]}, "Sequence", ["score"])
    pairs = [("query", "a"), (":", "c"), ("query", "b"), (":", "b"), ("", "a"), ("", "a")]
    found = compare(*models, pairs)
    assert (found.queries, found.top_documents_kept, found.worst_line) == (2, 0.5, 3)
    change = expit(2) - expit(0.5)
    assert (found.mean_score_change, found.largest_score_change) == pytest.approx(
        (change / 3, change)
    )
    assert compare(*models, pairs[:2]).top_documents_kept is None
    assert compare(*models, ["a", "b"]).top_labels_kept is None


def test_entities(two):
    rows = {"a": [0, 2, 0], "b": [0, 0, 2], "c": [2, 0, 0]}
    changes = {"a": [0, 1, 0], "b": [2, 0, 0], "c": [0, 0, 2]}
    found = compare(*two(rows, changes, "Token", ["O", "B-X", "B-Y"]), ["b", "a a", "c", "a"])
    assert (found.entities, found.entities_kept, found.entities_added) == (4, 0.75, 1)
    change = np.e**2 / (np.e**2 + 2) - np.e / (np.e + 2)
    assert (found.worst_line, found.largest_score_change) == (2, pytest.approx(change))


def test_refusals(two, tmp_path):
    models = two({"a": [1, 0]}, {"b": [np.nan, 0]})
    with pytest.raises(pw.InvalidState, match=r"line 2: .*NaN"):
        compare(*models, ["a", "b"])
    with pytest.raises(pw.InvalidParameter, match="no inputs"):
        compare(*models, [])
    with pytest.raises(pw.InvalidParameter, match="same task"):
        compare(models[0], encoder(tmp_path / "3", {"a": [1, 0]}, "Sequence", "xy"), ["a"])
