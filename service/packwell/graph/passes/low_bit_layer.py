"""Makes a layer of MatMulLowBit, whose weights have a few bits and a scale for each block."""

from dataclasses import dataclass

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import Node, Value
from packwell.graph.passes.fused_layer import FusedLayer
from packwell_kernels.gemm.formats.low_bit import LowBit
from packwell_kernels.runtime.program import divide_up, round_up


@dataclass
class LowBitLayer(FusedLayer):
    """Holds such a layer, with its weights as the words of `LowBit`, and what is fused into it."""

    @classmethod
    def of(cls, node: Node, dequantizers: dict[Value, Node]) -> "LowBitLayer | None":
        """Start a layer from a node. Nothing else computes MatMulLowBit, so this may raise."""
        if node.op != "MatMulLowBit":
            return None
        x, *constants = node.operands
        if not all(value.is_constant for value in constants):
            raise UnsupportedParameter("its weights, scales and zero points must be constants")
        format_, outputs = _format(node), node.attributes["columns"]
        blocks = divide_up(node.attributes["depth"], format_.block)
        codes = _shaped("B", constants[0], outputs, blocks, format_.block * format_.bits // 8)
        scales = _shaped("scales", constants[1], outputs, blocks)
        zero_points = None
        if format_.has_zero_points:
            zero_points = _zero_points(constants[2], outputs, blocks, format_.bits)
        return cls(node, dequantizers, x, Value.of(format_.words(codes, scales, zero_points)), {})

    @property
    def packed_bytes(self) -> int:
        return self.given_weights.nbytes // self.channels * round_up(self.channels, 16)

    @property
    def _stays_narrow(self) -> bool:
        return True

    def node(self, output: Value) -> Node:
        layer, format_ = super().node(output), _format(self.original)
        fields = [format_.bits, format_.block, format_.has_zero_points]
        layer.attributes["low_bit"] = [self.original.attributes["depth"], *fields]
        return layer


def _format(node: Node) -> LowBit:
    return LowBit(node.attributes["bits"], node.attributes["block"], bool(node.input(3)))


def _zero_points(given: Value, outputs: int, blocks: int, bits: int) -> np.ndarray:
    """Return them by [output, block]. Bytes hold several each, from the low bits up."""
    if given.dtype != np.uint8:
        return _shaped("zero_points", given, outputs, blocks)
    packed = _shaped("zero_points", given, outputs, divide_up(blocks * bits, 8), 1)
    codes = packed >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(codes.reshape(outputs, -1)[:, :blocks])


def _shaped(name: str, constant: Value, *shape: int) -> np.ndarray:
    """Return a constant in this shape. Older files have some of the axes merged."""
    leading = constant.shape[0] if len(constant.shape) > 1 else shape[0]
    if constant.size != np.prod(shape, dtype=object) or leading != shape[0]:
        raise InvalidParameter(
            f"{name} has shape {list(constant.shape)}, and K, N, bits and block_size "
            f"call for {list(shape)}"
        )
    return np.reshape(np.asarray(constant.data), shape)
