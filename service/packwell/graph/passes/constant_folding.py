"""The pass that computes what does not depend on the inputs, with the same bits on every CPU."""

from functools import cache

import numpy as np

from packwell.graph.ir import Graph, Node, Value, pointwise
from packwell.graph.load_meter import LoadMeter
from packwell.graph.lowering.builder import FLOAT32
from packwell.graph.lowering.constant_folder import ConstantFolder
from packwell.graph.lowering.operations import folds, lower
from packwell.graph.lowering.views import View
from packwell.graph.magnitudes import is_moderate
from packwell.operators.parameters import error_context

# Where a mean is so many deviations from 0, x * scale + shift would cancel too many bits.
_FARTHEST_MEAN = 2.0**16


def fold_constants(graph: Graph, meter: LoadMeter) -> dict[Value, Node]:
    """Fold nodes of constants. Return the Dequantize node of each dequantized constant."""
    folder, views = ConstantFolder(meter), cache(lambda value: View.of(value.data))
    origins, remaining = {}, []
    for node in graph.nodes:
        if not folds(node) or any(value.data is None for value in node.operands):
            remaining.append(node)
            continue
        inputs = [None if value is None else views(value) for value in node.inputs]
        for value, view in zip(node.outputs, lower(folder, node, inputs), strict=True):
            with error_context(node.label):
                value.data, value.rank = folder.arranged(view).array(), view.rank
        if node.op == "Dequantize":
            origins[node.output] = node
    graph.nodes = remaining
    return origins


def inline_captured_constants(node: Node) -> None:
    """Tell a node's bodies what is now known of the outer values that they read."""
    if not (count := node.bodies and node.attributes["captured"]):
        return
    outer = node.operands[-count:]
    for body in node.bodies.values():
        for port, value in zip(body.inputs[-count:], outer, strict=True):
            port.value.data, port.value.rank = value.data, value.rank
        body.inputs[-count:] = [port for port in body.inputs[-count:] if port.value.data is None]
    node.inputs[-count:] = kept = [value for value in outer if value.data is None]
    node.attributes["captured"] = len(kept)


def fold_normalization(graph: Graph, meter: LoadMeter) -> None:
    """Turn each BatchNormalization into a scale and a shift, which its neighbours can fuse."""
    for position, node in enumerate(graph.nodes):
        if node.op != "BatchNormalization":
            continue
        x, *parameters = node.operands
        meter.charge_numpy(8 * sum(v.data.size for v in parameters if v.data is not None))
        arrays = [value.data.astype(np.float64) for value in parameters if value.data is not None]
        if (
            len(arrays) < 4
            or not x.rank
            or x.rank < 2
            or {a.shape for a in arrays} != {(arrays[0].size,)}
        ):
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
