"""Reads a user's file of sample inputs, which has one on each line."""

import os
import re
from pathlib import Path

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.task import Task
from packwell.tasks.inputs import Input
from packwell.wire.documents import brief


class InputFile:
    """The lines of a file in UTF-8 that are not blank, stripped, by their numbers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            text = path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = len(_split(error.object[: error.start].decode()))
            raise InvalidParameter(f"{path}: line {line} is not UTF-8: save it as that") from None
        if "\0" in text:
            raise InvalidParameter(f"{path} holds NUL bytes, as UTF-16 does: save it as UTF-8")
        stripped = enumerate(map(str.strip, _split(text)), 1)
        self.lines = {number: line for number, line in stripped if line}
        if not self.lines:
            raise InvalidParameter(f"{path} is empty: write one input on each line")

    def inputs(self, task: Task) -> list[Input]:
        """Return the lines as a task takes them: as texts, pairs of texts, or pictures' paths."""
        if not task.text:
            return [self._picture(number, line) for number, line in self.lines.items()]
        first_pair = next((number for number, line in self.lines.items() if "\t" in line), None)
        if task.kind != "sequence_classification" or first_pair is None:
            return list(self.lines.values())
        return [_pair(number, line, first_pair) for number, line in self.lines.items()]

    def _picture(self, number: int, line: str) -> Path:
        path = self.path.parent / line
        if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises for a name that is too long.
            raise InvalidParameter(
                f"line {number}: there is no file {brief(line)}. This model takes pictures, so "
                "each line must be a picture's path, absolute or from the folder of this list"
            )
        return path


def _split(text: str) -> list[str]:
    """Split where an editor does. `str.splitlines` also splits at separators within a text."""
    return re.split(r"\r\n?|\n", text)


def _pair(number: int, line: str, first_pair: int) -> tuple[str, str]:
    texts = list(filter(None, map(str.strip, line.split("\t"))))
    if len(texts) != 2:
        fault = f"{len(texts)} texts" if texts[1:] else f"one text, and line {first_pair} a tab"
        raise InvalidParameter(
            f"line {number} has {fault}. A tab parts a pair, such as a query and a document: "
            "give two texts on every line, or one"
        )
    return texts[0], texts[1]
