"""The kernel that takes or puts elements at indices which a tensor holds. It checks each index."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.elementwise.formulas import as_bits, operand_pointers
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    iterations,
    job_words,
    speed_rank,
    widths,
)
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.runtime.symbols import both, clip, holds, is_one, maximum
from packwell_kernels.targets import Target

_ITERATION_ELEMENTS = 4096
_WORD = np.dtype(np.int64)

STATUS_WORDS = 3
"""A run's status starts as zeros. The first bad index leaves its check, itself and the size."""


class IndexedAxis(NamedTuple):
    """The axis that indices select from. Those from `lowest` to -1 count from its end."""

    size: int
    stride: int
    lowest: int
    check: int  # a positive number that tells this step from others in the status


def indexing_step(
    target: Target, tensors: Sequence[Strided], indexed: IndexedAxis, puts: bool, threads: int
) -> Step:
    """Plan a step on the indexed tensor, the indices, the values, and the run's status.

    The `tensors` have one shape, and the first has its indexed axis at position 0. The values are
    taken from it, or with `puts` are put into it, in C order, so that the last one wins.
    """
    _, indices, values = tensors
    strides = zip(*(tensor.strides for tensor in tensors), strict=True)
    axes = [axis for axis in map(Axis, values.shape, strides) if not is_one(axis.size)][::-1]
    if not puts:
        axes.sort(key=lambda axis: speed_rank(axis.strides[-1]))
    run = 1  # elements that one index moves, and that are adjacent in both tensors
    while axes:
        own, index_stride, other = axes[0].strides
        if not holds(both(index_stride == 0, both(own == run, other == run))):
            break
        run *= axes.pop(0).size
    inner, *outer = axes or [Axis(1, (0, 0, 0))]
    width = maximum(1, _ITERATION_ELEMENTS // maximum(run, 1))
    loops = [inner.tiled(width, width), *(axis.tiled(1, 0) for axis in outer)]
    work = 8 * prod(values.shape) // clip(run, 1, target.lanes)
    nest = LoopNest.over(loops, work, 1 if puts else threads)
    kernel = _index(target, as_bits(values.dtype), indices.dtype, puts)
    job: list[Field] = [*nest, *indexed, run, inner.size, width, *inner.strides]
    return Step(kernel.address, job, nest.tasks).only_if(run)


@generated
def _index(code: FunctionBuilder, bits: np.dtype[Any], index: np.dtype[Any], puts: bool) -> None:
    size, stride, lowest, check, run, columns, width, *steps = job_words(code, 10)
    indexed, indices, values, status = operand_pointers(code, [bits, index, bits, _WORD])

    with iterations(code, 4) as (*offsets, left):
        for lanes in widths(code, run, [code.target.lanes, 2, 1]):
            with code.loop((columns - left).minimum(width)) as column:
                own, at, other = (a + column * b for a, b in zip(offsets, steps, strict=True))
                given = indices[at].to(I64)
                with code.either((given >= lowest) & (given < size)) as (inside, outside):
                    with inside, code.vectors(run, lanes) as n:
                        position = (given < 0).select(given + size, given)
                        element = indexed + (own + position * stride + n)
                        value = values + (other + n)
                        if puts:
                            element.store(value.load(lanes))
                        else:
                            value.store(element.load(lanes))
                    with outside:
                        report(code, status, check, given, size)


def report(code: FunctionBuilder, status: Pointer, check: Value, index: Value, size: Value) -> None:
    """Emit the report of a bad index, unless the run has one already."""
    with code.when(status[0].equals(0)):
        status[0], status[1], status[2] = check, index, size
