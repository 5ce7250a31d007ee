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
from packwell.models.folders import folder_checkpoint
from packwell.tasks.folder_model import FolderModel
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

    files = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download(_FOLDERS[name], allow_patterns=files))


def _cases(export: pw.Model) -> Iterator[tuple[str, Feeds]]:
    """Yield an export's inputs, which its folder takes too."""
    names = [spec.name for spec in export.inputs]
    if "pixel_values" in names:
        yield "1 x 3 x 224 x 224", {"pixel_values": zoo.noise((1, 3, 224, 224))}
        return
    for size, lengths in _BATCHES.items():
        mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
        ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
        padded = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        yield size, {name: padded[name] for name in names}


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios, pool = [], [], pw.ThreadPool(threads)
    for name in names:
        cache = pw.WeightsCache()
        export = pw.Model(published.exported(name), cache=cache, pool=pool)
        folder = LocalFolder(_folder(name))
        checkpoint, task = folder_checkpoint(folder, pool=pool)
        model = FolderModel(checkpoint, folder, task, cache=cache, pool=pool)
        entries = model.entries + model.tables
        shared = f"{sum(entry.hit for entry in entries)} of {len(entries)}"
        for size, feeds in _cases(export):
            runs: dict[str, Callable[[], Feeds]] = {
                "folder": partial(model.run, feeds),
                "export": partial(export.run, feeds),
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
