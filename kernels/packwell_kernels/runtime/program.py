"""Work as data: steps of independent tasks, and programs that run many steps in one native call.

Every task is a C function of four 64-bit integers:

    task(job, operands, index, scratch)

`job` is the address of the step's record, `operands` that of its tensors' addresses (inputs,
then outputs), `index` counts the step's tasks, and `scratch` is 64-byte-aligned memory that the
calling thread has to itself. A step holds no tensor's address, so any number of runs can share it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from packwell_kernels.datatypes import Array

MAX_OPERANDS = 8
CACHE_LINE = 64

# A row of a program's table: these fields, then a slot and an offset for each operand.
KERNEL, JOB, TASKS, SHARED, OPERAND_COUNT, LOCATIONS = range(6)
ROW_WORDS = LOCATIONS + 2 * MAX_OPERANDS

# A task must outweigh the microsecond that it takes to hand it to another core. The unit is the
# time of a vector multiply-add.
_SMALLEST_TASK = 20_000
_TASKS_PER_THREAD = 8  # so that a thread that starts late, or runs slowly, holds nobody up

Word = TypeVar("Word")
"""A field of a record that Python writes as a `Field`, and native code reads as an integer."""

Field: TypeAlias = int | Array
"""A field of a job: a number, or an array whose address the kernel gets."""


class Step:
    """A kernel's independent tasks and their job. Unless `shared`, they run on the caller."""

    __slots__ = ("_tables", "job", "kernel", "scratch_bytes", "shared", "tasks")

    def __init__(
        self,
        kernel: int,
        job: Sequence[Field],
        tasks: int,
        scratch_bytes: int = 0,
        *,
        shared: bool = True,
    ) -> None:
        self.kernel = kernel
        fields = [np.ascontiguousarray(f) if isinstance(f, np.ndarray) else f for f in job]
        self.job = np.array([_word(field) for field in fields], np.int64)
        self.tasks = tasks
        self.shared = shared and 1 < tasks < 1 << 31  # the scheduler counts them in 32 bits
        self.scratch_bytes = scratch_bytes
        self._tables = [field for field in fields if isinstance(field, np.ndarray)]


class Location(NamedTuple):
    """A tensor's address in a run: the index of one of the run's buffers, and a byte offset."""

    slot: int
    offset: int = 0


class Program:
    """A table of steps and their operands' locations, which one native call runs in order."""

    def __init__(self, steps: Iterable[tuple[Step, Sequence[Location]]]) -> None:
        bound = [(step, places) for step, places in steps if step.tasks]
        self.steps = [step for step, _ in bound]
        self.scratch_bytes = round_up(max((s.scratch_bytes for s in self.steps), default=0))
        self.table = np.zeros((len(bound), ROW_WORDS), np.int64)
        for row, (step, places) in zip(self.table, bound, strict=True):
            row[:LOCATIONS] = (
                step.kernel,
                address_of(step.job),
                step.tasks,
                step.shared,
                len(places),
            )
            row[LOCATIONS : LOCATIONS + 2 * len(places)] = np.ravel(places)


def task_count(work: float, most: int, threads: int) -> int:
    """Choose how many tasks, at most `most`, to split `work` vector multiply-adds into."""
    if threads == 1:
        return min(1, most)
    count = min(int(work // _SMALLEST_TASK), threads * _TASKS_PER_THREAD)
    return min(most, max(1, count // threads * threads or count))


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def _word(field: Field) -> int:
    return address_of(field) if isinstance(field, np.ndarray) else field


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int = CACHE_LINE) -> int:
    return divide_up(count, multiple) * multiple


def aligned_empty(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """Allocate an array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(room) % CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)
