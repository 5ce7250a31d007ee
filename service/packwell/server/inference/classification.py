"""Triton's classification extension: each row's highest scores, as "value:index:label"."""

import math
from collections.abc import Sequence

import numpy as np

from packwell.operators.budget import Meter

CLASS_BYTES = 256
"""What one class may take: as a Python string, and again while it is encoded."""

_SORT_BYTES = 16  # for each score, besides its negation: its index, and the sort's own buffer
_BLOCK = 1 << 16  # scores or classes. A cancelled request ends between two blocks.


def top_classes(scores: np.ndarray, count: int, labels: Sequence[str], meter: Meter) -> np.ndarray:
    """Return up to `count` classes along the last axis, after charging `meter` for them."""
    *outer, width = scores.shape
    rows, count = scores.reshape(math.prod(outer), width), min(count, width)
    meter.charge(len(rows) * count * CLASS_BYTES)
    step = max(1, _BLOCK // max(1, width))
    meter.budget.check(meter.bytes + min(step, len(rows)) * width * (scores.itemsize + _SORT_BYTES))
    texts = np.empty(len(rows) * count, object)
    for first in range(0, len(rows) if count else 0, step):
        block = rows[first : first + step]
        order = _ranked(block, count)
        meter.charge(_label_bytes(order, labels))
        best, indices = np.take_along_axis(block, order, -1).ravel(), order.ravel()
        own = texts[first * count :][: len(best)]
        for part in (slice(start, start + _BLOCK) for start in range(0, len(best), _BLOCK)):
            meter.budget.check_cancelled()
            own[part] = _as_text(best[part], indices[part], labels)
    return texts.reshape(*outer, count)


def _ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each row's highest scores, the lowest index first among equals."""
    return np.argsort(-scores if scores.dtype.kind == "f" else ~scores, kind="stable")[..., :count]


def _label_bytes(order: np.ndarray, labels: Sequence[str]) -> int:
    """Return the size of the labels of these classes. One label may be megabytes long."""
    if not labels:
        return 0
    indices, counts = np.unique(order[order < len(labels)], return_counts=True)
    pairs = zip(indices.tolist(), counts.tolist(), strict=True)
    return sum(len(labels[index].encode()) * int(count) for index, count in pairs)


def _as_text(scores: np.ndarray, indices: np.ndarray, labels: Sequence[str]) -> list[str]:
    form = "f" if scores.dtype.kind == "f" else "d"
    return [
        ":".join([format(score, form), str(index), *filter(None, labels[index : index + 1])])
        for score, index in zip(scores.tolist(), indices.tolist(), strict=True)
    ]
