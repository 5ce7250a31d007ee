"""Maps files and anonymous memory as NumPy arrays.

It calls the C library, since Python's `mmap` would keep a file descriptor open for each mapping.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
_alive: "weakref.WeakSet[_Mapping]" = weakref.WeakSet()


class _Mapping:
    """Owns pages until the last array over them is collected."""

    def __init__(self, nbytes: int, protection: int, flags: int, descriptor: int) -> None:
        length = max(nbytes, 1)
        address = _libc.mmap(None, length, protection, flags, descriptor, 0)
        if address == _MAP_FAILED:
            raise MemoryError(f"cannot map {nbytes} bytes: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, address, length).atexit = False
        _alive.add(self)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, not protection & mmap.PROT_WRITE),
        }


def mapping_count() -> int:
    """Return how many mappings this module has made that are still in use."""
    return len(_alive)


def map_file(descriptor: int, nbytes: int) -> np.ndarray:
    """Map the start of a file read-only. All processes share one copy of its pages."""
    return np.asarray(
        _Mapping(nbytes, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, descriptor)
    )


def map_zeros(nbytes: int) -> np.ndarray:
    """Map writable pages that go back to the system, not to the heap, when they are dropped."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    return np.asarray(_Mapping(nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1))


def freeze(data: np.ndarray) -> np.ndarray:
    """Make the result of `map_zeros` read-only, for generated code as well as for numpy."""
    _libc.mprotect(data.ctypes.data, data.nbytes, mmap.PROT_READ)
    data.flags.writeable = False
    return data


def trim_heap() -> None:
    """Return freed memory to the system. The allocator would keep all that a parsed model took."""
    _libc.malloc_trim(0)
