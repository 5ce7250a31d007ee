"""Makes a layer of MatMulInteger or ConvInteger, as dynamic quantization writes them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from packwell.graph.ir import FLOAT32, Node, Value
from packwell.graph.operations.windows import window_of
from packwell.graph.passes.fused_layer import FusedLayer
from packwell.graph.passes.quantization import sign_flip
from packwell_kernels.gemm.epilogue import INPUT_SCALE, Stage, zero_point_correction


@dataclass
class IntegerLayer(FusedLayer):
    """Holds a layer with 8-bit weights and int32 sums, and what is fused into it.

    The run may compute its input's zero point and scale, so the epilogue applies them.
    """

    weights_zero_points: tuple[int, ...] = ()
    input_scale: Value | None = None

    @classmethod
    def of(cls, node: Node, dequantizers: dict[Value, Node]) -> "IntegerLayer | None":
        """Start a layer from a node, or return None unless the integer kernels can take it."""
        if node.op not in ("ConvInteger", "MatMulInteger"):
            return None
        integers = node.constant(1)
        if integers is None:
            return None
        x = node.operands[0]
        zero_point = node.constant(3) if node.input(3) else np.zeros(1, integers.dtype)
        is_matrix = node.op == "MatMulInteger"
        if zero_point is None or (is_matrix and integers.ndim != 2) or not integers.size:
            return None
        if (input_zero_point := node.input(2)) and not _is_one_value(input_zero_point):
            return None
        window = {} if is_matrix else window_of(integers.shape, node.attributes)
        flip = sign_flip(integers.dtype, x.dtype)
        flipped = (integers.view(np.uint8) ^ flip).view(x.dtype)
        zero_points = (zero_point.reshape(-1).view(np.uint8) ^ flip).view(x.dtype)
        layer = cls(node, dequantizers, x, Value.of(flipped), window)
        weights = layer.read_weights()
        if zero_points.size not in (1, layer.channels) or zero_point.ndim > 1:
            return None
        sums = weights.sum((2, 3, 4), np.int64).reshape(-1)
        layer.stages = [zero_point_correction(sums - zero_points * np.int64(weights[0, 0].size))]
        layer.weights_zero_points = tuple(zero_points.tolist())
        return layer

    def absorb_scale(self, factor: Value, producers: Mapping[Value, Node]) -> bool:
        """Fuse the multiplication of the sums by `factor`, and return whether that was possible.

        The factor must be a constant for each channel, a scalar, or the product of the two.
        """
        producer = producers.get(factor)
        if producer and producer.function == "mul":
            first, second = producer.operands
        else:
            first, second = factor, Value.of(1, FLOAT32)
        constant, scalar = (first, second) if first.is_constant else (second, first)
        if not self.varies_by_channel(constant):
            return False
        by_channel = self.exact(constant).reshape(-1)
        if not _is_one_value(scalar) or (scalar.rank or 0) > self.rank:
            return False
        self.input_scale = scalar
        self.stages.append(Stage(INPUT_SCALE, (by_channel,)))
        return True

    def node(self, output: Value) -> Node:
        """Make the Layer node, whose inputs end with its input's zero point and scale."""
        layer = self._layer_node(
            output,
            self.given_weights.converted(self.conversion.convert),
            None,
            stages=self._stages_attribute,
            weights_zero_points=list(self.weights_zero_points),
        )
        zero_point = self.original.input(2) or Value.of(0, self.x.dtype)
        layer.inputs = [self.x, self.residual, zero_point, *filter(None, [self.input_scale])]
        return layer


def _is_one_value(value: Value) -> bool:
    return value.size == 1 if value.is_constant else value.rank == 0
