"""Tiles strided tensors of one shape into rows and columns, for the map and copy kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.elementwise.formulas import operand_pointers
from packwell_kernels.elementwise.loop_nest import (
    Axis,
    LoopNest,
    Strided,
    iterations,
    job_words,
    merged_axes,
)
from packwell_kernels.runtime.program import Field, divide_up

TILE = 2048  # elements, so that the tiles of a few tensors stay in L1
_LINE = 16  # f32 elements in a cache line, which a tile should use whole


class Tile(NamedTuple):
    """A tile in memory. Its columns lie `step` elements apart, and its rows `pitch`."""

    first: Pointer
    step: Value
    pitch: Value

    def at(self, row: Value | int, column: Value | int = 0) -> Pointer:
        return self.first + (self.pitch * row + self.step * column)


def tiled_job(
    tensors: Sequence[Strided], terms: int, lanes: int, threads: int
) -> tuple[list[Field], int]:
    """Return a job and its task count. Columns follow the last tensor's fastest long axis."""
    axes = merged_axes(tensors[-1].shape, [tensor.strides for tensor in tensors])
    axes += [Axis(1, (0,) * len(tensors)) for _ in range(2)]
    columns = _first_long(axes, lanes)
    others = [axis for axis in axes if axis is not columns]
    scattered = [n for n, stride in enumerate(columns.strides) if abs(stride) > 1]
    if scattered:
        # Rows run where that tensor is dense, so that its cache lines are fetched once.
        rows = min(others, key=lambda axis: (axis.size == 1, abs(axis.strides[scattered[0]])))
        most = TILE // max(min(rows.size, _LINE), 1)
    else:
        rows, most = _first_long(others, _LINE), TILE
    width = max(lanes, min(columns.size, most // _LINE * _LINE))
    height = TILE // width

    def pieces(axis: Axis) -> Axis:
        if axis is columns:
            return axis.tiled(width, width, 0)
        return axis.tiled(height, 0, height) if axis is rows else axis.tiled(1, 0, 0)

    vectors = divide_up(prod(tensors[-1].shape), lanes)
    work = vectors * (terms + 4 * len(tensors) + 2 * lanes * len(scattered))
    nest = LoopNest.over([pieces(axis) for axis in axes], work, threads)
    sizes = (columns.size, width, rows.size, height)
    return [*nest, *sizes, *columns.strides, *rows.strides], nest.tasks


def _first_long(axes: Sequence[Axis], length: int) -> Axis:
    """The fastest axis that is at least so long, or else the longest."""
    return max(axes, key=lambda axis: min(axis.size, length))


def words_after_tiling(code: FunctionBuilder, tensors: int, count: int) -> list[Value]:
    return job_words(code, 4 + 2 * tensors + count)[4 + 2 * tensors :]


@contextmanager
def tiles(
    code: FunctionBuilder, dtypes: Sequence[np.dtype[Any]]
) -> Iterator[tuple[list[Tile], Value, Value]]:
    """Loop over this task's tiles, yielding each tensor's tile, the width and the height."""
    count = len(dtypes)
    columns, most_columns, rows, most_rows, *strides = job_words(code, 4 + 2 * count)
    bases = operand_pointers(code, dtypes)
    with iterations(code, count + 2) as (*offsets, left, top):
        # A last tile that is narrower than a vector steps back, if there is room behind it.
        back = (code.target.lanes - (columns - left)).maximum(0).minimum(left)
        places = zip(bases, offsets, strides[:count], strides[count:], strict=True)
        found = [Tile(base + (at - back * step), step, pitch) for base, at, step, pitch in places]
        yield found, (columns - left + back).minimum(most_columns), (rows - top).minimum(most_rows)


def move(code: FunctionBuilder, source: Tile, result: Tile, width: Value, height: Value) -> None:
    """Emit a copy of a tile, one element at a time."""
    unroll = 4
    whole = width & -unroll
    with code.loop(height) as row:
        with code.loop(whole, step=unroll) as column:
            for n in range(unroll):
                result.at(row, column + n).store(source.at(row, column + n).load())
        with code.loop(width, start=whole) as column:
            result.at(row, column).store(source.at(row, column).load())
