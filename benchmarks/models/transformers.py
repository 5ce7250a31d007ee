"""Times transformer encoders beside ONNX Runtime and OpenVINO, and measures attention's memory."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import packwell as pw
from benchmarks.models.options import chosen_models
from benchmarks.models.profile import node_seconds, print_profile
from benchmarks.peers.runtimes import CONTENDERS, Feeds, prepare_contenders
from benchmarks.timing import print_table, race, spread, summary, threads_label
from tests.graph.models import Net
from tests.support import published, zoo

_LENGTHS = (16, 128, 512)
_PICTURES = {
    "dinov2": ("pixel_values", (1, 3, 224, 224)),
    "whisper": ("input_features", (1, 80, 3000)),
}
_UNPADDED, _PADDED, _INT8 = "Unpadded, f32", "Padded batches, f32", "Dynamic int8"
_EMBEDDING = "minilm."  # These exports pool their output, and are in no unpadded mean.

PATHS = {name: published.FILES[name].path for name in ("minilm", "minilm-int8")}
PATHS |= {
    name: partial(published.exported, name)
    for name in published.EXPORTS
    if not name.startswith(("detr", "distilgpt2"))
}


class Case(NamedTuple):
    group: str
    size: str
    feeds: Feeds


def _text(name: str, lengths: Sequence[int]) -> Feeds:
    """Return a batch of random texts of these lengths, padded to the longest."""
    mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
    feeds = {"input_ids": np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask}
    types = {} if name.startswith("sst2") else {"token_type_ids": np.zeros_like(mask)}
    return feeds | {"attention_mask": mask} | types


def _cases(name: str) -> Iterator[Case]:
    """Yield the inputs on which a file is timed."""
    if picture := _PICTURES.get(name.replace("-", ".").split(".")[0]):
        yield Case(_UNPADDED, " x ".join(map(str, picture[1])), {picture[0]: zoo.noise(picture[1])})
        return
    is_int8 = name.endswith(("int8", "quantized"))
    for length in () if name.startswith(_EMBEDDING) else _LENGTHS:
        yield Case(_INT8 if is_int8 else _UNPADDED, f"1 x {length}", _text(name, [length]))
    if "." in name and not is_int8:
        yield Case(_PADDED, "16 x 16 to 128", _text(name, np.linspace(16, 128, 16).astype(int)))


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios, styles = defaultdict(list), defaultdict(list), defaultdict(list)
    for name in names:
        for group, size, feeds in _cases(name):
            runs = prepare_contenders(PATHS[name](), feeds, threads)
            error = published.relative_error(runs["packwell"]()[0], runs["ONNX Runtime"]()[0])
            assert error < (0.2 if group == _INT8 else 1e-3), (name, size, error)
            times = race(runs, rounds, seconds=0.1)
            ours, *peers = times.values()
            ratios[group].append(min(peers) / ours)
            cells = (f"{times[label] * 1e3:.2f}" if label in times else "-" for label in CONTENDERS)
            rows[group].append([f"{name}, {size}", *cells, f"{min(peers) / ours:.2f}"])
            if group != _INT8:
                styles[name.partition(".")[:2], size].append(runs["packwell"])
    for group, group_rows in rows.items():
        print(f"\n{group}, {threads_label(threads)}: {summary(ratios[group])}\n")
        print_table(["File, input", *(f"{label} ms" for label in CONTENDERS), "Ratio"], group_rows)
    spreads = [
        [f"{model}, {size}", str(len(files)), f"{spread(files):.2f}"]
        for ((model, _), size), files in styles.items()
        if len(files) > 1
    ]
    print()
    print_table(["Export styles of", "Files", "Slowest over fastest"], spreads)


def attention_memory() -> None:
    """Print all the memory that attention takes: its output, arena, tables and scratch."""
    rows = []
    for length in (512, 5120):
        net, shape = Net(23), (1, 12, length, 64)
        q, k, v = (net.input(np.zeros(shape, np.float32)) for _ in range(3))
        mask = net.input(np.zeros((1, 1, 1, length), np.float32))
        scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), 0.125)
        spelt = net.MatMul(net.Softmax(net.Add(scores, mask)), v)
        graphs = spelt, net.Attention(q, k, v, is_causal=1)
        sizes = (pw.Model(net.file(y)).plan(net.feeds).nbytes for y in graphs)
        rows.append([str(length), *(f"{n / 2**20:.2f}" for n in (*sizes, 48 * length**2))])
    print("\nAttention alone, 12 heads of 64, MiB\n")
    print_table(
        ["Tokens", "Spelt out, with a key mask", "The operator, causal", "The scores"], rows
    )


def main(arguments: Sequence[str] = ()) -> None:
    options = chosen_models(__doc__, PATHS, arguments)
    for threads in options.threads:
        for name in options.models if options.profile else ():
            for _, size, feeds in _cases(name):
                seconds, _ = node_seconds(PATHS[name](), feeds, threads, options.rounds)
                print_profile(f"{name}, {size}", seconds)
        if not options.profile:
            compare(options.models, threads, options.rounds)
    if not options.profile:
        attention_memory()


if __name__ == "__main__":
    main(sys.argv[1:])
