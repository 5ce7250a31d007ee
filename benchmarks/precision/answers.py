"""Compares published models' answers in int8 with those in f32, on sentences of Python's manual."""

import re
from argparse import Namespace
from pydoc_data.topics import topics

import numpy as np

import packwell as pw
from benchmarks.timing import print_table
from packwell.tasks.comparison import Comparison, EmbeddingComparison, LabelComparison, compare

MODELS = {
    "minilm-l6": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm-l12": "sentence-transformers/all-MiniLM-L12-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "bert": "google-bert/bert-base-uncased",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "modernbert": "answerdotai/ModernBERT-base",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_QUERY_WORDS, _DOCUMENTS = 6, 5


def sentences() -> list[str]:
    """Return the manual's sentences that hold no code."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    found = (each for paragraph in paragraphs for each in re.split(r"(?<=\.) ", paragraph))
    return list(dict.fromkeys(s for s in found if re.fullmatch(r"[A-Z][A-Za-z ,'-]{30,200}\.", s)))


def searches(texts: list[str]) -> list[tuple[str, str]]:
    """Pair a few words of each sentence with that one and with those after it, which are alike."""
    rng, pairs = np.random.default_rng(0), []
    for number, text in enumerate(texts[:-_DOCUMENTS]):
        words = text.split()
        query = " ".join(words[rng.integers(max(1, len(words) - _QUERY_WORDS)) :][:_QUERY_WORDS])
        pairs += [(query, document) for document in texts[number : number + _DOCUMENTS]]
    return pairs


def weight_bytes(encoder: pw.Encoder) -> int:
    return sum(entry.nbytes for entry in (*encoder.model.entries, *encoder.model.tables))


def _described(found: Comparison) -> str:
    if isinstance(found, EmbeddingComparison):
        return f"cosine {found.mean_cosine:.5f}, worst {found.worst_cosine:.5f}"
    if isinstance(found, LabelComparison):
        return f"{found.top_labels_kept:.1%} of top labels"
    return f"{found.top_documents_kept:.1%} of {found.queries} top documents"


def main(options: Namespace) -> None:
    rows, texts, pool = [], sentences(), pw.ThreadPool(max(options.threads))
    for name in options.models:
        source = f"hf://{MODELS[name]}"
        wide, narrow = (pw.Encoder(source, precision=each, pool=pool) for each in (None, "int8"))
        found = compare(wide, narrow, searches(texts) if name == "reranker" else texts)
        share = weight_bytes(narrow) / weight_bytes(wide)
        rows.append([MODELS[name], _described(found), f"{share:.3f}"])
    print(f"\nint8 beside f32, on {len(texts)} sentences. Threads do not change an answer.\n")
    print_table(["Model", "Answers", "Memory over f32's"], rows)
