"""Applies a formula to strided tensors, element by element. A copy is the simplest formula.

The tensors are cut into tiles of rows and columns. A tensor whose columns are not adjacent in
memory passes through scratch, so one vector loop serves broadcasts and transpositions alike.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.compiler import generated
from packwell_kernels.elementwise.formulas import (
    VECTOR_FUNCTIONS,
    Formula,
    computed_type,
    evaluate,
    narrow,
    operand_pointers,
    stored_type,
    widen,
)
from packwell_kernels.elementwise.walk import Axis, Strided, Walk, cells, job_words, merged_axes
from packwell_kernels.ir import Code, Variable
from packwell_kernels.program import Field, Step, divide_up
from packwell_kernels.targets import Target
from packwell_kernels.values import Pointer, Value

_TILE = 2048  # elements, so that the staged tiles of a few tensors stay in L1
_STAGE_BYTES = 8 * _TILE
_LINE = 16  # f32 elements in a cache line, which a tile should use whole
_COPY = (("cast", 0),)


def map_step(
    target: Target,
    formula: Formula,
    operands: Sequence[Strided | float],
    result: Strided,
    threads: int,
) -> Step:
    """The step takes the operands that are tensors, each in the result's shape, then the result."""
    tensors = [*(o for o in operands if not isinstance(o, int | float)), result]
    numbers = [o for o in operands if isinstance(o, int | float)]
    dtypes = tuple(None if isinstance(o, int | float) else o.dtype for o in (*operands, result))
    computed = computed_type([*(tensor.dtype for tensor in tensors), *map(np.result_type, numbers)])
    kernel = _map(target, tuple(map(tuple, formula)), dtypes, computed)
    with np.errstate(over="ignore"):
        constants = np.array(numbers, computed)
    return _tiled(kernel.address, tensors, constants, len(formula), target.lanes, threads)


def copy_step(target: Target, source: Strided, result: Strided, threads: int) -> Step:
    """Moves the bits, whatever they mean."""
    address = copy_kernel(target, result.dtype)
    return _tiled(address, [source, result], np.empty(0), 1, target.lanes, threads)


def copy_kernel(target: Target, dtype: np.dtype[Any]) -> int:
    bits = np.dtype(f"u{dtype.itemsize}")
    return _map(target, _COPY, (bits, bits), bits).address


def _tiled(
    kernel: int, tensors: Sequence[Strided], constants: Any, terms: int, lanes: int, threads: int
) -> Step:
    axes = merged_axes(tensors[-1].shape, [tensor.strides for tensor in tensors])
    axes += [Axis(1, (0,) * len(tensors)) for _ in range(2)]
    columns = _first_long(axes, lanes)
    others = [axis for axis in axes if axis is not columns]
    scattered = [n for n, stride in enumerate(columns.strides) if abs(stride) > 1]
    if scattered:
        # Rows run where that tensor is dense, so that its cache lines are fetched once.
        rows = min(others, key=lambda axis: (axis.size == 1, abs(axis.strides[scattered[0]])))
        most = _TILE // max(min(rows.size, _LINE), 1)
    else:
        rows, most = _first_long(others, 4), _TILE
    width = max(lanes, min(columns.size, most // _LINE * _LINE))
    height = _TILE // width

    def tiles(axis: Axis) -> Axis:
        if axis is columns:
            return axis.cut(width, width, 0)
        return axis.cut(height, 0, height) if axis is rows else axis.cut(1, 0, 0)

    vectors = divide_up(int(np.prod(tensors[-1].shape)), lanes)
    work = vectors * (terms + 4 * len(tensors) + 2 * lanes * len(scattered))
    walk = Walk.over([tiles(axis) for axis in axes], work, threads)
    job: list[Field] = [*walk, constants, columns.size, width, rows.size, height]
    job += [*columns.strides, *rows.strides]
    return Step(kernel, job, walk.tasks, len(tensors) * _STAGE_BYTES)


def _first_long(axes: Sequence[Axis], length: int) -> Axis:
    """The fastest axis that is at least so long, or else the longest."""
    return max(axes, key=lambda axis: min(axis.size, length))


class _Tile(NamedTuple):
    """A tile in memory. Its columns lie `step` elements apart, and its rows `pitch`."""

    first: Pointer
    step: Value
    pitch: Value


@generated
def _map(
    code: Code,
    formula: Formula,
    dtypes: tuple[np.dtype[Any] | None, ...],
    computed: np.dtype[Any],
) -> None:
    lanes, lane_type = code.target.lanes, stored_type(computed)
    tensors = [dtype for dtype in dtypes if dtype is not None]
    count = len(tensors)
    constants, columns, most_columns, rows, most_rows, *strides = job_words(code, 5 + 2 * count)
    numbers = [constants.pointer(lane_type)[n].splat(lanes) for n in range(len(dtypes) - count)]
    bases = operand_pointers(code, tensors)

    with cells(code, count + 2) as (*offsets, left, top):
        # A last tile that is narrower than a vector steps back, if there is room behind it.
        back = (lanes - (columns - left)).maximum(0).minimum(left)
        width = (columns - left + back).minimum(most_columns)
        height = (rows - top).minimum(most_rows)
        tiles = [
            _Tile(base + (offset - back * step), step, pitch)
            for base, offset, step, pitch in zip(
                bases, offsets, strides[:count], strides[count:], strict=True
            )
        ]
        stages = [
            (code.arguments[3] + n * _STAGE_BYTES).pointer(base.element)
            for n, base in enumerate(bases)
        ]
        sources = [_fetched(*pair, width, height) for pair in zip(tiles[:-1], stages, strict=False)]
        result, span = tiles[-1], width.maximum(lanes)
        direct = result.step.equals(1) & (width >= lanes)
        first = direct.select(result.first.address, stages[-1].address).pointer(bases[-1].element)
        pitch = direct.select(result.pitch, span)

        with code.loop(height) as row:
            starts = [source.first + row * source.pitch for source in sources]
            output = first + row * pitch
            with code.vectors(span, lanes) as column:
                loaded = (
                    widen((start + (column & -source.step)).load(lanes), dtype, lane_type)
                    for start, source, dtype in zip(starts, sources, tensors, strict=False)
                )
                scalars = iter(numbers)
                operands = [next(scalars if dtype is None else loaded) for dtype in dtypes[:-1]]
                output[column] = narrow(evaluate(formula, operands, VECTOR_FUNCTIONS), tensors[-1])

        with code.when(~direct):
            _move(_Tile(first, code.index(1), pitch), result, width, height)


def _fetched(tile: _Tile, stage: Pointer, width: Value, height: Value) -> _Tile:
    """The tile where whole vectors can be loaded from it, with a step of 1, or 0 if it repeats."""
    code = width.code
    lanes = code.target.lanes
    address, pitch = Variable(tile.first.address), Variable(tile.pitch)
    repeats = tile.step.equals(0)
    with code.when(repeats):
        address.value, pitch.value = stage.address, code.index(lanes)
        with code.loop(height) as row:
            stage[row * lanes] = tile.first[row * tile.pitch].splat(lanes)
    with code.when(~repeats & (tile.step.differs(1) | (width < lanes))):
        address.value, pitch.value = stage.address, width.maximum(lanes)
        _move(tile, _Tile(stage, code.index(1), pitch.value), width, height)
    step = repeats.select(code.index(0), 1)
    return _Tile(address.value.pointer(stage.element), step, pitch.value)


def _move(source: _Tile, result: _Tile, width: Value, height: Value) -> None:
    """Copies a tile one element at a time."""
    code, unroll = width.code, 4
    with code.loop(height) as row:
        read, write = source.first + row * source.pitch, result.first + row * result.pitch
        whole = width & -unroll
        with code.loop(whole, step=unroll) as column:
            for n in range(unroll):
                write[(column + n) * result.step] = read[(column + n) * source.step]
        with code.loop(width, start=whole) as column:
            write[column * result.step] = read[column * source.step]
