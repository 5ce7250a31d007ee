"""The table of data types for layers: how each is stored, and converted to 32-bit lanes."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from packwell_kernels.codegen.types import F16, F32, I8, I32, U8, U16, U32, Type
from packwell_kernels.codegen.values import Pointer, Value

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class DataType:
    """A row of the table. Kernels load the `stored` type, and compute in the `computed` one."""

    name: str
    numpy: np.dtype[Any]
    stored: Type  # f16 travels as bits, because not every target has the type
    computed: Type

    @property
    def quantized(self) -> bool:
        return self.computed == I32

    @property
    def size(self) -> int:
        return self.stored.size

    @property
    def bias(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if self.quantized else np.float32)

    @property
    def limits(self) -> tuple[float, float]:
        if not self.quantized:
            return -np.inf, np.inf
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def load(self, pointer: Pointer, lanes: int = 1) -> Value:
        return self.widen(pointer.load(lanes))

    def widen(self, stored: Value) -> Value:
        """Convert stored values to the computed type."""
        if self.stored != U16:
            return stored.to(self.computed)
        if stored.emitter.target.converts_f16:
            return stored.view(F16).to(F32)
        return _half_to_single(stored)

    def narrow(self, computed: Value) -> Value:
        """Convert to the stored type. Floats round to nearest even; integers must be in range."""
        if self.stored != U16:
            return computed.to(self.stored)
        if computed.emitter.target.converts_f16:
            return computed.to(F16).view(U16)
        return _single_to_half(computed)


class _Bfloat16(DataType):
    """The upper half of an f32."""

    def widen(self, stored: Value) -> Value:
        return (stored.to(U32) << 16).view(F32)

    def narrow(self, computed: Value) -> Value:
        bits = computed.view(U32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return computed.is_nan().select(0x7FC0, nearest_even).to(U16)


DATATYPES = {
    row.name: row
    for row in (
        DataType("f32", np.dtype(np.float32), F32, F32),
        DataType("f16", np.dtype(np.float16), U16, F32),
        DataType("qs8", np.dtype(np.int8), I8, I32),
        DataType("qu8", np.dtype(np.uint8), U8, I32),
    )
}
FLOAT32 = DATATYPES["f32"]
INT32 = DataType("i32", np.dtype(np.int32), I32, I32)
"""Only ever a result: the sums of an integer layer, as they are."""
BFLOAT16 = _Bfloat16("bf16", np.dtype(ml_dtypes.bfloat16), U16, F32)
"""Only for weights and casts: no layer reads or writes it."""
NARROW_FLOATS = {row.numpy: row for row in (DATATYPES["f16"], BFLOAT16)}
"""The floats that widen to f32 exactly, by their NumPy types."""

_EXPONENT_GAP = (127 - 15) << 23  # between the biases of f32 and f16


def _half_to_single(half: Value) -> Value:
    bits = half.to(U32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _EXPONENT_GAP
    subnormal = (magnitude.view(I32).to(F32) * 2.0**-24).view(U32)
    finite = (magnitude < 0x0400).select(subnormal, normal)
    single = (magnitude >= 0x7C00).select(normal + _EXPONENT_GAP, finite)
    return (single | ((bits & 0x8000) << 16)).view(F32)


def _single_to_half(single: Value) -> Value:
    magnitude = abs(single)
    bits = magnitude.view(U32)
    normal = (bits - _EXPONENT_GAP + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5 an f32 has the spacing of f16's subnormals, so the addition does the rounding.
    subnormal = (magnitude + 0.5).view(U32) - 0x3F000000
    half = (magnitude < 2.0**-14).select(subnormal, normal.minimum(0x7C00))
    half = single.is_nan().select(0x7E00, half)
    return (half | ((single.view(U32) >> 16) & 0x8000)).to(U16)
