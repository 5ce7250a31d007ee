"""The outer loops of every strided kernel. They are a table, so no shape compiles anything."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.types import I64
from packwell_kernels.codegen.values import Value
from packwell_kernels.runtime.program import divide_up, task_count
from packwell_kernels.runtime.symbols import (
    both,
    hint,
    holds,
    is_one,
    is_static,
)


class Strided(Protocol):
    """A tensor whose strides count elements. They may be zero or negative."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...


class Axis(NamedTuple):
    """One loop: its length, and what an iteration adds to each of a kernel's offsets."""

    size: int
    strides: tuple[int, ...]

    def tiled(self, length: int, *extra: int) -> "Axis":
        """The loop over tiles of `length` along this axis, with strides for `extra` offsets."""
        strides = (stride * length for stride in self.strides)
        return Axis(divide_up(self.size, length), (*strides, *extra))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """Coalesce the axes of tensors that are visited together, the last tensor's fastest first."""
    axes = [Axis(*axis) for axis in zip(shape, zip(*strides, strict=True), strict=True)]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: speed_rank(axis.strides[-1])):
        if is_one(axis.size):
            continue
        if merged and _follows(axis, merged[-1]):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _follows(outer: Axis, inner: Axis) -> bool:
    pairs = zip(outer.strides, inner.strides, strict=True)
    return holds(reduce(both, (stride == inner.size * step for stride, step in pairs)))


def speed_rank(stride: int) -> tuple[int, bool]:
    """Orders axes, the fastest first. Any order is right, so the hints decide."""
    return abs(hint(stride)), not is_static(stride)


class LoopNest(NamedTuple):
    """Nested loops whose iterations are divided among tasks. It starts a kernel's job."""

    table: Sequence[int]  # a row for each axis, fastest first
    axes: int
    iterations: int
    tasks: int

    @classmethod
    def over(cls, axes: Sequence[Axis], work: int, threads: int) -> "LoopNest":
        rows = [(size, *strides) for size, strides in axes if not is_one(size)]
        table = [word for row in rows for word in row]
        iterations = prod(axis.size for axis in axes)
        return cls(table, len(rows), iterations, task_count(work, iterations, threads))


def job_words(code: FunctionBuilder, count: int) -> list[Value]:
    """Load the words of the job that follow its `LoopNest`."""
    words = code.arguments[0].pointer(I64)
    return [words[len(LoopNest._fields) + position] for position in range(count)]


@contextmanager
def iterations(code: FunctionBuilder, offsets: int) -> Iterator[list[Value]]:
    """Loop over this task's iterations of the nest, yielding the offsets of each."""
    with task_share(code, code.record(LoopNest, code.arguments[0]).iterations) as iteration:
        yield offsets_at(code, iteration, offsets)


def task_share(code: FunctionBuilder, count: Any) -> AbstractContextManager[Value]:
    """Loop over this task's share of `count` items."""
    task, tasks = code.arguments[2], code.record(LoopNest, code.arguments[0]).tasks
    return code.loop(count * (task + 1) // tasks, start=count * task // tasks)


def offsets_at(code: FunctionBuilder, iteration: Value, offsets: int) -> list[Value]:
    table, axes = (code.arguments[0].pointer(I64)[word] for word in range(2))
    rest, sums = Variable(iteration), [Variable(code.index(0)) for _ in range(offsets)]
    with code.loop(axes) as axis:
        row = table.pointer(I64) + axis * (offsets + 1)
        size = row[0]
        position, rest.value = rest.value % size, rest.value // size
        for column, total in enumerate(sums, 1):
            total.value += position * row[column]
    return [total.value for total in sums]


def widths(code: FunctionBuilder, count: Value, choices: Sequence[int]) -> Iterator[int]:
    """Emit a branch for each vector width. At run time, the widest that `count` fills is taken."""
    for wider, lanes in zip([None, *choices], choices, strict=False):
        fits = count >= lanes
        with code.when(fits if wider is None else fits & (count < wider)):
            yield lanes
