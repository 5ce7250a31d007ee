"""The kernel for batched products of two activations, floats or int32, neither being packed."""

from math import prod
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32, I32
from packwell_kernels.elementwise.formulas import narrow, operand_pointers, widen
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    iterations,
    job_words,
    widths,
)
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.runtime.symbols import either
from packwell_kernels.targets import Target

_ROWS, _VECTORS = 6, 2  # a tile that fits 16 registers


def matmul_step(
    target: Target, left: Strided, right: Strided, result: Strided, threads: int
) -> Step:
    """Plan a step. All three share their leading axes; `right` and `result` have dense rows."""
    *batch, rows, columns = result.shape
    depth = left.shape[-1]
    assert either(right.strides[-1] == 1, columns <= 1)
    loops = [Axis(rows, (0, 0, 0, 1)).tiled(_ROWS)]
    for axis, size in enumerate(batch):
        loops.append(Axis(size, (left.strides[axis], right.strides[axis], result.strides[axis], 0)))
    nest = LoopNest.over(loops, prod(result.shape) * depth // target.lanes, threads)
    job: list[Field] = [
        *nest,
        rows,
        columns,
        depth,
        *left.strides[-2:],
        right.strides[-2],
        result.strides[-2],
    ]
    return Step(_matmul(target, result.dtype).address, job, nest.tasks)


@generated
def _matmul(code: FunctionBuilder, dtype: np.dtype[Any]) -> None:
    rows, columns, depth, left_pitch, left_step, right_pitch, result_pitch = job_words(code, 7)
    left, right, result = operand_pointers(code, [dtype] * 3)
    vector, computed = code.target.lanes, F32 if dtype.kind == "f" else I32

    with iterations(code, 4) as (left_offset, right_offset, written, top):
        # The last tile repeats the last row.
        tile = [(top + n).minimum(rows - 1) for n in range(_ROWS)]
        starts = [left + (left_offset + row * left_pitch) for row in tile]
        for lanes in widths(code, columns, [_VECTORS * vector, vector, 1]):
            with code.vectors(columns, lanes) as column:
                sums = [Variable(code.constant(computed * lanes, 0)) for _ in tile]
                with code.loop(depth) as n:
                    line = (right + (right_offset + column + n * right_pitch)).load(lanes)
                    line = widen(line, dtype, computed)
                    for start, total in zip(starts, sums, strict=True):
                        factor = widen(start[n * left_step], dtype, computed)
                        total.value = line.multiply_add(factor, total.value)
                for row, total in zip(tile, sums, strict=True):
                    result[written + column + row * result_pitch] = narrow(total.value, dtype)
