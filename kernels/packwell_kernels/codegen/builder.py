"""Variables, loops and branches for kernel generators, on top of `values`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from llvmlite import ir

from packwell_kernels.codegen.types import I64, Type
from packwell_kernels.codegen.values import Emitter, Pointer, Value

Record = TypeVar("Record")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._place = initial.emitter.stack(initial.type * 1, initial.type.lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(self._type.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._place.store(value.splat(self._type.lanes))


class FunctionBuilder(Emitter):
    """Adds loops, branches and records to an `Emitter`. Every kernel generator takes one."""

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def record(self, fields: Callable[..., Record], address: Value) -> Record:
        """Read a NamedTuple of 64-bit integers from memory."""
        words = address.pointer(I64)
        names: tuple[str, ...] = fields._fields  # type: ignore[attr-defined]
        return fields(*(words[position] for position in range(len(names))))

    def operand(self, position: int, element: Type) -> Pointer:
        """Load the address of a task's operand."""
        return self.arguments[1].pointer(I64)[position].pointer(element)

    def compiler_barrier(self) -> None:
        """Keep later loads below this point. LLVM may hoist them, and then spill them."""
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
        """Loop over the starts of vectors that cover `count` elements, at least `lanes`.

        The last vector overlaps the one before, so no target needs a masked tail. Some elements are
        visited twice: the loop must not work in place.
        """
        with self.loop(count, step=lanes) as start:
            yield start.minimum(count - lanes)

    def for_each_vector(self, count: Value, lanes: int, body: Callable[[Value, int], None]) -> None:
        """Emit `body(start, lanes)` over `count` elements: by vectors, or scalars if few."""
        with self.either(count >= lanes) as (long, short):
            with long, self.vectors(count, lanes) as start:
                body(start, lanes)
            with short, self.loop(count) as start:
                body(start, 1)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """`if condition`."""
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """`if condition`, with its code and its register spills kept out of the usual path."""
        with self.builder.if_then(condition.raw, likely=False):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """`if` and `else`. It yields the two branches, each to be entered with `with`."""
        with self.builder.if_else(condition.raw) as branches:
            yield branches


def lanes_within(count: int, most: int) -> int:
    """The widest vector, of at most `most` lanes, that `count` elements can fill."""
    return min(most, 1 << (count.bit_length() - 1))
