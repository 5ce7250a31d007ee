"""The native half of `reshape`: it replays a trace's instructions, and lays out an arena."""

import numpy as np

from packwell_kernels.codegen.numba_support import (
    difference_overflows,
    load_int32,
    load_word,
    move,
    native_entry,
    native_helper,
    product_overflows,
    store_word,
    sum_overflows,
)
from packwell_kernels.runtime.symbols import Op

INSTRUCTION_WORDS = 5  # of 32 bits: the operation, and the registers of its result and operands
_INSTRUCTION_BYTES = 4 * INSTRUCTION_WORDS
_LOWEST, _VAST = -(2**63), 2**60


@native_helper
def _float_result(op: int, x_bits: int, y_bits: int) -> int:
    x, y = np.int64(x_bits).view(np.float64), np.int64(y_bits).view(np.float64)
    if op == Op.FLOAT_LESS:
        return int(x < y)
    if op == Op.FLOAT_EQUAL:
        return int(x == y)
    if op == Op.TO_INTEGER:
        return int(x) if abs(x) < 2.0**63 else _LOWEST
    if op == Op.F32_BITS:
        return int(np.float32(x).view(np.int32))
    if op == Op.FLOAT_ADD:
        x += y
    elif op == Op.FLOAT_SUBTRACT:
        x -= y
    elif op == Op.FLOAT_MULTIPLY:
        x *= y
    elif op == Op.FLOAT_DIVIDE:
        x /= y
    elif op == Op.TO_FLOAT:
        x = np.float64(x_bits)
    elif op == Op.FLOOR:
        x = np.floor(x)
    elif op == Op.SQUARE_ROOT:
        x = np.sqrt(x)
    else:
        x = np.float64(np.float32(x))
    return int(np.float64(x).view(np.int64))


@native_helper
def _replay(registers: int, code: int, count: int) -> bool:
    """Return whether every guard held, and nothing overflowed."""
    overflow = 0
    for instruction in range(code, code + count * _INSTRUCTION_BYTES, _INSTRUCTION_BYTES):
        op = load_int32(instruction, 0)
        x = load_word(registers, load_int32(instruction, 2))
        y = load_word(registers, load_int32(instruction, 3))
        if op == Op.GUARD:
            if not x:
                return False
        elif op == Op.ADD:
            overflow, x = overflow | sum_overflows(x, y), x + y
        elif op == Op.SUBTRACT:
            overflow, x = overflow | difference_overflows(x, y), x - y
        elif op == Op.MULTIPLY:
            overflow, x = overflow | product_overflows(x, y), x * y
        elif op == Op.DIVIDE:
            overflow |= x == _LOWEST and y == -1
            x = -x if y == -1 else x // y if y else 0
        elif op == Op.MINIMUM:
            x = min(x, y)
        elif op == Op.MAXIMUM:
            x = max(x, y)
        elif op == Op.LESS:
            x = int(x < y)
        elif op == Op.EQUAL:
            x = int(x == y)
        elif op == Op.SELECT:
            x = y if x else load_word(registers, load_int32(instruction, 4))
        else:
            x = _float_result(op, x, y)
        store_word(registers, load_int32(instruction, 1), x)
    return not overflow


@native_entry
def evaluate(registers: int, code: int, count: int) -> int:
    return int(_replay(registers, code, count))


@native_entry
def tabulate(
    registers: int,
    code: int,
    count: int,
    index: int,
    element: int,
    table: int,
    length: int,
    size: int,
) -> None:
    """Fill a table with the low `size` bytes of register `element`, at each value of `index`."""
    for position in range(length):
        store_word(registers, index, position)
        _replay(registers, code, count)
        if size == 8:
            store_word(table, position, load_word(registers, element))
        else:
            move(table + position * size, registers + 8 * element, size)


@native_entry
def lay_out(registers: int, blocks: int, count: int, offsets: int, live: int) -> int:
    """Give each block an offset in the arena, and return the arena's size.

    A block is the register of its size, its first step and its last, and they come in order of
    first use. Each takes the lowest gap that fits, which is the memory most likely to be in cache.
    `live` has room for `count` words: the blocks in use, in order of their offsets.
    """
    total, living = 0, 0
    for block in range(count):
        size, now = _size(registers, blocks, block), load_word(blocks, 3 * block + 1)
        start, kept, place = 0, 0, -1
        for position in range(living):
            other = load_word(live, position)
            if load_word(blocks, 3 * other + 2) >= now:
                if place < 0 and load_word(offsets, other) - start >= size:
                    place = kept
                elif place < 0:
                    start = load_word(offsets, other) + _size(registers, blocks, other)
                store_word(live, kept, other)
                kept += 1
        place, living = kept if place < 0 else place, kept + 1
        for position in range(kept, place, -1):
            store_word(live, position, load_word(live, position - 1))
        store_word(live, place, block)
        store_word(offsets, block, start)
        total = max(total, start + size)
        if total >= _VAST:
            break
    return total


@native_helper
def _size(registers: int, blocks: int, block: int) -> int:
    return (min(load_word(registers, load_word(blocks, 3 * block)), _VAST) + 63) & -64
