"""The panels and the micro-kernels of int8 products. `int8_numbers` explains their scales.

A column has its bias, its scale and its blocks. The integer sums of each block are scaled and added
to totals in f32. These lie in memory, since the sums take all the registers.
"""

from functools import partial

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import F32, I32, I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm import amx
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.formats.byte_products import ByteProducts
from packwell_kernels.gemm.formats.input_blocks import BLOCK, block_count
from packwell_kernels.gemm.formats.int8_numbers import STEPS, quantized_weights
from packwell_kernels.gemm.formats.int8_rows import (
    BLOCK_WORDS,
    OUTLIER,
    OUTLIER_SHIFT,
    OUTLIER_WORD,
    SCALE,
    START,
    TOTALS_BYTES,
    quantize_rows,
    quantized_row,
    row_words,
)
from packwell_kernels.gemm.formats.word_panels import WordPanels
from packwell_kernels.gemm.microkernel import (
    GemmArguments,
    KernelVariant,
    Prefetcher,
    RegisterTile,
    register_tiles,
    rows_that_fit,
)
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.runtime.program import CACHE_LINE, round_up

_HEADER_WORDS = 2


class Int8Panels(WordPanels):
    layout = "int8"
    speedup = 2

    @property
    def column_bytes(self) -> int:
        return 4 * _HEADER_WORDS + BLOCK * int(block_count(self.steps))

    @property
    def prepare_rows(self) -> Kernel:
        return quantize_rows(self.target)

    def row_bytes(self, inputs: int) -> int:
        return 4 * int(row_words(inputs))

    def workspace_bytes(self, rows: int) -> int:
        return TOTALS_BYTES + round_up(rows, amx.SIDE) * self.row_bytes(self.steps)

    def words(self, weights: Array) -> Array:
        integers, scales = quantized_weights(weights)
        stored = integers.view(np.uint8) ^ np.uint8(ByteProducts(self.target).weight_offset)
        quarters = stored.reshape(len(stored), -1, 4, STEPS).astype(np.uint32)
        words = sum(quarters[:, :, n] << np.uint32(8 * n) for n in range(4))
        return np.column_stack([scales.view(np.uint32), np.reshape(words, (len(stored), -1))])

    def _kernel(self, variant: KernelVariant, epilogue: Epilogue, widened: bool) -> Kernel:
        multiply = _multiply_tiles if self.target.has_amx_bf16 else _multiply_blocks
        return multiply(self.target, self.operands, variant._replace(whole_rounds=True), epilogue)


@partial(generated, arity=1)
def _multiply_blocks(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    target, lanes, products = code.target, code.target.lanes, ByteProducts(code.target)
    width, columns = variant.vectors * lanes, range(0, variant.vectors * lanes, lanes)
    tallest = rows_that_fit(target, variant.vectors, products.spare_registers)
    job = code.record(GemmArguments[Value], code.arguments[0])
    fetches = block_count(job.steps) * (STEPS // target.prefetch_interval)
    ahead = Prefetcher(job, tallest, fetches)
    for top, height in register_tiles(code, tallest):
        job = code.record(GemmArguments[Value], code.arguments[0])
        rows = [quantized_row(job, (top + n).minimum(job.row_count - 1)) for n in range(height)]
        totals = job.workspace.pointer(F32)
        for n, row in enumerate(rows):
            _start_totals(totals + n * width, job.panel.pointer(I32), width, row)
        with code.loop(block_count(job.steps)) as block:
            inputs = [row + block * BLOCK_WORDS for row in rows]
            first = job.panel.pointer(I32) + (_HEADER_WORDS + block * STEPS) * width
            starts = [words[START].splat(lanes).view(products.sum_type) for words in inputs]
            sums = [[start] * variant.vectors for start in starts]
            for step in range(STEPS):
                if step % target.prefetch_interval == 0:
                    ahead.fetch()
                weights = [(first + (step * width + column)).load(lanes) for column in columns]
                for words, own in zip(inputs, sums, strict=True):
                    spread = words[step].splat(lanes)
                    own[:] = map(products.accumulate, own, weights, [spread] * len(own))
            for n, (words, own) in enumerate(zip(inputs, sums, strict=True)):
                _add_block(totals + n * width, list(map(products.widened, own)), words)
        _store(RegisterTile(code, operands, variant, epilogue, top, height), totals)


@partial(generated, arity=1, extended=True)
def _multiply_tiles(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    """Multiply on the matrix unit, which gives the same bits."""
    job, side = code.record(GemmArguments[Value], code.arguments[0]), amx.SIDE
    width, totals = variant.vectors * side, job.workspace.pointer(F32)
    sums, pitch = code.stack(I32, side * width, CACHE_LINE), 4 * row_words(job.steps)
    ahead = Prefetcher(job, side, block_count(job.steps) * side)
    amx.configure(code, code.index(STEPS))
    with code.loop(job.row_count, step=side) as top:
        count = ((job.row_count - top).minimum(side) + (amx.STORED_ROWS - 1)) & -amx.STORED_ROWS
        with code.loop(count) as row:
            words = quantized_row(job, top + row)
            _start_totals(totals + row * width, job.panel.pointer(I32), width, words)
        with code.loop(block_count(job.steps)) as block:
            inputs = quantized_row(job, top) + block * BLOCK_WORDS
            first = job.panel.pointer(I32) + (_HEADER_WORDS + block * STEPS) * width
            amx.tile(code, "tileloadd64", amx.INPUTS, inputs, pitch)
            for n in range(variant.vectors):
                weights, stride = amx.WEIGHTS + n % 2, code.index(4 * width)
                amx.tile(code, "tilezero", n)
                amx.tile(code, "tileloadd64", weights, first + n * side, stride)
                amx.tile(code, "tdpbsud", n, amx.INPUTS, weights)
                amx.tile(code, "tilestored64", n, sums + n * side, stride)
            with code.loop(count) as row:
                ahead.fetch()
                words, own = inputs + row * row_words(job.steps), sums + row * width
                vectors = [(own + n).load(side) + words[START] for n in range(0, width, side)]
                _add_block(totals + row * width, vectors, words)
        with code.loop(count, step=amx.STORED_ROWS) as row:
            tile = RegisterTile(code, operands, variant, epilogue, top + row, amx.STORED_ROWS)
            _store(tile, totals + row * width)
    code.effect("llvm.x86.tilerelease")


def _start_totals(totals: Pointer, panel: Pointer, width: int, row: Pointer) -> None:
    """Start a row's totals with its outlier times that input's weights."""
    target = totals.emitter.target
    words = panel + (_HEADER_WORDS + row[OUTLIER_WORD]).to(I64) * width
    for column in range(0, width, target.lanes):
        stored = (words + column).load(target.lanes) >> row[OUTLIER_SHIFT]
        weights = (stored ^ ByteProducts(target).weight_offset) << 24 >> 24
        totals[column] = weights.to(F32) * row.view(F32)[OUTLIER]


def _add_block(totals: Pointer, sums: list[Value], words: Pointer) -> None:
    """Add one row's sums, times the scale of the block in `words`, to its totals."""
    lanes = sums[0].type.lanes
    scale = words.view(F32)[SCALE].splat(lanes)
    for n, total in enumerate(sums):
        place = totals + n * lanes
        place.store(total.to(F32).multiply_add(scale, place.load(lanes)))


def _store(tile: RegisterTile, totals: Pointer) -> None:
    """Give a tile, which starts with the biases, the totals times the columns' scales."""
    for row, sums in enumerate(tile.sums):
        for column, biased in zip(range(0, tile.width, tile.lanes), sums, strict=True):
            scales = (tile.header + (tile.width + column)).load(tile.lanes)
            total = (totals + (row * tile.width + column)).load(tile.lanes)
            biased.value = total.multiply_add(scales, biased.value)
    tile.store()
