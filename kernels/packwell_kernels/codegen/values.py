"""Typed values and pointers for kernel generators. Python arithmetic on them emits LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from llvmlite import ir

from packwell_kernels.codegen.types import BOOL, I32, I64, Type
from packwell_kernels.targets import Target

Operand: TypeAlias = "Value | float"


class Emitter:
    """Appends instructions to one LLVM function, of `arity` 64-bit integers and no result."""

    def __init__(self, name: str, target: Target, arity: int) -> None:
        self.target = target
        self.module = ir.Module(name)
        signature = ir.FunctionType(ir.VoidType(), [I64.llvm] * arity)
        self._function = ir.Function(self.module, signature, name)
        self._function.attributes.add("nounwind")
        self._frame = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments = [Value(self, I64, argument) for argument in self._function.args]

    def finish(self) -> str:
        """End the function, and return its module as text."""
        self._frame.branch(self._body)
        self.builder.ret_void()
        return str(self.module)

    def constant(self, type_: Type, numbers: float | Sequence[float]) -> Value:
        """A constant with one number in every lane, or one for each lane."""
        convert = float if type_.kind == "f" else int
        each = numbers if isinstance(numbers, Sequence) else [numbers] * type_.lanes
        lanes = [(type_ * 1).llvm(convert(number)) for number in each]
        return Value(self, type_, lanes[0] if type_.lanes == 1 else type_.llvm(lanes))

    def stack(self, element: Type, count: int, alignment: int | None = None) -> Pointer:
        """Allocate `count` elements in the function's frame."""
        room = self._frame.alloca(ir.ArrayType(element.llvm, count))
        room.type, room.align = ir.PointerType(), alignment
        return Pointer(self, element, room)

    def intrinsic(self, name: str, result: Type, *arguments: Value | Pointer) -> Value:
        return Value(self, result, self._call(name, result.llvm, arguments))

    def effect(self, name: str, *arguments: Value | Pointer) -> None:
        """Call an intrinsic that returns nothing."""
        self._call(name, ir.VoidType(), arguments)

    def _call(self, name: str, result: Any, arguments: Sequence[Value | Pointer]) -> Any:
        raws = [argument.raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
        return self.builder.call(self.module.globals[name], raws)


@dataclass(frozen=True, eq=False)
class Value:
    """A value of the generated code. Numbers and scalars widen to the vector beside them."""

    emitter: Emitter
    type: Type
    raw: Any

    def like(self, other: Operand) -> Value:
        """Convert a number, or spread a scalar, to this value's type."""
        if not isinstance(other, Value):
            return self.emitter.constant(self.type, other)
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
        return replace(left, raw=getattr(self.emitter.builder, name)(left.raw, right.raw))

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
        return replace(self, raw=self.emitter.builder.fneg(self.raw))

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind != "f":
            return self.maximum(-self)
        return self.emitter.intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: use `when` or Value.select")

    def _compare(self, symbol: str, other: Operand) -> Value:
        left, right = self._pair(other)
        builder = self.emitter.builder
        real = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = {"i": builder.icmp_signed, "u": builder.icmp_unsigned, "f": real}[self.type.kind]
        return Value(self.emitter, BOOL * left.type.lanes, compare(symbol, left.raw, right.raw))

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
        return replace(first, raw=self.emitter.builder.select(self.raw, first.raw, second.raw))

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
        return self.emitter.intrinsic(name, left.type, left, right, left.like(addend))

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
        return Value(
            self.emitter, result, getattr(self.emitter.builder, name)(self.raw, result.llvm)
        )

    def view(self, scalar: Type) -> Value:
        """Reinterpret the bits as lanes of another type."""
        result = scalar * (self.type.bits * self.type.lanes // scalar.bits)
        return Value(self.emitter, result, self.emitter.builder.bitcast(self.raw, result.llvm))

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"cannot spread {self.type} over {lanes} lanes")
        return self.emitter.constant(self.type * lanes, 0).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        raw = self.emitter.builder.extract_element(self.raw, I32.llvm(index))
        return Value(self.emitter, self.type * 1, raw)

    def with_lane(self, index: int, scalar: Value) -> Value:
        if self.type.lanes == 1:
            return scalar
        raw = self.emitter.builder.insert_element(self.raw, scalar.raw, I32.llvm(index))
        return replace(self, raw=raw)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes, by index, from this vector followed by `other`."""
        if len(lanes) == 1:
            source, index = divmod(lanes[0], self.type.lanes)
            return (other if source and other is not None else self).lane(index)
        order = self.emitter.constant(I32 * len(lanes), lanes)
        second = self if other is None else other
        raw = self.emitter.builder.shuffle_vector(self.raw, second.raw, order.raw)
        return Value(self.emitter, self.type * len(lanes), raw)

    def reduced(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, half with half."""
        if not (half := self.type.lanes // 2):
            return self
        low, high = self.shuffle(range(half)), self.shuffle(range(half, 2 * half))
        return combine(low, high).reduced(combine)

    def opaque(self) -> Value:
        """Return this x86 vector such that LLVM cannot see how it was computed."""
        signature = ir.FunctionType(self.type.llvm, [self.type.llvm])
        raw = self.emitter.builder.asm(
            signature, "", "=v,0,~{memory}", [self.raw], side_effect=True
        )
        return replace(self, raw=raw)

    def pointer(self, element: Type) -> Pointer:
        """Reinterpret this integer as an address."""
        return Pointer(
            self.emitter, element, self.emitter.builder.inttoptr(self.raw, ir.PointerType())
        )


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of some elements. Offsets count elements, and no alignment is assumed."""

    emitter: Emitter
    element: Type
    raw: Any

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.to(I64).raw if isinstance(offset, Value) else I64.llvm(offset)
        raw = self.emitter.builder.gep(self.raw, [index], source_etype=self.element.llvm)
        return replace(self, raw=raw)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        (self + offset).store(value)

    @property
    def address(self) -> Value:
        return Value(self.emitter, I64, self.emitter.builder.ptrtoint(self.raw, I64.llvm))

    def view(self, element: Type) -> Pointer:
        return replace(self, element=element)

    def load(self, lanes: int = 1) -> Value:
        loaded = self.element * lanes
        return Value(
            self.emitter, loaded, self.emitter.builder.load(self.raw, align=1, typ=loaded.llvm)
        )

    def store(self, value: Value) -> None:
        if value.type * 1 != self.element:
            raise TypeError(f"cannot store {value.type} as {self.element}")
        self.emitter.builder.store(value.raw, self.raw, align=1)

    def gather(self, offsets: Sequence[Value | int]) -> Value:
        """Load the elements at these offsets into one vector."""
        vector = self.emitter.constant(self.element * len(offsets), 0)
        for lane, offset in enumerate(offsets):
            vector = vector.with_lane(lane, self[offset])
        return vector

    def gather_lanes(self, offsets: Value) -> Value:
        """Load an element for each lane of 64-bit offsets, by a gather if the CPU has one."""
        code, loaded = self.emitter, self.element * offsets.type.lanes
        addresses = offsets * self.element.size + self.address
        raw = code.builder.inttoptr(addresses.raw, ir.VectorType(ir.PointerType(), loaded.lanes))
        rest = (
            code.constant(I32, 1),
            code.constant(BOOL * loaded.lanes, 1),
            code.constant(loaded, 0),
        )
        name = f"llvm.masked.gather.{loaded.suffix}.v{loaded.lanes}p0"
        return code.intrinsic(name, loaded, replace(self, raw=raw), *rest)

    def prefetch(self) -> None:
        """Ask for this cache line in L2. Any address is safe."""
        read, second_level, data = (self.emitter.constant(I32, flag) for flag in (0, 2, 1))
        self.emitter.effect("llvm.prefetch.p0", self, read, second_level, data)


def transposed(square: Sequence[Value]) -> Sequence[Value]:
    """Transpose as many vectors as each has lanes, by interleaving the halves log2(lanes) times."""
    side, half = len(square), len(square) // 2
    zips = [[n + side * k for n in range(s, s + half) for k in (0, 1)] for s in (0, half)]
    for _ in range(half.bit_length()):
        square = [square[n].shuffle(order, square[n + half]) for n in range(half) for order in zips]
    return square


def reduced_each(square: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce as many vectors as each has lanes, each to one lane of the result.

    It uses plain shuffles, since horizontal additions are slow on AMD cores.
    """
    lanes = len(square)
    while half := len(square) // 2:
        low = [n + lanes - half if n & half else n for n in range(lanes)]
        high = [n + half for n in low]
        pairs = zip(square[:half], square[half:], strict=True)
        square = [combine(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    return square[0]
