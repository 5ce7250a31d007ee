"""The numbers of int8 products, which are the same on every CPU.

Weights have a scale for each column, and inputs one for each block of 32 in each row. So a row's
result never depends on another row. Encoders have a few inputs that are far larger than the rest,
and would coarsen their blocks. So one outlier of each row is left out, and multiplied in f32.

Without VNNI, x86 is fastest when it adds products up in 16 bits. Both scales are therefore chosen
such that half a block's products sum to less than 2^15. By the Cauchy-Schwarz inequality, they do
if the Euclidean norms of the two halves multiply to less than that. Rounding adds at most 2 to
each norm. Such sums may wrap on their way, and are still exact.
"""

import numpy as np

from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.formats.input_blocks import BLOCK, in_blocks

LARGEST = 127
WEIGHTS_NORM, INPUTS_NORM = 220, 145
SMALLEST_SCALE = 2.0**-60  # Its inverse is finite, and a square that underflows rounds to 0 anyway.

STEPS = BLOCK // 4
"""A block's words. Word k has the bytes of inputs k, k + 8, k + 16 and k + 24."""


def quantized_weights(weights: Array) -> tuple[Array, Array]:
    """Return the integers [column, block, input] and each column's scale, in f32."""
    blocks = in_blocks(weights, np.dtype(np.float32))
    peaks = np.maximum(blocks.max((1, 2)), -blocks.min((1, 2)))
    is_finite = np.isfinite(peaks)
    blocks[~is_finite] = 0
    # Norms of whole numbers are exact in any order, so that every CPU packs the same bytes.
    units = np.maximum(np.where(is_finite, peaks, 0) / np.float32(1023), np.float32(2.0**-126))
    halves = np.rint(blocks / units[:, None, None]).reshape(len(blocks), -1, BLOCK // 2)
    norms = np.sqrt(np.einsum("chi,chi->ch", halves, halves).max(1)) + 2
    scales = units * np.maximum(np.float32(1023 / LARGEST), norms / WEIGHTS_NORM)
    integers = np.rint(blocks / scales[:, None, None]).astype(np.int8)
    return integers, np.where(is_finite, scales, np.float32(np.nan))
