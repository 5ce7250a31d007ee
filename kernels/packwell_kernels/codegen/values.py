"""Typed scalars, vectors and pointers. Python arithmetic on them emits LLVM instructions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

if TYPE_CHECKING:
    from packwell_kernels.codegen.builder import Code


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

Operand: TypeAlias = "Value | float"


@dataclass(frozen=True, eq=False)
class Value:
    """A value of the generated code. Numbers and scalars widen to the vector beside them."""

    code: Code
    type: Type
    raw: Any

    def like(self, other: Operand) -> Value:
        """`other` with this value's type."""
        if not isinstance(other, Value):
            return self.code.constant(self.type, other)
        if other.type * 1 != self.type * 1:
            raise TypeError(f"cannot combine {self.type} with {other.type}")
        return other.splat(self.type.lanes)

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        if isinstance(other, Value) and other.type.lanes > self.type.lanes:
            return other.like(self), other
        return self, self.like(other)

    def _apply(self, other: Operand, signed: str, unsigned: str = "", real: str = "") -> Value:
        left, right = self._pair(other)
        name = {"i": signed, "u": unsigned or signed, "f": real}[self.type.kind]
        return replace(left, raw=getattr(self.code.builder, name)(left.raw, right.raw))

    def __add__(self, other: Operand) -> Value:
        return self._apply(other, "add", real="fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._apply(other, "sub", real="fsub")

    def __mul__(self, other: Operand) -> Value:
        return self._apply(other, "mul", real="fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._apply(other, "", real="fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """Integer division. As in C, it rounds towards zero."""
        return self._apply(other, "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._apply(other, "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return self._apply(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._apply(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._apply(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._apply(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._apply(other, "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        if self.type.kind != "f":
            return 0 - self
        return replace(self, raw=self.code.builder.fneg(self.raw))

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind != "f":
            return self.maximum(-self)
        return self.code.intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: use Code.when or Value.select")

    def _compare(self, symbol: str, other: Operand) -> Value:
        left, right = self._pair(other)
        builder = self.code.builder
        real = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = {"i": builder.icmp_signed, "u": builder.icmp_unsigned, "f": real}[self.type.kind]
        return Value(self.code, BOOL * left.type.lanes, compare(symbol, left.raw, right.raw))

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def differs(self, other: Operand) -> Value:
        return self._compare("!=", other)

    def is_nan(self) -> Value:
        return self.differs(self)

    def within(self, stop: Operand) -> Value:
        """Whether 0 <= self < stop, in one comparison."""
        unsigned = replace(self.type, kind="u")
        return self.view(unsigned) < self.like(stop).view(unsigned)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose lane by lane. One of the choices must be a value."""
        if isinstance(if_true, Value):
            first, second = if_true._pair(if_false)
        else:
            assert isinstance(if_false, Value)
            second, first = if_false._pair(if_true)
        lanes = max(self.type.lanes, first.type.lanes)
        first, second = first.splat(lanes), second.splat(lanes)
        return replace(first, raw=self.code.builder.select(self.raw, first.raw, second.raw))

    def maximum(self, other: Operand) -> Value:
        """The larger. A NaN in `self` is kept, and one in `other` is ignored."""
        left, right = self._pair(other)
        return (right > left).select(right, left)

    def minimum(self, other: Operand) -> Value:
        """The smaller. A NaN in `self` is kept, and one in `other` is ignored."""
        left, right = self._pair(other)
        return (right < left).select(right, left)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend, fused where the target can."""
        left, right = self._pair(factor)
        if self.type.kind != "f":
            return left * right + addend
        name = f"llvm.fmuladd.{left.type.suffix}"
        return self.code.intrinsic(name, left.type, left, right, left.like(addend))

    def to(self, scalar: Type) -> Value:
        """Convert each lane. Floats round towards zero when they become integers."""
        source, result = self.type, scalar * self.type.lanes
        if source.kind == result.kind == "f":
            name = "fpext" if result.bits > source.bits else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if result.kind == "i" else "fptoui"
        elif result.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif result.bits < source.bits:
            name = "trunc"
        else:
            name = "sext" if source.kind == "i" else "zext"
        return Value(self.code, result, getattr(self.code.builder, name)(self.raw, result.llvm))

    def view(self, scalar: Type) -> Value:
        """The same bits as lanes of another type."""
        result = scalar * (self.type.bits * self.type.lanes // scalar.bits)
        return Value(self.code, result, self.code.builder.bitcast(self.raw, result.llvm))

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"cannot spread {self.type} over {lanes} lanes")
        return self.code.constant(self.type * lanes, 0).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        raw = self.code.builder.extract_element(self.raw, I32.llvm(index))
        return Value(self.code, self.type * 1, raw)

    def with_lane(self, index: int, scalar: Value) -> Value:
        if self.type.lanes == 1:
            return scalar
        raw = self.code.builder.insert_element(self.raw, scalar.raw, I32.llvm(index))
        return replace(self, raw=raw)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        if len(lanes) == 1:
            source, index = divmod(lanes[0], self.type.lanes)
            return (other if source and other is not None else self).lane(index)
        order = self.code.constant(I32 * len(lanes), lanes)
        second = self if other is None else other
        raw = self.code.builder.shuffle_vector(self.raw, second.raw, order.raw)
        return Value(self.code, self.type * len(lanes), raw)

    def pointer(self, element: Type) -> Pointer:
        """This integer as an address."""
        return Pointer(self.code, element, self.code.builder.inttoptr(self.raw, ir.PointerType()))


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of some elements. Offsets count elements, and no alignment is assumed."""

    code: Code
    element: Type
    raw: Any

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.to(I64).raw if isinstance(offset, Value) else I64.llvm(offset)
        raw = self.code.builder.gep(self.raw, [index], source_etype=self.element.llvm)
        return replace(self, raw=raw)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        (self + offset).store(value)

    @property
    def address(self) -> Value:
        return Value(self.code, I64, self.code.builder.ptrtoint(self.raw, I64.llvm))

    def view(self, element: Type) -> Pointer:
        return replace(self, element=element)

    def load(self, lanes: int = 1) -> Value:
        loaded = self.element * lanes
        return Value(self.code, loaded, self.code.builder.load(self.raw, align=1, typ=loaded.llvm))

    def store(self, value: Value) -> None:
        if value.type * 1 != self.element:
            raise TypeError(f"cannot store {value.type} as {self.element}")
        self.code.builder.store(value.raw, self.raw, align=1)

    def gather(self, offsets: Sequence[Value | int]) -> Value:
        """A vector of the elements at these offsets."""
        vector = self.code.constant(self.element * len(offsets), 0)
        for lane, offset in enumerate(offsets):
            vector = vector.with_lane(lane, self[offset])
        return vector

    def prefetch(self) -> None:
        """Ask for this cache line in L2. Any address is safe."""
        read, second_level, data = (self.code.constant(I32, flag) for flag in (0, 2, 1))
        self.code.effect("llvm.prefetch.p0", self, read, second_level, data)
