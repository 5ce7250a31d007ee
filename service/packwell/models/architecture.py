"""A graph without its weights, with its plans and code: what all its fine-tunes share."""

import weakref
from functools import cached_property

from packwell.graph.ir import Graph
from packwell.graph.lowering.layer import adapter_slot
from packwell.graph.plan import GraphRunner, rare_nodes
from packwell.graph.plan.precompilation import precompile
from packwell.graph.plan.spans import Spans
from packwell.graph.row_mixing import mixes_rows
from packwell.graph.serialization import digest_of
from packwell.lru_cache import LruCache
from packwell.operators import ThreadPool
from packwell.operators.budget import Meter
from packwell_kernels.gemm.adapter_shift import adapter_shift_step
from packwell_kernels.runtime import direct_call
from packwell_kernels.targets import Target

_KEPT_RUNNERS = 16  # for requests that name only some of the outputs

_shared: "weakref.WeakValueDictionary[object, Architecture]" = weakref.WeakValueDictionary()


class Architecture:
    """Holds the plans of a graph whose weights are arguments of a run.

    `shared` gives the process's one architecture for a graph, which lives while it is in use.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.inputs = tuple(port.spec for port in graph.inputs)
        self.outputs = tuple(port.spec for port in graph.outputs)
        self.output_names = tuple(port.name for port in graph.outputs)
        self.runner = GraphRunner(graph, target)
        self._partial_runners: LruCache[GraphRunner] = LruCache(_KEPT_RUNNERS)
        self._takes_adapters = False

    @classmethod
    def shared(cls, graph: Graph, target: Target, pool: ThreadPool) -> "Architecture":
        """Return the architecture that equals `graph`. A new one is checked, and then compiled."""
        key = digest_of(graph), target
        if (architecture := _shared.get(key)) is None:
            architecture = cls(graph, target)
            if region := architecture.runner.only_region:
                region.check_fixed_shapes(pool)
            if target.runs_here:
                architecture.precompile(pool)
        return _shared.setdefault(key, architecture)

    @cached_property
    def rare_path(self) -> tuple[str, ...]:
        """The nodes that NumPy computes, for want of a kernel."""
        return tuple(rare_nodes(self.graph))

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether one row of a batch may change another's result."""
        return mixes_rows(self.graph)

    @cached_property
    def spans(self) -> Spans:
        """Its stages, if it is one of packwell's own graphs."""
        return Spans(self.graph, self.target)

    @cached_property
    def adapter_slots(self) -> int:
        """The number of places at which an adapter may have a term."""
        return 1 + max(adapter_slot(node) or 0 for node in self.graph.all_nodes())

    def precompile_for_adapters(self) -> None:
        """Compile the further kernels that a run with adapters can need."""
        if not self._takes_adapters:
            nodes = [node for node in self.graph.all_nodes() if adapter_slot(node) is not None]
            layers = [node.attributes["layer"] for node in nodes if node.op == "Layer"]
            for kernel in {k for layer in layers for k in layer.kernels(is_adapted=True)}:
                _ = kernel.address  # Asking for it compiles the kernel.
            if len(layers) < len(nodes):
                adapter_shift_step(self.target, slot=0, rows=1, width=1)  # So does planning one.
            self._takes_adapters = True

    def precompile(self, pool: ThreadPool) -> None:
        """Compile every kernel that a run can need."""
        direct_call.prepare()
        nodes = (
            node
            for region in self.runner.regions
            for node in region.graph.all_nodes()
            if node.output not in region.folded
        )
        precompile(nodes, self.target, pool)

    def runner_for(self, outputs: tuple[str, ...], meter: Meter) -> GraphRunner:
        """Return a runner that computes only what these outputs need."""

        def build() -> GraphRunner:
            meter.charge_plan()
            ports = [self.graph.outputs[self.output_names.index(name)] for name in outputs]
            graph = Graph(self.graph.inputs, ports, self.graph.nodes)
            graph.prune()
            return GraphRunner(graph, self.target)

        if outputs == self.output_names:
            return self.runner
        return self._partial_runners.get(self, outputs, build)
