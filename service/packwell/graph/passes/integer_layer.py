"""A layer of MatMulInteger or ConvInteger, as dynamic quantization writes them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from packwell.graph.ir import FLOAT32, Node, Value
from packwell.graph.operations.windows import window_of
from packwell.graph.passes.fused_layer import FusedLayer
from packwell_kernels.gemm.epilogue import INPUT_SCALE, Stage, zero_point_correction


@dataclass
class IntegerLayer(FusedLayer):
    """Its input's zero point and scale may come with the run, so the epilogue applies them."""

    weights_zero_points: tuple[int, ...] = ()
    input_scale: Value | None = None

    @classmethod
    def of(cls, node: Node, origins: dict[Value, Node]) -> "IntegerLayer | None":
        if (
            node.op not in ("ConvInteger", "MatMulInteger")
            or (integers := node.constant(1)) is None
        ):
            return None
        x, zero_point = (
            node.operands[0],
            node.constant(3) if node.input(3) else np.zeros(1, integers.dtype),
        )
        is_matrix = node.op == "MatMulInteger"
        if zero_point is None or (is_matrix and integers.ndim != 2) or not integers.size:
            return None
        if (given := node.input(2)) and not _is_one_value(given):
            return None
        window = {} if is_matrix else window_of(integers.shape, node.attributes)
        # The kernels take weights of the input's type, and the other 8-bit type is 128 away.
        flip = np.uint8(0 if integers.dtype == x.dtype else 0x80)
        flipped, zero_points = (
            (each.view(np.uint8) ^ flip).view(x.dtype)
            for each in (integers, zero_point.reshape(-1))
        )
        layer = cls(node, origins, x, Value.of(flipped), window)
        weights = layer.read_weights()
        if zero_points.size not in (1, layer.channels) or zero_point.ndim > 1:
            return None
        sums = weights.sum((2, 3, 4), np.int64).reshape(-1)
        layer.stages = [zero_point_correction(sums - zero_points * np.int64(weights[0, 0].size))]
        layer.weights_zero_points = tuple(zero_points.tolist())
        return layer

    def absorb_scale(self, factor: Value, producers: Mapping[Value, Node]) -> bool:
        """Fuse the product of the sums, as f32, by `factor`: a constant, or one times a scalar."""
        maker = producers.get(factor)
        parts = maker.operands if maker and maker.function == "mul" else [factor]
        one = Value.of(1, FLOAT32)
        given, constant = sorted([*parts, one][:2], key=lambda value: value.is_constant)
        if given.is_constant:
            given, constant = constant, given
        by_channel = self.by_channel(constant)
        if by_channel is None or not _is_one_value(given) or (given.rank or 0) > self.rank:
            return False
        self.input_scale = given
        self.stages.append(Stage(INPUT_SCALE, (by_channel,)))
        return True

    def node(self, output: Value) -> Node:
        layer = self.layer(
            output,
            self.given_weights.converted(self.conversion.convert),
            None,
            stages=self.listed_stages,
            weights_zero_points=list(self.weights_zero_points),
        )
        zero_point = self.original.input(2) or Value.of(0, self.x.dtype)
        layer.inputs = [self.x, self.residual, zero_point, *filter(None, [self.input_scale])]
        return layer


def _is_one_value(value: Value) -> bool:
    return value.size == 1 if value.is_constant else value.rank == 0
