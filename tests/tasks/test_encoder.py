import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import onnx
import pytest

import packwell as pw
from tests.manual.pages import commands, run_python
from tests.models.minilm_adapter import minilm_adapter
from tests.tasks.folders import TABLE, WORDS, sentence_files, text_folder, text_graph

TEXTS = ["a b c", "", "c " * 40, "ab"]


def rows(words):
    return TABLE[[WORDS.index(word) for word in f"[CLS] {words} [SEP]".split()]]


ROWS = [rows("a b c"), rows(""), rows("c " * 14), rows("a ##b")]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def classifier(folder, width, labels=None, **config):
    files = {"model.onnx": text_graph("logits", TABLE[:, :width], summed=True)}
    text_folder(folder, files, architectures=["BertForSequenceClassification"], **config)
    return pw.Encoder(folder, labels=labels)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return pw.Encoder(text_folder(tmp_path_factory.mktemp("embedder")), max_characters=100)


def test_embeddings_keep_the_order_of_their_texts(embedder):
    result = embedder.embed(TEXTS)
    close(result.vectors, [each.mean(0) for each in ROWS])
    assert result.tokens == (5, 2, 16, 4)
    assert result.truncated == (False, False, True, False)
    close(embedder.embed(iter(TEXTS)), result)
    close(embedder.embed(np.array(TEXTS)), result)
    close(embedder.embed({"text": TEXTS[0]}), result[0])
    assert embedder.embed([]).shape == (0, 4)


def test_embeddings_stand_in_for_their_array(embedder):
    many, one = embedder.embed(TEXTS), embedder.embed(TEXTS[0])
    array = many.vectors
    assert (one.shape, many.shape, many.dtype, len(many)) == ((4,), (4, 4), np.float32, 4)
    assert type(many @ many.T) is type(array - many) is np.ndarray
    close(many @ one, array @ array[0])
    close(np.vstack([many, one]), [*array, array[0]])
    assert np.asarray(many) is array
    assert pickle.loads(pickle.dumps(many)).tolist() == array.tolist()


def test_a_long_list_is_cut_into_bounded_runs(tmp_path, monkeypatch):
    encoder, sizes = pw.Encoder(text_folder(tmp_path), max_run_tokens=20), []
    run = pw.Model.run

    def counted(model, inputs, outputs, budget):
        sizes.append(inputs["input_ids"].size)
        return run(model, inputs, outputs)

    monkeypatch.setattr(pw.Model, "run", counted)
    close(encoder.embed(TEXTS * 3), [each.mean(0) for each in ROWS * 3])
    assert sizes == [16, 16, 16, 20, 20]


def test_threads_share_an_encoder(embedder):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(embedder.embed, TEXTS * 10))
    close(results, [each.mean(0) for each in ROWS * 10])


def test_modules_prompts_and_dimensions(tmp_path):
    files = sentence_files("Normalize", pooling={"pooling_mode": "max"})
    files["config_sentence_transformers.json"] = {
        "prompts": {"search": "query: ", "other": "c "},
        "default_prompt_name": "other",
        "truncate_dim": 3,
    }
    encoder = pw.Encoder(text_folder(tmp_path, files))
    close(encoder.embed("a"), unit(rows("c a").max(0))[:3])
    close(encoder.embed("a", prompt_name="search"), unit(rows("query : a").max(0))[:3])
    close(encoder.embed("a", prompt_name="document", dimensions=2), unit(rows("a").max(0)[:2]))


def test_a_graph_that_pools_is_not_pooled_again(tmp_path):
    files = sentence_files("Dense") | {"model.onnx": text_graph("sentence_embedding", summed=True)}
    close(pw.Encoder(text_folder(tmp_path, files)).embed(TEXTS), [each.sum(0) for each in ROWS])


def test_a_graph_of_fixed_size_runs_each_text_alone(tmp_path):
    encoder = pw.Encoder(text_folder(tmp_path, {"model.onnx": text_graph(shape=(1, 6))}))
    close(encoder.embed(["a", "b " * 9]), [rows("a").mean(0), rows("b b b b").mean(0)])


@pytest.mark.parametrize(
    ("problem_type", "function"),
    [
        (None, lambda x: np.exp(x) / np.exp(x).sum()),
        ("multi_label_classification", lambda x: 1 / (1 + np.exp(-x))),
        ("regression", lambda x: x),
    ],
)
def test_probabilities_follow_the_problem(tmp_path, problem_type, function):
    encoder = classifier(tmp_path, 4, list("wxyz"), problem_type=problem_type)
    logits = rows("a [SEP] b").sum(0)
    result = encoder.classify(("a", "b"))
    close(result.probs, function(logits))
    assert (result.label, result.labels) == ("wxyz"[logits.argmax()], tuple("wxyz"))
    assert encoder.classify([["a", "b"], {"text": "a", "text_pair": "b"}]) == [result] * 2
    assert [each.tokens for each in encoder.classify(["a", "b"])] == [3, 3]


def test_ranks(tmp_path):
    encoder, documents = classifier(tmp_path, 1), ["a", "b", "c c", "b"]
    logits = np.array([rows(f"a [SEP] {each}").sum(0)[0] for each in documents])
    order = np.argsort(-logits, kind="stable")
    ranking = encoder.rerank("a", documents)
    assert [rank.index for rank in ranking] == order.tolist()
    close([rank.score for rank in ranking], 1 / (1 + np.exp(-logits[order])))
    best = encoder.rerank("a", documents, top_n=1, raw_scores=True)
    assert (len(best), best.tokens) == (1, 21)
    close(best[0].score, logits.max())
    assert not encoder.rerank("a", [])
    with pytest.raises(pw.InvalidParameter, match="not a list"):
        encoder.rerank("a", "one document")


def test_entities(tmp_path):
    labels, table = ["O", "B-X", "I-X", "I-Y"], np.zeros_like(TABLE)
    for word, label in {"a": "B-X", "##b": "I-X", "b": "I-Y", "[CLS]": "B-X"}.items():
        table[WORDS.index(word), labels.index(label)] = np.log(3 if word == "a" else 9)
    config = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(labels))}
    encoder = pw.Encoder(
        text_folder(tmp_path, {"model.onnx": text_graph("logits", table)}, **config)
    )
    empty, tagged = encoder.classify(["", "c abb a b  b c"])
    assert not empty.entities
    spans = [(entity.label, entity.start, entity.end) for entity in tagged.entities]
    assert spans == [("X", 2, 5), ("X", 6, 7), ("Y", 8, 12)]
    close([entity.score for entity in tagged.entities], [2 / 3, 1 / 2, 3 / 4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.embed(repeat("a")), pw.TooLarge, "more than 2048 inputs"),
        (lambda e: e.embed(["a", "b" * 101]), pw.TooLarge, "input 1 has 101 characters"),
        (lambda e: e.embed(TEXTS, truncate=False), pw.TooLarge, "input 2: .* limit of 16 tokens"),
        (lambda e: e.embed(["a", None]), pw.InvalidParameter, "input 1 is None"),
        (lambda e: e.embed([[1, 2]]), pw.InvalidParameter, "takes a string"),
        (lambda e: e.embed(b"a"), pw.InvalidParameter, "takes a string"),
        (lambda e: e.embed({"a", "b"}), pw.InvalidParameter, "must be a list"),
        (lambda e: e.embed("a\ud800"), pw.InvalidParameter, "character 1 .* surrogate"),
        (lambda e: e.embed("a", prompt_name="x"), pw.InvalidParameter, "no prompt 'x'"),
        (lambda e: e.embed("a", dimensions=5), pw.InvalidParameter, "the model has 4"),
        (lambda e: e.embed("a", dimensions=0), pw.InvalidParameter, "positive integer"),
        (lambda e: e.embed("a", truncate="no"), pw.InvalidParameter, "must be a bool"),
        (lambda e: e.classify("a"), pw.InvalidParameter, "cannot classify: call embed"),
        (lambda e: e.rerank("a", ["b"]), pw.InvalidParameter, "one label"),
    ],
)
def test_bad_calls(embedder, call, error, message):
    with pytest.raises(error, match=message):
        call(embedder)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (sentence_files("Dense"), {}, "Dense"),
        (sentence_files(pooling={"include_prompt": False}), {}, "include_prompt"),
        ({"model.onnx": text_graph("logits")}, {}, "architectures"),
        ({"model.onnx": text_graph("scores")}, {}, "scores.*run it on tensors"),
        ({"model.onnx": text_graph(shape=(2, 8))}, {}, "fixed sizes"),
        ({"model.onnx": "version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
        ({"chat_template.jinja": "{{ messages }}"}, {}, "chat_template"),
        (
            sentence_files() | {"sentence_bert_config.json": {"modality_config": {"message": {}}}},
            {},
            "modality_config",
        ),
        ({}, {"labels": ["a"]}, "1 names, and the model 0"),
        ({}, {"labels": "ab"}, "list of strings"),
        ({}, {"max_inputs": 0}, "max_inputs is 0"),
    ],
)
def test_refused_folders(tmp_path, files, options, message):
    with pytest.raises(pw.Error, match=message):
        pw.Encoder(text_folder(tmp_path, files), **options)


def test_a_token_that_the_model_lacks(tmp_path):
    encoder = pw.Encoder(text_folder(tmp_path, {"added_tokens.json": {"new": len(WORDS)}}))
    with pytest.raises(pw.InvalidParameter):
        encoder.embed("new")


def test_a_folder_of_links_as_a_download_cache_has(tmp_path):
    blobs, snapshot = text_folder(tmp_path / "blobs"), tmp_path / "snapshot"
    options = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 100}
    onnx.save(onnx.load(blobs / "model.onnx"), blobs / "model.onnx", **options)
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    close(pw.Encoder(snapshot).embed("a"), rows("a").mean(0))


@pytest.mark.breadth
def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    minilm_adapter(tmp_path / "checkpoint-500")
    names = run_python(commands("docs/encoders.md", "python"))
    assert names["spam"].classify("Win a prize!").label in ("ham", "spam")
    assert names["cache"].stats().entries
