"""Measures narrow weights beside f32 and the peers: python -m benchmarks precision [PART]..."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.merging import one_model
from benchmarks.precision import answers, runs


def served(options: argparse.Namespace) -> None:
    chosen = {"contenders": ["ctranslate2"], "texts": ["short"], "clients": [1, 32], "before": None}
    one_model.main(argparse.Namespace(**vars(options), **chosen, precision="int8", seconds=1.5))


PARTS = {
    "answers": answers.main,
    "peers": runs.beside_peers,
    "adapters": runs.under_adapters,
    "checkpoints": runs.of_checkpoints,
    "served": served,
}


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    add("--models", nargs="+", choices=answers.MODELS, default=[*answers.MODELS], help="in answers")
    add("--threads", type=int, nargs="+", default=[1, 2], help="served takes all that it may use")
    add("--rounds", type=int, default=5)
    add("--work", type=Path, metavar="DIR", help="keeps the models and the stores between runs")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"part {min(unknown)!r} is unknown: it must be one of {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as temporary:
        options.work = (options.work or Path(temporary)).resolve()
        options.work.mkdir(parents=True, exist_ok=True)
        for part in options.parts or PARTS:
            PARTS[part](options)


if __name__ == "__main__":
    main(sys.argv[1:])
