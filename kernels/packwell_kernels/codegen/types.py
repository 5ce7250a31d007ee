"""The scalar and vector types of generated code. The rest of `codegen` builds on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    """A scalar type, or with more than one lane a vector of it. `F32 * 8` is a vector."""

    kind: str  # "f", "i" or "u", as in numpy
    bits: int
    lanes: int = 1

    def __mul__(self, lanes: int) -> Type:
        return replace(self, lanes=lanes)

    @property
    def size(self) -> int:
        """The bytes of one lane."""
        return self.bits // 8

    @property
    def llvm(self) -> Any:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        scalar = floats[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return scalar if self.lanes == 1 else ir.VectorType(scalar, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of LLVM's intrinsics spell it."""
        scalar = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
