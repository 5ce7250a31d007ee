"""`pw.Encoder` on published models, beside sentence-transformers and the pipelines."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

import packwell as pw
from tests.tasks.against_libraries.samples import PAIRS, TEXTS
from tests.tasks.folders import encoded, photo

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS = [photo(640, 427), photo(301, 500, 1), photo(50, 50, 2).convert("L")]


def small(*values):
    return pytest.param(*values, marks=pytest.mark.libraries)


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def close(actual, expected, tolerance=1e-4):
    print(f"largest error: {np.abs(np.subtract(actual, expected)).max(initial=0):.1e}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def together_and_alone(call, inputs):
    return call(inputs), [call([each])[0] for each in inputs]


@pytest.mark.parametrize(
    "name",
    [
        small(MINILM),
        large("sentence-transformers/all-MiniLM-L12-v2"),
        large("sentence-transformers/all-mpnet-base-v2"),
        large("google-bert/bert-base-uncased"),
        large("FacebookAI/xlm-roberta-base"),
        large("answerdotai/ModernBERT-base"),
    ],
)
def test_embeddings(name):
    encoder, model = pw.Encoder(f"hf://{name}"), SentenceTransformer(name)
    assert encoder.max_tokens == model.max_seq_length
    texts = [text[:3000] for text in TEXTS[:-1]] if encoder.max_tokens > 512 else TEXTS
    expected = model.encode(texts, batch_size=2)
    for vectors in together_and_alone(encoder.embed, texts):
        close(vectors, expected)


@pytest.mark.libraries
def test_an_onnx_export():
    """Its folder has no modules, so it is not normalized, and takes 512 tokens."""
    encoder, model = pw.Encoder("hf://Xenova/all-MiniLM-L6-v2"), SentenceTransformer(MINILM)
    model.max_seq_length = 512
    expected = SentenceTransformer(modules=list(model)[:2]).encode(TEXTS, batch_size=2)
    for vectors in together_and_alone(encoder.embed, TEXTS):
        close(vectors, expected)


@pytest.mark.libraries
def test_prompts_that_are_not_pooled(tmp_path):
    prompts = {"query": "Represent this question: ", "document": "passage: "}
    model = SentenceTransformer(MINILM, prompts=prompts, default_prompt_name="document")
    model[1].include_prompt, model.max_seq_length, model.truncate_dim = False, 32, 100
    model.save(str(tmp_path), create_model_card=False)
    encoder, model = pw.Encoder(tmp_path), SentenceTransformer(str(tmp_path))
    for name in (None, "query"):
        close(encoder.embed(TEXTS, prompt_name=name), model.encode(TEXTS, prompt_name=name))
    expected = model.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    close(encoder.embed(TEXTS, dimensions=10), expected)


@pytest.mark.libraries
def test_ranks(tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    encoder, model = pw.Encoder(f"hf://{name}"), CrossEncoder(name)
    expected = model.rank("Who met Babbage?", TEXTS, batch_size=2)
    ranking = encoder.rerank("Who met Babbage?", TEXTS, raw_scores=True)
    assert ranking[0].index == expected[0]["corpus_id"]
    scores = {rank.index: rank.score for rank in ranking}
    close([scores[rank["corpus_id"]] for rank in expected], [rank["score"] for rank in expected])
    expected = model.predict(PAIRS, activation_fn=torch.nn.Sigmoid(), batch_size=2)
    for results in together_and_alone(encoder.classify, PAIRS):
        close([result.probs[0] for result in results], expected)
    model.max_seq_length, model.prompts, model.default_prompt_name = 40, {"ask": "Q: "}, "ask"
    model.save(str(tmp_path), create_model_card=False)
    pairs = PAIRS[:5]  # The library takes seconds to cut two long texts so short.
    expected = CrossEncoder(str(tmp_path)).predict(pairs, activation_fn=torch.nn.Sigmoid())
    close([result.probs[0] for result in pw.Encoder(tmp_path).classify(pairs)], expected)


def check_labels(encoder, inputs, expected, tolerance):
    scores = [{each["label"]: each["score"] for each in row} for row in expected]
    for results in together_and_alone(encoder.classify, inputs):
        assert [result.label for result in results] == [row[0]["label"] for row in expected]
        # ImageNet has two labels twice, so the scores are compared in their order.
        ordered = [sorted(result.probs, reverse=True) for result in results]
        close(ordered, [[each["score"] for each in row] for row in expected], tolerance)
        assert set(results[0].labels) == scores[0].keys()


@pytest.mark.large
def test_sentiments():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = pipeline("text-classification", name)(TEXTS, top_k=None, truncation=True)
    check_labels(pw.Encoder(f"hf://{name}"), TEXTS, expected, 1e-4)


@pytest.mark.large
def test_entities():
    name = "dslim/bert-base-NER"
    tagger = pipeline("token-classification", name, aggregation_strategy="simple")
    expected = [entity for text in TEXTS for entity in tagger(text)]
    assert expected
    for results in together_and_alone(pw.Encoder(f"hf://{name}").classify, TEXTS):
        entities = [entity for result in results for entity in result.entities]
        spans = [(each["entity_group"], each["start"], each["end"]) for each in expected]
        assert [(each.label, each.start, each.end) for each in entities] == spans
        close([each.score for each in entities], [each["score"] for each in expected])


@pytest.mark.parametrize(
    "name", [large("microsoft/resnet-50"), large("google/vit-base-patch16-224")]
)
def test_the_labels_of_pictures(name):
    expected = pipeline("image-classification", name)(PHOTOS, top_k=1000)
    check_labels(pw.Encoder(f"hf://{name}"), list(map(encoded, PHOTOS)), expected, 5e-3)


@pytest.mark.libraries
def test_the_embeddings_of_pictures():
    name = "facebook/dinov2-small"
    expected = np.concatenate(pipeline("image-feature-extraction", name)(PHOTOS, pool=True))
    for vectors in together_and_alone(pw.Encoder(f"hf://{name}").embed, PHOTOS):
        close(vectors, expected)
