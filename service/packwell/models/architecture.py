"""A graph without its weights, with its plans and code: what all its fine-tunes share."""

import weakref
from functools import cached_property

from packwell.graph.ir import Graph
from packwell.graph.plan import GraphRunner, rare_nodes
from packwell.graph.plan.precompilation import precompile
from packwell.graph.serialization import digest_of
from packwell.lru_cache import LruCache
from packwell.operators import ThreadPool
from packwell.operators.budget import Meter
from packwell_kernels.runtime import direct_call
from packwell_kernels.targets import Target

_KEPT_RUNNERS = 16  # for requests that name only some of the outputs

_shared: "weakref.WeakValueDictionary[object, Architecture]" = weakref.WeakValueDictionary()


class Architecture:
    """Get one from `shared`. It lives for as long as a model or a template has it."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.inputs = tuple(port.spec for port in graph.inputs)
        self.outputs = tuple(port.spec for port in graph.outputs)
        self.output_names = tuple(port.name for port in graph.outputs)
        self.runner = GraphRunner(graph, target)
        self._partial_runners: LruCache[GraphRunner] = LruCache(_KEPT_RUNNERS)

    @classmethod
    def shared(cls, graph: Graph, target: Target, pool: ThreadPool) -> "Architecture":
        """The architecture that equals `graph`. A new one is checked, and then compiled."""
        key = digest_of(graph), target
        if (found := _shared.get(key)) is None:
            found = cls(graph, target)
            if region := found.runner.only_region:
                region.check_fixed_shapes(pool)
            if target.runs_here:
                found.precompile(pool)
        return _shared.setdefault(key, found)

    @cached_property
    def rare_path(self) -> tuple[str, ...]:
        return tuple(rare_nodes(self.graph))

    def precompile(self, pool: ThreadPool) -> None:
        direct_call.prepare()
        regions = self.runner.regions
        nodes = (
            n for each in regions for n in each.graph.all_nodes() if n.output not in each.folded
        )
        precompile(nodes, self.target, pool)

    def runner_for(self, outputs: tuple[str, ...], meter: Meter) -> GraphRunner:
        def build() -> GraphRunner:
            meter.charge_plan()
            ports = [self.graph.outputs[self.output_names.index(name)] for name in outputs]
            graph = Graph(self.graph.inputs, ports, self.graph.nodes)
            graph.prune()
            return GraphRunner(graph, self.target)

        is_whole = outputs == self.output_names
        return self.runner if is_whole else self._partial_runners.get(self, outputs, build)
