"""A model's last stages: the steps and the memory layout for a set of shapes, and their run."""

from packwell.graph.plan.arenas import ArenaPool
from packwell.graph.plan.execution_plan import Plan
from packwell.graph.plan.planner import Lowered, lower_graph

__all__ = ["ArenaPool", "Lowered", "Plan", "lower_graph"]
