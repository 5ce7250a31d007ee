"""Times the six convolutional models beside ONNX Runtime and OpenVINO.

Each takes the model's own NCHW tensors, and OpenVINO runs with NHWC ones too.
"""

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.models.options import chosen_models
from benchmarks.models.profile import node_seconds, print_profile
from benchmarks.peers.runtimes import WITH_NHWC
from benchmarks.timing import print_table, race, summary, threads_label
from tests.support import zoo


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios = [], []
    for name in names:
        specimen = zoo.MODELS[name]
        path, feeds = specimen.path(), specimen.inputs()
        runs = {label: create(path, feeds, threads) for label, create in WITH_NHWC.items()}
        (expected,) = runs["ONNX Runtime"]()
        np.testing.assert_allclose(runs["packwell"]()[0], expected, 0, 2e-3 * np.ptp(expected))
        ours, *peers = race(runs, rounds, seconds=0.1).values()
        ratios.append(min(peers) / ours)
        size = " x ".join(map(str, specimen.shapes[0]))
        rows.append(
            [f"{name}, {size}", *(f"{t * 1e3:.2f}" for t in (ours, *peers)), f"{ratios[-1]:.2f}"]
        )
    print(f"\nModels, f32, {threads_label(threads)}: {summary(ratios)}\n")
    print_table(["Model, input", *(f"{label} ms" for label in WITH_NHWC), "Ratio"], rows)


def main(arguments: Sequence[str] = ()) -> None:
    options = chosen_models(
        __doc__, {name: model.path for name, model in zoo.MODELS.items()}, arguments
    )
    for threads in options.threads:
        for name in options.models if options.profile else ():
            path, feeds = zoo.MODELS[name].path(), zoo.MODELS[name].inputs()
            print_profile(name, node_seconds(path, feeds, threads, options.rounds)[0])
        if options.models and not options.profile:
            compare(options.models, threads, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
