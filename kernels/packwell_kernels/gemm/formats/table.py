"""The table of the formats in which a fully connected layer of floats can keep its weights."""

from dataclasses import dataclass
from typing import TypeAlias

from packwell_kernels.datatypes import BFLOAT16, NARROW_FLOATS, DataType
from packwell_kernels.gemm.formats.bfloat16 import Bfloat16Panels
from packwell_kernels.gemm.formats.int8 import Int8Panels
from packwell_kernels.gemm.formats.low_bit import LowBit
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.targets import Target


@dataclass(frozen=True)
class NarrowFloats:
    """Weights of 16 bits, which the micro-kernel widens exactly.

    With `may_round_inputs`, a CPU that multiplies in bf16 does so instead.
    """

    weights: DataType
    may_round_inputs: bool = False

    @property
    def name(self) -> str:
        return self.weights.name

    def panels(self, target: Target, dtype: DataType, columns: int, inputs: int) -> Panels:
        if self.may_round_inputs and target.has_bf16:
            return Bfloat16Panels(target, dtype, columns, inputs)
        return Panels(target, Operands(dtype, narrow_weights=self.weights), 1, columns, 1, inputs)


@dataclass(frozen=True)
class Int8:
    """Weights of 8 bits, which multiply inputs that are quantized as the layer runs."""

    name = "int8"

    def panels(self, target: Target, dtype: DataType, columns: int, inputs: int) -> Panels:
        return Int8Panels(target, dtype, columns, inputs)


WeightFormat: TypeAlias = NarrowFloats | Int8 | LowBit
"""Its `name` is part of a cache key, and never changes."""

EXACT_FORMATS = {dtype: NarrowFloats(row) for dtype, row in NARROW_FLOATS.items()}
"""The format for weights that a file holds in each type."""

PRECISION_FORMATS: dict[str, WeightFormat] = {
    "int8": Int8(),
    "bf16": NarrowFloats(BFLOAT16, may_round_inputs=True),
}
