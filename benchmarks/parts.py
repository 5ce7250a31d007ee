"""The command line of a benchmark whose parts can be run one by one, in one working folder."""

import argparse
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


class PartsParser(argparse.ArgumentParser):
    """Takes the names of parts and `--work`, beside the arguments that a benchmark adds."""

    def __init__(
        self, description: str | None, parts: Mapping[str, Callable[[argparse.Namespace], Any]]
    ) -> None:
        super().__init__(description=description)
        self._parts, self._names = parts, ", ".join(parts)
        add = self.add_argument
        add("parts", nargs="*", metavar="PART", help=f"any of {self._names}; by default all")
        add("--work", type=Path, metavar="DIR", help="keeps the models and the stores between runs")

    def options(self, arguments: Sequence[str]) -> argparse.Namespace:
        options = self.parse_args(arguments)
        if unknown := set(options.parts) - self._parts.keys():
            self.error(f"part {min(unknown)!r} is unknown: it must be one of {self._names}")
        return options

    def run(self, options: argparse.Namespace) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            options.work = (options.work or Path(temporary)).resolve()
            options.work.mkdir(parents=True, exist_ok=True)
            for part in options.parts or self._parts:
                self._parts[part](options)
