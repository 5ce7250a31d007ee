"""Measures the memory and the load time of ResNet-50 variants that share a backbone.

Each set-up runs in a new process, which loads every variant and runs it once. The figure is the
growth of its proportional set size (PSS) from just after it imported its runtime.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table

Run = Callable[[dict[str, np.ndarray]], object]
Loader = Callable[[Path], Run]

_HEAD = ("fc.weight", "fc.bias")


def _packwell(folder: Path) -> Loader:
    from packwell import Model, ThreadPool, WeightsCache

    cache, pool = WeightsCache(folder / "cache"), ThreadPool(1)
    return lambda path: Model(path, cache=cache, pool=pool).run


def _onnxruntime(folder: Path, optimize: bool = True) -> Loader:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def load(path: Path) -> Run:
        session = onnxruntime.InferenceSession(path, options)
        return lambda feeds: session.run(None, feeds)

    return load


# Each set-up's runtime, and the files that it loads.
SETUPS = {
    "packwell": (_packwell, "plain"),
    "ONNX Runtime": (_onnxruntime, "plain"),
    "ONNX Runtime, optimised offline, one shared data file": (
        partial(_onnxruntime, optimize=False),
        "linked",
    ),
}


def write_variants(folder: Path, count: int) -> None:
    """Write each variant twice: as one file, and optimised with the backbone in a shared file."""
    import onnx
    import onnxruntime

    from tests.support import zoo

    plain = zoo.resnet_variant(50, seed=0)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "base.onnx"), 3
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "backbone.bin")
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    linked = onnx.load(folder / "base.onnx", load_external_data=False)

    for number in range(count):
        for name, model in (("plain", plain), ("linked", linked)):
            for tensor in model.graph.initializer:
                if tensor.name in _HEAD:
                    head = np.random.default_rng(number).normal(0, 0.05, tuple(tensor.dims))
                    tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(head), tensor.name))
            (folder / f"{name}-{number}.onnx").write_bytes(model.SerializeToString())


def measure(setup: str, folder: Path, count: int) -> tuple[float, list[float]]:
    """Return the MiB added, and the seconds that each variant took to load."""
    runtime, files = SETUPS[setup]
    load, feeds = runtime(folder), {"input": np.ones((1, 3, 224, 224), np.float32)}
    before = pss() / 2**20
    models, seconds = [], []
    for number in range(count):
        started = time.perf_counter()
        models.append(load(folder / f"{files}-{number}.onnx"))
        seconds.append(time.perf_counter() - started)
        models[-1](feeds)
    return pss() / 2**20 - before, seconds


def pss(process: int | str = "self") -> int:
    """Return a process's proportional set size in bytes."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--variants", type=int, default=20, help="2 or more; each takes 90 MiB of disk"
    )
    count = parser.parse_args(arguments).variants
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # This process loads no runtime, so that the others share no pages with it.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
            processes.apply(write_variants, (folder, count))
            for setup in SETUPS:
                added, (first, *later) = processes.apply(measure, (setup, folder, count))
                times = (f"{seconds * 1e3:.0f}" for seconds in (first, statistics.median(later)))
                rows.append([setup, f"{added:.0f}", *times])
        stored = sum(
            path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file()
        )
    print(f"\n{count} ResNet-50 variants; packwell's cache holds {stored / 2**20:.0f} MiB\n")
    print_table(["Set-up", "PSS added, MiB", "First load, ms", "Later loads, ms"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
