"""Writes a graph in the terms of PyTorch's modules, whose weights a checkpoint has by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from packwell.formats.huggingface.adapter_weights import AdapterWeights
from packwell.formats.huggingface.records import ADAPTERS_OWN, ImportRecords
from packwell.formats.huggingface.tensors import Tensors
from packwell.graph.ir import FLOAT32, INT64, Node, Port, Value
from packwell.graph.operations.formulas import flattened

# The formulas' function for each of transformers' activations.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class Network:
    """Adds nodes to a graph from within one module. Names of tensors continue its dotted `path`.

    The sizes that its methods take are those of the configuration, and the tensors must have them.
    """

    tensors: Tensors
    adapter: AdapterWeights | None = None
    path: str = ""
    prefix: str = ""
    """The family's, which labels leave out so that they are the same with a head and without."""
    is_template: bool = False
    """Whether ones stand in for the adapter's own tensors."""
    is_adaptable: bool = True
    records: ImportRecords = field(default_factory=ImportRecords)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)

    def within(self, module: str) -> "Network":
        """Return a writer for one of this module's own, which adds to the same graph."""
        return replace(self, path=".".join(filter(None, [self.path, module])))

    def input(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Value:
        """Add an input of the graph. A free axis is -1."""
        self.inputs.append(Port(name, Value(dtype, len(shape)), shape))
        return self.inputs[-1].value

    def parameter(self, name: str, *shape: int) -> Value:
        """Return a tensor as a constant: the adapter's if it saved one, or the checkpoint's."""
        path = self.within(name).path
        if self.adapter and self.adapter.saves(path, shape):
            return self._adapters_own(path, shape)
        return self._from_checkpoint(path, shape)

    def node(
        self, op: str, x: Value, *others: Value | Sequence[int] | int, **attributes: Any
    ) -> Value:
        """Add an operation of the IR. Its result has the type of `x`, unless `dtype` names one."""
        inputs = [x, *(n if isinstance(n, Value) else Value.of(n, INT64) for n in others)]
        result = Value(np.dtype(attributes.get("dtype", x.dtype)))
        module = f"{self.path}.".removeprefix(f"{self.prefix}.").removesuffix(".")
        label = f"{op} in {module or 'the model'}"
        self.nodes.append(Node(op, list(inputs), [result], attributes, label))
        return result

    def compute(self, expression: list[Any], dtype: np.dtype = FLOAT32) -> Value:
        """Add an elementwise formula, written as nested lists such as `["mul", x, ["exp", y]]`."""
        formula, leaves = flattened(expression)
        operands = [each if isinstance(each, Value) else Value.of(each, dtype) for each in leaves]
        return self.node("Map", *operands, formula=formula, dtype=dtype.name)

    def add(self, x: Value, y: Value) -> Value:
        return self.compute(["add", x, y])

    def activation(self, name: str, x: Value) -> Value:
        """Apply one of the `ACTIVATIONS`."""
        return self.compute([ACTIVATIONS[name], x])

    def linear(self, name: str, x: Value, inputs: int, outputs: int, bias: bool = True) -> Value:
        """Apply an `nn.Linear`.

        Unless an adapter replaces its weight, its cache entry stays that of the base.
        """
        module = self.within(name)
        weight = module.parameter("weight", outputs, inputs)
        if self.is_adaptable:
            self.records.add_linear(module.path, weight, bias)
        y = module.node("MatMul", x, weight, transpose_b=1)
        return module.add(y, module._bias(weight.shape)) if bias else y

    def embedding(self, name: str, ids: Value, rows: int, width: int) -> Value:
        """Apply an `nn.Embedding`. An id outside its table is an error of the run."""
        module = self.within(name)
        y = module.node("Gather", module.parameter("weight", rows, width), ids)
        lora = self.adapter and self.adapter.embedding_lora(module.path, rows, width)
        if not lora:
            return y
        down = self._adapters_own(f"{module.path}.lora_down", (rows, len(lora.down)))
        up = self._adapters_own(f"{module.path}.lora_up", lora.up.shape)
        low = module.node("Gather", down, ids)
        y = module.add(module.node("MatMul", low, up, transpose_b=1), y)
        if lora.magnitude is None:
            return y
        # With the cast, the passes leave the scale unread, and do not fuse it into the layer.
        scale = self._adapters_own(f"{module.path}.dora_scale", (width,))
        return module.compute(["mul", ["cast", y], scale])

    def layer_norm(self, name: str, x: Value, width: int, eps: float, bias: bool = True) -> Value:
        """Apply an `nn.LayerNorm` to the last axis."""
        module = self.within(name)
        weight = module.parameter("weight", width)
        if not bias:
            return module.node("LayerNormalization", x, weight, epsilon=eps)
        y = module.node("LayerNormalization", x, weight, module._bias((width,)), epsilon=eps)
        return module.node("AdapterShift", y, path=module.path, width=width)

    def rms_norm(self, name: str, x: Value, width: int, eps: float) -> Value:
        """Apply an `nn.RMSNorm` to the last axis."""
        module = self.within(name)
        return module.node("RMSNormalization", x, module.parameter("weight", width), epsilon=eps)

    def _bias(self, weight_shape: tuple[int, ...]) -> Value:
        """Return this module's bias. One that an adapter trained without the weight is a term."""
        adapter, path, shape = self.adapter, f"{self.path}.bias", weight_shape[:1]
        saves_bias = adapter and adapter.saves(path, shape)
        if adapter and saves_bias and adapter.saves(f"{self.path}.weight", weight_shape):
            return self._adapters_own(path, shape)
        return self._from_checkpoint(path, shape)

    def _from_checkpoint(self, name: str, shape: tuple[int, ...]) -> Value:
        read = partial(self.tensors.stored, name, shape)
        return self.records.constant(self.tensors.prefix + name, read)

    def _adapters_own(self, name: str, shape: tuple[int, ...]) -> Value:
        assert self.adapter
        read = partial(self.adapter.own_tensor, name, self.tensors.read)
        ones = partial(np.ones, shape, FLOAT32)
        return self.records.constant(ADAPTERS_OWN + name, ones if self.is_template else read)
