"""What the regions, branches and loops of one run share: its threads, memory and limits."""

from packwell.graph.plan.arenas import ArenaPool
from packwell.operators import Budget, ThreadPool
from packwell.operators.budget import Meter


class RunState(Meter):
    """`bytes` is what the run holds at the moment. Its other counts only grow."""

    def __init__(self, budget: Budget, pool: ThreadPool, arenas: ArenaPool) -> None:
        super().__init__(budget)
        self.pool, self.arenas = pool, arenas
        self.planned = False
