"""The panels and the kernels of products in bf16, for the CPUs that have them. Sums are in f32.

A word holds two neighbouring inputs, or their two weights of one column.
"""

from functools import partial
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import I32, U16
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import BFLOAT16, Array
from packwell_kernels.gemm import amx
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.formats.input_blocks import BLOCK, block_count, in_blocks, input_blocks
from packwell_kernels.gemm.formats.word_panels import WordPanels
from packwell_kernels.gemm.microkernel import (
    MOST_ROWS,
    ROUND,
    GemmArguments,
    KernelVariant,
    Prefetcher,
    RegisterTile,
    register_tiles,
    rows_that_fit,
)
from packwell_kernels.gemm.operands import Operands


class Bfloat16Panels(WordPanels):
    layout = "bf16pairs"
    speedup = 2

    @property
    def column_bytes(self) -> int:
        return 4 * (1 + int(_row_words(self.steps)))

    @property
    def prepare_rows(self) -> Kernel:
        return _round_rows(self.target)

    def row_bytes(self, inputs: int) -> int:
        return 4 * int(_row_words(inputs))

    def workspace_bytes(self, rows: int) -> int:
        return amx.workspace_bytes(rows, _row_words(self.steps))

    def words(self, weights: Array) -> Array:
        return in_blocks(weights, BFLOAT16.numpy).reshape(len(weights), -1).view(np.uint32)

    def _kernel(self, variant: KernelVariant, epilogue: Epilogue, widened: bool) -> Kernel:
        multiply = _multiply_tiles if self.target.has_amx_bf16 else _multiply_pairs
        return multiply(self.target, self.operands, variant._replace(whole_rounds=True), epilogue)


def _row_words(inputs: Any) -> Any:
    return block_count(inputs) * (BLOCK // 2)


def _rounded_row(job: GemmArguments[Value], row: Value) -> Pointer:
    address: Value = job.workspace + row * amx.row_pitch(_row_words(job.steps))
    return address.pointer(I32)


@partial(generated, arity=1)
def _round_rows(code: FunctionBuilder) -> None:
    job = code.record(GemmArguments[Value], code.arguments[0])
    with code.loop(job.row_count, step=MOST_ROWS) as top, input_blocks(code, top) as (block, rows):
        for n, row in enumerate(rows):
            _rounded_row(job, top + n).view(U16)[block * BLOCK] = BFLOAT16.narrow(row.load(BLOCK))


@partial(generated, arity=1, extended=True)
def _multiply_pairs(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    lanes, tallest = code.target.lanes, rows_that_fit(code.target, variant.vectors)
    job = code.record(GemmArguments[Value], code.arguments[0])
    ahead = Prefetcher(job, tallest, _row_words(job.steps))
    for top, height in register_tiles(code, tallest):
        tile = RegisterTile(code, operands, variant, epilogue, top, height)
        job = tile.job
        rows = [_rounded_row(job, (top + n).minimum(job.row_count - 1)) for n in range(height)]
        with code.loop(_row_words(job.steps), step=ROUND) as start:
            for step in (start + n for n in range(ROUND)):
                ahead.fetch()
                first = tile.header.view(I32) + (1 + step) * tile.width
                weights = [(first + column).load(lanes) for column in range(0, tile.width, lanes)]
                for row, sums in zip(rows, tile.sums, strict=True):
                    spread = row[step].splat(lanes)
                    for total, vector in zip(sums, weights, strict=True):
                        name, old = "llvm.x86.avx512bf16.dpbf16ps.512", total.value
                        total.value = code.intrinsic(name, old.type, old, spread, vector)
        tile.store()


@partial(generated, arity=1, extended=True)
def _multiply_tiles(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    steps = _row_words(code.record(GemmArguments[Value], code.arguments[0]).steps)
    amx.emit_products(code, operands, variant, epilogue, "tdpbf16ps", steps)
