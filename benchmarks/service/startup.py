"""Times a server on a warm store, from its start to its first answer."""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import packwell
import packwell_kernels
from benchmarks.service.load_generator import Connection, Request
from benchmarks.timing import print_table
from tests.support import zoo
from tests.support.server import Server

ROUNDS = 5


def imports() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import numba, fastapi"], check=True)
    return time.perf_counter() - started


def first_answer(server: Server, name: str, inputs: dict[str, np.ndarray]) -> float:
    started = time.perf_counter()
    server.start(ready=False)
    try:
        Connection(Request.of_tensors(server.port, name, inputs))()
        seconds = time.perf_counter() - started
        assert server.metric("packwell_pack_seconds_total") == 0
    finally:
        server.stop()
    return seconds


def main() -> None:
    for package in (packwell, packwell_kernels):  # An installed package has its bytecode.
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    random = np.random.default_rng(0)
    weights = random.standard_normal((128, 4, 4, 256), np.float32)
    image = {"input": random.standard_normal((1, 16, 16, 256), np.float32)}
    model = zoo.MODELS["resnet18"]
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        with Server(one) as with_operator, Server(other) as with_model:
            with_operator.client.create_operator("up", "deconvolution2d", weights, stride=2)
            with_operator.client.infer("up", image)
            with_model.client.push_model("resnet", model.path())
            with_model.client.infer("resnet", model.inputs())
        contenders: dict[str, Callable[[], float]] = {
            "import numba, fastapi": imports,
            "one deconvolution": lambda: first_answer(with_operator, "up", image),
            "ResNet-18": lambda: first_answer(with_model, "resnet", model.inputs()),
        }
        times = [[measure() for measure in contenders.values()] for _ in range(ROUNDS)]
    best = np.min(times, axis=0)
    print("A warm restart, until the first answer")
    rows = [
        [name, f"{s:.2f}", f"{s / best[0]:.2f}"] for name, s in zip(contenders, best, strict=True)
    ]
    print_table(["Store", "Seconds", "Ratio (goal: 2.5)"], rows)


if __name__ == "__main__":
    main()
