"""Determinants, and the sum of overlapping columns into an image."""

from collections.abc import Sequence
from math import prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.ops.arithmetic import float_indices
from packwell.graph.lowering.ops.images.unfolding import unfolded
from packwell.graph.lowering.views import View
from packwell.graph.operations.windows import Windows


def determinant(b: Builder, x: View) -> View:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidParameter(f"shape {list(x.shape)} must hold square matrices")
    work = x.size * x.shape[-1] // 8
    return b.numpy(lambda m: np.linalg.det(m.astype(np.float64)), [x], x.shape[:-2], x.dtype, work)


def columns_to_image(
    b: Builder, x: View, image_shape: View, block_shape: View, **attributes: Sequence[int]
) -> View:
    """Lower Col2Im. Unfolding the pixels' own numbers tells where each element belongs."""
    plane, block = image_shape.values(), [int(size) for size in block_shape.values()]
    windows = Windows(block, **attributes)  # type: ignore[arg-type]
    outputs = windows.output_axes((1, 1, *plane))
    if x.rank != 3 or x.shape[1] % prod(block) or x.shape[2] != prod(out.size for out in outputs):
        raise InvalidParameter(f"shape {list(x.shape)} holds no blocks {block} of an image {plane}")
    numbered = b.reshaped(float_indices(b, prod(plane)), (1, 1, *plane))
    places = unfolded(b, numbered, windows.axes, outputs, -1)
    places = places.transposed([*range(3, places.rank, 2), *range(2, places.rank, 2)])
    shape = (x.shape[0], x.shape[1] // prod(block), *plane)
    return b.numpy(_summed_by_pixel, [x, places, numbered], shape, x.dtype, 8 * x.size)


def _summed_by_pixel(x: np.ndarray, places: np.ndarray, image: np.ndarray) -> np.ndarray:
    columns = x.reshape(-1, places.size)
    wide = np.float32 if x.dtype == np.float16 else x.dtype
    sums = np.zeros((len(columns), image.size + 1), wide)  # The last takes the padding.
    np.add.at(sums.T, places.astype(np.int64).ravel(), columns.T)
    return sums[:, :-1].reshape(len(x), -1, *image.shape[2:])
