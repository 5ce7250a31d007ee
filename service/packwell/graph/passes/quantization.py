"""The passes on Quantize and Dequantize nodes that are not part of a layer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.formulas import flattened
from packwell.graph.operations.quantization import dequantize_expression, quantize_expression

# These choose among their input's elements, so they commute with quantization.
_SELECTIONS = "DepthToSpace Flatten MaxPool Reshape Resize Slice Squeeze Transpose Unsqueeze"


class QuantizationParameters(NamedTuple):
    """One scale and zero point for a whole 8-bit tensor."""

    dtype: np.dtype
    scale: float
    zero_point: int

    @classmethod
    def of(cls, node: Node | None, op: str) -> "QuantizationParameters | None":
        """Read them from `node`, if it is an `op` whose parameters the integer kernels take."""
        if node is None or node.op != op:
            return None
        scale, zero_point = node.constant(1), node.constant(2)
        if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
            return None
        if zero_point.dtype.itemsize != 1 or not are_normal(scale):
            return None
        return cls(zero_point.dtype, scale.item(), zero_point.item())


def are_normal(scales: np.ndarray) -> bool:
    limits = np.finfo(np.float32)
    return bool(((scales >= limits.tiny) & (scales <= limits.max)).all())


def skip_requantization(graph: Graph) -> None:
    """Run a selection between a Dequantize and the matching Quantize on the integers."""
    producers = graph.producers()
    for position, node in enumerate(graph.nodes):
        encoding = QuantizationParameters.of(node, "Quantize")
        selection = producers.get(node.operands[0]) if encoding else None
        if not selection or selection.op not in _SELECTIONS.split() or len(selection.outputs) > 1:
            continue
        source = producers.get(selection.operands[0])
        interpolates = selection.attributes.get("mode") == "linear"
        if (
            source
            and QuantizationParameters.of(source, "Dequantize") == encoding
            and not interpolates
        ):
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
            expression = expressions[node.op](
                node.inputs[0], numbers[0], numbers[1], node.output.dtype
            )
            formula, leaves = flattened(expression)
            node.inputs = [v if isinstance(v, Value) else Value.of(v, np.float32) for v in leaves]
            node.op, node.attributes = "Map", {"formula": formula, "dtype": node.output.dtype.name}
