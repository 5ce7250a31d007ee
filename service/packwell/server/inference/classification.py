"""Implements Triton's classification extension: each row's top scores, as "value:index:label"."""

import math
from collections.abc import Sequence

import numpy as np

from packwell.operators.budget import Meter
from packwell.wire.datatypes import holds_floats

CLASS_BYTES = 256
"""The memory that one class may take: as a Python string, and again while it is encoded."""

_SORT_BYTES = 16  # for each score, besides its negation: its index, and the sort's own buffer
_BLOCK = 1 << 16  # scores or classes. A cancelled request ends between two blocks.


def top_classes(scores: np.ndarray, count: int, labels: Sequence[str], meter: Meter) -> np.ndarray:
    """Return up to `count` classes along the last axis, after charging `meter` for them."""
    *outer, width = scores.shape
    rows = scores.reshape(math.prod(outer), width)
    count = min(count, width)
    meter.charge(len(rows) * count * CLASS_BYTES)
    block_rows = max(1, _BLOCK // max(1, width))
    meter.budget.check(
        meter.bytes + min(block_rows, len(rows)) * width * (scores.itemsize + _SORT_BYTES)
    )
    texts = np.empty(len(rows) * count, object)
    if not count:
        return texts.reshape(*outer, count)
    for first in range(0, len(rows), block_rows):
        block = rows[first : first + block_rows]
        order = _ranked(block, count)
        meter.charge(_label_bytes(order, labels))
        best, indices = np.take_along_axis(block, order, -1).ravel(), order.ravel()
        block_texts = texts[first * count :][: len(best)]
        for start in range(0, len(best), _BLOCK):
            part = slice(start, start + _BLOCK)
            meter.budget.check_cancelled()
            block_texts[part] = _as_text(best[part], indices[part], labels)
    return texts.reshape(*outer, count)


def _ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each row's highest scores, the lowest index first among equals."""
    return np.argsort(-scores if holds_floats(scores.dtype) else ~scores, kind="stable")[
        ..., :count
    ]


def _label_bytes(order: np.ndarray, labels: Sequence[str]) -> int:
    """Return the size of the labels of these classes. One label may be megabytes long."""
    if not labels:
        return 0
    indices, counts = np.unique(order[order < len(labels)], return_counts=True)
    pairs = zip(indices.tolist(), counts.tolist(), strict=True)
    return sum(len(labels[index].encode()) * int(count) for index, count in pairs)


def _as_text(scores: np.ndarray, indices: np.ndarray, labels: Sequence[str]) -> list[str]:
    """Format each class as "value:index", with ":label" after it if the class has one."""
    number_format = "f" if holds_floats(scores.dtype) else "d"
    texts = []
    for score, index in zip(scores.tolist(), indices.tolist(), strict=True):
        text = f"{score:{number_format}}:{index}"
        label = labels[index] if index < len(labels) else ""
        texts.append(f"{text}:{label}" if label else text)
    return texts
