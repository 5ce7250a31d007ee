"""Tiles strided tensors of one shape into rows and columns, for the map and copy kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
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
from packwell_kernels.runtime.symbols import (
    clip,
    either,
    is_static,
    maximum,
    minimum,
    select,
)

TILE = 2048  # elements, so that the tiles of a few tensors stay in L1
_LINE = 16  # f32 elements in a cache line, which a tile should use whole
_FARTHEST = 1 << 60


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
    spare = Axis(1, (0,) * len(tensors))
    columns, is_column = _first_long(axes, lanes, spare)
    others = [
        axis._replace(size=select(taken, 1, axis.size))
        for axis, taken in zip(axes, is_column, strict=True)
    ]
    scattered = [abs(stride) > 1 for stride in columns.strides]
    # Rows run where the first scattered tensor is dense, so that its cache lines are fetched once.
    by_length = _first_long(others, _LINE, spare)[1]
    by_stride = _densest(others, scattered)
    is_scattered = reduce(either, scattered)
    is_row = [select(is_scattered, *flags) for flags in zip(by_stride, by_length, strict=True)]
    rows = _chosen(others, is_row, spare)
    most = select(is_scattered, TILE // clip(rows.size, 1, _LINE), TILE)
    width = maximum(lanes, minimum(columns.size, most // _LINE * _LINE))
    height = TILE // width

    def pieces(axis: Axis, column: int, row: int) -> Axis:
        length = select(column, width, select(row, height, 1))
        return axis.tiled(
            length, select(column, width, 0), select(column, 0, select(row, height, 0))
        )

    vectors = divide_up(prod(tensors[-1].shape), lanes)
    work = vectors * (terms + 4 * len(tensors) + 2 * lanes * sum(scattered))
    nest = LoopNest.over(list(map(pieces, axes, is_column, is_row)), work, threads)
    sizes = (columns.size, width, rows.size, height)
    tasks = select(vectors, nest.tasks, 0)
    return [*nest, *sizes, *columns.strides, *rows.strides], tasks


def _first_long(axes: Sequence[Axis], length: int, spare: Axis) -> tuple[Axis, list[int]]:
    """The fastest axis that is at least so long, or else the longest, and a flag for each axis."""
    flags = _first_highest([minimum(axis.size, length) for axis in axes], length)
    return _chosen(axes, flags, spare), flags


def _densest(axes: Sequence[Axis], scattered: Sequence[int]) -> list[int]:
    """Flag the axis along which the first scattered tensor has its least stride."""

    def score(axis: Axis) -> int:
        stride = 0
        for is_scattered, own in zip(scattered[::-1], axis.strides[::-1], strict=True):
            stride = select(is_scattered, own, stride)
        return select(axis.size == 1, 0, _FARTHEST - abs(stride))

    return _first_highest([score(axis) for axis in axes], _FARTHEST)


def _first_highest(scores: Sequence[int], ceiling: int) -> list[int]:
    """Flag the first of the highest scores, unless it is 1 or less."""
    best, where = 1, -1
    for position, score in enumerate(scores):
        if not (is_static(best) and best == ceiling):
            where = select(score > best, position, where)
            best = score if is_static(score) and score == ceiling else maximum(best, score)
    return [where == position for position in range(len(scores))]


def _chosen(axes: Sequence[Axis], flags: Sequence[int], chosen: Axis) -> Axis:
    for axis, flag in zip(axes, flags, strict=True):
        strides = map(partial(select, flag), axis.strides, chosen.strides)
        chosen = Axis(select(flag, axis.size, chosen.size), tuple(strides))
    return chosen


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
