"""The map kernel, which applies a formula to strided tensors element by element.

A tile whose columns are not adjacent in memory passes through scratch, so one vector loop serves
broadcasts and transpositions alike.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.elementwise.formulas import (
    VECTOR_FUNCTIONS,
    Formula,
    computed_type,
    evaluate,
    in_order,
    narrow,
    split_operands,
    stored_type,
    widen,
)
from packwell_kernels.elementwise.loop_nest import Strided
from packwell_kernels.elementwise.tiles import (
    TILE,
    Tile,
    move,
    tiled_job,
    tiles,
    words_after_tiling,
)
from packwell_kernels.runtime.program import Step
from packwell_kernels.targets import Target

_STAGE_BYTES = 8 * TILE


def map_step(
    target: Target,
    formula: Formula,
    operands: Sequence[Strided | float],
    result: Strided,
    threads: int,
) -> Step:
    """Plan a step on the operands that are tensors, each in the result's shape, and the result."""
    tensors, numbers, dtypes = split_operands([*operands, result])
    computed = computed_type([*(tensor.dtype for tensor in tensors), *map(np.result_type, numbers)])
    kernel = _map(target, tuple(map(tuple, formula)), dtypes, computed)
    with np.errstate(over="ignore"):
        constants = np.array(numbers, computed)
    job, tasks = tiled_job(tensors, len(formula), target.lanes, threads)
    return Step(kernel.address, [*job, constants], tasks, len(tensors) * _STAGE_BYTES)


@generated
def _map(
    code: FunctionBuilder,
    formula: Formula,
    dtypes: tuple[np.dtype[Any] | None, ...],
    computed: np.dtype[Any],
) -> None:
    """Emit a formula. `dtypes` are the operands' and the result's; None is a scalar in the job."""
    lanes, lane_type = code.target.lanes, stored_type(computed)
    tensors = [dtype for dtype in dtypes if dtype is not None]
    (constants,) = words_after_tiling(code, len(tensors), 1)
    count = len(dtypes) - len(tensors)
    numbers = [constants.pointer(lane_type)[n].splat(lanes) for n in range(count)]
    *stages, spare = (
        (code.arguments[3] + n * _STAGE_BYTES).pointer(stored_type(dtype))
        for n, dtype in enumerate(tensors)
    )

    with tiles(code, tensors) as ((*given, result), width, height):
        sources = [_fetched(code, *pair, width, height) for pair in zip(given, stages, strict=True)]
        span, direct = width.maximum(lanes), result.step.equals(1) & (width >= lanes)
        first = direct.select(result.first.address, spare.address).pointer(spare.element)
        written = Tile(first, code.index(1), direct.select(result.pitch, span))

        with code.loop(height) as row:
            *starts, output = (tile.at(row) for tile in (*sources, written))
            with code.vectors(span, lanes) as column:
                loaded = (
                    widen((start + (column & -source.step)).load(lanes), dtype, lane_type)
                    for start, source, dtype in zip(starts, sources, tensors, strict=False)
                )
                operands = in_order(dtypes[:-1], loaded, numbers)
                output[column] = narrow(evaluate(formula, operands, VECTOR_FUNCTIONS), tensors[-1])

        with code.when(~direct):
            move(code, written, result, width, height)


def _fetched(
    code: FunctionBuilder, tile: Tile, stage: Pointer, width: Value, height: Value
) -> Tile:
    """Return the tile with a step of 1, or 0 if it broadcasts, staging it in scratch if need be."""
    lanes = code.target.lanes
    address, pitch = Variable(tile.first.address), Variable(tile.pitch)
    repeats = tile.step.equals(0)
    with code.when(repeats):
        address.value, pitch.value = stage.address, code.index(lanes)
        with code.loop(height) as row:
            stage[row * lanes] = tile.first[row * tile.pitch].splat(lanes)
    with code.when(~repeats & (tile.step.differs(1) | (width < lanes))):
        address.value, pitch.value = stage.address, width.maximum(lanes)
        move(code, tile, Tile(stage, code.index(1), pitch.value), width, height)
    step = repeats.select(code.index(0), 1)
    return Tile(address.value.pointer(stage.element), step, pitch.value)
