"""Times Hugging Face folders beside their ONNX exports in packwell, and counts shared entries."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.models.options import chosen_models
from benchmarks.timing import print_table, race, summary, threads_label
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.task import Task
from packwell.models.folders import folder_checkpoint
from tests.formats.huggingface.folders import text_inputs
from tests.support import published, zoo

_FOLDERS = {
    "minilm.dynamo.sdpa": "sentence-transformers/all-MiniLM-L12-v2",
    "reranker.dynamo.sdpa": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2.dynamo.sdpa": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dinov2.dynamo.sdpa": "facebook/dinov2-small",
}
_BATCHES = {
    "1 x 16": [16],
    "1 x 128": [128],
    "1 x 512": [512],
    "16 x 16 to 128": np.linspace(16, 128, 16).astype(int).tolist(),
}

Feeds = dict[str, np.ndarray]


def _folder(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(_FOLDERS[name], allow_patterns=["*.json", "model.safetensors"]))


def _cases(task: Task, export: pw.Model) -> Iterator[tuple[str, Feeds, Feeds]]:
    """Yield the same inputs as a folder's graph takes them, and as its export does."""
    if not task.text:
        pixels = {"pixel_values": zoo.noise((1, 3, 224, 224))}
        yield "1 x 3 x 224 x 224", pixels, pixels
        return
    for size, lengths in _BATCHES.items():
        mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
        ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
        padded = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        ragged = text_inputs(task, [row[:length] for row, length in zip(ids, lengths, strict=True)])
        yield size, ragged, {spec.name: padded[spec.name] for spec in export.inputs}


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios, pool = [], [], pw.ThreadPool(threads)
    for name in names:
        cache = pw.WeightsCache()
        export = pw.Model(published.exported(name), cache=cache, pool=pool)
        checkpoint, task = folder_checkpoint(LocalFolder(_folder(name)))
        model = pw.Model(checkpoint, cache=cache, pool=pool)
        entries = model.entries + model.tables
        shared = f"{sum(entry.hit for entry in entries)} of {len(entries)}"
        for size, ragged, padded in _cases(task, export):
            runs: dict[str, Callable[[], Feeds]] = {
                "folder": partial(model.run, ragged),
                "export": partial(export.run, padded),
            }
            ours, theirs = (next(iter(run().values())) for run in runs.values())
            # A picture's export returns every token, of which the folder's embedding is the first.
            assert np.abs(ours - (theirs[:, 0] if theirs.ndim == 3 else theirs)).max() < 1e-3
            times = race(runs, rounds, seconds=0.1)
            ratios.append(times["export"] / times["folder"])
            milliseconds = [f"{1000 * seconds:.2f}" for seconds in times.values()]
            rows.append([name.split(".")[0], size, shared, *milliseconds, f"{ratios[-1]:.2f}"])
    print(f"\nFolders beside their exports, {threads_label(threads)}: {summary(ratios)}\n")
    print_table(["Model", "Input", "Entries shared", "Folder ms", "Export ms", "Ratio"], rows)


def main(arguments: Sequence[str]) -> None:
    paths = {name: partial(published.exported, name) for name in _FOLDERS}
    options = chosen_models(__doc__, paths, arguments)
    for threads in options.threads:
        compare(options.models, threads, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
