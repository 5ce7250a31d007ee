"""The 8-bit micro-kernel on Intel's matrix unit. It reads the same panels as the one for VNNI.

A tile's rows must be evenly spaced, so the rows of a block are first gathered into a matrix, with
their taps side by side. Its last 16 steps overlap those before, with zeros where they do.
"""

from functools import partial
from typing import Any

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.partial_vectors import load_first
from packwell_kernels.codegen.types import I8, I16, I32, I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.microkernel import (
    ROW_BYTES,
    GemmArguments,
    KernelVariant,
    RegisterTile,
    Row,
)
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.runtime.program import CACHE_LINE, round_up

DEPTHS = range(8, 8192)  # in steps. Fewer leave the unit idle, and more crowd the cache.

SIDE = 16  # a tile's rows, and its 32-bit columns
_ROWS = 2 * SIDE  # Two tiles of inputs and two of weights feed four of sums, of the eight.
INPUTS, WEIGHTS = 4, 6
STORED_ROWS = 4


def workspace_bytes(rows: int, steps: int) -> int:
    pitch: int = row_pitch(steps)
    return round_up(rows, _ROWS) * pitch + CACHE_LINE


def row_pitch(steps: Any) -> Any:
    """An odd number of cache lines, so that a tile's rows fall in different sets."""
    return ((steps + (SIDE - 1)) // SIDE | 1) * CACHE_LINE


@partial(generated, arity=1)
def gather_rows(code: FunctionBuilder) -> None:
    job = code.record(GemmArguments[Value], code.arguments[0])
    steps = job.end_tap * job.steps
    whole, rest, pitch = steps & -SIDE, job.steps & (SIDE - 1), row_pitch(steps)
    with code.loop((job.row_count + (STORED_ROWS - 1)) & -STORED_ROWS) as number:
        source = job.source + code.record(Row[Value], job.rows + number * ROW_BYTES).source
        line = (job.workspace + number * pitch).pointer(I32)
        with code.loop(job.end_tap) as tap:
            run, place = (source + job.taps.pointer(I64)[tap]).pointer(I32), line + tap * job.steps
            with code.loop(job.steps - rest, step=SIDE) as step:
                place[step] = (run + step).load(SIDE)
            with code.when(rest > 0):
                place[job.steps - rest] = load_first(
                    code, run + (job.steps - rest), rest.to(I32), SIDE
                )
        with code.when((whole > 0) & (whole < steps)):
            last = (line + (steps - SIDE)).load(SIDE)
            is_new = code.constant(I32 * SIDE, range(SIDE)) >= (whole + SIDE - steps).to(I32)
            line[whole] = is_new.select(last, 0)


@partial(generated, arity=1, extended=True)
def multiply_tiles(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    job = code.record(GemmArguments[Value], code.arguments[0])
    emit_products(code, operands, variant, epilogue, "tdpbusd", job.end_tap * job.steps)


def emit_products(
    code: FunctionBuilder,
    operands: Operands,
    variant: KernelVariant,
    epilogue: Epilogue,
    instruction: str,
    steps: Value,
) -> None:
    """Multiply the rows in the workspace, each of `steps` words, by the panel."""
    job, width = code.record(GemmArguments[Value], code.arguments[0]), variant.vectors * SIDE
    pitch, sums = row_pitch(steps), code.stack(operands.dtype.computed, _ROWS * width, CACHE_LINE)
    weights = job.panel.pointer(I32) + width * operands.header_rows
    configure(code, chunk := steps.minimum(SIDE))
    products = (job.row_count + (_ROWS - 1)) // _ROWS * ((steps + (SIDE - 1)) // SIDE)
    lines = job.prefetch_bytes // (products * ((variant.vectors + 1) // 2) * CACHE_LINE) + 1
    ahead = Variable(job.prefetch)

    def multiply(inputs: Value, heights: range, vectors: range) -> None:
        pairs = [(y, x) for y in heights for x in range(len(vectors))]
        for y, x in pairs:
            tile(code, "tilezero", 2 * y + x)
        with code.loop(steps, step=SIDE) as step:
            first = weights + step.minimum(steps - chunk) * width
            for y, x in pairs:
                if not x:
                    rows = (inputs + (y * SIDE * pitch + 4 * step)).pointer(I8)
                    tile(code, "tileloadd64", INPUTS + y, rows, pitch)
                if not y:
                    panel = first + vectors[x] * SIDE
                    # The hint keeps the weights, which pass by, from evicting the inputs from L1.
                    tile(code, "tileloaddt164", WEIGHTS + x, panel, code.index(4 * width))
                tile(code, instruction, 2 * y + x, INPUTS + y, WEIGHTS + x)
            with code.loop(lines.minimum(SIDE)):
                ahead.value.pointer(I8).prefetch()
                ahead.value += CACHE_LINE
        for y, x in pairs:
            corner = sums + (y * SIDE * width + vectors[x] * SIDE)
            tile(code, "tilestored64", 2 * y + x, corner, code.index(4 * width))

    with code.loop(job.row_count, step=_ROWS) as top:
        inputs, count = job.workspace + top * pitch, (job.row_count - top).minimum(_ROWS)
        with code.either(count > SIDE) as branches:
            for branch, height in zip(branches, (2, 1), strict=True):
                with branch:
                    for left in range(0, variant.vectors, 2):
                        multiply(inputs, range(height), range(variant.vectors)[left : left + 2])
        with code.loop(count, step=STORED_ROWS) as first:
            stored = RegisterTile(code, operands, variant, epilogue, top + first, STORED_ROWS)
            for row, totals in enumerate(stored.sums):
                for vector, total in enumerate(totals[: variant.vectors]):
                    total.value += (sums + ((first + row) * width + vector * SIDE)).load(SIDE)
                if operands.sums_inputs:
                    line = (inputs + (first + row) * pitch).pointer(I32)
                    totals[-1].value = _input_sum(code, operands, line, steps)
            stored.store()
    code.effect("llvm.x86.tilerelease")


def _input_sum(code: FunctionBuilder, operands: Operands, line: Pointer, steps: Value) -> Value:
    total, ones = Variable(code.constant(I32 * SIDE, 0)), code.constant(I8 * (4 * SIDE), 1)
    with code.loop(steps, step=SIDE) as step:
        total.value = operands.accumulate(total.value, (line + step).load(SIDE), ones)
    return total.value.reduced(Value.__add__)


def configure(code: FunctionBuilder, steps: Value) -> None:
    """Shape the tiles for products of so many steps: the palette, and then bytes and rows."""
    record = code.stack(I8, CACHE_LINE)
    record.store(code.constant(I8 * CACHE_LINE, [1] + [0] * (CACHE_LINE - 1)))
    for number in range(8):
        columns = steps if INPUTS <= number < WEIGHTS else code.index(SIDE)
        (record + 16).view(I16)[number] = (4 * columns).to(I16)
        record[48 + number] = (steps if number >= WEIGHTS else code.index(SIDE)).to(I8)
    code.effect("llvm.x86.ldtilecfg", record)


def tile(code: FunctionBuilder, instruction: str, *given: int | Value | Pointer) -> None:
    """Emit one instruction. Plain numbers name tile registers."""
    arguments = (code.constant(I8, each) if isinstance(each, int) else each for each in given)
    code.effect(f"llvm.x86.{instruction}", *arguments)
