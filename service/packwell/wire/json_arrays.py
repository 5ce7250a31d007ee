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
_WINDOW_BYTES = 1 << 20  # One search reads this much, while it holds the GIL.
_SHORTEST_BYTES = 256  # The general parser is quicker on a shorter array.
_SHORT_FOR_NUMPY = 1 << 14  # On fewer bytes, the methods of `bytes` are quicker than NumPy.
_MAX_KEYS = 1 << 12
_MAX_DEPTH = 32  # Twice a tensor's greatest rank. Each depth copies the brackets and commas.

_KEY = b'"data"'
_START_OF_ARRAY = re.compile(rb"\s{0,256}:\s{0,256}\[")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"[,]"))


class ArrayText:
    """An array in a request's text that has not been parsed yet. It may not be valid JSON."""

    def __init__(self, text: Text, start: int, end: int) -> None:
        self._text = text
        self.start, self.end = start, end
        self._is_flat = text.find(b"[", start + 1, end) < 0
        self.is_one_flat_block = self._is_flat and end - start <= 2 * BLOCK_BYTES
        # This stands for the array in the rest of the text. It is random, so no client can send it.
        self.placeholder = f"{random.getrandbits(128):x}"

    def whole(self) -> bytes:
        return bytes(memoryview(self._text)[self.start : self.end])

    def split(self, reserve: Callable[[int], None]) -> tuple[list[int] | None, Iterator[bytes]]:
        """Return the array's nesting, and its text in blocks that can each be parsed alone.

        The nesting is the length of the lists at each depth, or None if they are ragged. Only
        brackets and commas are read, so an empty list counts as one element. A block is a piece
        between two commas, with the brackets that make it an array again.
        """
        cuts = list(self._cuts())
        if self._is_flat:
            length = count(self._text, b",", self.start, self.end) + 1
            return [length], self._blocks(cuts, [1] * (len(cuts) - 2))
        punctuation = bytearray()
        depths = []
        depth = 0
        for before, end in pairwise(cuts):
            marks = _punctuation_in(self._text, max(before, self.start), end)
            reserve(3 * len(marks))  # This covers the pattern that they are compared with too.
            punctuation += marks
            depth += count(marks, b"[", 0, len(marks)) - count(marks, b"]", 0, len(marks))
            depths.append(depth)
        return _nesting_of(punctuation), self._blocks(cuts, depths[:-1])

    def _cuts(self) -> Iterator[int]:
        """Yield the position before the array, those of the commas between blocks, and its end."""
        cut = self.start - 1
        yield cut
        while self.end - cut > 2 * BLOCK_BYTES:
            cut = self._text.find(b",", cut + BLOCK_BYTES, cut + 2 * BLOCK_BYTES)
            if cut < 0:
                raise InvalidParameter(f"a tensor's data has {BLOCK_BYTES} bytes without a comma")
            yield cut
        yield self.end

    def _blocks(self, cuts: Sequence[int], inner_depths: Sequence[int]) -> Iterator[bytes]:
        """Yield the text between the cuts. `inner_depths` counts the open lists at each comma."""
        view = memoryview(self._text)
        depths = pairwise([0, *inner_depths, 0])
        for (before, end), (opened, unclosed) in zip(pairwise(cuts), depths, strict=True):
            yield b"".join((b"[" * opened, view[before + 1 : end], b"]" * unclosed))


def find(text: Text) -> list[ArrayText]:
    """Return the long arrays that have the key "data", wherever they are in the document."""
    arrays = []
    position = 0
    for _ in range(_MAX_KEYS):
        if (position := search(text, _KEY, position)) < 0:
            break
        position += len(_KEY)
        if opening := _START_OF_ARRAY.match(text, position):
            start = opening.end() - 1
            position = _end_of_array(text, start)
            if position - start >= _SHORTEST_BYTES:
                arrays.append(ArrayText(text, start, position))
    return arrays


def with_placeholders(
    text: Text, arrays: Sequence[ArrayText], reserve: Callable[[int], None]
) -> Text:
    """Return the text with each of these arrays replaced by its placeholder."""
    if not arrays:
        return text
    reserve(len(text) - sum(array.end - array.start for array in arrays))
    view = memoryview(text)
    position = 0
    pieces: list[bytes | memoryview] = []
    for array in arrays:
        pieces += view[position : array.start], f'"{array.placeholder}"'.encode()
        position = array.end
    return b"".join([*pieces, view[position:]])


def replace_placeholders(document: Any, arrays: Sequence[ArrayText]) -> list[ArrayText]:
    """Put back each array whose placeholder is an input's `data`, and return those in order."""
    inputs = document.get("inputs") if isinstance(document, dict) else None
    if not isinstance(inputs, list):
        return []
    by_placeholder = {array.placeholder: array for array in arrays}
    input_arrays = []
    for tensor in inputs:
        data = tensor.get("data") if isinstance(tensor, dict) else None
        if isinstance(data, str) and data in by_placeholder:
            tensor["data"] = by_placeholder[data]
            input_arrays.append(by_placeholder[data])
    return input_arrays


def count(text: Text, mark: bytes, start: int, end: int) -> int:
    """Count the occurrences of one byte. NumPy is ten times as fast, and releases the GIL."""
    if end - start < _SHORT_FOR_NUMPY:
        return text.count(mark, start, end)
    total = 0
    for first in range(start, end, _WINDOW_BYTES):
        codes = np.frombuffer(text, np.uint8, min(_WINDOW_BYTES, end - first), first)
        total += int(np.count_nonzero(codes == mark[0]))
    return total


def search(text: Text, wanted: bytes, start: int = 0) -> int:
    """Return what `text.find` does, but search in windows, between which other threads may run."""
    for first in range(start, len(text), _WINDOW_BYTES):
        if (position := text.find(wanted, first, first + _WINDOW_BYTES + len(wanted))) >= 0:
            return position
    return -1


def _punctuation_in(text: Text, start: int, end: int) -> Text:
    """Return only the brackets and the commas of this range of the text."""
    if end - start < _SHORT_FOR_NUMPY:
        return text[start:end].translate(None, _NOT_PUNCTUATION)
    codes = np.frombuffer(text, np.uint8, end - start, start)
    is_mark = (codes == ord(",")) | (codes == ord("[")) | (codes == ord("]"))
    return bytes(codes[is_mark.nonzero()[0]].data)


def _end_of_array(text: Text, start: int) -> int:
    """Guess where an array ends: at the last bracket before the next key or the object's end.

    A wrong guess leaves the rest or the array invalid, so it cannot change what a text means.
    """
    stop = len(text)
    for mark in (b":", b"}"):
        if (position := text.find(mark, start, stop)) >= 0:
            stop = position
    if text.find(b"[", start + 1, stop) < 0:
        return max(start, text.find(b"]", start, stop) + 1)
    return max(start, text.rfind(b"]", start, stop) + 1)


def _nesting_of(punctuation: bytearray) -> list[int] | None:
    """Return the length of the lists at each depth, or None if they are ragged or too deep.

    Each depth's length is taken from its first list, and the whole must then match that pattern.
    """
    head = punctuation[: _MAX_DEPTH + 1]
    depth = len(head) - len(head.lstrip(b"["))
    if depth > _MAX_DEPTH:
        return None
    nesting: list[int] = []
    pattern = b""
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
