"""The kernel that moves elements to positions that follow from the shape: pads, tiles, resizes."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import I64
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
from packwell_kernels.runtime.program import Field, Step, Table
from packwell_kernels.runtime.symbols import (
    both,
    clip,
    hint,
    holds,
    is_one,
    maximum,
    minimum,
    select,
)
from packwell_kernels.targets import Target

_NOWHERE = -(1 << 55)  # an offset that stays far below zero when others are added to it
_ITERATION_ELEMENTS = 4096  # elements
MAX_TABLES = 3
_OFFSET = np.dtype(np.int64)

Positions = Callable[[Any], Any]
"""Gives the source position of an index, as the `element` of a table does."""


def gather_step(
    target: Target,
    source: Strided,
    positions: Mapping[int, Positions],
    result: Strided,
    fill: float,
    threads: int,
) -> Step:
    """Plan a step whose element `n` along each given axis comes from `positions[axis](n)`.

    There are 1 to MAX_TABLES such axes. Where a position is -1, the result is `fill`.
    """
    axes = sorted(
        (n for n, size in enumerate(result.shape) if not is_one(size) or n in positions),
        key=lambda n: speed_rank(result.strides[n]),
    )
    run = 1  # elements that are adjacent in both tensors
    while axes and axes[0] not in positions:
        adjacent = both(source.strides[axes[0]] == run, result.strides[axes[0]] == run)
        if hint(run) > _ITERATION_ELEMENTS or not holds(adjacent):
            break
        run *= result.shape[axes.pop(0)]

    def offsets(axis: int) -> Table:
        def offset(index: int) -> int:
            position = minimum(positions.get(axis, lambda n: n)(index), source.shape[axis] - 1)
            return select(position < 0, _NOWHERE, position * source.strides[axis])

        return Table(result.shape[axis], _OFFSET, offset)

    inner, *outer = axes
    looked_up = [axis for axis in outer if axis in positions]
    tables: list[Field] = [offsets(axis) for axis in (inner, *looked_up)]
    tables += [np.zeros(1, np.int64)] * (MAX_TABLES - len(looked_up))
    width = maximum(1, _ITERATION_ELEMENTS // maximum(run, 1))

    def loop(axis: int) -> Axis:
        """An axis, with strides for the result, the source, and the index into each table."""
        moved = [0] * len(tables)
        if axis == inner or axis in looked_up:
            moved[[inner, *looked_up].index(axis)] = 1
        stride = 0 if any(moved) else source.strides[axis]
        return Axis(result.shape[axis], (result.strides[axis], stride, *moved))

    work = 8 * prod(result.shape) // clip(run, 1, target.lanes)
    nest = LoopNest.over([loop(inner).tiled(width), *map(loop, outer)], work, threads)
    job: list[Field] = [
        *nest,
        Table(1, result.dtype, lambda _: fill),
        run,
        result.shape[inner],
        width,
        result.strides[inner],
    ]
    return Step(gather_kernel(target, result.dtype).address, [*job, *tables], nest.tasks)


def gather_kernel(target: Target, dtype: np.dtype[Any]) -> Kernel:
    return _gather(target, as_bits(dtype))


@generated
def _gather(code: FunctionBuilder, bits: np.dtype[Any]) -> None:
    fill, run, columns, width, step, *addresses = job_words(code, 6 + MAX_TABLES)
    inner, *outer = (address.pointer(I64) for address in addresses)
    source, result = operand_pointers(code, [bits, bits])
    filler = fill.pointer(source.element)[0]

    with iterations(code, 3 + MAX_TABLES) as (written, read, left, *turns):
        read = sum((table[turn] for table, turn in zip(outer, turns, strict=True)), read)
        for lanes in widths(code, run, [code.target.lanes, 2, 1]):
            length = run if lanes > 1 else code.index(1)
            with code.loop((columns - left).minimum(width)) as column:
                offset, output = read + inner[left + column], result + (written + column * step)
                with code.either(offset < _NOWHERE // 2) as (missing, present):
                    with missing, code.vectors(length, lanes) as n:
                        output[n] = filler.splat(lanes)
                    with present, code.vectors(length, lanes) as n:
                        output[n] = (source + (offset + n)).load(lanes)
