"""Computes in NumPy the operations whose output sizes depend on their data.

Each function charges the run before it does its work. Its keyword arguments are the node's
attributes.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.views import checked_axis, one_value
from packwell.graph.plan.run_state import Arrays
from packwell.operators.budget import Meter

_INDEX_BYTES = 8
_KEPT_BOX_BYTES = 256  # as Python's objects, and then in the output
_PYTHON_STEP = 10_000  # the elements that NumPy handles while Python makes a few calls


def _extent(x: np.ndarray) -> int:
    """Count a tensor's elements as if no axis were empty, since NumPy still walks the others."""
    return prod(size or 1 for size in x.shape)


def _non_zero(meter: Meter, x: np.ndarray) -> Arrays:
    meter.charge_numpy(x.size)
    meter.charge(2 * _INDEX_BYTES * max(x.ndim, 1) * int(np.count_nonzero(x)))
    return [np.array(np.nonzero(np.atleast_1d(x)), np.int64)]


def _compress(
    meter: Meter, x: np.ndarray, condition: np.ndarray, axis: int | None = None
) -> Arrays:
    """Keep the slices along an axis, or of the flattened tensor, whose condition is true."""
    if condition.ndim != 1:
        raise InvalidParameter(f"the condition has shape {list(condition.shape)}, and must be 1-D")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    condition = condition[: x.shape[axis]]
    kept = int(np.count_nonzero(condition))
    meter.charge_numpy(_extent(x) + condition.size)
    meter.charge(kept * (_INDEX_BYTES + x.nbytes // max(x.shape[axis], 1)))
    return [x.compress(condition, axis)]


def _top_k(
    meter: Meter, x: np.ndarray, k: np.ndarray, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Arrays:
    """Return the K largest or smallest values along an axis, and their indices.

    They are sorted whether or not that is asked for, and among equals the lowest index comes first.
    """
    axis, count = checked_axis(axis, x.ndim), one_value(k, "K")
    if not 0 <= count <= x.shape[axis]:
        raise InvalidParameter(f"K is {count}, and axis {axis} has {x.shape[axis]} elements")
    meter.charge_numpy(_extent(x) * max(x.shape[axis].bit_length(), 1))
    meter.charge(2 * (x.nbytes + _INDEX_BYTES * _extent(x)))
    rows = np.moveaxis(x, axis, -1)
    if largest:  # Sorting the reversed rows keeps NaN the largest, and needs no negation.
        descending = np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
        order = (rows.shape[-1] - 1) - descending[..., :count]
    else:
        order = np.argsort(rows, kind="stable")[..., :count]
    return [np.moveaxis(array, -1, axis) for array in (np.take_along_axis(rows, order, -1), order)]


def _unique(meter: Meter, x: np.ndarray, axis: int | None = None, sorted: int = 1) -> Arrays:
    """Return the distinct values, their first indices, the inverse indices and the counts."""
    meter.charge_numpy(8 * _extent(x) * _extent(x).bit_length())
    meter.charge(4 * x.nbytes + 6 * _INDEX_BYTES * max(x.size, *x.shape, 1))
    x, axis = (x.reshape(-1), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else firsts.argsort()
    return [values.take(order, axis), firsts[order], order.argsort()[inverse], counts[order]]


def _non_max_suppression(
    meter: Meter,
    boxes: np.ndarray,
    scores: np.ndarray,
    max_boxes: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    center_point_box: int = 0,
) -> Arrays:
    """Return [image, class, box] for the best boxes that do not overlap a better one too much."""
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise InvalidParameter(
            f"boxes {list(boxes.shape)} and scores {list(scores.shape)} must be "
            "[batch, box, 4] and [batch, class, box]"
        )
    count = 0 if max_boxes is None else one_value(max_boxes, "max_output_boxes_per_class")
    limit = 0.0 if iou_threshold is None else one_value(iou_threshold, "iou_threshold")
    if not 0 <= limit <= 1:
        raise InvalidParameter(f"iou_threshold is {limit}, and must be from 0 to 1")
    min_score = None if score_threshold is None else one_value(score_threshold, "score_threshold")
    meter.charge(4 * boxes.nbytes + 2 * _extent(scores))
    meter.charge_numpy(_extent(scores))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    passes = np.ones(scores.shape, bool) if min_score is None else scores > min_score
    selected: list[tuple[int, int, int]] = []
    for image, class_ in zip(*np.nonzero(passes.any(2) & (count > 0)), strict=True):
        candidates = np.flatnonzero(passes[image, class_])
        order = candidates[np.argsort(-scores[image, class_, candidates], kind="stable")]
        kept = _suppress(meter, low[image, order], high[image, order], count, limit)
        selected += [(image, class_, order[position]) for position in kept]
    return [np.array(selected, np.int64).reshape(-1, 3)]


def _suppress(
    meter: Meter, low: np.ndarray, high: np.ndarray, max_boxes: int, limit: float
) -> list[int]:
    """Take each box in turn, unless it overlaps one that was taken by more than `limit`."""
    (top, left), (bottom, right) = low.T.copy(), high.T.copy()
    areas = (bottom - top) * (right - left)
    remaining = np.arange(len(low))
    kept: list[int] = []
    while remaining.size and len(kept) < max_boxes:
        meter.charge(_KEPT_BOX_BYTES)
        meter.charge_numpy(_PYTHON_STEP + 8 * remaining.size)
        box, rest = remaining[0], remaining[1:]
        kept.append(box)
        height = np.minimum(bottom[rest], bottom[box]) - np.maximum(top[rest], top[box])
        width = np.minimum(right[rest], right[box]) - np.maximum(left[rest], left[box])
        shared = np.maximum(height, 0) * np.maximum(width, 0)
        with np.errstate(all="ignore"):
            remaining = rest[~(shared / (areas[rest] + areas[box] - shared) > limit)]
    return kept


DATA_DEPENDENT: dict[str, Callable[..., Arrays]] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "TopK": _top_k,
    "Unique": _unique,
}
