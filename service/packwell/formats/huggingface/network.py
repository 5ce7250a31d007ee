"""Writes a graph in the terms of PyTorch's modules, whose weights a checkpoint has by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packwell.formats.huggingface.adapter_weights import AdapterWeights, dora_scale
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
        return Value.of(self._tensor(name, *shape))

    def node(
        self, op: str, x: Value, *others: Value | Sequence[int] | int, **attributes: Any
    ) -> Value:
        """Add an operation of the IR. Its result has the type of `x`, unless `dtype` names one."""
        inputs = [x, *(n if isinstance(n, Value) else Value.of(n, INT64) for n in others)]
        result = Value(np.dtype(attributes.get("dtype", x.dtype)))
        label = f"{op} in {self.path or 'the model'}"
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
        own_weight = module._saved("weight", outputs, inputs)
        weight = module.parameter("weight", outputs, inputs)
        y = module.node("MatMul", x, weight, transpose_b=1)
        wanted_bias = packed_bias = np.zeros(outputs, FLOAT32)
        if bias:
            wanted_bias = packed_bias = module._tensor("bias", outputs)
            if own_weight is None:
                packed_bias = self.tensors.read(f"{module.path}.bias", (outputs,))
            y = module.add(y, Value.of(packed_bias))
        if not self.adapter:
            return y
        scale = None
        if lora := self.adapter.lora(module.path, inputs, outputs, is_embedding=False):
            self.adapter.add_layer(module.path, weight)
            scale = dora_scale(lora, module._tensor("weight", outputs, inputs))
        if scale is None and np.array_equal(wanted_bias, packed_bias):
            return y
        scale = np.ones(outputs, FLOAT32) if scale is None else scale
        shift = wanted_bias - scale * packed_bias
        # With the cast, the passes do not fold these into the weights that the base shares.
        return module.compute(["affine", ["cast", y], Value.of(scale), Value.of(shift)])

    def embedding(self, name: str, ids: Value, rows: int, width: int) -> Value:
        """Apply an `nn.Embedding`. An id outside its table is an error of the run."""
        module = self.within(name)
        table = module._tensor("weight", rows, width)
        y = module.node("Gather", Value.of(table), ids)
        lora = self.adapter and self.adapter.lora(module.path, rows, width, is_embedding=True)
        if not lora:
            return y
        low = module.node("Gather", Value.of(np.ascontiguousarray(lora.down.T)), ids)
        up = Value.of(lora.scaling * lora.up, FLOAT32)
        y = module.add(module.node("MatMul", low, up, transpose_b=1), y)
        scale = dora_scale(lora, table.T)
        return y if scale is None else module.compute(["mul", y, Value.of(scale)])

    def layer_norm(self, name: str, x: Value, width: int, eps: float, bias: bool = True) -> Value:
        """Apply an `nn.LayerNorm` to the last axis."""
        module = self.within(name)
        parts = ["weight", "bias"] if bias else ["weight"]
        parameters = [module.parameter(part, width) for part in parts]
        return module.node("LayerNormalization", x, *parameters, epsilon=eps)

    def rms_norm(self, name: str, x: Value, width: int, eps: float) -> Value:
        """Apply an `nn.RMSNorm` to the last axis."""
        module = self.within(name)
        return module.node("RMSNormalization", x, module.parameter("weight", width), epsilon=eps)

    def _saved(self, name: str, *shape: int) -> np.ndarray | None:
        return self.adapter.saved(self.within(name).path, shape) if self.adapter else None

    def _tensor(self, name: str, *shape: int) -> np.ndarray:
        saved = self._saved(name, *shape)
        return self.tensors.read(self.within(name).path, shape) if saved is None else saved
