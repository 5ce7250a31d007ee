"""Row lists, with which a step skips the rows that reach no output.

A list of R rows is int64: for each row and then for the end, how many before it are chosen, and
after those R + 1 counts the chosen rows' numbers in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import I64, U8
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.elementwise import Strided
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.targets import Target

_FLAG_WORDS = 4


def list_words(rows: int) -> int:
    return 2 * rows + 1


def selection_step(target: Target, flags: Sequence[Strided], rows: int) -> Step:
    """Plan a step on a list and on matrices of `rows` flags. Any flag with a bit set is a yes."""
    records: list[Field] = [
        [
            each.shape[1],
            *(stride * each.dtype.itemsize for stride in each.strides),
            each.dtype.itemsize,
        ]
        for each in flags
    ]
    return Step(selection_kernel(target).address, [rows, len(flags), *records], 1)


def selection_kernel(target: Target) -> Kernel:
    return _select(target)


class Chosen(NamedTuple):
    """A run of chosen rows, as a kernel reads them. Without a list they are all the rows."""

    is_listed: Value
    numbers: Pointer
    first: Value  # the row that is called 0
    length: Value

    @classmethod
    def among(
        cls, code: FunctionBuilder, words: Pointer, total: Value, first: Value, count: Value
    ) -> "Chosen":
        """Those of `count` rows from `first`, in a list of `total`. A total of 0 is no list."""
        start, length = Variable(code.index(0)), Variable(count)
        with code.when(total > 0):
            start.value, length.value = words[first], words[first + count] - words[first]
        return cls(total > 0, words + (total + 1 + start.value), first, length.value)

    def row(self, position: Value) -> Value:
        code, row = self.numbers.emitter, Variable(position)
        assert isinstance(code, FunctionBuilder)
        with code.when(self.is_listed):
            row.value = self.numbers[position] - self.first
        return row.value


@generated
def _select(code: FunctionBuilder) -> None:
    job, counts = code.arguments[0].pointer(I64), code.operand(0, I64)
    rows, chosen = job[0], Variable(code.index(0))
    with code.loop(rows) as row:
        bits = Variable(code.constant(U8, 0))
        with code.loop(job[1]) as number:
            record = job[2 + number].pointer(I64)
            columns, pitch, step, width = (record[word] for word in range(_FLAG_WORDS))
            first = code.arguments[1].pointer(I64)[1 + number].pointer(U8)
            flag = first + (row // columns * pitch + row % columns * step)
            with code.loop(width) as byte:
                bits.value |= flag[byte]
        counts[row], counts[rows + 1 + chosen.value] = chosen.value, row
        chosen.value += bits.value.differs(0).to(I64)
    counts[rows] = chosen.value
