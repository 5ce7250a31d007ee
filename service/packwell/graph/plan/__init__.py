"""Plans and runs a simplified graph.

`partition` cuts it into regions, and `planner` lowers each for symbolic shapes into a variant.
`region` sizes a variant into a plan for each new shape, and `runner` runs the regions in turn, with
the nodes that Python computes between them.
"""

from packwell.graph.plan.arenas import ArenaPool
from packwell.graph.plan.execution_plan import RegionPlan
from packwell.graph.plan.partition import rare_nodes
from packwell.graph.plan.run_state import RunState, Weights
from packwell.graph.plan.runner import GraphRunner

__all__ = ["ArenaPool", "GraphRunner", "RegionPlan", "RunState", "Weights", "rare_nodes"]
