"""Times shapes that were never seen before, beside peers that are given dynamic shapes too."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino

import packwell as pw
from benchmarks.timing import print_table, summary, threads_label, wait_until_idle
from packwell.operators.process import planned_runs
from tests.support import zoo

Run = Callable[[Any], np.ndarray]

_WARM_UP, _TURN = 5, 10  # requests


def packwell_run(path: Path, threads: int) -> Run:
    model = pw.Model(path, pool=pw.ThreadPool(threads))
    return lambda feeds: model.run(feeds)[model.outputs[0].name]


def onnxruntime_run(path: Path, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)[0]


def openvino_run(path: Path, threads: int) -> Run:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(path, "CPU", settings | {"NUM_STREAMS": 1})
    request = compiled.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


CONTENDERS = {"packwell": packwell_run, "ONNX Runtime": onnxruntime_run, "OpenVINO": openvino_run}


def _seconds(run: Run, feeds: Any) -> float:
    for array in feeds.values() if isinstance(feeds, dict) else [feeds]:
        array.max()  # A real request has just been written, and so is in the CPU's cache.
    started = time.perf_counter()
    run(feeds)
    return time.perf_counter() - started


def streams(names: Sequence[str], threads: int, count: int) -> None:
    """Time packwell and its peers on requests whose shapes never repeat."""
    rows, ratios = [], []
    for name in names:
        stream = zoo.STREAMS[name]
        requests = [stream.inputs(shape) for shape in stream.shapes(_WARM_UP + count)]
        runs = [create(stream.path(), threads) for create in CONTENDERS.values()]
        for feeds in requests[:_WARM_UP]:
            ours, expected, _ = (run(feeds) for run in runs)
            np.testing.assert_allclose(ours, expected, 0, 2e-3 * max(np.ptp(expected), 0.1))
        totals = [0.0] * len(runs)
        for start in range(_WARM_UP, len(requests), _TURN):
            for position, run in enumerate(runs):
                wait_until_idle()
                totals[position] += sum(_seconds(run, f) for f in requests[start : start + _TURN])
        ratios.append(min(totals[1:]) / totals[0])
        rows.append(
            [name, *(f"{total / count * 1e3:.2f}" for total in totals), f"{ratios[-1]:.2f}"]
        )
    print(f"\nNo shape repeats, {threads_label(threads)}: {summary(ratios)}\n")
    print_table(["Model", *(f"{label} ms" for label in CONTENDERS), "Ratio"], rows)


def first_runs(names: Sequence[str], threads: int, count: int) -> None:
    """Time packwell's first run of each shape beside its second."""
    cases: dict[str, tuple[Run, list[Any]]] = {}
    for name in names:
        stream = zoo.STREAMS[name]
        requests = [stream.inputs(shape) for shape in stream.shapes(_WARM_UP + count)]
        cases[name] = packwell_run(stream.path(), threads), requests
    layer = pw.Deconvolution2D(np.ones((32, 4, 4, 32), np.float32), stride=2, padding=1)
    sizes = np.random.default_rng(0).permutation(list(np.ndindex(57, 57)))[: _WARM_UP + count] + 8
    images = [np.ones((1, *size, 32), np.float32) for size in sizes]
    cases["one deconvolution"] = partial(layer, pool=pw.ThreadPool(threads)), images
    rows = []
    for name, (run, requests) in cases.items():
        planned = planned_runs["planned"]
        times = np.array([[_seconds(run, feeds) for _ in range(2)] for feeds in requests])
        (first, again), plans = times[_WARM_UP:].T, planned_runs["planned"] - planned
        medians = first * 1e3, again * 1e3, first / again, first / (1.1 * again + 2e-4)
        figures = (f"{statistics.median(column):.2f}" for column in medians)
        rows.append([name, *figures, str(plans), f"{(times[0, 0] - times[0, 1]) * 1e3:.0f}"])
    print(f"\nA new shape and the same again, {threads_label(threads)}: medians\n")
    goal = "Over 1.1 x + 0.2 ms"
    print_table(["Model", "New ms", "Again ms", "Ratio", goal, "Plans", "First plan ms"], rows)


def memory(count: int = 10_000) -> None:
    """Print how the process's memory grows with the number of shapes that it has run."""

    def resident_mib() -> float:
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    run = packwell_run(zoo.text_direction(), 1)
    shapes = np.random.default_rng(0).permutation(list(np.ndindex(50, count // 50))) + 33
    page, marks = np.ones(3 * 100 * (count // 50 + 33), np.float32), []
    for number, (height, width) in enumerate(shapes, 1):
        run({"x": page[: 3 * height * width].reshape(1, 3, height, width)})
        if number in (100, count // 10, count):
            marks.append([f"{number:,}", f"{resident_mib():.1f}"])
    print("\nThe text direction classifier, on shapes that never repeat\n")
    print_table(["Shapes", "Anonymous memory, MiB"], marks)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(zoo.STREAMS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--shapes", type=int, default=100)
    options = parser.parse_args(arguments)
    if not options.models:
        memory()
    for part in (first_runs, streams):  # In this order, so that no peer's threads linger.
        for threads in options.threads:
            part(options.models or list(zoo.STREAMS), threads, options.shapes)


if __name__ == "__main__":
    main(sys.argv[1:])
