"""Times a tagger, which returns every token, on a padded batch and on one that needs no padding."""

import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.models.options import chosen_models
from benchmarks.timing import print_table, race, threads_label
from tests.support import zoo

_TAGGERS = {"ner": "dslim/bert-base-NER"}
_LENGTHS = np.linspace(16, 128, 16).round().astype(int)

Feeds = dict[str, np.ndarray]


def _write_export(repository: str, path: Path) -> None:
    from tests.support import export

    loader = "AutoModelForTokenClassification"
    source = export.text_source(repository, loader, export.field("logits"), "logits")
    export.export(export.load(source, "sdpa"), source, "dynamo", path)


def _exported(name: str) -> Path:
    def make(path: Path) -> None:
        if not find_spec("transformers"):
            raise zoo.Unavailable(f"making {name} needs the extra 'export'")
        # PyTorch's threads stay out of the process that is timed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_write_export, _TAGGERS[name], path).result()

    return zoo.cached(f"{name}.dynamo.sdpa.onnx", make)


def _batch(tokens: np.ndarray, lengths: np.ndarray) -> Feeds:
    """Cut the tokens into rows of these lengths, and pad each to the longest."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = tokens
    return {"input_ids": ids, "attention_mask": np.int64(mask), "token_type_ids": 0 * ids}


def compare(name: str, threads: int, rounds: int) -> None:
    cache, pool = pw.WeightsCache(), pw.ThreadPool(threads)
    models = {
        "Folder": pw.Encoder(f"hf://{_TAGGERS[name]}", cache=cache, pool=pool).model,
        "Export": pw.Model(_exported(name), cache=cache, pool=pool),
    }
    tokens = np.random.default_rng(0).integers(1000, 20000, _LENGTHS.sum())
    even = np.full_like(_LENGTHS, len(tokens) // len(_LENGTHS))
    batches = {"padded": _batch(tokens, _LENGTHS), "unpadded": _batch(tokens, even)}
    error = 0.0
    for feeds in batches.values():
        kept = feeds["attention_mask"] == 1
        ours, theirs = (model.run(feeds)["logits"][kept] for model in models.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3, equal_nan=False)
        error = max(error, np.abs(ours - theirs).max())
    runs = {
        f"{form} {batch}": partial(model.run, feeds)
        for form, model in models.items()
        for batch, feeds in batches.items()
    }
    times, rows = race(runs, rounds), []
    for form in models:
        padded, unpadded = times[f"{form} padded"], times[f"{form} unpadded"]
        rows.append(
            [form, f"{1000 * padded:.0f}", f"{1000 * unpadded:.0f}", f"{padded / unpadded:.2f}"]
        )
    print(
        f"\n{_TAGGERS[name]} on {len(tokens)} tokens, {threads_label(threads)}: the folder's "
        f"logits are within {error:.1e} of the export's\n"
    )
    mixed = f"{len(even)} x {_LENGTHS.min()} to {_LENGTHS.max()}, padded, ms"
    print_table(["Form", mixed, f"{len(even)} x {even[0]}, ms", "Padded over unpadded"], rows)


def main(arguments: Sequence[str]) -> None:
    paths = {name: partial(_exported, name) for name in _TAGGERS}
    options = chosen_models(__doc__, paths, arguments)
    for name in options.models:
        for threads in options.threads:
            compare(name, threads, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
