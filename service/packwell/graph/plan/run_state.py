"""Holds what the regions, branches and loops of one run share: weights, threads and limits."""

from collections.abc import Hashable, Sequence

import numpy as np

from packwell.errors import TooLarge
from packwell.graph.ir import Weight
from packwell.graph.lowering import overheads
from packwell.graph.lowering.recorder import PLAIN
from packwell.graph.plan.arenas import ArenaPool
from packwell.operators import Budget, ThreadPool
from packwell.operators.budget import Meter
from packwell_kernels.runtime.program import address_of

Arrays = Sequence[np.ndarray]

ARRAY_OVERHEAD_BYTES = 256  # what NumPy takes for an array beside its elements
_FREE_PLANS = 8  # of each region in one run, for sizes of 0 and 1, broadcasts and branches


class Weights:
    """Holds the arrays in which one model differs from the others of its architecture."""

    def __init__(self, arrays: np.ndarray, addresses: np.ndarray) -> None:
        self.arrays, self.addresses = arrays, addresses
        self.key = addresses.tobytes()
        """A plan holds only the addresses, so it serves all weights that have this key."""

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Weights":
        addresses = np.array(list(map(address_of, arrays)), np.int64)
        return cls(np.fromiter(arrays, object, len(arrays)), addresses)

    def select(self, numbers: np.ndarray) -> "Weights":
        """Return the weights at these positions, for a part of the graph."""
        return Weights(self.arrays.take(numbers), self.addresses.take(numbers))

    def tensor(self, weight: Weight, dtype: np.dtype) -> np.ndarray:
        """Return a weight as an array of its own shape and type."""
        return np.ndarray(weight.shape, dtype, self.arrays[weight.number])


class RunState(Meter):
    """Meters one run, and gives it its threads, arenas and weights.

    `bytes` is what the run holds at the moment. The other counts only grow.
    """

    def __init__(
        self, budget: Budget, pool: ThreadPool, arenas: ArenaPool, weights: Weights
    ) -> None:
        super().__init__(budget)
        self.pool = pool
        self.arenas = arenas
        self.weights = weights
        self.options = PLAIN
        self.adapter_table = 0
        """The address of the table that the kernels read, if `options` allow for adapters."""
        self.planned = False
        """Whether the run has had to plan a variant in Python."""
        self.overhead = 0
        """What the run has spent since the last turn of a loop, as `overheads` counts it."""
        self._plan_counts: dict[Hashable, int] = {}
        self._replanned_size = 0
        self._kept_by_region: dict[Hashable, int] = {}
        self._kept_bytes = 0

    def charge_replanning(self, region: Hashable, size: int) -> None:
        """Count a plan that was made. Only a loop can need very many of one region."""
        self._plan_counts[region] = plans = self._plan_counts.get(region, 0) + 1
        if plans <= _FREE_PLANS:
            return
        self._replanned_size += size
        if self._replanned_size > (limit := self.budget.replanning):
            raise TooLarge(
                f"it has needed {plans:,} plans in this run, and passes the limit of {limit:,} on "
                "replanning: a Slice step, an axis or a rank must not change with every turn"
            )

    def charge_kept(self, region: Hashable, nbytes: int) -> None:
        """Count the tables and constants that a region's plan keeps after it has run."""
        self._kept_bytes += nbytes - self._kept_by_region.get(region, 0)
        self._kept_by_region[region] = nbytes
        self.budget.check(self._kept_bytes)

    def charge_overhead(self) -> None:
        """End a turn of a loop, and charge for what it took beyond a simple turn's overhead."""
        if self.overhead > overheads.FREE_IN_A_TURN:
            self.charge(0, self.overhead - overheads.FREE_IN_A_TURN)
        self.overhead = 0
