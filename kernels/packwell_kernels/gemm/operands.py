"""The input and weight types that the micro-kernel multiplies, for each data type and target."""

from dataclasses import dataclass

from packwell_kernels.codegen.types import F32, I8, I32, Type
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import DataType
from packwell_kernels.targets import DotProduct


@dataclass(frozen=True)
class Operands:
    """How one step multiplies `depth` inputs: 32 bits of small integers, or mostly one float."""

    dtype: DataType
    dot: DotProduct | None = None
    offset_weights: bool = False  # their zero points are not the middle of the type
    column_lanes: int = 1  # Few float columns take several lanes each, for as many inputs a step.
    narrow_weights: DataType | None = None

    @property
    def weights(self) -> DataType:
        return self.narrow_weights or self.dtype

    @property
    def depth(self) -> int:
        return self.dot.depth if self.dot else self.column_lanes

    @property
    def staged(self) -> Type:
        """The type of the inputs that the micro-kernel reads."""
        return Type("i" if self.dot.signed_input else "u", self.dot.bits) if self.dot else F32

    @property
    def subtracts_offsets(self) -> bool:
        """Whether weights lose their zero point as they are loaded, which needs 16-bit lanes."""
        return self.offset_weights and self.staged.bits == 16

    @property
    def sums_inputs(self) -> bool:
        """Whether weights keep their zero point, and the sum of the inputs corrects for it."""
        return self.offset_weights and self.staged.bits == 8

    @property
    def header_rows(self) -> int:
        """The rows before a panel's weights: the biases, and then any zero points."""
        return 2 if self.offset_weights else 1

    def input_shift(self, zero_point: int) -> int:
        """What staging adds to each input, to bring it into the range of `staged`."""
        if self.staged.bits != 8:
            return -zero_point
        return (128 if self.staged.kind == "u" else 0) - middle(self.dtype)

    def load_weights(self, pointer: Pointer, lanes: int) -> Value:
        if not self.dot:
            return self.weights.load(pointer, lanes)
        return pointer.view(I8).load(lanes * self.depth).to(Type("i", self.dot.bits))

    def load_inputs(self, pointer: Pointer, lanes: int) -> Value:
        """One step's inputs, repeated for each column of a vector."""
        if self.column_lanes == 1:
            return pointer.load().splat(lanes)
        return pointer.load(self.depth).shuffle([n % self.depth for n in range(lanes)])

    def column_sums(self, total: Value) -> Value:
        """Add up the lanes of each column. The columns then repeat to fill the vector."""
        lanes = total.type.lanes
        for _ in range(self.column_lanes.bit_length() - 1):
            even, odd = ([(2 * n + first) % lanes for n in range(lanes)] for first in (0, 1))
            total = total.shuffle(even) + total.shuffle(odd)
        return total

    def accumulate(self, total: Value, inputs: Value, weights: Value) -> Value:
        """Emit one multiply-add step."""
        if not self.dot:
            return inputs.multiply_add(weights, total)
        return add_dot_product(self.dot, total, inputs.view(self.staged), weights)


def add_dot_product(dot: DotProduct, total: Value, first: Value, second: Value) -> Value:
    """Multiply small integers, and add each `dot.depth` neighbours to one lane of `total`."""
    if dot.intrinsic is None:
        products = first.to(I32) * second.to(I32)
        parts = (range(start, products.type.lanes, dot.depth) for start in range(dot.depth))
        part, *others = map(products.shuffle, parts)
        return total + sum(others, part)
    if dot.accumulates:
        return total.emitter.intrinsic(dot.intrinsic, total.type, total, first, second)
    return total + total.emitter.intrinsic(dot.intrinsic, total.type, first, second)


def middle(dtype: DataType) -> int:
    """The stored value that becomes 0 in a signed byte."""
    return int(dtype.limits[0]) + 128
