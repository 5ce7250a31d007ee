"""Writes a base of four layers, and a tenant of each kind that may share its runs."""

import packwell as pw
from tests.formats.huggingface.small_bert import bert_folder, linears, lora_folder

LAYERS = 4
EVERY = [name for layer in range(LAYERS) for name in linears(layer)]
QUERIES = EVERY[::6]
NORMS = ["embeddings.LayerNorm", *(f"encoder.layer.{n}.output.LayerNorm" for n in range(LAYERS))]
ADAPTERS = {
    "queries": {"modules": QUERIES, "rank": 8, "labels": 2},
    "alike": {"modules": QUERIES, "rank": 1, "labels": 2},
    "everywhere": {"modules": EVERY, "rank": 17, "labels": 5},
    "wide": {"modules": QUERIES, "rank": 70, "labels": 1},
    "dora": {"modules": EVERY[1::2], "use_dora": True},
    "biases": {"modules": QUERIES, "saved": [f"{n}.bias" for n in EVERY[:9]], "bias": "lora_only"},
    "norms": {"modules": QUERIES, "saved": [f"{name}.bias" for name in NORMS], "bias": "all"},
    "own_norm": {"modules": QUERIES, "saved": [f"{NORMS[3]}.{n}" for n in ("weight", "bias")]},
    "top": {"modules": EVERY[-12:]},
    "head": {"modules": []},
    "words": {"modules": ["embeddings.word_embeddings", *QUERIES], "use_dora": True},
    "tagger": {"modules": QUERIES, "task_type": "TOKEN_CLS"},
    "embedder": {"modules": QUERIES, "labels": 0},
}
FINE_TUNES = {
    "pooler": ("pooler", "classifier"),
    "two_layers": ("encoder.layer.2", "encoder.layer.3", "pooler", "classifier"),
    "stranger": ("embeddings", "encoder", "pooler", "classifier"),
}
EMBEDDERS = ["encoder", "embedder"]
CLASSIFIERS = [name for name in (*ADAPTERS, *FINE_TUNES) if name not in EMBEDDERS]


def write_tenants(root):
    """Fills a model folder."""
    bert_folder(root / "encoder", layers=LAYERS)
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        lora_folder(root / name, seed=seed, **options)
    for name, own in FINE_TUNES.items():
        bert_folder(root / name, "SequenceClassification", ["a", "b"], layers=LAYERS, own=own)
    return root


def encoder_of(root, name, **options):
    if (root / name / "adapter_config.json").exists():
        return pw.Encoder(root / "encoder", adapter=root / name, **options)
    return pw.Encoder(root / name, **options)


def random_text(rng):
    return " ".join(rng.choice(list("abc"), rng.choice([0, 1, 4, 9, 17, 50])))
