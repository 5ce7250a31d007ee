"""Describes the Layer operation, a convolution or a matrix product with constant weights."""

import numpy as np

from packwell.graph.ir import Node
from packwell_kernels.gemm.epilogue import INPUT_SCALE, INPUT_ZERO_POINT

ADAPTER_SLOT = "adapter_slot"
"""A layer that adapters may change has this attribute: its place among each adapter's terms."""
LINEAR_STAGES = (INPUT_ZERO_POINT, INPUT_SCALE, "affine")
"""The epilogue stages that only scale and shift a layer's sums."""


def layer_identity(node: Node) -> str:
    """Return a text that is equal for two Layer nodes if they share one cache entry."""
    layer = node.attributes
    window = layer["window"]
    digests = [layer[name].digest for name in ("weights", "bias") if layer[name]]
    steps = [[1, 1, *window.get(name, ())][-2:] for name in ("strides", "dilations")]
    quantization = layer.get("quantization", {})
    zero_points = (
        quantization.get("input_zero_point"),
        np.asarray(quantization.get("weights_zero_point")).tolist(),
        layer.get("weights_zero_points"),
    )
    return repr((layer["kind"], layer["groups"], digests, steps, zero_points))
