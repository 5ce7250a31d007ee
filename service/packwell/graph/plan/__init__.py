"""A model's last stages: its regions, their symbolic plans, and their run at any shape."""

from packwell.graph.plan.arenas import ArenaPool
from packwell.graph.plan.execution_plan import Plan
from packwell.graph.plan.partition import rare_nodes
from packwell.graph.plan.run_state import RunState, Weights
from packwell.graph.plan.runner import GraphRunner

__all__ = ["ArenaPool", "GraphRunner", "Plan", "RunState", "Weights", "rare_nodes"]
