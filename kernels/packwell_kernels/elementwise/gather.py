"""Kernels that move elements by index tables: padding, gathers, nearest resize, unpooling."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import I64
from packwell_kernels.datatypes import Array
from packwell_kernels.elementwise.formulas import as_bits, operand_pointers
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    iterations,
    job_words,
    widths,
)
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.targets import Target

_NOWHERE = -(1 << 55)  # an offset that stays far below zero when others are added to it
_ITERATION_ELEMENTS = 4096  # elements
MAX_TABLES = 3


def gather_step(
    target: Target,
    source: Strided,
    positions: Mapping[int, Array],
    result: Strided,
    fill: Array,
    threads: int,
) -> Step:
    """Plan a step whose element `n` along each given axis comes from `positions[axis][n]`.

    There are 1 to MAX_TABLES such axes. Where a position is -1, the result is `fill`.
    """
    axes = sorted(
        (n for n, size in enumerate(result.shape) if size != 1 or n in positions),
        key=lambda n: abs(result.strides[n]),
    )
    run = 1  # elements that are adjacent in both tensors
    while axes and axes[0] not in positions:
        if (
            run > _ITERATION_ELEMENTS
            or not source.strides[axes[0]] == result.strides[axes[0]] == run
        ):
            break
        run *= result.shape[axes.pop(0)]

    def offsets(axis: int) -> Array:
        table = positions[axis] if axis in positions else np.arange(result.shape[axis])
        assert len(table) == result.shape[axis]
        assert not table.size or table.max() < source.shape[axis]
        return np.where(table < 0, _NOWHERE, table.astype(np.int64) * source.strides[axis])

    inner, *outer = axes
    looked_up = [axis for axis in outer if axis in positions]
    tables = [offsets(axis) for axis in (inner, *looked_up)]
    tables += [np.zeros(1, np.int64)] * (MAX_TABLES - len(looked_up))
    width = max(1, _ITERATION_ELEMENTS // max(run, 1))

    def loop(axis: int) -> Axis:
        """An axis, with strides for the result, the source, and the index into each table."""
        moved = [0] * len(tables)
        if axis == inner or axis in looked_up:
            moved[[inner, *looked_up].index(axis)] = 1
        stride = 0 if any(moved) else source.strides[axis]
        return Axis(result.shape[axis], (result.strides[axis], stride, *moved))

    work = 8 * prod(result.shape) / min(max(run, 1), target.lanes)
    nest = LoopNest.over([loop(inner).tiled(width), *map(loop, outer)], work, threads)
    job: list[Field] = [
        *nest,
        np.array(fill, result.dtype),
        run,
        len(tables[0]),
        width,
        result.strides[inner],
    ]
    return Step(gather_kernel(target, result.dtype).address, [*job, *tables], nest.tasks)


def gather_kernel(target: Target, dtype: np.dtype[Any]) -> Kernel:
    return _gather(target, as_bits(dtype))


def scatter_step(target: Target, dtype: np.dtype[Any], count: int, size: int) -> Step:
    """Plan a step on `count` values, their int64 positions, a result of `size`, and an int64.

    It zeroes the result and puts each value in its place; the last one wins. The int64 becomes the
    number of a value whose position lies outside the result, or -1 if there is none.
    """
    return Step(_scatter(target, as_bits(dtype)).address, [count, size], 1)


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


@generated
def _scatter(code: FunctionBuilder, bits: np.dtype[Any]) -> None:
    count, size = (code.arguments[0].pointer(I64)[word] for word in range(2))
    whole = np.dtype(np.int64)
    values, positions, result, outside = operand_pointers(code, [bits, whole, bits, whole])
    for lanes in widths(code, size, [code.target.lanes, 1]):
        with code.vectors(size, lanes) as n:
            result[n] = code.constant(result.element * lanes, 0)
    outside[0] = code.index(-1)
    with code.loop(count) as n, code.either(positions[n].within(size)) as (inside, beyond):
        with inside:
            result[positions[n]] = values[n]
        with beyond:
            outside[0] = n
