"""Times the six pretrained models beside ONNX Runtime and OpenVINO.

Each takes the model's own NCHW tensors, and OpenVINO runs with NHWC ones too. The peers write into
outputs that they already hold, while packwell allocates its outputs, as `Model.run` always does.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import packwell as pw
from benchmarks.timing import print_table, race, summary
from packwell_kernels.runtime.program import Program
from tests.support import zoo

Feeds = dict[str, np.ndarray]
Run = Callable[[], np.ndarray]

_LAYOUTS = {3: ("NCW", "NWC"), 4: ("NCHW", "NHWC")}


def packwell_run(path: Path, feeds: Feeds, threads: int) -> Run:
    model = pw.Model(path, pool=pw.ThreadPool(threads))
    return lambda: model.run(feeds)[model.outputs[0].name]


def onnxruntime_run(path: Path, feeds: Feeds, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    (output,) = session.run(None, feeds)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    bound = onnxruntime.OrtValue.ortvalue_from_numpy(output)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, bound)
    return lambda: session.run_with_iobinding(binding) or output


def openvino_run(path: Path, feeds: Feeds, threads: int, channels_last: bool = False) -> Run:
    """Compiled for the one shape that it is timed on, which is its fastest set-up."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feeds.items()})
    if channels_last:
        processor = openvino.preprocess.PrePostProcessor(model)
        for port, side in (
            (model.input(), processor.input()),
            (model.output(), processor.output()),
        ):
            if layouts := _LAYOUTS.get(len(port.shape)):
                side.model().set_layout(openvino.Layout(layouts[0]))
                side.tensor().set_layout(openvino.Layout(layouts[1]))
        model = processor.build()
        feeds = {name: np.moveaxis(array, 1, -1).copy() for name, array in feeds.items()}
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings | {"NUM_STREAMS": 1}).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


CONTENDERS = {
    "packwell": packwell_run,
    "ONNX Runtime": onnxruntime_run,
    "OpenVINO": openvino_run,
    "OpenVINO NHWC": partial(openvino_run, channels_last=True),
}


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios = [], []
    for name in names:
        specimen = zoo.MODELS[name]
        path, feeds = specimen.path(), specimen.inputs()
        runs = {label: create(path, feeds, threads) for label, create in CONTENDERS.items()}
        expected = runs["ONNX Runtime"]()
        np.testing.assert_allclose(runs["packwell"](), expected, 0, 2e-3 * np.ptp(expected))
        ours, *peers = race(runs, rounds, seconds=0.1).values()
        ratios.append(min(peers) / ours)
        size = " x ".join(map(str, specimen.shapes[0]))
        rows.append(
            [f"{name}, {size}", *(f"{t * 1e3:.2f}" for t in (ours, *peers)), f"{ratios[-1]:.2f}"]
        )
    print(f"\nModels, f32, {threads} thread{'s' * (threads > 1)}: {summary(ratios)}\n")
    print_table(["Model, input", *(f"{label} ms" for label in CONTENDERS), "Ratio"], rows)


def profile(name: str, threads: int, rounds: int) -> None:
    """The time of each node within whole runs, so that caches are as warm as they really are."""
    specimen = zoo.MODELS[name]
    pool, feeds = _StepTimer(threads), specimen.inputs()
    model = pw.Model(specimen.path(), pool=pool)
    for _ in range(rounds):
        model.run(feeds)
    labels = model.plan(feeds).labels
    best = np.reshape(pool.seconds, (rounds, len(labels))).min(0)
    print(f"\n{name}: {best.sum() * 1e3:.2f} ms\n")
    rows = ([label, f"{t * 1e6:.0f}"] for label, t in zip(labels, best, strict=True))
    print_table(["Step", "Microseconds"], rows)


class _StepTimer(pw.ThreadPool):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seconds: list[float] = []

    def run(self, program: Program, bases: Sequence[int]) -> None:
        for row in range(len(program.table)):
            single = program._replace(table=program.table[row : row + 1])
            started = time.perf_counter()
            super().run(single, bases)
            self.seconds.append(time.perf_counter() - started)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(zoo.MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="time each of packwell's steps")
    options = parser.parse_args(arguments)
    names = [name for name in options.models or zoo.MODELS if _available(name)]
    for threads in options.threads:
        if options.profile:
            for name in names:
                profile(name, threads, options.rounds)
        elif names:
            compare(names, threads, options.rounds)


def _available(name: str) -> bool:
    try:
        zoo.MODELS[name].path()
    except zoo.Unavailable as reason:
        print(f"{name} is left out: {reason}")
        return False
    return True


if __name__ == "__main__":
    main(sys.argv[1:])
