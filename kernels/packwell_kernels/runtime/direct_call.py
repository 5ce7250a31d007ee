"""A fast path from Python into a program with one input and one output, for single operators.

Checking two arrays in Python takes longer than a small operator runs (the benchmark `overheads`).
Native code reads the same facts from NumPy's array header, whose layout is part of NumPy's ABI. It
declines anything unusual, and `Plan.run` then copies the array or raises.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.numba_support import (
    compiled,
    load_word,
    native_entry,
    native_helper,
    read_record,
    stack_words,
    store_word,
)
from packwell_kernels.runtime import reshape, scheduler
from packwell_kernels.runtime.program import Program, address_of
from packwell_kernels.runtime.thread_pool import ThreadPool

_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400
_OBJECT_HEADER = object.__basicsize__
_LOW_HALF = 0xFFFFFFFF
_DECLINED = -1


class _Header(NamedTuple):
    """The fields after the object header of an ndarray. The rank and flags are 32 bits wide."""

    data: int
    rank: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class _Call(NamedTuple):
    state: int
    table: int
    steps: int
    scratch_bytes: int
    array_type: int
    dtype: int
    rank: int
    source_bytes: int
    result_bytes: int


_SHAPES_OFFSET = 8 * len(_Call._fields)


class DirectCall:
    """`run(address, id(source), id(result), stop_flag)` runs the program.

    It returns 0 unless it declined, failed or was stopped. The caller keeps both arrays alive.
    """

    def __init__(
        self,
        pool: ThreadPool,
        program: Program,
        dtype: np.dtype[Any],
        source_shape: Sequence[int],
        result_shape: Sequence[int],
    ) -> None:
        call = _Call(
            pool.address,
            address_of(program.table),
            len(program.table),
            program.scratch_bytes,
            id(np.ndarray),
            id(dtype),
            len(source_shape),
            *(math.prod(shape) * dtype.itemsize for shape in (source_shape, result_shape)),
        )
        self._record = np.array([*call, *source_shape, *result_shape], np.int64)
        self._referenced = pool, program, dtype
        self.address = address_of(self._record)
        self.run = compiled(_run)


def prepare() -> None:
    """Compile the runtime and this fast path, so that the first run does not wait for them."""
    compiled(scheduler.run)
    compiled(_run)
    reshape.prepare()


@native_helper
def _data(call: _Call, array: int, shape: int, flags: int) -> int:
    """Return the address of an array's elements, or 0 unless its type, shape and flags match."""
    if load_word(array + _OBJECT_HEADER, -1) != call.array_type:
        return 0
    header = read_record(_Header, array + _OBJECT_HEADER)
    if header.dtype != call.dtype or header.rank & _LOW_HALF != call.rank:
        return 0
    for axis in range(call.rank):
        if load_word(header.shape, axis) != load_word(shape, axis):
            return 0
    return header.data if header.flags & flags == flags else 0


@native_entry
def _run(address: int, source_array: int, result_array: int, stop_flag: int) -> int:
    call, shapes = read_record(_Call, address), address + _SHAPES_OFFSET
    source = _data(call, source_array, shapes, _CONTIGUOUS_AND_ALIGNED)
    result = _data(call, result_array, shapes + 8 * call.rank, _CONTIGUOUS_AND_ALIGNED | _WRITEABLE)
    overlap = source < result + call.result_bytes and result < source + call.source_bytes
    if not source or not result or overlap:
        return _DECLINED
    bases = stack_words()
    store_word(bases, 0, source)
    store_word(bases, 1, result)
    return scheduler.run(call.state, call.table, call.steps, bases, call.scratch_bytes, stop_flag)
