"""Makes the texts and the models, which are the same in every run."""

import json
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from benchmarks.peers.ctranslate2_peer import converted
from tests.models.minilm_adapter import MINILM_L12, WIDTH, minilm_adapter

BASE = "minilm"
# Each of these words is one token.
_WORDS = """
    the my a our this was is not has been never still again today yesterday please why when how can
    you we order package payment account card charged twice late broken missing wrong delivery
    address change cancel return receipt password email phone screen battery price discount ticket
    flight hotel booking customer service help thanks great terrible slow arrived works need want
""".split()  # noqa: SIM905
# Each of these is several, which brings a short text to about 12 tokens.
_RARE_WORDS = ["refund", "invoice", "login", "checkout", "unsubscribe", "voucher", "overcharged"]


def short_texts(count: int) -> list[str]:
    """Return texts of 4 to 12 words."""
    rng, words = np.random.default_rng(0), _WORDS + 2 * _RARE_WORDS
    return [" ".join(rng.choice(words, length)) for length in rng.integers(4, 13, count)]


def long_texts(count: int, tokens: int) -> list[str]:
    """Return texts of exactly so many tokens, the two special ones included."""
    return [" ".join(row) for row in np.random.default_rng(0).choice(_WORDS, (count, tokens - 2))]


@cache
def _published() -> Path:
    files = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download(MINILM_L12, allow_patterns=files))


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """Return a folder, which is written unless an earlier run has finished it."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            write(Path(temporary, path.name))
            Path(temporary, path.name).rename(path)
    return path


def base_folder(work: Path) -> Path:
    """Return a copy of MiniLM's folder that takes 512 tokens, where the published one takes 128."""

    def write(folder: Path) -> None:
        shutil.copytree(_published(), folder)
        settings = folder / "sentence_bert_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"max_seq_length": 512}))

    return kept(work / BASE, write)


def ctranslate2_folder(work: Path) -> Path:
    return kept(work / "ctranslate2", partial(converted, base_folder(work)))


def adapter_folder(work: Path, name: str, seed: int, **options: object) -> Path:
    write = partial(minilm_adapter, seed=seed, base=MINILM_L12, **options)
    return kept(work / "adapters" / name, write)


def fine_tune_folder(work: Path, name: str, seed: int, labels: int) -> Path:
    """Return a whole classifier, whose two top layers, pooler and head are its own."""

    def write(folder: Path) -> None:
        base, rng = base_folder(work), np.random.default_rng(seed)
        folder.mkdir()
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(base / file, folder)
        config = json.loads((base / "config.json").read_text())
        config["architectures"] = ["BertForSequenceClassification"]
        config["id2label"] = {label: f"LABEL_{label}" for label in range(labels)}
        (folder / "config.json").write_text(json.dumps(config))
        weights = {
            "classifier.weight": 0.05 * rng.standard_normal((labels, WIDTH), np.float32),
            "classifier.bias": 0.05 * rng.standard_normal(labels, np.float32),
        }
        for key, array in sorted(load_file(base / "model.safetensors").items()):
            if key.startswith(("encoder.layer.10.", "encoder.layer.11.", "pooler.")):
                array = array + 0.005 * rng.standard_normal(array.shape, np.float32)
            weights[f"bert.{key}"] = array
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return kept(work / "fine-tunes" / name, write)
