"""Times whole published files beside ONNX Runtime and OpenVINO, and the share of the rare path."""

import sys
from collections.abc import Sequence

from benchmarks.models.options import chosen_models
from benchmarks.models.profile import node_seconds, print_profile
from benchmarks.peers.runtimes import CONTENDERS, prepare_contenders
from benchmarks.timing import print_table, race, summary, threads_label
from tests.support.published import FILES, disagreement

_TUNED_ELSEWHERE = "minilm-int8"  # It is among the transformers' benchmarks, and in no mean here.


def compare(names: Sequence[str], threads: int, rounds: int) -> None:
    rows, ratios = [], []
    for name in names:
        path, feeds = FILES[name].path(), FILES[name].feeds()
        runs = prepare_contenders(path, feeds, threads)
        assert disagreement(name, runs["packwell"](), runs["ONNX Runtime"]()) < 1
        times = race(runs, rounds, seconds=0.1)
        ours, *peers = times.values()
        if name != _TUNED_ELSEWHERE:
            ratios.append(min(peers) / ours)
        seconds, model = node_seconds(path, feeds, threads, 2)
        rarest = max((seconds.get(label, 0) for label in model.rare_path), default=0)
        cells = (f"{times[label] * 1e3:.3f}" if label in times else "-" for label in CONTENDERS)
        rows.append([name, *cells, f"{min(peers) / ours:.2f}", f"{rarest / ours:.2%}"])
    print(f"\nPublished files, {threads_label(threads)}: {summary(ratios or [1])}\n")
    header = ["File", *(f"{label} ms" for label in CONTENDERS), "Ratio", "Slowest rare node"]
    print_table(header, rows)


def main(arguments: Sequence[str] = ()) -> None:
    options = chosen_models(__doc__, {name: file.path for name, file in FILES.items()}, arguments)
    for threads in options.threads:
        for name in options.models if options.profile else ():
            path, feeds = FILES[name].path(), FILES[name].feeds()
            print_profile(name, node_seconds(path, feeds, threads, options.rounds)[0])
        if options.models and not options.profile:
            compare(options.models, threads, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
