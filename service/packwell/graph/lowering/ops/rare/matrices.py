"""Lowers determinants, and the sum of overlapping columns into an image."""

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
    """Lower Det, over the last two axes."""
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidParameter(f"shape {list(x.shape)} must hold square matrices")
    work = x.size * x.shape[-1] // 8
    return b.compute_in_numpy(
        lambda m: np.linalg.det(m.astype(np.float64)), [x], x.shape[:-2], x.dtype, work
    )


def columns_to_image(
    b: Builder, x: View, image_shape: View, block_shape: View, **attributes: Sequence[int]
) -> View:
    """Lower Col2Im. Unfolding an image of pixel numbers tells where each element belongs."""
    plane = image_shape.values()
    block = [int(size) for size in block_shape.values()]
    windows = Windows(block, **attributes)  # type: ignore[arg-type]
    outputs = windows.output_axes((1, 1, *plane))
    if x.rank != 3 or x.shape[1] % prod(block) or x.shape[2] != prod(out.size for out in outputs):
        raise InvalidParameter(f"shape {list(x.shape)} holds no blocks {block} of an image {plane}")
    numbered = b.reshaped(float_indices(b, prod(plane)), (1, 1, *plane))
    pixel_numbers = unfolded(b, numbered, windows.axes, outputs, -1)
    pixel_numbers = pixel_numbers.transposed(
        [*range(3, pixel_numbers.rank, 2), *range(2, pixel_numbers.rank, 2)]
    )
    shape = (x.shape[0], x.shape[1] // prod(block), *plane)
    return b.compute_in_numpy(
        _summed_by_pixel, [x, pixel_numbers, numbered], shape, x.dtype, 8 * x.size
    )


def _summed_by_pixel(x: np.ndarray, pixel_numbers: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Add each element of `x` to the pixel of that number. `image` only gives the shape."""
    columns = x.reshape(-1, pixel_numbers.size)
    wide = np.float32 if x.dtype == np.float16 else x.dtype
    sums = np.zeros((len(columns), image.size + 1), wide)  # The last takes the padding.
    np.add.at(sums.T, pixel_numbers.astype(np.int64).ravel(), columns.T)
    return sums[:, :-1].reshape(len(x), -1, *image.shape[2:])
