"""The clients of OpenAI, Cohere, LangChain, Hugging Face and LlamaIndex get the right answers."""

import json
import subprocess

import numpy as np
import pytest

import packwell as pw
from tests.formats.huggingface.small_bert import bert_folder
from tests.support.environments import python_with
from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment

pytestmark = pytest.mark.soak

CLIENTS = ["openai", "cohere", "langchain-openai", "huggingface_hub"]
CLIENTS += [
    "llama-index-embeddings-text-embeddings-inference",
    "llama-index-postprocessor-tei-rerank",
]
QUERY, TEXTS = "Which city governs France?", ["Bananas are yellow.", "Paris is its capital. 🙂"]


def test_real_clients(tmp_path):
    sources = {
        "classifier": bert_folder(tmp_path / "net", "SequenceClassification", ["ham", "spam"]),
        "encoder": "hf://sentence-transformers/all-MiniLM-L6-v2",
        "reranker": "hf://cross-encoder/ms-marco-MiniLM-L6-v2",
    }
    flags = [f"--model={name}={source}" for name, source in sources.items()]
    with Server(tmp_path / "store", *flags, env={"PACKWELL_TOKEN": "secret"}) as server:
        script = [python_with(*CLIENTS), "-I", ROOT / "tests/server/use_text_clients.py"]
        environment = clean_environment(no_proxy="*", HF_HUB_DISABLE_TELEMETRY="1")
        command = [*script, server.url, "secret", QUERY, *TEXTS]
        answers = json.loads(subprocess.check_output(command, env=environment))
    classifier, encoder, reranker = map(pw.Encoder, sources.values())
    assert answers["models"] == list(sources)
    for vectors in answers["vectors"]:
        np.testing.assert_allclose(vectors, encoder.embed(TEXTS), rtol=0, atol=1e-6)
    ranks = [[TEXTS[rank.index], rank.score] for rank in reranker.rerank(QUERY, TEXTS)]
    assert answers["ranks"] == [ranks] * 3
    labelled = classifier.classify(QUERY)
    assert answers["labels"] == dict(zip(labelled.labels, labelled.probs, strict=True))
    assert all("absent" in message for message in answers["refusals"])
