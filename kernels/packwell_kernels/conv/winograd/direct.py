"""The kernels with which a Winograd task computes some outputs by the direct method.

The filter's own weights are recovered from the transformed ones, so they take no room in the cache.
"""

from functools import partial
from typing import Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.winograd.schemes import Scheme
from packwell_kernels.conv.winograd.transforms import OutputArguments, Tiles
from packwell_kernels.datatypes import DataType
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.runtime.program import Word


class RecoveryArguments(NamedTuple, Generic[Word]):
    """The record that `recover_panel` is called with."""

    transformed: Word  # the panel at the first point
    point_bytes: Word
    inputs: Word
    first_column: Word
    columns: Word
    scales: Word  # by which each channel's weights were divided
    channels: Word
    result: Word


class Output(NamedTuple, Generic[Word]):
    """An output's position in its block, and the offset in bytes of its row of sums."""

    y: Word
    x: Word
    sums: Word


OUTPUT_BYTES = 8 * len(Output._fields)


@partial(generated, arity=1)
def recover_panel(code: FunctionBuilder, scheme: Scheme, dtype: DataType) -> None:
    """Write an f32 panel of the filter's own weights, as [tap y, tap x, input, column]."""
    job, lanes = code.record(RecoveryArguments[Value], code.arguments[0]), code.target.lanes
    header, size = job.result.pointer(F32), job.inputs * job.columns
    with code.loop(job.columns) as column:  # The scales wait in the place of the biases.
        header[column] = job.scales.pointer(F32)[(job.first_column + column) % job.channels]

    def transformed(y: int, x: int, offset: Value) -> Value:
        panel = job.transformed + (x * scheme.inputs + y) * job.point_bytes + 4 * job.columns
        return dtype.load(panel.pointer(dtype.stored) + offset, lanes)

    def recover(down: int, across: int, offset: Value, scale: Value) -> Value:
        (y_factor, ys), (x_factor, xs) = scheme.recovery(down), scheme.recovery(across)
        values = [[transformed(y, x, offset) for x in xs] for y in ys]
        weight = _difference([_difference(line) for line in values])
        if len(ys) == len(xs) == 2:
            # Only here is a zero not recovered exactly, which an outlier would magnify.
            first, *others = (abs(value) for line in values for value in line)
            rounding = sum(others, first) * _rounding_error(dtype)
            weight = (abs(weight) < rounding).select(0, weight)
        return weight * (y_factor * x_factor) * scale

    for down in range(scheme.taps):
        with code.loop(size, step=job.columns) as row, code.loop(job.columns, step=lanes) as column:
            offset, scale = row + column, (header + column).load(lanes)
            weights = [recover(down, across, offset, scale) for across in range(scheme.taps)]
            for tap, weight in enumerate(weights, down * scheme.taps):
                header[job.columns + tap * size + offset] = weight

    with code.loop(job.columns, step=lanes) as column:
        header[column] = code.constant(F32 * lanes, 0)


def _difference(values: list[Value]) -> Value:
    return values[0] - values[1] if len(values) == 2 else values[0]


def _rounding_error(dtype: DataType) -> float:
    """Return the relative error of a transformed weight: of its storage, and its sums in f32."""
    return float(np.finfo(dtype.numpy).eps) / 2 + 2 * float(np.finfo(np.float32).eps)


@partial(generated, arity=2)
def finish_outputs(code: FunctionBuilder, lanes: int, epilogue: Epilogue) -> None:
    """Add the bias to the sums of the listed outputs, apply the epilogue, and store them."""
    tiles, stored = code.record(Tiles[Value], code.arguments[0]), epilogue.dtype.stored
    finish = code.record(OutputArguments[Value], code.arguments[1])
    with code.loop(finish.listed_count) as number:
        y, x, sums = code.record(Output[Value], finish.listed + number * OUTPUT_BYTES)
        is_inside = (finish.top + y).within(finish.rows) & (finish.left + x).within(finish.columns)
        pixel = tiles.image + y * tiles.row_bytes + x * tiles.pixel_bytes
        with code.when(is_inside), code.vectors(tiles.channels, lanes) as channel:
            total, bias, constant = (
                table.pointer(F32) + channel
                for table in (tiles.matrices + sums, finish.biases, finish.constants)
            )
            pitch = finish.constants_pitch
            constants = epilogue.load_constants(constant, pitch, lanes, code.index(0))
            residual = (pixel + finish.residual_distance).pointer(stored) + channel
            pixel.pointer(stored)[channel] = epilogue.apply(
                total.load(lanes) + bias.load(lanes), constants, partial(residual.load, lanes)
            )
