"""Simplifies the Quantize and Dequantize nodes that are not part of a layer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.formulas import flattened
from packwell.graph.operations.quantization import dequantize_expression, quantize_expression

# These choose among their input's elements, so they commute with quantization.
_SELECTIONS = "DepthToSpace Flatten MaxPool Reshape Resize Slice Squeeze Transpose Unsqueeze"


class QuantizationParameters(NamedTuple):
    """Holds the one scale and zero point of a whole 8-bit tensor."""

    dtype: np.dtype
    scale: float
    zero_point: int

    @classmethod
    def of(cls, node: Node | None, op: str) -> "QuantizationParameters | None":
        """Return the parameters of `node` if it is an `op` that the integer kernels can take."""
        if node is None or node.op != op:
            return None
        scale, zero_point = node.constant(1), node.constant(2)
        if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
            return None
        if zero_point.dtype.itemsize != 1 or not are_normal(scale):
            return None
        return cls(zero_point.dtype, scale.item(), zero_point.item())


def are_normal(scales: np.ndarray) -> bool:
    """Return whether all scales are positive, and are normal numbers in f32."""
    limits = np.finfo(np.float32)
    return bool(((scales >= limits.tiny) & (scales <= limits.max)).all())


def sign_flip(weights_type: np.dtype, input_type: np.dtype) -> np.uint8:
    """Return the bits to flip in 8-bit weights and zero points, to give them the input's type.

    The kernels take one type for both, and int8 and uint8 are 128 apart.
    """
    return np.uint8(0 if weights_type == input_type else 0x80)


def skip_requantization(graph: Graph) -> None:
    """Run a selection between a Dequantize and the matching Quantize on the integers."""
    producers = graph.producers()
    for position, node in enumerate(graph.nodes):
        encoding = QuantizationParameters.of(node, "Quantize")
        selection = producers.get(node.operands[0]) if encoding else None
        if not selection or selection.op not in _SELECTIONS.split() or len(selection.outputs) > 1:
            continue
        source = producers.get(selection.operands[0])
        if not source or QuantizationParameters.of(source, "Dequantize") != encoding:
            continue
        if selection.attributes.get("mode") != "linear":  # A linear Resize makes new values.
            inputs = [source.inputs[0], *selection.inputs[1:]]
            graph.nodes[position] = replace(selection, inputs=inputs, outputs=node.outputs)
    graph.prune()


def decompose_quantization(graph: Graph) -> None:
    """Turn the nodes that have one scale into formulas, which fuse with their neighbours."""
    expressions = {"Quantize": quantize_expression, "Dequantize": dequantize_expression}
    for node in graph.nodes:
        if node.op not in expressions:
            continue
        arrays = (node.constant(1), node.constant(2))
        numbers = [Value.of(a.reshape(())) for a in arrays if a is not None and a.size == 1]
        if len(numbers) == 2:
            scale, zero_point = numbers
            expression = expressions[node.op](node.inputs[0], scale, zero_point, node.output.dtype)
            formula, leaves = flattened(expression)
            node.inputs = [v if isinstance(v, Value) else Value.of(v, np.float32) for v in leaves]
            node.op = "Map"
            node.attributes = {"formula": formula, "dtype": node.output.dtype.name}
