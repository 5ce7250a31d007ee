"""Computes what does not depend on the inputs, with the same bits on every CPU."""

from contextlib import suppress

import numpy as np

from packwell.errors import Error
from packwell.graph.evaluation import Evaluator
from packwell.graph.ir import FLOAT32, Graph, Node, Value, pointwise
from packwell.graph.load_meter import LoadMeter
from packwell.graph.magnitudes import is_moderate
from packwell.graph.operations.properties import is_foldable

# Where a mean is so many deviations from 0, x * scale + shift would cancel too many bits.
_FARTHEST_MEAN = 2.0**16
_REARRANGEMENTS = (
    "Gather",
    "MoveAxis",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def fold_constants(graph: Graph, meter: LoadMeter, is_body: bool) -> dict[Value, Node]:
    """Fold nodes of constants. Return the Dequantize node of each dequantized constant.

    A node that fails within a branch or a loop stays, so that only a run that reaches it fails.
    """
    evaluator = Evaluator(meter)

    def fold(node: Node) -> None:
        for value, array in zip(node.outputs, evaluator.evaluate(node), strict=True):
            value.data, value.rank = array, array.ndim
        if node.op in _REARRANGEMENTS and (x := node.operands[0]).is_widened:
            for value in node.outputs:  # They hold nothing but its values, and so stay as narrow.
                value.data = np.asarray(value.data, x.stored_dtype)

    dequantizers, remaining = {}, []
    for node in graph.nodes:
        if is_foldable(node) and all(value.is_constant for value in node.operands):
            if is_body:
                # With the limits, so that a stored model's next import leaves the same nodes.
                with suppress(Error), meter.enforcing_limits():
                    fold(node)
            else:
                fold(node)
        if not node.output.is_constant:
            remaining.append(node)
        elif node.op == "Dequantize":
            dequantizers[node.output] = node
    graph.nodes = remaining
    return dequantizers


def inline_captured_constants(node: Node) -> None:
    """Give a node's bodies the ranks of the outer values that they read, and the constants."""
    count = node.attributes["captured"] if node.bodies else 0
    if not count:
        return
    outer = node.operands[-count:]
    for body in node.bodies.values():
        for port, value in zip(body.inputs[-count:], outer, strict=True):
            port.value.take_data_of(value)
        body.inputs[-count:] = [port for port in body.inputs[-count:] if not port.value.is_constant]
    node.inputs[-count:] = kept = [value for value in outer if not value.is_constant]
    node.attributes["captured"] = len(kept)


def fold_normalization(graph: Graph, meter: LoadMeter) -> None:
    """Turn each BatchNormalization into a scale and a shift, which its neighbours can fuse."""
    for position, node in enumerate(graph.nodes):
        if node.op != "BatchNormalization":
            continue
        x, *parameters = node.operands
        meter.charge_numpy(8 * sum(v.data.size for v in parameters if v.data is not None))
        arrays = [value.data.astype(np.float64) for value in parameters if value.data is not None]
        are_vectors = len(arrays) == 4 and all(a.shape == (arrays[0].size,) for a in arrays)
        if not are_vectors or x.rank is None or x.rank < 2:
            continue
        gain, bias, mean, variance = (a.reshape(-1, *[1] * (x.rank - 2)) for a in arrays)
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + np.float32(node.attributes.get("epsilon", 1e-5)))
            shift = bias - mean * scale
            if not is_moderate(scale, shift) or (abs(mean * scale) > _FARTHEST_MEAN).any():
                continue
        meter.charge(8 * scale.size)
        constants = [Value.of(scale, FLOAT32), Value.of(shift, FLOAT32)]
        graph.nodes[position] = pointwise("affine", [x, *constants], node.output, node.label)
