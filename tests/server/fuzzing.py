"""Damages the bytes of a request, and holds their reader to a cap on memory and time."""

import time
import tracemalloc
from contextlib import contextmanager

import pytest

ROUNDS = [300, pytest.param(30_000, marks=pytest.mark.soak)]
# What a reader may take without counting it: one block's temporaries.
UNCOUNTED_BYTES = 1 << 22


def damaged(data, generator, tokens):
    """Replace, drop or repeat a few short runs of bytes."""
    data = bytearray(data)
    for _ in range(generator.randrange(1, 4)):
        start = generator.randrange(len(data) + 1)
        end = start + generator.randrange(4)
        new = generator.choice([generator.randbytes(end - start), generator.choice(tokens), b""])
        data[start:end] = new * generator.choice([1] * 30 + [30, 20_000])
    return bytes(data)


@contextmanager
def capped(input_bytes, uncounted_bytes=UNCOUNTED_BYTES):
    """Give a `reserve`. Memory must stay within what it was told, and time linear in the input."""
    reserved = [0]

    def reserve(nbytes):
        reserved.append(reserved[-1] + nbytes)

    started = time.thread_time()
    tracemalloc.start()
    try:
        yield reserve
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= max(reserved) + uncounted_bytes
    assert max(reserved) <= 400 * input_bytes + (1 << 16)
    assert time.thread_time() - started < 2 + 1e-4 * input_bytes
