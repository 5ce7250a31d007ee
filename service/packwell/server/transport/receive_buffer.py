"""Buffers a body or a message as it arrives, and counts its memory as it fills."""

import ctypes
from collections.abc import Callable

import numpy as np

from packwell.wire.compression import Inflater
from packwell.wire.documents import Reserve

# Kernels read a tensor in place, so it should start on a cache line.
ALIGNMENT = 64
# NumPy asks for huge pages from twice this size on. The first byte written then takes a whole one.
_HUGE_PAGE_BYTES = 1 << 21


class ReceiveBuffer:
    """Holds `size` bytes, of which the one at `aligned_offset` is at the start of a cache line.

    A page takes no memory until it is written, so a client pays for what it sends, not announces.
    """

    def __init__(self, size: int, aligned_offset: int, reserve: Reserve) -> None:
        self.view = aligned(np.empty(size + ALIGNMENT, np.uint8).data, size, aligned_offset)
        self.missing = size
        self._reserve = reserve
        self._counted = 0
        self._ahead = _HUGE_PAGE_BYTES if size + ALIGNMENT >= 2 * _HUGE_PAGE_BYTES else 0

    def add(self, chunk: bytes | bytearray | memoryview) -> None:
        """Append a chunk, after reserving the pages that it will touch."""
        start = len(self.view) - self.missing
        end = start + len(chunk)
        if (counted := min(end + self._ahead, len(self.view))) > self._counted:
            self._reserve(counted - self._counted)
            self._counted = counted
        self.view[start:end] = chunk
        self.missing -= len(chunk)

    def finish(self) -> memoryview:
        """Return the bytes that have arrived."""
        return self.view[: len(self.view) - self.missing]


class GrowingBuffer:
    """Holds a body of unknown length. Its bytes count twice while growth may copy them."""

    def __init__(self, reserve: Reserve) -> None:
        self._data = bytearray()
        self._reserve = reserve

    def add(self, chunk: bytes | bytearray | memoryview) -> None:
        self._reserve(2 * len(chunk))
        self._data += chunk

    def finish(self) -> bytearray:
        """Return the bytes, which count only once from here on."""
        self._reserve(-len(self._data))
        return self._data


def inflate(
    data: memoryview, coding: str, check_size: Callable[[int], None], reserve: Reserve
) -> memoryview:
    """Return what `data` inflates to. Its size is checked and counted as it grows."""
    inflater = Inflater(coding)
    inflated = GrowingBuffer(reserve)
    size = 0
    for piece in inflater.feed(data):
        size += len(piece)
        check_size(size)
        inflated.add(piece)
    inflater.finish()
    return memoryview(inflated.finish())


def aligned(room: memoryview, size: int, offset: int) -> memoryview:
    """Return `size` bytes of `room`, which has `ALIGNMENT` more, so that `offset` is aligned."""
    start = -(ctypes.addressof(ctypes.c_char.from_buffer(room)) + offset) % ALIGNMENT
    return room[start : start + size]
