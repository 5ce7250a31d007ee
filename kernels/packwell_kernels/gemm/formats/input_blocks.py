"""Reads a product's inputs in blocks of 32, for the kernels that convert them to fewer bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.partial_vectors import load_first
from packwell_kernels.codegen.types import F32, I32
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.microkernel import MOST_ROWS, ROW_BYTES, GemmArguments, Row

BLOCK = 32


def block_count(inputs: Any) -> Any:
    """The blocks that hold so many inputs, as a number or as a generated value."""
    return (inputs + (BLOCK - 1)) // BLOCK


def in_blocks(weights: Array, dtype: np.dtype[Any]) -> Array:
    """Return `weights[column, input]` as [column, block, input], with zeros after the last."""
    columns, inputs = weights.shape
    padded = np.zeros((columns, block_count(inputs) * BLOCK), dtype)
    padded[:, :inputs] = weights
    return padded.reshape(columns, -1, BLOCK)


def copy_block(code: FunctionBuilder, row: Value, block: Value, copy: Pointer) -> None:
    """Copy a block of one of a product's rows. A row's last block is filled up with zeros."""
    job = code.record(GemmArguments[Value], code.arguments[0])
    first, count = _row(code, job, row).pointer(F32) + block * BLOCK, job.steps - block * BLOCK
    with code.either(count >= BLOCK) as (whole, ragged):
        with whole:
            copy.store(first.load(BLOCK))
        with ragged:
            copy.store(load_first(code, first, count.to(I32), BLOCK))


@contextmanager
def input_blocks(code: FunctionBuilder, top: Value) -> Iterator[tuple[Value, list[Pointer]]]:
    """Loop over the blocks of MOST_ROWS rows of f32. Past the last row, that one is repeated."""
    job = code.record(GemmArguments[Value], code.arguments[0])
    copies = code.stack(F32, MOST_ROWS * BLOCK)
    rows = [Variable(_row(code, job, top + n)) for n in range(MOST_ROWS)]
    with code.loop(block_count(job.steps)) as block:
        start = block * BLOCK
        with code.rarely(job.steps - start < BLOCK):
            with code.loop(MOST_ROWS) as n:
                copy_block(code, top + n, block, copies + n * BLOCK)
            for number, row in enumerate(rows):
                row.value = (copies + number * BLOCK).address - 4 * start
        yield block, [row.value.pointer(F32) + start for row in rows]


def _row(code: FunctionBuilder, job: GemmArguments[Value], number: Value) -> Value:
    return job.source + code.record(Row[Value], job.rows + number * ROW_BYTES).source
