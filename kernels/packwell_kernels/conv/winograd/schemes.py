"""Winograd's minimal filtering along one axis: the transforms of weights, inputs and sums.

They evaluate polynomials at 0, at some other points, and at infinity. Opposite points share
their even and odd parts, which LLVM then computes once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import Array


@dataclass(frozen=True)
class Scheme:
    """One Winograd algorithm: its filter size, and the points at which it evaluates."""

    taps: int
    points: tuple[float, ...]  # beside 0 and infinity

    @property
    def inputs(self) -> int:
        """The side of an input tile."""
        return len(self.points) + 2

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    @property
    def cost_in_outputs(self) -> int:
        """How many outputs the direct method computes in the time of a tile and its transforms."""
        return math.ceil(1.5 * self.inputs**2 / self.taps**2)

    def _others(self, *points: float) -> list[float]:
        return [other for other in (0, *self.points) if other not in points]

    @property
    def weights_matrix(self) -> Array:
        powers = np.arange(self.taps)
        finite = [
            point**powers / math.prod(point - other for other in self._others(point))
            for point in (0, *self.points)
        ]
        return np.array([*finite, powers == self.taps - 1])

    def recovery(self, tap: int) -> tuple[float, tuple[int, ...]]:
        """Return a factor and some points, which give a tap's weight back from transformed ones.

        The weight is the factor times the value at the one point, or the difference of the two.
        """
        matrix = self.weights_matrix
        if tap in (0, self.taps - 1):
            point = 0 if tap == 0 else self.inputs - 1
            return float(1 / matrix[point, tap]), (point,)
        assert self.taps == 3 and self.points[0] == -self.points[1]
        return float(1 / (matrix[1, tap] - matrix[2, tap])), (1, 2)

    def transform_inputs(self, x: Sequence[Value]) -> list[Value]:
        def at(point: float) -> Value:
            if -point not in self.points:
                return _combine(polyfromroots(self._others(point)), x)
            shared = polyfromroots(self._others(point, -point))
            return _combine((point, 1), (_combine(shared, x), _combine(shared, x[1:])))

        return [*map(at, (0, *self.points)), _combine(polyfromroots(self._others()), x)]

    def transform_sums(self, x: Sequence[Value]) -> list[Value]:
        at = dict(zip((0, *self.points, math.inf), x, strict=True))

        def output(power: int) -> Value:
            terms = [(float(power == 0), at[0]), (float(power == self.outputs - 1), at[math.inf])]
            for point in (point for point in self.points if point > 0):
                pair = [at[each] for each in (point, -point) if each in at]
                terms.append((point**power, _combine((1, (-1) ** power), pair)))
            return _combine(*zip(*terms, strict=True))

        return [output(power) for power in range(self.outputs)]


def _combine(factors: Sequence[float] | Array, values: Sequence[Value]) -> Value:
    terms = [(round(float(f), 12), value) for f, value in zip(factors, values, strict=False)]
    (factor, total), *others = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = value.multiply_add(factor, total)
    return total
