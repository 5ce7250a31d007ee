"""What the regions, branches and loops of one run share: weights, threads, memory and limits."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from packwell.graph.ir import Weight
from packwell.graph.plan.arenas import ArenaPool
from packwell.operators import Budget, ThreadPool
from packwell.operators.budget import Meter
from packwell_kernels.runtime.program import address_of

_serials = count()


class Weights:
    """The memory in which one model differs from the others of its architecture."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays, self.serial = arrays, next(_serials)
        self.addresses = np.array(list(map(address_of, arrays)), np.int64)

    def tensor(self, weight: Weight, dtype: np.dtype) -> np.ndarray:
        return np.ndarray(weight.shape, dtype, self.arrays[weight.number])


class RunState(Meter):
    """`bytes` is what the run holds at the moment. Its other counts only grow."""

    def __init__(
        self, budget: Budget, pool: ThreadPool, arenas: ArenaPool, weights: Weights
    ) -> None:
        super().__init__(budget)
        self.pool, self.arenas, self.weights = pool, arenas, weights
        self.planned = False
