"""Tells whether passes may regroup constants: only far from where f32 overflows or underflows.

A network's own scales and weights are all moderate. A mask's -3.4e38, an infinity or a NaN is not,
and its node then computes as it is written.
"""

import numpy as np

_LARGEST = 2.0**40
_SMALLEST = 2.0**-40


def is_moderate(*constants: np.ndarray | float) -> bool:
    """Return whether every constant is all zeros, or has a peak that is neither huge nor tiny.

    Only the peak counts, since tiny values are common in channels that training has switched off.
    """
    return all(peak == 0 or _SMALLEST <= peak <= _LARGEST for peak in map(largest, constants))


def largest(constant: np.ndarray | float) -> float:
    """Return the greatest magnitude in a constant, or NaN if it holds one, without copying it."""
    return float(np.maximum(np.max(constant, initial=0), -np.min(constant, initial=0)))


def cancels(first: np.ndarray | float, second: np.ndarray) -> bool:
    """Return whether their sum undoes a large shift, as x + c - c does to round x on purpose."""
    is_large = np.abs(first) > 2.0**12
    return bool(np.any(is_large & (np.abs(first + second) < np.abs(first) / 16)))
