"""Fits adapters of one shape to a base: the graph changes once, and each gives its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.peft.adapter import Adapter, AdapterSource, Lora
from packwell.formats.peft.terms import TermSource, factors
from packwell.graph.ir import FLOAT32, Graph, Node, Value
from packwell.graph.operations.layers import ADAPTER_SLOT, LINEAR_STAGES
from packwell.graph.origins import LayerRecord, ModuleRecord
from packwell.graph.serialization import SerializedGraph
from packwell.models.adapters.head import change_labels, is_head, task_problem
from packwell.models.adapters.modules import find_modules, refuse_modules
from packwell.models.checkpoint import Checkpoint
from packwell.models.precision import Precision
from packwell.models.terms import TermSources
from packwell.operators import Source, ThreadPool
from packwell.operators.parameters import error_context
from packwell_kernels.gemm.adapter_table import TermShape
from packwell_kernels.gemm.epilogue import INPUT_SCALE
from packwell_kernels.targets import Target


class _LoraPlace(NamedTuple):
    """Says which module's factors one layer gains."""

    module: str
    shape: TermShape
    scale: np.ndarray  # what the layer's weights were multiplied by

    def factors(self, adapter: AdapterSource) -> list[np.ndarray]:
        return factors(adapter.read().loras[self.module], self.scale)


class _LayerPlace(NamedTuple):
    """Says which layer a saved module replaces, and what was fused into that from outside."""

    module: str
    value: int
    shapes: Mapping[str, tuple[int, ...]]  # of its "weights" and its "bias"
    scale: np.ndarray
    shift: np.ndarray
    is_transposed: bool
    dtype: np.dtype  # of its input and its weights

    def tensor(self, adapter: AdapterSource, role: str) -> np.ndarray:
        """Return the layer's "weights" or its "bias" under an adapter."""
        parts = adapter.read().saved[self.module]
        if role == "bias":
            bias = parts.get("bias", np.zeros(self.shapes[role]))
            return np.asarray(bias * self.scale + self.shift, FLOAT32)
        weights = parts["weight"].T if self.is_transposed else parts["weight"]
        return np.asarray(
            weights * self.scale.astype(FLOAT32).reshape(-1, 1), self.dtype, order="C"
        )

    def sources(self, adapter: AdapterSource) -> dict[str, Source]:
        """Return both of those unread, with the digests that the adapter has recorded."""
        load, digests = partial(self.tensor, adapter), adapter.digests
        return {
            role: replace(blank, digest=digests[f"{role} {self.value}"], load=partial(load, role))
            for role, blank in self.blanks().items()
        }

    def blanks(self) -> dict[str, Source]:
        """Return zeros in place of both."""
        dtypes = {"weights": self.dtype, "bias": FLOAT32}
        return {
            role: Source(shape, dtypes[role], "", partial(np.zeros, shape, dtypes[role]))
            for role, shape in self.shapes.items()
        }


class _ConstantPlace(NamedTuple):
    """Says which constant the weight or the bias of a saved module replaces."""

    module: str
    part: str
    value: int
    dtype: np.dtype


class Adaptation:
    """A base's graph, changed for all adapters that have the shape of `adapter`.

    `base` is a checkpoint of that graph with the base's own weights. No adapter's tensors are kept.
    """

    def __init__(
        self,
        serialized: SerializedGraph,
        adapter: Adapter,
        target: Target,
        pool: ThreadPool,
        precision: Precision | None,
    ) -> None:
        modules, self._absent = find_modules(adapter, serialized.origins, serialized.inputs)
        graph = serialized.graph()
        editor = _Editor(graph)
        editor.check_task(adapter, modules)
        for name, module in modules.items():
            with error_context(f"module {name!r}"):
                if name in adapter.saved:
                    editor.replace_module(name, module, adapter.saved[name])
                if name in adapter.loras:
                    editor.add_lora(name, module, adapter.loras[name])
        graph.prune()
        self._loras, self._layers, self._constants = editor.loras, editor.layers, editor.constants
        self.base = Checkpoint.of(graph, target, pool, precision)

    def apply(self, base: Checkpoint, adapter: AdapterSource) -> Checkpoint:
        """Give an adapter's tensors to `base`, or to a checkpoint derived from it."""
        terms = [
            TermSource(slot, place.shape, partial(place.factors, adapter))
            for slot, place in enumerate(self._loras)
        ]
        sources = TermSources.of(terms, adapter.digests.get("factors"))
        digests = adapter.digests or self._digests(adapter) | {"factors": sources.key}
        adapter = adapter._replace(digests=digests)
        constants = {
            number: adapter.read().saved[name][part].astype(dtype)
            for name, part, number, dtype in self._constants
        }
        return replace(
            base.replaced(constants, {each.value: each.sources(adapter) for each in self._layers}),
            terms=sources if terms else None,
            adapter=adapter,
            absent_modules=self._absent,
        )

    def _digests(self, adapter: AdapterSource) -> dict[str, str]:
        """Hash an adapter's shape, and each layer's tensor that it replaces."""
        return {"shape": adapter.read().shape} | {
            f"{role} {each.value}": Source.of(each.tensor(adapter, role)).digest
            for each in self._layers
            for role in each.shapes
        }


class _Editor:
    """Changes a base's graph, module by module, and lists where the adapter's tensors go."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._makers = {value: node for node in graph.all_nodes() for value in node.outputs}
        read = (value for each in graph.all_graphs() for value in each.consumers())
        self._values = {value.number: value for value in (*self._makers, *read)}
        self.loras: list[_LoraPlace] = []
        self.layers: list[_LayerPlace] = []
        self.constants: list[_ConstantPlace] = []

    def check_task(self, adapter: Adapter, modules: Mapping[str, ModuleRecord[int]]) -> None:
        """Refuse a head for texts on a base for tokens, and the reverse."""
        heads = [name for name in modules if is_head(name) and not adapter.ignores(name)]
        layers = (record for name in heads for record in modules[name].get("layers", ()))
        ranks = {self._values[record["value"]]: record["rank"] for record in layers}
        if problem := task_problem(self._graph, ranks, adapter.task):
            refuse_modules(dict.fromkeys(heads, problem))

    def add_lora(self, name: str, module: ModuleRecord[int], lora: Lora) -> None:
        """Add a low-rank term to each call of a linear module."""
        if "layers" not in module:
            raise UnsupportedParameter(
                "it is in the base, but not as a linear layer. If it is a MatMulNBits, use the "
                "base from before that, with the precision 'int8'"
            )
        for record in module["layers"]:
            node = self._node(record)
            x = self._float_input(node)
            outputs, inputs = node.attributes["weights"].shape
            _check_shape("its update", (len(lora.up), lora.down.shape[1]), (outputs, inputs))
            if x is not node.inputs[0]:
                node.inputs.append(x)
            node.attributes[ADAPTER_SLOT] = len(self.loras)
            shape = TermShape(len(lora.down), inputs, outputs)
            replaced = (each.scale for each in self.layers if each.value == record["value"])
            self.loras.append(_LoraPlace(name, shape, next(replaced, record["folded_scale"])))

    def replace_module(
        self, name: str, module: ModuleRecord[int], parts: Mapping[str, np.ndarray]
    ) -> None:
        """Put a saved module's weight and bias in place of the base's."""
        if "layers" in module:
            for record in module["layers"]:
                self._replace_layer(name, record, parts)
            return
        for part, tensor in parts.items():
            numbers = module.get("parameters", {}).get(part, ())
            if not numbers or any(self._values[n].dtype.kind in "biu" for n in numbers):
                raise UnsupportedParameter(
                    f"its {part} cannot be replaced: only those of linear layers can, and of "
                    "normalizations and embeddings of over 16 floats that the export has kept as "
                    "they were. Merge the adapter into its base, and export that"
                )
            for number in numbers:
                value = self._values[number]
                _check_shape(f"its {part}", tensor.shape, value.shape)
                self.constants.append(_ConstantPlace(name, part, number, value.dtype))

    def _replace_layer(
        self, name: str, record: LayerRecord[int], parts: Mapping[str, np.ndarray]
    ) -> None:
        """Make it a float layer, whose weights and bias take in the scales and shifts after it."""
        node = self._node(record)
        x, stages = self._float_input(node), node.attributes["stages"]
        if not record["after"]:
            raise UnsupportedParameter("the base has merged it with its neighbours")
        if "weight" not in parts or (record["has_bias"] and "bias" not in parts):
            raise InvalidParameter("the adapter must hold both its weight and its bias")
        while stages and stages[0][0] in LINEAR_STAGES:
            del stages[0]
        base_outputs, inputs = node.attributes["weights"].shape
        given = parts["weight"].shape
        is_transposed = record["inputs_first"]
        outputs = given[-1 if is_transposed else 0] if len(given) == 2 else base_outputs
        _check_shape("its weight", given, (inputs, outputs) if is_transposed else (outputs, inputs))
        if "bias" in parts:
            _check_shape("its bias", parts["bias"].shape, (outputs,))
        scale, shift = record["after"]
        if outputs != base_outputs:
            constants = [scale, shift, *(each for _, *own in stages for each in own)]
            is_by_channel = any(np.size(each) > 1 for each in constants)
            if is_by_channel or node.input(1) or node not in self._graph.nodes:
                raise InvalidParameter(
                    f"it has {outputs} outputs, and what follows in the base needs {base_outputs}"
                )
            change_labels(self._graph, node, base_outputs, outputs)
        node.inputs = [x, *filter(None, [node.input(1)])]
        node.attributes.pop("weights_zero_points", None)
        shapes = {"weights": (outputs, inputs), "bias": (outputs,)}
        place = _LayerPlace(name, record["value"], shapes, scale, shift, is_transposed, x.dtype)
        node.attributes |= place.blanks()
        self.layers.append(place)

    def _node(self, record: LayerRecord[int]) -> Node:
        return self._makers[self._values[record["value"]]]

    def _float_input(self, node: Node) -> Value:
        """Return a linear layer's float input: for an integer layer, before it was quantized."""
        x, stages = node.operands[0], [name for name, *_ in node.attributes.get("stages", ())]
        maker = self._makers.get(x)
        if INPUT_SCALE in stages and maker and maker.op == "DynamicQuantize":
            x = maker.operands[0]
        if node.attributes["kind"] != "fully_connected" or x.dtype.kind != "f":
            raise UnsupportedParameter(
                "it must be a linear layer of floats, or dynamically quantized"
            )
        return x


def _check_shape(what: str, given: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(given) != tuple(wanted):
        raise InvalidParameter(f"{what} has shape {list(given)}, and the base's is {list(wanted)}")
