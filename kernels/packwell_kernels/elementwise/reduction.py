"""The kernel for sums, products, maxima and minima along one axis, with f32 results.

A long axis is reduced in chunks, whose results another step reduces. That spreads one sum over the
threads, bounds its rounding error, and gives the same bits for any number of threads. Sums are
carried in f64, so that the mean of equal values is that value, and their variance is 0.
"""

import math
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32, F64
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import FLOAT32
from packwell_kernels.elementwise.formulas import VECTOR_FUNCTIONS, operand_pointers, widen
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    iterations,
    job_words,
    merged_axes,
    widths,
)
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.runtime.symbols import (
    select,
)
from packwell_kernels.targets import Target

_IDENTITIES = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}
_CHAINS = 4  # independent vectors, which hide an addition's latency
_COLUMNS = 256  # results of one iteration


def chunk_length(source: Strided, axis: int) -> int:
    """How much of the axis one result should cover. Strided chunks are revisited within L1."""
    strided = select(source.shape[axis] > 512, 128, 512)  # A short axis is not worth a second step.
    return select(source.strides[axis] == 1, 8192, strided)


def reduce_step(
    target: Target,
    function: str,
    source: Strided,
    axis: int,
    result: Strided,
    chunk: int,
    threads: int,
    divisor: int,
    remainders: int = 0,
) -> Step:
    """Plan a step that reduces each `chunk` by "add", "mul", "max" or "min", over `divisor`.

    What a sum loses in becoming f32 is stored `remainders` elements after it, unless that is 0.
    """
    length = source.shape[axis]
    kept = [1 if n == axis else size for n, size in enumerate(source.shape)]
    columns, *outer = merged_axes(kept, [result.strides, source.strides]) or [Axis(1, (1, 1))]
    loops = [
        columns.tiled(_COLUMNS, _COLUMNS, 0),
        Axis(result.shape[axis], (result.strides[axis], source.strides[axis] * chunk, 0, chunk)),
        *(each.tiled(1, 0, 0) for each in outer),
    ]
    nest = LoopNest.over(loops, 4 * math.prod(source.shape) // target.lanes, threads)
    job: list[Field] = [
        *nest,
        divisor,
        remainders,
        length,
        chunk,
        source.strides[axis],
    ]
    kernel = _reduce(target, function, source.dtype)
    return Step(kernel.address, [*job, columns.size, *columns.strides], nest.tasks)


@generated
def _reduce(code: FunctionBuilder, function: str, given: np.dtype[Any]) -> None:
    combine, lanes = VECTOR_FUNCTIONS[function], code.target.lanes
    divisor, remainders, length, chunk, stride, columns, result_step, step = job_words(code, 8)
    carried = F64 if function in ("add", "mul") else F32
    source, result = operand_pointers(code, [given, FLOAT32.numpy])

    def identity(count: int) -> Variable:
        return Variable(code.constant(carried * count, _IDENTITIES[function]))

    def accumulate(total: Variable, loaded: Value) -> None:
        total.value = combine(total.value, widen(loaded, given, F32).to(carried))

    def store(offset: Value, total: Value) -> None:
        if carried == F32:
            result[offset] = total
            return
        total /= divisor.to(F64)
        result[offset] = rounded = total.to(F32)
        with code.when(remainders.differs(0)):
            lost = (total - rounded.to(F64)).to(F32)
            result[offset + remainders] = (abs(rounded) < math.inf).select(lost, 0)

    with iterations(code, 4) as (written, read, left, start):
        width, count = (columns - left).minimum(_COLUMNS), (length - start).minimum(chunk)
        side_by_side = step.equals(1) & result_step.equals(1) & (width >= lanes)
        with code.either(side_by_side) as (across, along):
            with across:
                for group in widths(code, width, [_CHAINS * lanes, lanes]):
                    with code.vectors(width, group) as column:
                        total = identity(group)
                        with code.loop(count) as n:
                            loaded = (source + (read + column + n * stride)).load(group)
                            accumulate(total, loaded)
                        store(written + column, total.value)
            with along, code.loop(width) as column:
                first = source + (read + column * step)
                whole = stride.equals(1).select(count & -lanes, 0)
                vector, total = identity(lanes), identity(1)
                with code.loop(whole, step=lanes) as n:
                    accumulate(vector, (first + n).load(lanes))
                with code.loop(count, start=whole) as n:
                    accumulate(total, first[n * stride])
                folded = vector.value.reduced(combine)
                store(written + column * result_step, combine(total.value, folded))
