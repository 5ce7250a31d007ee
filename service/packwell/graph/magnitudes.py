"""When the passes may regroup constants: only far from where f32 overflows or underflows.

A network's own scales and weights are all moderate. A mask's -3.4e38, an infinity or a NaN is not,
and its node then computes as it is written.
"""

import numpy as np

_LARGEST = 2.0**40
_SMALLEST = 2.0**-40


def is_moderate(*constants: np.ndarray | float) -> bool:
    """Whether each is finite and not huge, and unless it is all zeros, not tiny throughout.

    A few tiny values are common, in channels that training has switched off.
    """
    return all(peak == 0 or _SMALLEST <= peak <= _LARGEST for peak in map(largest, constants))


def largest(constant: np.ndarray | float) -> float:
    """The greatest magnitude, or NaN. It makes no copy."""
    return float(np.maximum(np.max(constant, initial=0), -np.min(constant, initial=0)))


def cancels(first: np.ndarray | float, second: np.ndarray) -> bool:
    """Whether adding them undoes a large shift, which is how x + c - c rounds x on purpose."""
    return bool(np.any((np.abs(first) > 2.0**12) & (np.abs(first + second) < np.abs(first) / 16)))
