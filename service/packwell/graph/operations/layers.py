"""The attributes of a Layer node, which is a convolution or a product with constant weights."""

from typing import NamedTuple

import numpy as np

from packwell.graph.ir import Node
from packwell_kernels.gemm.epilogue import (
    INPUT_SCALE,
    INPUT_ZERO_POINT,
)
from packwell_kernels.gemm.low_rank import Factors

LINEAR_STAGES = (INPUT_ZERO_POINT, INPUT_SCALE, "affine")


class LayerLowRank(NamedTuple):
    factors: Factors
    offset: int  # among the adapter's packed factors


def layer_identity(node: Node) -> str:
    """A text that is equal for two Layer nodes if they are one entry of a cache."""
    layer, window = node.attributes, node.attributes["window"]
    digests = [layer[name].digest for name in ("weights", "bias") if layer[name]]
    steps = [[1, 1, *window.get(name, ())][-2:] for name in ("strides", "dilations")]
    quantization = layer.get("quantization", {})
    zeros = (
        quantization.get("input_zero_point"),
        np.asarray(quantization.get("weights_zero_point")).tolist(),
        layer.get("weights_zero_points"),
    )
    return repr((layer["kind"], layer["groups"], digests, steps, zeros))
