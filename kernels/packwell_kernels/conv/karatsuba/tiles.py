"""The algebra of Karatsuba's method, in which two neighbouring outputs share a product.

If one tap reads a pixel for an output, and another reads it for the next output, then

    x0 g0 + x1 g1 = x1 (g0 + g1) + (x0 - x1) g0
    x1 g0 + x2 g1 = x1 (g0 + g1) + (x2 - x1) g1

which takes three multiplies for four, and nine for sixteen along both axes. It is Winograd's
F(2, 2), whose outputs need no transform, and hold no pixel from outside their own windows.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from packwell_kernels.geometry import Pair, Window

SHARED = -1
"""In place of an output's position along an axis: the sum belongs to both outputs."""


class Factors(NamedTuple):
    """What a term multiplies, along one axis: a pixel less any second, and a sum of taps."""

    pixels: tuple[int, ...]
    taps: tuple[int, ...]


Term = tuple[Factors, Factors]


def _factors_by_output(window: Window) -> dict[int, list[Factors]]:
    size, stride, _ = window
    firsts = [tap for tap in range(size - stride) if tap // stride % 2 == 0]
    pairs = [(tap, tap + stride) for tap in firsts]
    alone = [tap for tap in range(size) if not any(tap in pair for pair in pairs)]
    own = [[Factors((tap + shift,), (tap,)) for tap in alone] for shift in (0, stride)]
    if not pairs:
        return {0: own[0]}
    return {
        SHARED: [Factors((b,), (a, b)) for a, b in pairs],
        0: [Factors((a, b), (a,)) for a, b in pairs] + own[0],
        1: [Factors((b + stride, b), (b,)) for _, b in pairs] + own[1],
    }


@dataclass(frozen=True)
class Tile:
    """The outputs that share products: two along each axis on which the windows overlap."""

    windows: tuple[Window, Window]  # without dilation

    @cached_property
    def sums(self) -> dict[Pair, list[Term]]:
        """The terms of each output's own sum, and of those that it shares, which come earlier."""
        down, across = map(_factors_by_output, self.windows)
        positions = sorted(product(down, across), key=lambda position: SHARED not in position)
        return {(y, x): list(product(down[y], across[x])) for y, x in positions}

    @property
    def terms(self) -> list[Term]:
        return [term for terms in self.sums.values() for term in terms]

    @property
    def size(self) -> Pair:
        y, x = max(self.sums)
        return y + 1, x + 1

    @property
    def plain_terms(self) -> int:
        """The multiplies that these outputs take by the plain method."""
        down, across = self.windows
        return self.size[0] * self.size[1] * down.size * across.size

    def addends(self, y: int, x: int) -> list[Pair]:
        """List the earlier sums that one takes in. The first of all reaches each output once."""
        wanted = [] if y == SHARED else [(y, SHARED), (SHARED, x)]
        return [each for each in wanted if each in self.sums and each != (y, x)]
