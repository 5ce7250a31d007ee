"""Finds the tensors' `data` in a long JSON request, so that it can be parsed a block at a time.

A parser holds the GIL, and makes an object for each element. So `documents` parses only the rest of
the request, and `elements` later reads each array's text straight into a tensor.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter

Text = bytes | bytearray

BLOCK_BYTES = 1 << 17  # A block stays in the L2 cache, and holds the GIL for under a millisecond.
_WINDOW_BYTES = 1 << 20  # what one search may read
_SHORTEST_BYTES = 256  # The general parser is quicker on a shorter array.
_SHORT_FOR_NUMPY = 1 << 14  # Its calls take longer than Python takes for fewer bytes.
_MOST_KEYS = 1 << 12
_DEEPEST = 32  # twice a tensor's greatest rank. Each depth copies the brackets and commas.

_KEY = b'"data"'
_START_OF_ARRAY = re.compile(rb"\s{0,256}:\s{0,256}\[")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[,]"))


class ArrayText:
    """An array in a request's text that has not been parsed yet. It may not be valid JSON."""

    def __init__(self, text: Text, start: int, end: int) -> None:
        self._text, self.start, self.end = text, start, end
        self._is_flat = text.find(b"[", start + 1, end) < 0
        self.is_one_flat_block = self._is_flat and end - start <= 2 * BLOCK_BYTES
        # It stands for the array in the rest of the text, where no client can guess it.
        self.placeholder = f"{random.getrandbits(128):x}"

    def whole(self) -> bytes:
        return bytes(memoryview(self._text)[self.start : self.end])

    def survey(self, reserve: Callable[[int], None]) -> tuple[list[int] | None, Iterator[bytes]]:
        """Return the length of the lists at each depth, or None if they are ragged, and the blocks.

        Only brackets and commas are read, so an empty list counts as one element. A block is a
        piece between two commas, with the brackets that make it an array again.
        """
        cuts = list(self._cuts())
        if self._is_flat:
            length = count(self._text, b",", self.start, self.end) + 1
            return [length], self._blocks(cuts, [1] * (len(cuts) - 2))
        punctuation, depths, depth = bytearray(), [], 0
        for before, end in pairwise(cuts):
            marks = _punctuation_in(self._text, max(before, self.start), end)
            reserve(3 * len(marks))  # with the pattern that they are compared with
            punctuation += marks
            depth += count(marks, b"[", 0, len(marks)) - count(marks, b"]", 0, len(marks))
            depths.append(depth)
        return _nesting_of(punctuation), self._blocks(cuts, depths[:-1])

    def _cuts(self) -> Iterator[int]:
        """Yield the position before the array, those of the commas between blocks, and its end."""
        yield (cut := self.start - 1)
        while self.end - cut > 2 * BLOCK_BYTES:
            cut = self._text.find(b",", cut + BLOCK_BYTES, cut + 2 * BLOCK_BYTES)
            if cut < 0:
                raise InvalidParameter(f"a tensor's data has {BLOCK_BYTES} bytes without a comma")
            yield cut
        yield self.end

    def _blocks(self, cuts: Sequence[int], inner_depths: Sequence[int]) -> Iterator[bytes]:
        view, depths = memoryview(self._text), pairwise([0, *inner_depths, 0])
        for (before, end), (opened, unclosed) in zip(pairwise(cuts), depths, strict=True):
            yield b"".join((b"[" * opened, view[before + 1 : end], b"]" * unclosed))


def find(text: Text) -> list[ArrayText]:
    """Return the long arrays that have the key "data", wherever they are in the document."""
    found, position = [], 0
    for _ in range(_MOST_KEYS):
        if (position := search(text, _KEY, position)) < 0:
            break
        position += len(_KEY)
        if opening := _START_OF_ARRAY.match(text, position):
            start = opening.end() - 1
            position = _end_of_array(text, start)
            if position - start >= _SHORTEST_BYTES:
                found.append(ArrayText(text, start, position))
    return found


def without(text: Text, arrays: Sequence[ArrayText], reserve: Callable[[int], None]) -> Text:
    """Return the text with each of these arrays replaced by its placeholder."""
    if not arrays:
        return text
    reserve(len(text) - sum(array.end - array.start for array in arrays))
    view, position = memoryview(text), 0
    pieces: list[bytes | memoryview] = []
    for array in arrays:
        pieces += view[position : array.start], f'"{array.placeholder}"'.encode()
        position = array.end
    return b"".join([*pieces, view[position:]])


def put_back(document: Any, arrays: Sequence[ArrayText]) -> list[ArrayText]:
    """Replace the placeholders that are an input's `data`, and return those arrays in order."""
    inputs = document.get("inputs") if isinstance(document, dict) else None
    by_placeholder = {array.placeholder: array for array in arrays}
    placed = []
    for tensor in inputs if isinstance(inputs, list) else ():
        data = tensor.get("data") if isinstance(tensor, dict) else None
        if isinstance(data, str) and data in by_placeholder:
            tensor["data"] = by_placeholder[data]
            placed.append(by_placeholder[data])
    return placed


def count(text: Text, mark: bytes, start: int, end: int) -> int:
    """Count one byte. NumPy does it ten times as fast as `bytes.count`, and without the GIL."""
    if end - start < _SHORT_FOR_NUMPY:
        return text.count(mark, start, end)
    total = 0
    for first in range(start, end, _WINDOW_BYTES):
        codes = np.frombuffer(text, np.uint8, min(_WINDOW_BYTES, end - first), first)
        total += int(np.count_nonzero(codes == mark[0]))
    return total


def search(text: Text, wanted: bytes, start: int = 0) -> int:
    """Do as `text.find`, but let other threads have the GIL in between."""
    for first in range(start, len(text), _WINDOW_BYTES):
        if (found := text.find(wanted, first, first + _WINDOW_BYTES + len(wanted))) >= 0:
            return found
    return -1


def _punctuation_in(text: Text, start: int, end: int) -> Text:
    """Return the brackets and the commas."""
    if end - start < _SHORT_FOR_NUMPY:
        return text[start:end].translate(None, _NOT_PUNCTUATION)
    codes = np.frombuffer(text, np.uint8, end - start, start)
    is_mark = (codes == ord(",")) | (codes == ord("[")) | (codes == ord("]"))
    return bytes(codes[is_mark.nonzero()[0]].data)


def _end_of_array(text: Text, start: int) -> int:
    """Guess the end, which is the last bracket before the next key or the end of the object.

    A wrong guess leaves the rest or the array invalid, so it cannot change what a text means.
    """
    stop = len(text)
    for mark in (b":", b"}"):
        if (found := text.find(mark, start, stop)) >= 0:
            stop = found
    if text.find(b"[", start + 1, stop) < 0:
        return max(start, text.find(b"]", start, stop) + 1)
    return max(start, text.rfind(b"]", start, stop) + 1)


def _nesting_of(punctuation: bytearray) -> list[int] | None:
    """Take each depth's length from its first list, and compare the whole with that pattern."""
    head = punctuation[: _DEEPEST + 1]
    depth = len(head) - len(head.lstrip(b"["))
    if depth > _DEEPEST:
        return None
    nesting, pattern = list[int](), b""
    for start in reversed(range(depth)):
        # The first list at this depth ends where those within it end too.
        closing = b"]" * (depth - start)
        end = search(punctuation, closing, start + len(pattern) + 2 - len(closing)) + len(closing)
        length, remainder = divmod(end - start - 1, len(pattern) + 1)
        if remainder or length < 1:
            return None
        pattern = b"".join((b"[", (pattern + b",") * (length - 1), pattern, b"]"))
        nesting.insert(0, length)
    return nesting if pattern == punctuation else None
