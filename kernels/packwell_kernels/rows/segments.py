"""Reduces runs of a matrix's rows, such as the tokens of each sequence, to one row each."""

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32, I64
from packwell_kernels.codegen.values import Value
from packwell_kernels.elementwise import VECTOR_FUNCTIONS
from packwell_kernels.elementwise.loop_nest import Axis, LoopNest, iterations, job_words
from packwell_kernels.runtime.program import Step
from packwell_kernels.targets import Target

_OF_NO_ROWS = {"add": 0.0, "max": -np.inf}


def segments_step(
    target: Target, function: str, rows: int, width: int, segments: int, threads: int
) -> Step:
    """Plan a step on a dense f32 matrix, the segments' int64 starts and ends, and the result.

    The kernel keeps each segment within the matrix.
    """
    nest = LoopNest.over([Axis(segments, (1,))], rows * width, threads)
    return Step(_reduce(target, function).address, [*nest, rows, width], nest.tasks)


@generated
def _reduce(code: FunctionBuilder, function: str) -> None:
    rows, width = job_words(code, 2)
    x, result = code.operand(0, F32), code.operand(3, F32)
    with iterations(code, 1) as (segment,):
        start = code.operand(1, I64)[segment].maximum(0)
        end = code.operand(2, I64)[segment].minimum(rows)

        def reduce_columns(column: Value, lanes: int) -> None:
            total = Variable(code.constant(F32 * lanes, _OF_NO_ROWS[function]))
            with code.loop(end, start=start) as row:
                values = (x + (row * width + column)).load(lanes)
                total.value = VECTOR_FUNCTIONS[function](total.value, values)
            result[segment * width + column] = total.value

        code.for_each_vector(width, code.target.lanes, reduce_columns)
