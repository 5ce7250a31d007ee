"""Copies the input patch of a GEMM task into its scratch, padded and converted.

The micro-kernel then needs no border test, and an input is converted once however many columns and
taps use it. An f32 patch that lies inside the image is read in place instead.
"""

from functools import partial
from typing import NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.numba_support import call, fill, native_helper, read_record
from packwell_kernels.codegen.types import F32, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.filters import Filter
from packwell_kernels.datatypes import DataType
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.geometry import Image, Pair, Window
from packwell_kernels.runtime.program import odd_lines
from packwell_kernels.runtime.symbols import (
    both,
    either,
    maximum,
    minimum,
    select,
)
from packwell_kernels.targets import Target


class Axis(NamedTuple):
    """How the positions along one axis read the source, and where that lies in a patch."""

    size: int  # of the source
    pitch: int  # of the source, in bytes
    origin: int
    taps: int
    stride: int
    dilation: int
    apart: int  # each position's taps are copied for it alone, and what lies between is left out
    patch_pitch: int

    @property
    def tap_bytes(self) -> int:
        return self.patch_pitch * select(self.apart, 1, self.dilation)


class Patch(NamedTuple):
    """The record that follows the two `Axis` records in a staging table."""

    kernel: int
    channels: int
    shift: int
    padding_byte: int
    dense: int  # a pixel of the source holds these channels and no others
    in_place: int  # a patch inside the image needs no copy


_AXIS_BYTES = 8 * len(Axis._fields)


class Staging:
    """The table and the scratch size for staging blocks of up to `block` positions."""

    def __init__(
        self,
        target: Target,
        filter_: Filter,
        source: Image,
        windows: tuple[Window, Window],
        origins: Pair,
        block: Pair,
    ) -> None:
        operands, size = filter_.operands(target), filter_.dtype.size
        height, width = map(patch_length, windows, block)
        pixel_bytes = filter_.group_in * operands.staged.size
        row_bytes = odd_lines(width * pixel_bytes)
        self.nbytes = height * row_bytes + 64  # a run's last step may read a little further
        pitches = (source.row_pitch * size, row_bytes), (source.pixel_stride * size, pixel_bytes)
        self.y, self.x = map(_axis, source.size, pitches, origins, windows, block)
        shift = operands.input_shift(filter_.input_zero_point)
        dense = source.pixel_stride == filter_.group_in
        in_place = both(filter_.dtype.stored == F32, either(dense, not joins_taps(windows[1])))
        kernel = staging_kernel(target, operands).address
        padding = (filter_.input_zero_point + shift) & 0xFF
        patch = Patch(kernel, filter_.group_in, shift, padding, dense, in_place)
        self.table = [*self.y, *self.x, *patch]


def joins_taps(across: Window) -> bool:
    """Whether a row of taps is read as one run, which is what makes few channels fast."""
    return across.dilation == 1 and across.size > 1


def patch_length(window: Window, positions: int) -> int:
    return minimum((positions - 1) * window.stride + window.extent, positions * window.size)


def most_positions(window: Window, length: int) -> int:
    """The most positions whose `patch_length` is within `length`."""
    if not window.size:
        return 1 << 24
    return maximum((length - window.extent) // window.stride + 1, length // window.size)


def _axis(size: int, pitches: Pair, origin: int, window: Window, positions: int) -> Axis:
    apart = positions * window.size < (positions - 1) * window.stride + window.extent
    taps, stride, dilation = window
    return Axis(size, pitches[0], origin, taps, stride, dilation, apart, pitches[1])


def staging_kernel(target: Target, operands: Operands) -> Kernel:
    return _convert(target, operands.dtype, operands.staged)


@partial(generated, arity=6)
def _convert(code: FunctionBuilder, dtype: DataType, staged: Type) -> None:
    """Convert `pixels` runs of `length` elements, `pitch` bytes apart, into one run."""
    result, source, pixels, pitch, length, shift = code.arguments
    lanes = code.target.lanes * 4 // staged.size
    with code.loop(pixels) as pixel:
        reading = (source + pixel * pitch).pointer(dtype.stored)
        writing = result.pointer(staged) + pixel * length

        def copy(start: Value, count: int) -> None:
            stored = (reading + start).load(count)
            value = stored.to(staged) + shift.to(staged) if dtype.quantized else dtype.widen(stored)
            (writing + start).store(value)

        code.for_each_vector(length, lanes, copy)


@native_helper
def _read_table(table: int) -> tuple[Axis, Axis, Patch]:
    patch = read_record(Patch, table + 2 * _AXIS_BYTES)
    return read_record(Axis, table), read_record(Axis, table + _AXIS_BYTES), patch


@native_helper
def live_taps(table: int, top: int, height: int) -> tuple[int, int]:
    """The range of tap rows that touch the image, or its non-zero padding, within a block."""
    y, _, patch = _read_table(table)
    if patch.padding_byte:  # the packed bias counts on every tap
        return 0, y.taps
    highest = y.origin + top * y.stride
    lowest = highest + (height - 1) * y.stride
    return max(0, -(lowest // y.dilation)), min(y.taps, -((highest - y.size) // y.dilation))


@native_helper
def _is_inside(axis: Axis, first: int, positions: int) -> bool:
    start = axis.origin + first * axis.stride
    last = start + (positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation
    return start >= 0 and last < axis.size


@native_helper
def _stretches(axis: Axis, positions: int) -> tuple[int, int, int]:
    """The source indices of a patch as (stretches, length of each, step within each)."""
    if not axis.apart:
        return 1, (positions - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1, 1
    if axis.taps == 1:
        return 1, positions, axis.stride
    return positions, axis.taps, axis.dilation


@native_helper
def _stage_row(patch: Patch, x: Axis, row: int, first: int, positions: int, result: int) -> None:
    stretches, length, step = _stretches(x, positions)
    for stretch in range(stretches):
        start = x.origin + (first + stretch) * x.stride
        before, end = 0, length
        if start < 0:
            before = min(length, (step - 1 - start) // step)
            fill(result, patch.padding_byte, before * x.patch_pitch)
        if start + (length - 1) * step >= x.size:
            end = max(before, (x.size - start + step - 1) // step)
            fill(result + end * x.patch_pitch, patch.padding_byte, (length - end) * x.patch_pitch)
        pixels, run = end - before, patch.channels
        if patch.dense and step == 1:
            pixels, run = 1, pixels * run
        source, place = row + (start + before * step) * x.pitch, result + before * x.patch_pitch
        call(patch.kernel, place, source, pixels, step * x.pitch, run, patch.shift)
        result += length * x.patch_pitch


@native_helper
def stage(
    table: int, image: int, top: int, left: int, height: int, width: int, scratch: int
) -> tuple[int, int, int]:
    """Stage a block. Return its address, and the bytes to the next row and the next column.

    The patch was copied if the address is `scratch`.
    """
    y, x, patch = _read_table(table)
    if y.taps == 0:
        return scratch, 0, 0
    if patch.in_place and _is_inside(y, top, height) and _is_inside(x, left, width):
        corner = (y.origin + top * y.stride) * y.pitch + (x.origin + left * x.stride) * x.pitch
        return image + corner, y.stride * y.pitch, x.stride * x.pitch
    stretches, length, step = _stretches(y, height)
    result = scratch
    for stretch in range(stretches):
        start = y.origin + (top + stretch) * y.stride
        for row in range(start, start + length * step, step):
            if 0 <= row < y.size:
                _stage_row(patch, x, image + row * y.pitch, left, width, result)
            else:
                fill(result, patch.padding_byte, y.patch_pitch)
            result += y.patch_pitch
    down = y.patch_pitch * (y.taps if y.apart else y.stride)
    return scratch, down, x.patch_pitch * (x.taps if x.apart else x.stride)
