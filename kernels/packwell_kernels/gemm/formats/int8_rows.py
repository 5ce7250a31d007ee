"""Quantizes the rows of an int8 product into its workspace, once for all the panels of a task."""

from functools import partial
from typing import Any

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.math_functions import ROUNDER, square_root
from packwell_kernels.codegen.types import F32, I16, I32, I64
from packwell_kernels.codegen.values import Pointer, Value, reduced_each
from packwell_kernels.gemm.formats.byte_products import ByteProducts
from packwell_kernels.gemm.formats.input_blocks import BLOCK, block_count, copy_block, input_blocks
from packwell_kernels.gemm.formats.int8_numbers import INPUTS_NORM, LARGEST, SMALLEST_SCALE, STEPS
from packwell_kernels.gemm.microkernel import MOST_ROWS, GemmArguments

# After a block's bytes come the start of its sums, which undoes the weights' offset, and its scale.
START, SCALE, BLOCK_WORDS = STEPS, STEPS + 1, STEPS + 2
# Before a row's blocks come its outlier, the number of that one's word, and its shift in the word.
OUTLIER, OUTLIER_WORD, OUTLIER_SHIFT = -3, -2, -1

TOTALS_BYTES = 4096
"""The start of the workspace, where the micro-kernel keeps a tile's totals."""


def row_words(inputs: Any) -> Any:
    return block_count(inputs) * BLOCK_WORDS - OUTLIER


def quantized_row(job: GemmArguments[Value], row: Value) -> Pointer:
    """Point to a row's first block."""
    offset: Value = row * row_words(job.steps) - OUTLIER
    return (job.workspace + TOTALS_BYTES).pointer(I32) + offset


@partial(generated, arity=1)
def quantize_rows(code: FunctionBuilder) -> None:
    """Several rows are taken together, so that one vector holds the scales of all.

    The block that gets a row's largest scale is then quantized again, without its largest input.
    """
    job = code.record(GemmArguments[Value], code.arguments[0])
    chosen, copies = code.stack(I32, MOST_ROWS), code.stack(F32, MOST_ROWS * BLOCK)
    with code.loop(job.row_count, step=MOST_ROWS) as top:
        rows = [quantized_row(job, top + n) for n in range(MOST_ROWS)]
        largest, its_block = (Variable(code.constant(I32 * MOST_ROWS, 0)) for _ in range(2))
        with input_blocks(code, top) as (block, inputs):
            scales = _quantize(code, inputs, [row + block * BLOCK_WORDS for row in rows]).view(I32)
            its_block.value = (scales > largest.value).select(block.to(I32), its_block.value)
            largest.value = largest.value.maximum(scales)
        chosen.store(its_block.value)
        with code.loop(MOST_ROWS) as n:
            copy_block(code, top + n, chosen[n].to(I64), copies + n * BLOCK)
            _take_outlier(copies + n * BLOCK, chosen[n], quantized_row(job, top + n))
        places = [row + chosen[number] * BLOCK_WORDS for number, row in enumerate(rows)]
        _quantize(code, [copies + start for start in range(0, MOST_ROWS * BLOCK, BLOCK)], places)


def _take_outlier(block: Pointer, number: Value, row: Pointer) -> None:
    """Move a block's largest input to the head of its row."""
    inputs = block.load(BLOCK)
    places = number.emitter.constant(I32 * BLOCK, range(BLOCK))
    # The place goes into the lowest bits, which hardly matter to the choice.
    place = (abs(inputs).view(I32) & -BLOCK | places).reduced(Value.maximum) & BLOCK - 1
    row[OUTLIER] = block.view(I32)[place]
    row[OUTLIER_WORD], row[OUTLIER_SHIFT] = number * STEPS + place % STEPS, place // STEPS * 8
    block.store(places.equals(place).select(0, inputs))


def _quantize(code: FunctionBuilder, blocks: list[Pointer], places: list[Pointer]) -> Value:
    """Write the words of these blocks, and return their scales."""
    products, scales = ByteProducts(code.target), _scales(blocks)
    inverses = code.stack(F32, len(blocks))
    inverses.store(1 / scales)
    code.compiler_barrier()
    sums = []
    for n, (block, place) in enumerate(zip(blocks, places, strict=True)):
        # The low bits of a sum with ROUNDER are those of the nearest integer.
        a, b, c, d = (x.multiply_add(inverses[n], ROUNDER).view(I32) for x in _quarters(block))
        place.store(a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24)
        sums.append((a + b) & 0xFFFF | (c + d) << 16)
    halves = reduced_each(sums, lambda x, y: (x.view(I16) + y.view(I16)).view(I32))
    totals = halves.view(I16) if products.sum_type == I16 else (halves << 16 >> 16) + (halves >> 16)
    starts = (totals * -products.weight_offset).view(I32)
    for n, place in enumerate(places):
        place[START] = starts.shuffle([n, len(places) + n], scales.view(I32))
    return scales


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
