"""Bounds the sums of an 8-bit filter, which the kernels keep in 32 bits.

A sum may wrap on its way, as long as the epilogue can tell its true value from the bits. That
takes all of a channel's possible sums to lie within one range of 2^32 numbers.
"""

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.operators.source import Source
from packwell_kernels.conv.filters import Filter
from packwell_kernels.datatypes import Array

SAFE_PRODUCTS = (2**31 - 1) // (255 * 255)
"""A sum of this many products of 8-bit values, each less a zero point, never overflows int32."""

_WIDEST_RANGE = 2**32 - 1024  # The epilogue holds the range's middle in f32, which rounds it.


def middle_of_sums(filter_: Filter, weights: Source) -> tuple[int, ...] | None:
    """Return the middle of the range of each channel's sums, without the bias.

    Return None if int32 holds every sum, and raise if the range is too wide for 32 bits.
    """
    if not _is_deep(filter_):
        return None
    lowest, highest = _extreme_sums(filter_, weights.load(), filter_.input_zero_point)
    _refuse_above(highest - lowest, _WIDEST_RANGE, "range over")
    return tuple(((lowest + highest) // 2).tolist())


def check_int32_sums(filter_: Filter, weights: Source) -> None:
    """Refuse weights whose sums could overflow int32, whatever the input's zero point."""
    if _is_deep(filter_):
        # The extremes are largest with the zero point at one end, and the other end mirrors them.
        lowest, highest = _extreme_sums(filter_, weights.load(), int(filter_.dtype.limits[0]))
        _refuse_above(np.maximum(highest, -lowest), 2**31 - 1, "reach")


def _is_deep(filter_: Filter) -> bool:
    """Return whether one output has so many products that the weights' values matter."""
    taps = max(y.window.size * x.window.size for y, x in filter_.subconvolutions(merged=True))
    return taps * filter_.group_in > SAFE_PRODUCTS


def _extreme_sums(filter_: Filter, weights: Array, input_zero_point: int) -> tuple[Array, Array]:
    """Return each channel's lowest and highest sum of products, over all inputs and phases."""
    down, across = filter_.windows
    weights = weights.reshape(filter_.channels, down.size, across.size, filter_.group_in)
    zero_points = filter_.zero_points.astype(weights.dtype).reshape(filter_.groups, 1, 1, -1)
    least, most = (int(limit) - input_zero_point for limit in filter_.dtype.limits)
    lowest, highest = np.zeros((2, filter_.groups, filter_.group_out), np.int64)
    for subconvolution in filter_.subconvolutions(merged=True):
        phase_weights = filter_.weights_of(subconvolution, weights)
        centre = zero_points[..., None, None, None]
        positive, negative = (
            clip(phase_weights, centre).sum((4, 5, 6), np.int64)
            - zero_points * np.int64(phase_weights[0, 0, 0, 0].size)
            for clip in (np.maximum, np.minimum)
        )
        lowest = np.minimum(lowest, (positive * least + negative * most).min((1, 2)))
        highest = np.maximum(highest, (positive * most + negative * least).max((1, 2)))
    return lowest.ravel(), highest.ravel()


def _refuse_above(sizes: Array, limit: int, verb: str) -> None:
    if sizes.max() > limit:
        raise UnsupportedParameter(
            f"with these weights, the sums of output channel {sizes.argmax()} can {verb} "
            f"{sizes.max():,}, and 32 bits hold {limit:,}: use floats, or split the layer"
        )
