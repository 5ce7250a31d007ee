"""The copy kernel, between any two strided layouts.

Most copies turn NCHW into NHWC or back, at a model's edge. Those are done in registers, with
shuffles: whole pixels at once for images of a few channels, and square blocks for the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.values import Value, transposed
from packwell_kernels.elementwise.formulas import as_bits
from packwell_kernels.elementwise.loop_nest import Strided
from packwell_kernels.elementwise.tiles import Tile, move, tiled_job, tiles
from packwell_kernels.runtime.program import Step
from packwell_kernels.targets import Target

_FEW_CHANNELS = (2, 3, 4)


def copy_step(target: Target, source: Strided, result: Strided, threads: int) -> Step:
    job, tasks = tiled_job([source, result], 0, target.lanes, threads)
    return Step(copy_kernel(target, result.dtype).address, job, tasks)


def copy_kernel(target: Target, dtype: np.dtype[Any]) -> Kernel:
    return _copy(target, as_bits(dtype))


@generated
def _copy(code: FunctionBuilder, bits: np.dtype[Any]) -> None:
    side = min(code.target.lanes, 8)  # of a block, whose rows must all fit in registers
    with tiles(code, [bits, bits]) as ((source, result), width, height):
        reads_rows, writes_rows = source.step.equals(1), result.step.equals(1)
        ways: list[tuple[Value, Callable[..., None]]] = [(reads_rows & writes_rows, _copy_rows)]
        for count in _FEW_CHANNELS:
            ways.append(
                (reads_rows & _are_pixels(result, height, count), partial(_interleave, count))
            )
            ways.append(
                (writes_rows & _are_pixels(source, height, count), partial(_deinterleave, count))
            )
        ways.append(
            (writes_rows & source.pitch.equals(1) & (height >= side), partial(_transpose, side))
        )

        wide = width >= code.target.lanes
        done = wide & ~wide
        for applies, copy in ways:
            with code.when(wide & applies & ~done):
                copy(code, source, result, width, height)
            done |= wide & applies
        with code.when(~done):
            move(code, source, result, width, height)


def _are_pixels(tile: Tile, height: Value, channels: int) -> Value:
    """Whether each column is a pixel of so many channels, with no gaps."""
    return height.equals(channels) & tile.step.equals(channels) & tile.pitch.equals(1)


def _copy_rows(
    code: FunctionBuilder, source: Tile, result: Tile, width: Value, height: Value
) -> None:
    lanes = code.target.lanes
    with code.loop(height) as row:
        read, write = source.at(row), result.at(row)
        with code.vectors(width, lanes) as column:
            write[column] = (read + column).load(lanes)


def _interleave(
    channels: int, code: FunctionBuilder, source: Tile, result: Tile, width: Value, height: Value
) -> None:
    lanes = code.target.lanes
    with code.vectors(width, lanes) as column:
        planes = [(source.at(min(n, channels - 1)) + column).load(lanes) for n in range(4)]
        low, high = (planes[n].shuffle(range(2 * lanes), planes[n + 1]) for n in (0, 2))
        order = [plane * lanes + pixel for pixel in range(lanes) for plane in range(channels)]
        result.first[column * channels] = low.shuffle(order, high)


def _deinterleave(
    channels: int, code: FunctionBuilder, source: Tile, result: Tile, width: Value, height: Value
) -> None:
    lanes = code.target.lanes
    with code.vectors(width, lanes) as column:
        pixels = (source.first + column * channels).load(lanes * channels)
        for plane in range(channels):
            result.at(plane)[column] = pixels.shuffle(range(plane, lanes * channels, channels))


def _transpose(
    side: int, code: FunctionBuilder, source: Tile, result: Tile, width: Value, height: Value
) -> None:
    with code.vectors(height, side) as row, code.vectors(width, side) as column:
        block = [source.at(row, column + n).load(side) for n in range(side)]
        for n, line in enumerate(transposed(block)):
            result.at(row + n)[column] = line
