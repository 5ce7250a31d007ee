"""Reads a product's inputs in blocks of 32, for the kernels that convert them to fewer bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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


class InputBlocks(NamedTuple):
    """Block number `block` of each of MOST_ROWS rows. Past the last row, that one is repeated."""

    first_row: Value
    block: Value
    inputs: list[Pointer]


@contextmanager
def input_blocks(code: FunctionBuilder, job: GemmArguments[Value]) -> Iterator[InputBlocks]:
    """Loop over the f32 inputs of a product. A row's last block is filled up with zeros."""
    padded = code.stack(F32, MOST_ROWS * BLOCK)
    with code.loop(job.row_count, step=MOST_ROWS) as top:

        def row_address(n: Value | int) -> Value:
            return job.source + code.record(Row[Value], job.rows + (top + n) * ROW_BYTES).source

        rows = [Variable(row_address(n)) for n in range(MOST_ROWS)]
        with code.loop(job.steps, step=BLOCK) as start:
            with code.rarely(job.steps - start < BLOCK):
                with code.loop(MOST_ROWS) as n:
                    last, count = row_address(n).pointer(F32) + start, (job.steps - start).to(I32)
                    padded[n * BLOCK] = load_first(code, last, count, BLOCK)
                for number, row in enumerate(rows):
                    row.value = (padded + number * BLOCK).address - 4 * start
            yield InputBlocks(top, start // BLOCK, [row.value.pointer(F32) + start for row in rows])
