"""What the regions, branches and loops of one run share: its threads, memory and limits."""

from packwell.errors import TooLarge
from packwell.graph.plan.arenas import ArenaPool
from packwell.operators import Budget, ThreadPool
from packwell.operators.budget import Meter


class RunState(Meter):
    """`bytes` is what the run holds at the moment. Its other counts only grow."""

    def __init__(self, budget: Budget, pool: ThreadPool, arenas: ArenaPool) -> None:
        super().__init__(budget)
        self.pool, self.arenas = pool, arenas
        self.planned = False
        self._iterations = 0

    def count_iteration(self) -> None:
        self._iterations += 1
        if self._iterations > (limit := self.budget.loop_iterations):
            raise TooLarge(f"its loops pass the limit of {limit:,} iterations")
