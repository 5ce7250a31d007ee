"""Memory beside pages that fault, so that generated code cannot stray unnoticed."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from packwell_kernels.runtime.program import (
    ABSOLUTE,
    JOB,
    KERNEL,
    LOCATIONS,
    OPERAND_COUNT,
    TASKS,
    address_of,
)

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_Task = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def guarded(array, at_end=True):
    """A copy of `array` whose last byte (or first) touches a page that faults."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    room = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (0, page + size):
        assert _mprotect(address_of(room) + guard, page, 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def poisoned(shape, dtype):
    """NaN, or a pattern of bytes, to show what a kernel did not write."""
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 0x5A, dtype)


class GuardedWeights:
    """Takes the place of a cache, and packs against a guard page."""

    def acquire(self, key, layout, nbytes, pack):
        data = guarded(np.zeros(nbytes, np.uint8))
        pack(data)
        return SimpleNamespace(key=key, hit=False, nbytes=nbytes, data=data)


def run_with_guarded_scratch(program, arrays):
    """Run a program's tasks last to first, with just the scratch that it asked for."""
    bases = {ABSOLUTE: 0, **dict(enumerate(map(address_of, arrays)))}
    for row in program.table.tolist():
        places = np.reshape(row[LOCATIONS : LOCATIONS + 2 * row[OPERAND_COUNT]], (-1, 2))
        operands = np.array([bases[slot] + offset for slot, offset in places])
        scratch = guarded(np.full(program.scratch_bytes, 0xFF, np.uint8))
        for index in reversed(range(row[TASKS])):
            _Task(row[KERNEL])(row[JOB], address_of(operands), index, address_of(scratch))
