"""A float64 reference that carries, for each element, how far f32 arithmetic may stray from it.

Each node's result is rounded to f32, as an unfused graph's would be. An element whose error is
infinite, such as a quotient by a sum that may be zero, accepts any value.
"""

import itertools
from typing import NamedTuple

import numpy as np

ROUNDING = 2.0**-20  # a few ulps: the fused order of operations is free
UNDERFLOW = 2.0**-100
HIGHEST = float(np.finfo(np.float32).max)


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray

    @classmethod
    def exactly(cls, array):
        return cls(np.array(array, np.float64), np.zeros(np.shape(array)))

    @property
    def shape(self):
        return self.value.shape

    def moved(self, function):
        return Bounded(np.asarray(function(self.value)), np.asarray(function(self.error)))

    def disagrees(self, actual):
        """Where `actual` is neither the same special value nor within the error."""
        same = (actual == self.value) | (np.isnan(actual) & np.isnan(self.value))
        return ~(same | (abs(actual - self.value) <= self.error) | np.isinf(self.error))


def _rounded(value, error, exact=False):
    """Round to f32. What may fall on either side of overflow is unknown."""
    value, finite = np.asarray(value, np.float64), np.isfinite(value)
    if not exact:
        error = error + np.where(finite, ROUNDING * abs(value) + UNDERFLOW, 0)
    overflows = abs(value) - error > HIGHEST
    unsure = np.isnan(error) | (finite & ~overflows & (abs(value) + error > HIGHEST) & (error > 0))
    error = np.where(unsure, np.inf, np.where(overflows, 0, error))
    return Bounded(np.where(overflows, value * np.inf, value), error)


def pointwise(function, *operands, exact=False, floor=0.0, poles=()):
    """`function` is tried at each end of each operand. `poles` are those that must not be 0."""
    value = np.asarray(function(*(x.value for x in operands)), np.float64)
    error = np.zeros(value.shape)
    for signs in itertools.product((-1, 1), repeat=len(operands)):
        other = function(*(x.value + s * x.error for x, s in zip(operands, signs, strict=True)))
        same = (other == value) | (np.isnan(other) & np.isnan(value))
        error = np.maximum(error, np.where(same, 0, 2 * abs(other - value)))
    for position, x in enumerate(operands):
        near_pole = position in poles and abs(x.value) <= 2 * x.error
        error = np.where(np.isinf(x.error) | near_pole, np.inf, error)
    return _rounded(value, error + np.where(np.isfinite(value), floor, 0), exact)


def add(x, y):
    """Fused, a shift may be the first term of a layer's sum, and round with each later one."""
    total = pointwise(np.add, x, y)
    slack = 4 * ROUNDING * (abs(x.value) + abs(y.value))
    return _rounded(total.value, total.error + np.where(np.isfinite(total.value), slack, 0), True)


def bilinear(function, x, y, slack=8):
    """For a `function` that sums products of the elements of `x` and `y`."""
    value = function(x.value, y.value)
    a, b = (np.where(np.isfinite(t.value), abs(t.value), 0) for t in (x, y))
    da, db = (np.where(np.isfinite(t.error), t.error, 0) for t in (x, y))
    size = function(a + da, b + db)
    error = function(da, b + db) + function(a, db) + slack * ROUNDING * size
    ones = [np.ones(t.shape) for t in (x, y)]
    unknown = function(1.0 * np.isinf(x.error), ones[1]) + function(
        ones[0], 1.0 * np.isinf(y.error)
    )
    # An infinity times a factor of uncertain sign may be anything, as may a sum that overflows.
    infinite, unsigned = [1.0 * np.isinf(t.value) for t in (x, y)], [1.0 * (a < da), 1.0 * (b < db)]
    unknown += function(infinite[0], unsigned[1]) + function(unsigned[0], infinite[1])
    error = np.where(np.isfinite(value), error, 0)
    return _rounded(value, np.where((unknown > 0) | (size > HIGHEST), np.inf, error))


def total(x, axes, keepdims=True, mean=False):
    def summed(values, weights):
        return (np.mean if mean else np.sum)(values * weights, axes, keepdims=keepdims)

    return bilinear(summed, x, Bounded.exactly(1.0), slack=1)


def extreme(function, x):
    """For a `function` that picks the largest or the smallest of groups of elements."""
    errors = np.maximum(function(x.error), -function(-x.error))
    value = np.asarray(function(x.value))
    return Bounded(value, np.where(np.isfinite(value) | np.isinf(errors), errors, 0))


def correlate(x, w, strides, groups, transposed=False):
    """An unpadded convolution, or its transpose, with ONNX's layouts."""
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    w, taps = w.reshape(groups, -1, *w.shape[1:]), w.shape[2:]
    axes = list(zip(x.shape[3:], taps, strides, strict=True))
    sizes = [(n - 1) * s + k if transposed else (n - k) // s + 1 for n, k, s in axes]
    y = np.zeros((len(x), groups, w.shape[2 if transposed else 1], *sizes))
    for tap in np.ndindex(*taps):
        counts = x.shape[3:] if transposed else sizes
        at = (
            ...,
            *(
                slice(k, k + (n - 1) * s + 1, s)
                for k, n, s in zip(tap, counts, strides, strict=True)
            ),
        )
        if transposed:
            y[at] += np.einsum("ngi...,gio->ngo...", x, w[..., *tap])
        else:
            y += np.einsum("ngi...,goi->ngo...", x[at], w[..., *tap])
    return y.reshape(len(x), -1, *sizes)
