"""Times an encoder of MiniLM's size on 1, 2, 4 and more threads, beside ONNX Runtime."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers.runtimes import onnxruntime_run, packwell_run
from benchmarks.timing import print_table, race
from tests.graph.models import Net
from tests.support import published, zoo

_LAYERS, _HEADS, _WIDTH = 6, 12, 384
_SIZES = ((1, 16), (1, 128), (1, 512), (16, 128))


def _encoder() -> bytes:
    """Return an encoder with random weights, so that a machine with no network can run it."""
    net, random = Net(20), np.random.default_rng(0)

    def linear(x: str, inputs: int = _WIDTH, outputs: int = _WIDTH) -> str:
        weights = random.standard_normal((inputs + 1, outputs), np.float32) / inputs**0.5
        return net.Add(net.MatMul(x, weights[1:]), weights[0])

    def heads(x: str, order: list[int]) -> str:
        return net.Transpose(net.Reshape(linear(x), [0, 0, _HEADS, _WIDTH // _HEADS]), perm=order)

    def normalized_sum(x: str, y: str) -> str:
        scale, bias = np.ones(_WIDTH, np.float32), np.zeros(_WIDTH, np.float32)
        return net.LayerNormalization(net.Add(x, y), scale, bias)

    x = net.input(np.zeros((1, 1, _WIDTH), np.float32), "x", ["batch", "tokens", _WIDTH])
    for _ in range(_LAYERS):
        scores = net.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        weights = net.Softmax(net.Mul(scores, (_HEADS / _WIDTH) ** 0.5))
        mixed = net.Transpose(net.MatMul(weights, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = normalized_sum(x, linear(net.Reshape(mixed, [0, 0, _WIDTH])))
        hidden = net.Gelu(linear(x, outputs=4 * _WIDTH))
        x = normalized_sum(x, linear(hidden, inputs=4 * _WIDTH))
    return net.file(x)


def _cell(path: Path, size: tuple[int, int], threads: int) -> str:
    feeds = {"x": zoo.noise((*size, _WIDTH))}
    ours, theirs = packwell_run(path, feeds, threads), onnxruntime_run(path, feeds, threads)
    assert published.relative_error(ours()[0], theirs()[0]) < 1e-3
    seconds, peer = race({"packwell": ours, "ONNX Runtime": theirs}, 3, seconds=0.1).values()
    return f"{seconds * 1e3:.2f} ({peer / seconds:.2f})"


def main() -> None:
    counts = [2**power for power in range(len(os.sched_getaffinity(0)).bit_length())]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "encoder.onnx")
        path.write_bytes(_encoder())
        rows = [[str(count), *(_cell(path, size, count) for size in _SIZES)] for count in counts]
    print("An encoder's milliseconds, and the ratio to ONNX Runtime\n")
    print_table(["Threads", *(f"{batch} x {tokens}" for batch, tokens in _SIZES)], rows)


if __name__ == "__main__":
    main()
