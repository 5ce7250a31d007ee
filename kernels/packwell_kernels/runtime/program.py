"""Work as data: steps of independent tasks, and programs that run many steps in one native call.

Every task is a C function of four 64-bit integers:

    task(job, operands, index, scratch)

`job` is the address of the step's record, `operands` that of its tensors' addresses (inputs,
then outputs), `index` counts the step's tasks, and `scratch` is 64-byte-aligned memory that the
calling thread has to itself. A step holds no tensor's address, so any number of runs can share it.
Any number in a step may be a symbol: `reshape` turns steps into a program for one shape.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from packwell_kernels.datatypes import Array
from packwell_kernels.runtime.symbols import is_static, maximum, minimum, select

MAX_OPERANDS = 12
CACHE_LINE = 64

# A row of a program's table: these fields, then a slot and an offset for each operand.
KERNEL, JOB, TASKS, SHARED, OPERAND_COUNT, LOCATIONS = range(6)
ROW_WORDS = LOCATIONS + 2 * MAX_OPERANDS
LOOP = 0  # in place of a kernel: see `loop_step`

# A task must outweigh the microsecond that it takes to hand it to another core. The unit is the
# time of a vector multiply-add.
_SMALLEST_TASK = 20_000
_LARGEST_TASK = 1 << 27  # some tens of milliseconds, since a run can stop only between tasks
_TASKS_PER_THREAD = 8  # so that a thread that starts late, or runs slowly, holds nobody up

Word = TypeVar("Word")
"""A field of a record that Python writes as a `Field`, and native code reads as an integer."""


@dataclass(frozen=True, eq=False)
class Table:
    """An array whose length or contents depend on the shape. It is filled natively for each one.

    `element` gives the value at an index, which is a symbol: it must not branch on it.
    """

    length: int
    dtype: np.dtype[Any]
    element: Callable[[Any], Any]

    @classmethod
    def of(cls, values: Sequence[Any], dtype: np.dtype[Any]) -> "Table":
        """A few values, any of which may be a symbol."""

        def element(index: int) -> Any:
            return reduce(
                lambda rest, n: select(index == n, values[n], rest), range(len(values)), 0
            )

        return cls(len(values), dtype, element)


@dataclass(eq=False)
class Block:
    """A part of the arena, which is in use from step `first` to step `last`."""

    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Parameter:
    """Bytes whose address is given with the shape, so that models can share their steps."""

    number: int
    offset: int = 0

    def __getitem__(self, rest: slice) -> "Parameter":
        return Parameter(self.number, self.offset + rest.start)


Memory: TypeAlias = Array | Parameter
"""Bytes, of which `memory[n:]` are those from the nth on."""

Field: TypeAlias = int | Memory | Table | Sequence["Field"]
"""A field of a job: a number, or memory, a table or a record whose address the kernel gets."""


class Step(NamedTuple):
    """A kernel's independent tasks and their job. Unless `shared`, they run on the caller."""

    kernel: int
    job: Sequence[Field]
    tasks: int
    scratch_bytes: int = 0
    shared: int = True

    def only_if(self, condition: int) -> "Step":
        return self._replace(tasks=select(condition, self.tasks, 0))


def loop_step(turns: int, advances: Sequence[Sequence[int]]) -> Step:
    """Make a step that repeats the steps after it, of which `advances` has one for each.

    An advance gives the bytes by which each of that step's operands moves from turn to turn.
    """
    rows = ([*each, *[0] * (MAX_OPERANDS - len(each))] for each in advances)
    return Step(LOOP, [len(advances), *(word for row in rows for word in row)], turns)


ARENA, ABSOLUTE = 0, -1
"""The slot that blocks lie in, and the one whose address is always 0."""


class Location(NamedTuple):
    """A tensor's address in a run: a byte offset in a slot, a block, a table or a parameter."""

    base: int | Block | Table | Parameter
    offset: int = 0


class Program(NamedTuple):
    """A row for each step, for one native call to run in order. `memory` is all that they name."""

    table: Array
    scratch_bytes: int
    memory: object


def task_count(work: int, most: int, threads: int) -> int:
    """Choose how many tasks, at most `most`, to split `work` vector multiply-adds into."""
    fewest = work // _LARGEST_TASK
    if threads == 1:
        return minimum(most, maximum(1, fewest))
    count = minimum(work // _SMALLEST_TASK, maximum(fewest, threads * _TASKS_PER_THREAD))
    return minimum(most, maximum(1, select(count < threads, count, count // threads * threads)))


def address_of(array: Array) -> int:
    """Read the first field after the object header, as in NumPy's ABI: `ctypes.data` is slow."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value


def divide_up(count: int, size: int) -> int:
    return (count + (size - 1)) // size if is_static(size) and size > 0 else -(-count // size)


def round_up(count: int, multiple: int = CACHE_LINE) -> int:
    return divide_up(count, multiple) * multiple


def odd_lines(nbytes: int) -> int:
    """Round up to an odd number of cache lines, so that rows fall in different cache sets."""
    return (nbytes + CACHE_LINE - 1) // (2 * CACHE_LINE) * (2 * CACHE_LINE) + CACHE_LINE


def aligned_empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """Allocate an array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(room) % CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)
