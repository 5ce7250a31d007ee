"""Quantizes the rows of an int8 product into its workspace, once for all the panels of a task."""

from functools import partial
from typing import Any

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.math_functions import ROUNDER, square_root
from packwell_kernels.codegen.types import F32, I16, I32
from packwell_kernels.codegen.values import Pointer, Value, reduced_each
from packwell_kernels.gemm.formats.byte_products import ByteProducts
from packwell_kernels.gemm.formats.input_blocks import BLOCK, block_count, input_blocks
from packwell_kernels.gemm.formats.int8_numbers import INPUTS_NORM, LARGEST, SMALLEST_SCALE, STEPS
from packwell_kernels.gemm.microkernel import GemmArguments

# After a block's bytes come the start of its sums, which undoes the weights' offset, and its scale.
START, SCALE, BLOCK_WORDS = STEPS, STEPS + 1, STEPS + 2

TOTALS_BYTES = 4096
"""The start of the workspace, where the micro-kernel keeps a tile's totals."""


def row_words(inputs: Any) -> Any:
    return block_count(inputs) * BLOCK_WORDS


def quantized_row(job: GemmArguments[Value], row: Value) -> Pointer:
    offset: Value = row * row_words(job.steps)
    return (job.workspace + TOTALS_BYTES).pointer(I32) + offset


@partial(generated, arity=1)
def quantize_rows(code: FunctionBuilder) -> None:
    """Several rows are taken together, so that one vector holds the scales of all."""
    job, products = code.record(GemmArguments[Value], code.arguments[0]), ByteProducts(code.target)
    with input_blocks(code, job) as (top, block, rows):
        scales = _scales(rows)
        inverses = code.stack(F32, len(rows))
        inverses.store(1 / scales)
        code.compiler_barrier()
        places = [quantized_row(job, top + n) + block * BLOCK_WORDS for n in range(len(rows))]
        sums = []
        for n, (row, place) in enumerate(zip(rows, places, strict=True)):
            # The low bits of a sum with ROUNDER are those of the nearest integer.
            a, b, c, d = (x.multiply_add(inverses[n], ROUNDER).view(I32) for x in _quarters(row))
            place.store(a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24)
            sums.append((a + b) & 0xFFFF | (c + d) << 16)
        halves = reduced_each(sums, lambda x, y: (x.view(I16) + y.view(I16)).view(I32))
        totals = (
            halves.view(I16) if products.sum_type == I16 else (halves << 16 >> 16) + (halves >> 16)
        )
        starts = (totals * -products.weight_offset).view(I32)
        for n, place in enumerate(places):
            place[START] = starts.shuffle([n, len(rows) + n], scales.view(I32))


def _quarters(block: Pointer) -> list[Value]:
    return [(block + start).load(STEPS) for start in range(0, BLOCK, STEPS)]


def _scales(blocks: list[Pointer]) -> Value:
    """Return each block's scale, which is NaN if the block has one."""
    pairs, squares = [], []
    for a, b, c, d in map(_quarters, blocks):
        # vpmaddubsw saturates unless each pair of inputs is within 128 together.
        pairs.append(_larger(abs(a) + abs(b), abs(c) + abs(d)))
        halves = [x.multiply_add(x, y * y) for x, y in ((a, b), (c, d))]
        squares.append(halves)
    peaks = reduced_each(pairs, _larger)
    first, second = (reduced_each(half, Value.__add__) for half in zip(*squares, strict=True))
    # No norm is above 3 peaks, unless its squares have overflowed.
    norms = square_root(first.maximum(second)).minimum(3 * peaks)
    return (peaks * (1 / LARGEST)).maximum(norms * (1 / INPUTS_NORM)).maximum(SMALLEST_SCALE)


def _larger(x: Value, y: Value) -> Value:
    """Compare magnitudes by their bits, among which a NaN is the largest."""
    return x.view(I32).maximum(y.view(I32)).view(F32)
