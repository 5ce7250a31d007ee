"""The bilinear resize kernel. It interpolates two source rows into scratch, and blends them.

An interpolated row serves every output row that needs it, so enlarging costs little more than the
stores.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import DataType
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Field, Step, Table, Word, round_up, task_count
from packwell_kernels.runtime.symbols import (
    ceil,
    clip,
    floor,
    is_static,
    select,
    to_integer,
)
from packwell_kernels.spatial.rows import task_rows
from packwell_kernels.targets import Target

_FRACTION_BITS = 11
_OFFSET = np.dtype(np.int64)

Coordinates = Callable[[Any], Any]
"""Gives the source coordinate of an output's index, as the `element` of a table does."""


class _Job(NamedTuple, Generic[Word]):
    images: Word
    height: Word
    width: Word
    channels: Word
    result_pixel_stride: Word
    source_image_pitch: Word
    rows_before: Word  # for each output, the offsets of its two inputs and the second's weight
    rows_after: Word
    row_weights: Word
    columns_before: Word
    columns_after: Word
    column_weights: Word
    stretched_bytes: Word
    tasks: Word


def bilinear(
    target: Target,
    dtype: DataType,
    source: Image,
    result: Image,
    rows: Coordinates,
    columns: Coordinates,
    threads: int,
) -> Step:
    """Plan a step on (source, result), from the source coordinate of each output row and column.

    Coordinates are clamped to the image. An NCHW tensor is a batch of one-channel images.
    """
    lines, line = result.batch * result.height, result.width * result.channels
    tasks = task_count(6 * lines * line // target.lanes, lines, threads)
    job: list[Field] = [*result, source.image_pitch]
    job += _samples(dtype, rows, result.height, source.height, source.row_pitch)
    job += _samples(dtype, columns, result.width, source.width, source.pixel_stride)
    job += round_up(4 * line), tasks
    if is_static(result.channels):
        kernel = resize(target, dtype, result.channels == 1).address
    else:
        kernel = select(
            result.channels == 1, *(resize(target, dtype, p).address for p in (True, False))
        )
    return Step(kernel, job, tasks, 2 * round_up(4 * line))


def _samples(
    dtype: DataType, coordinates: Coordinates, outputs: int, size: int, pitch: int
) -> list[Table]:
    def place(output: int) -> Any:
        return clip(coordinates(output), 0, size - 1)

    def weight(output: int) -> Any:
        # Two halves of one pixel are that pixel, whereas a weight of 0 would make an infinity NaN.
        fraction = place(output) - floor(place(output))
        fraction = select(fraction == 0, 0.5, fraction)
        if not dtype.quantized:
            return fraction
        return to_integer(fraction * (1 << _FRACTION_BITS) + 2.0**52 - 2.0**52)  # Ties to even.

    return [
        Table(outputs, _OFFSET, lambda output: to_integer(floor(place(output))) * pitch),
        Table(outputs, _OFFSET, lambda output: to_integer(ceil(place(output))) * pitch),
        Table(outputs, dtype.bias, weight),
    ]


def _blend(first: Value, second: Value, weight: Value) -> Value:
    if first.type.kind != "f":
        return (second - first).multiply_add(weight, first << _FRACTION_BITS)
    return second.multiply_add(weight, first * (1 - weight))


@generated
def resize(code: FunctionBuilder, dtype: DataType, planar: bool) -> None:
    job = code.record(_Job[Value], code.arguments[0])
    buffers = [Variable(code.arguments[3] + job.stretched_bytes * half) for half in range(2)]
    held = [Variable(code.index(-1)) for _ in buffers]
    with task_rows(code, job) as line:
        image = line.image * job.source_image_pitch
        wanted = [image + rows.pointer(I64)[line.y] for rows in (job.rows_before, job.rows_after)]
        with code.when(held[0].value.differs(wanted[0]) & held[1].value.equals(wanted[0])):
            for upper, lower in (buffers, held):
                upper.value, lower.value = lower.value, upper.value
        for buffer, row, needed in zip(buffers, held, wanted, strict=True):
            with code.when(row.value.differs(needed)):
                source = code.operand(0, dtype.stored) + needed
                stretch = _stretch_plane if planar else _stretch_pixels
                stretch(code, job, dtype, source, buffer.value.pointer(dtype.computed))
                row.value = needed
        first_pixel = (line.image * job.height + line.y) * job.width
        result = code.operand(1, dtype.stored) + first_pixel * job.result_pixel_stride
        stretched = [buffer.value.pointer(dtype.computed) for buffer in buffers]
        weight = job.row_weights.pointer(dtype.computed)[line.y]
        _blend_rows(code, job, dtype, stretched, weight, result)


def _stretch_pixels(
    code: FunctionBuilder, job: _Job[Value], dtype: DataType, source: Pointer, result: Pointer
) -> None:
    """Interpolate a row in NHWC, where a vector is some channels of one pixel."""
    with code.loop(job.width) as x:
        pixels = [source + side.pointer(I64)[x] for side in (job.columns_before, job.columns_after)]
        weight = job.column_weights.pointer(dtype.computed)[x]

        def stretch(channel: Value, lanes: int) -> None:
            left, right = (dtype.load(pixel + channel, lanes) for pixel in pixels)
            (result + x * job.channels + channel).store(_blend(left, right, weight))

        code.for_each_vector(job.channels, code.target.lanes, stretch)


def _stretch_plane(
    code: FunctionBuilder, job: _Job[Value], dtype: DataType, source: Pointer, result: Pointer
) -> None:
    """Interpolate a row of one channel, where a vector gathers neighbouring pixels."""

    def stretch(x: Value, lanes: int) -> None:
        left, right = (
            dtype.widen(source.gather([side.pointer(I64)[x + lane] for lane in range(lanes)]))
            for side in (job.columns_before, job.columns_after)
        )
        weights = (job.column_weights.pointer(dtype.computed) + x).load(lanes)
        (result + x).store(_blend(left, right, weights))

    code.for_each_vector(job.width, code.target.lanes, stretch)


def _blend_rows(
    code: FunctionBuilder,
    job: _Job[Value],
    dtype: DataType,
    rows: list[Pointer],
    weight: Value,
    result: Pointer,
) -> None:
    dense = job.result_pixel_stride.equals(job.channels)
    length = dense.select(job.width * job.channels, job.channels)
    with code.loop(dense.select(1, job.width)) as run:

        def blend(start: Value, lanes: int) -> None:
            upper, lower = ((row + run * length + start).load(lanes) for row in rows)
            value = _blend(upper, lower, weight)
            if dtype.quantized:
                value = (value + (1 << (2 * _FRACTION_BITS - 1))) >> (2 * _FRACTION_BITS)
            (result + run * job.result_pixel_stride + start).store(dtype.narrow(value))

        code.for_each_vector(length, code.target.lanes, blend)
