"""The loop nest of every sliding window: depthwise convolution and pooling.

For a row of outputs it lists the address of each input pixel, or of a pixel of
padding. Strips of neighbouring outputs then run down the channels with no border test, and share
the columns that their windows have in common.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, NamedTuple, Protocol

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import DataType
from packwell_kernels.geometry import Image, PositionRange, Window
from packwell_kernels.runtime.program import Field, Step, Table, Word, round_up, task_count
from packwell_kernels.runtime.symbols import (
    both,
    maximum,
    minimum,
)
from packwell_kernels.spatial.rows import OutputRow, task_rows
from packwell_kernels.targets import Target

_LISTED_OUTPUTS = 128  # at a time, so that the list stays in L1
_MOST_JOINED_TAPS = 7  # their weights and the sums fit in 16 registers


class Job(NamedTuple, Generic[Word]):
    images: Word
    height: Word  # these two count positions
    width: Word
    tasks: Word
    channels: Word
    padding: Word  # a pixel of it
    source_height: Word
    source_width: Word
    source_pixel_bytes: Word
    top: Word
    left: Word
    taps_down: Word
    runs_across: Word
    stride_down: Word
    stride_across: Word
    dilation_down: Word
    dilation_across: Word
    result_origin: Word  # these count elements
    result_image: Word
    result_down: Word
    result_across: Word
    table_pitch: Word


class TapGroup(NamedTuple):
    """The taps of a window's row that are unrolled together, and the stride between outputs."""

    taps: int
    stride: int

    @classmethod
    def of(cls, across: Window) -> "TapGroup":
        joined = across.dilation == 1 and across.stride <= across.size <= _MOST_JOINED_TAPS
        return cls(across.size, across.stride) if joined else cls(1, 1)

    def columns(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + self.taps


@dataclass(frozen=True)
class Strip:
    """The unit that a reducer computes: one vector of channels, for a few adjacent outputs."""

    code: FunctionBuilder
    job: Job[Value]
    run: TapGroup
    line: OutputRow
    x: Value
    outputs: int
    table: Pointer  # its first column in the list of pixels
    first_result: Value
    channel: Value
    lanes: int

    @property
    def runs(self) -> Value:
        return self.job.taps_down * self.job.runs_across

    @property
    def extra(self) -> Value:
        """The address of the reducer's own record, which follows the job."""
        return self.code.arguments[0] + 8 * len(Job._fields)

    def pixels(self, run: Value) -> Iterator[Value]:
        """The addresses of the columns of one run of taps."""
        table = self.table + run * self.job.table_pitch
        for column in range(self.run.columns(self.outputs)):
            yield table[column]
            self.code.compiler_barrier()

    def users(self, column: int) -> list[tuple[int, int]]:
        """The (output, tap) pairs that read a column."""
        pairs = ((output, column - output * self.run.stride) for output in range(self.outputs))
        return [(output, tap) for output, tap in pairs if 0 <= tap < self.run.taps]

    def load(self, pixel: Value, dtype: DataType) -> Value:
        return (pixel.pointer(dtype.stored) + self.channel).load(self.lanes)

    def result_offset(self, output: int) -> Value:
        return self.first_result + self.job.result_across * output


class Reducer(Protocol):
    """The arithmetic of a window, such as a maximum. It is part of the kernel's specification."""

    strips: ClassVar[tuple[int, ...]]  # the outputs that it computes at once, down to 1
    sums_channels: ClassVar[bool]  # It is then called for the first vector, and reads them all.

    @property
    def dtype(self) -> DataType: ...

    def reduce(self, strip: Strip) -> None:
        """Emit the code that reads a strip's windows and stores its outputs."""


@generated
def _slide(code: FunctionBuilder, reducer: Reducer, run: TapGroup, lanes: int) -> None:
    job = code.record(Job[Value], code.arguments[0])
    with task_rows(code, job) as line, code.loop(job.width, step=_LISTED_OUTPUTS) as first:
        end = (first + _LISTED_OUTPUTS).minimum(job.width)
        _list_pixels(code, run, line, first, end - first)
        x = Variable(first)
        for outputs in reducer.strips:
            with code.repeat(partial(lambda count: x.value + count <= end, outputs)):
                table = code.arguments[3].pointer(I64) + (x.value - first) * run.stride
                row = job.result_origin + line.image * job.result_image + line.y * job.result_down
                where = line, x.value, outputs, table, row + x.value * job.result_across
                with code.vectors(
                    code.index(lanes) if reducer.sums_channels else job.channels, lanes
                ) as channel:
                    reducer.reduce(Strip(code, job, run, *where, channel, lanes))
                x.value += outputs


def _list_pixels(
    code: FunctionBuilder, run: TapGroup, line: OutputRow, x: Value, outputs: Value
) -> None:
    """Fill the table [run, column] in the scratch, for some outputs of a row."""
    job = code.record(Job[Value], code.arguments[0])
    spacing = code.index(1) if run.taps > 1 else job.stride_across
    row_bytes = job.source_width * job.source_pixel_bytes
    image = code.operand(0, I64).address + line.image * job.source_height * row_bytes
    top, left = job.top + line.y * job.stride_down, job.left + x * job.stride_across
    with code.loop(job.taps_down) as down, code.loop(job.runs_across) as across:
        y = top + down * job.dilation_down
        width = y.within(job.source_height).select(job.source_width, 0)
        columns = code.constant(I64 * 4, range(4)) * spacing + (left + across * job.dilation_across)
        column = Variable(columns)
        pixel = Variable(columns * job.source_pixel_bytes + (image + y * row_bytes))
        table = code.arguments[3].pointer(I64) + (down * job.runs_across + across) * job.table_pitch
        with code.loop((outputs - 1) * run.stride + run.taps, step=4) as entry:
            (table + entry).store(column.value.within(width).select(pixel.value, job.padding))
            column.value += 4 * spacing
            pixel.value += 4 * spacing * job.source_pixel_bytes


@dataclass(frozen=True)
class SlidingWindow:
    """Plans the steps of one reducer and window size."""

    target: Target
    reducer: Reducer
    windows: tuple[Window, Window]
    lanes: int

    @property
    def kernel(self) -> Kernel:
        return _slide(self.target, self.reducer, TapGroup.of(self.windows[1]), self.lanes)

    def step(
        self,
        source: Image,
        result: Image,
        ranges: Sequence[PositionRange],
        padding_value: float,
        extra: Sequence[Field],
        threads: int,
        work: int = 1,
    ) -> Step:
        """Plan a step on (source, result). `extra` is the reducer's own record.

        `work` is its instructions for each tap of a vector.
        """
        (y, x), (down, across), dtype = ranges, self.windows, self.reducer.dtype
        run = TapGroup.of(across)
        rows, runs_across = result.batch * y.positions, across.size // run.taps
        vectors = rows * x.positions * maximum(source.channels, result.channels) // self.lanes
        tasks = task_count(vectors * (down.size * across.size * work + 8), rows, threads)
        pitch = round_up(run.columns(minimum(_LISTED_OUTPUTS, x.positions)), 4)
        job = Job[Field](
            result.batch,
            y.positions,
            x.positions,
            tasks,
            source.channels,
            Table(source.channels, dtype.numpy, lambda _: padding_value),
            *source.size,
            source.pixel_stride * dtype.size,
            y.input_origin,
            x.input_origin,
            down.size,
            runs_across,
            down.stride,
            across.stride,
            down.dilation,
            across.dilation,
            y.output_origin * result.row_pitch + x.output_origin * result.pixel_stride,
            result.image_pitch,
            y.output_step * result.row_pitch,
            x.output_step * result.pixel_stride,
            pitch,
        )
        scratch = 8 * maximum(pitch, 0) * down.size * runs_across
        step = Step(self.kernel.address, [*job, *extra], tasks, scratch)
        return step.only_if(both(y.positions > 0, x.positions > 0))
