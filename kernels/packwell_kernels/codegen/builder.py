"""The builder of one generated function: constants, variables, records and control flow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from llvmlite import ir

from packwell_kernels.codegen.values import I64, Pointer, Type, Value
from packwell_kernels.targets import Target

Record = TypeVar("Record")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._place = initial.code.stack(initial.type * 1, initial.type.lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(self._type.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value.splat(self._type.lanes))


class Code:
    """A function of 64-bit integers that returns nothing, while it is being written."""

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
        self._frame.branch(self._body)
        self.builder.ret_void()
        return str(self.module)

    def constant(self, type_: Type, numbers: float | Sequence[float]) -> Value:
        """One number in every lane, or one for each."""
        convert = float if type_.kind == "f" else int
        each = numbers if isinstance(numbers, Sequence) else [numbers] * type_.lanes
        lanes = [(type_ * 1).llvm(convert(number)) for number in each]
        return Value(self, type_, lanes[0] if type_.lanes == 1 else type_.llvm(lanes))

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def stack(self, element: Type, count: int) -> Pointer:
        """Room for `count` elements in the function's frame."""
        room = self._frame.alloca(ir.ArrayType(element.llvm, count))
        room.type = ir.PointerType()
        return Pointer(self, element, room)

    def record(self, fields: Callable[..., Record], address: Value) -> Record:
        """Read a NamedTuple of 64-bit integers from memory."""
        words = address.pointer(I64)
        names: tuple[str, ...] = fields._fields  # type: ignore[attr-defined]
        return fields(*(words[position] for position in range(len(names))))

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

    def keep_order(self) -> None:
        """Keep later loads below this point. LLVM may gather them early, and then spill them."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    @contextmanager
    def loop(
        self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        index = Variable(self.index(start))
        with self.repeat(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`."""
        body, after = (self._function.append_basic_block() for _ in range(2))
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def vectors(self, count: Value, lanes: int) -> Iterator[Value]:
        """The starts of vectors that cover `count` elements, which must be `lanes` or more.

        The last vector steps back to end with the elements, so no target needs a masked tail.
        Some elements are visited twice: the loop must not work in place.
        """
        with self.loop(count, step=lanes) as start:
            yield start.minimum(count - lanes)

    def cover(self, count: Value, lanes: int, body: Callable[[Value, int], None]) -> None:
        """Call `body(start, lanes)` over any number of elements: by vectors, if one fits."""
        with self.either(count >= lanes) as (long, short):
            with long, self.vectors(count, lanes) as start:
                body(start, lanes)
            with short, self.loop(count) as start:
                body(start, 1)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Two branches, each to be entered with `with`."""
        with self.builder.if_else(condition.raw) as branches:
            yield branches


def lanes_within(count: int, most: int) -> int:
    """The widest vector, of at most `most` lanes, that `count` elements can fill."""
    return min(most, 1 << (count.bit_length() - 1))
