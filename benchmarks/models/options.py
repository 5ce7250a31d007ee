"""Parses the command line that the benchmarks of whole models share."""

import argparse
from collections.abc import Callable, Mapping, Sequence

from tests.support import zoo


def chosen_models(
    description: str, paths: Mapping[str, Callable[[], object]], arguments: Sequence[str]
) -> argparse.Namespace:
    """Parse the options. A model whose file cannot be had is reported, and left out of `models`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(paths))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="time each of packwell's nodes")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(paths):
        parser.error(f"the model {min(unknown)!r} is unknown")
    options.models = [name for name in options.models or paths if _available(name, paths[name])]
    return options


def _available(name: str, path: Callable[[], object]) -> bool:
    try:
        path()
    except zoo.Unavailable as reason:
        print(f"{name} is left out: {reason}")
        return False
    return True
