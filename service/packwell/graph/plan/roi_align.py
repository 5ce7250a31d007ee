"""Computes RoiAlign in NumPy. Its work depends on its boxes, so it runs between regions."""

import math

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import IndexCheck
from packwell.graph.plan.run_state import Arrays
from packwell.operators.budget import Meter

_PYTHON_STEP = 30_000  # the elements that NumPy handles while Python works on one box


def roi_align(
    meter: Meter,
    x: np.ndarray,
    boxes: np.ndarray,
    images: np.ndarray,
    *,
    coordinate_transformation_mode: str,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Arrays:
    """Pool a grid of bilinear samples from each box of the image that `images` names for it."""
    bins = output_height, output_width
    shapes_agree = x.ndim == 4 and images.ndim == 1 and boxes.shape == (len(images), 4)
    if not shapes_agree or min(*bins, *x.shape[1:]) < 1:
        shapes = ", ".join(str(list(array.shape)) for array in (x, boxes, images))
        raise InvalidParameter(f"shapes {shapes} must be NCHW, [box, 4] and [box], for {bins} bins")
    IndexCheck(0, from_end=False).verify(images, len(x))
    centred = coordinate_transformation_mode == "half_pixel"
    corners = boxes[:, [1, 0, 3, 2]].astype(np.float64) * spatial_scale
    if centred:
        corners -= 0.5
    if not np.isfinite(corners).all():
        raise InvalidParameter("a box is not finite")
    meter.charge_numpy(x.size + _PYTHON_STEP * len(boxes))
    meter.charge(x.nbytes + len(boxes) * x.shape[1] * math.prod(bins) * x.itemsize)
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    held = meter.bytes
    result = np.zeros((len(boxes), *bins, x.shape[1]), x.dtype)
    for pooled, image, box in zip(result, images, corners, strict=True):
        meter.budget.check_cancelled()
        sides = box[2:] - box[:2] if centred else np.maximum(box[2:] - box[:2], 1)
        counts = [max(sampling_ratio, 0) or math.ceil(bin_side) for bin_side in sides / bins]
        if min(counts) < 1:
            continue
        elements = 4 * pooled.size * math.prod(counts)
        meter.bytes = held  # The last box's temporaries are free again.
        meter.charge(2 * x.itemsize * elements)
        meter.charge_numpy(elements)
        (rows, down), (columns, across) = map(_taps, box[:2], sides, bins, counts, x.shape[2:])
        weights = (down[..., None, None] * across)[..., None].astype(x.dtype)
        parts = pixels[image, rows[..., None, None], columns] * weights
        pooled[...] = parts.max((1, 3)) if mode == "max" else parts.sum((1, 3)) / math.prod(counts)
    return [result.transpose(0, 3, 1, 2)]


def _taps(
    start: float, side: float, bins: int, count: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels that each bin reads along one axis, and their weights: two per sample."""
    positions = start + (np.arange(bins * count).reshape(bins, count) + 0.5) * side / (bins * count)
    inside = (positions >= -1) & (positions <= length)
    positions = positions.clip(0, length - 1)
    low = positions.astype(np.int64)
    weights = np.hstack([(1 - (positions - low)) * inside, (positions - low) * inside])
    return np.hstack([low, np.minimum(low + 1, length - 1)]), weights
