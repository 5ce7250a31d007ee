"""Measures narrow weights beside f32 and the peers: python -m benchmarks precision [PART]..."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.merging import one_model
from benchmarks.parts import PartsParser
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
    parser = PartsParser(__doc__, PARTS)
    add = parser.add_argument
    add("--models", nargs="+", choices=answers.MODELS, default=[*answers.MODELS], help="in answers")
    add("--threads", type=int, nargs="+", default=[1, 2], help="served takes all that it may use")
    add("--rounds", type=int, default=5)
    parser.run(parser.options(arguments))


if __name__ == "__main__":
    main(sys.argv[1:])
