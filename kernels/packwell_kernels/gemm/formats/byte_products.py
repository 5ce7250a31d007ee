"""How each target multiplies four bytes of weights by four of inputs, in every 32-bit lane."""

from dataclasses import dataclass

from packwell_kernels.codegen.types import I8, I16, I32, U8, U16, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.gemm.operands import add_dot_product
from packwell_kernels.targets import Target


@dataclass(frozen=True)
class ByteProducts:
    """Adds products up in 32 bits where the target has a dot product of bytes, and else in 16."""

    target: Target

    @property
    def sum_type(self) -> Type:
        return I32 if self.target.dot.bits == 8 else I16

    @property
    def weight_offset(self) -> int:
        """What is added to each weight. On x86 one factor must be unsigned."""
        return 0 if self.sum_type == I32 and self.target.dot.signed_input else 128

    @property
    def spare_registers(self) -> int:
        """Those that a product needs on its way to a sum."""
        return 0 if self.target.dot.accumulates else 1

    def accumulate(self, total: Value, weights: Value, inputs: Value) -> Value:
        """Add the products of two vectors of words to `total`."""
        weights, inputs = weights.view(U8 if self.weight_offset else I8), inputs.view(I8)
        if self.sum_type == I32:
            return add_dot_product(self.target.dot, total, weights, inputs)
        if name := self.target.byte_pairs:
            # LLVM would regroup these additions until the sums spill.
            return (total + total.emitter.intrinsic(name, total.type, weights, inputs)).opaque()
        weights, inputs = weights.view(U16), inputs.view(I16)
        low = (weights & 0xFF).view(I16) * (inputs << 8 >> 8)
        return total + low + (weights >> 8).view(I16) * (inputs >> 8)

    def widened(self, total: Value) -> Value:
        """Return a block's sums in 32 bits."""
        if self.sum_type == I32:
            return total
        return add_dot_product(self.target.dot, total.view(I32).like(0), total, total.like(1))
