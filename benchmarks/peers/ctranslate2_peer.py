"""Runs a BERT that embeds by its tokens' mean on CTranslate2, in int8."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np


def converted(folder: Path, path: Path) -> Path:
    """Write a Hugging Face folder in CTranslate2's format. That loads PyTorch, so it runs apart."""
    converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
    options = ["--model", folder, "--output_dir", path, "--quantization", "int8"]
    subprocess.run([*converter, *options], check=True, capture_output=True)
    return path


def ctranslate2_runs(
    path: str, runs: int, threads: int
) -> list[Callable[[dict[str, np.ndarray]], np.ndarray]]:
    """Return `runs` functions that may be called at once, and divide the threads among them."""
    import ctranslate2

    encoder = ctranslate2.Encoder(
        path, compute_type="int8", inter_threads=runs, intra_threads=threads // runs
    )

    def run(feeds: dict[str, np.ndarray]) -> np.ndarray:
        mask = feeds["attention_mask"]
        ids, lengths = (np.int32(x) for x in (feeds["input_ids"], mask.sum(1)))
        output = encoder.forward_batch(*map(ctranslate2.StorageView.from_array, (ids, lengths)))
        sums = np.einsum("btw,bt->bw", output.last_hidden_state, np.float32(mask))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return [run] * runs
