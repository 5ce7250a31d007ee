"""The loop nest of every sliding window: depthwise convolution and pooling.

For a strip of neighbouring outputs it lists the address of each input pixel, or of a pixel of
padding, and then runs down the channels with no border test. Outputs whose windows overlap share
the loaded columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from packwell_kernels.channelwise.rows import Line, operand, task_rows
from packwell_kernels.compiler import Kernel, generated
from packwell_kernels.datatypes import DataType
from packwell_kernels.filters import Sweep
from packwell_kernels.geometry import Image, Pair, Window
from packwell_kernels.ir import Code, Variable
from packwell_kernels.program import Field, Step, round_up, task_count
from packwell_kernels.targets import Target
from packwell_kernels.values import I64, Value

Word = TypeVar("Word")

_STRIPS = (8, 4, 2, 1)  # eight sums hide the latency of two multipliers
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


class Run(NamedTuple):
    """The taps of a row that are unrolled together, and the columns between two outputs."""

    taps: int
    stride: int

    @classmethod
    def of(cls, across: Window) -> "Run":
        joined = across.dilation == 1 and across.stride <= across.size <= _MOST_JOINED_TAPS
        return cls(across.size, across.stride) if joined else cls(1, 1)

    def columns(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + self.taps


@dataclass(frozen=True)
class Strip:
    """One vector of channels of some neighbouring outputs."""

    code: Code
    job: Job[Value]
    run: Run
    line: Line
    x: Value
    outputs: int
    channel: Value
    lanes: int

    @property
    def runs(self) -> Value:
        return self.job.taps_down * self.job.runs_across

    @property
    def extra(self) -> Value:
        """The address of the reducer's own record, which follows the job."""
        return self.code.arguments[0] + 8 * len(Job._fields)

    def pixels(self, run: Value) -> list[Value]:
        """The addresses of the columns of one run of taps."""
        columns = self.run.columns(self.outputs)
        table = self.code.arguments[3].pointer(I64) + run * _table_pitch(columns)
        return [table[column] for column in range(columns)]

    def users(self, column: int) -> list[tuple[int, int]]:
        """The (output, tap) pairs that read a column."""
        pairs = ((output, column - output * self.run.stride) for output in range(self.outputs))
        return [(output, tap) for output, tap in pairs if 0 <= tap < self.run.taps]

    def load(self, pixel: Value, dtype: DataType) -> Value:
        return (pixel.pointer(dtype.stored) + self.channel).load(self.lanes)

    def result_offset(self, output: int) -> Value:
        job, line = self.job, self.line
        row = job.result_origin + line.image * job.result_image + line.y * job.result_down
        return row + (self.x + output) * job.result_across


class Reducer(Protocol):
    """What a window computes. It is a part of the kernel's specification."""

    @property
    def dtype(self) -> DataType: ...

    def reduce(self, strip: Strip) -> None:
        """Emit the code that reads a strip's windows and stores its outputs."""


def _table_pitch(columns: int) -> int:
    return round_up(columns, 4)


@generated
def _slide(code: Code, reducer: Reducer, run: Run, lanes: int) -> None:
    job = code.record(Job[Value], code.arguments[0])
    with task_rows(code, job) as line:
        x = Variable(code.index(0))
        for outputs in _STRIPS:
            with code.repeat(partial(lambda count: x.value + count <= job.width, outputs)):
                _list_pixels(code, reducer.dtype, run, line, x.value, outputs)
                with code.vectors(job.channels, lanes) as channel:
                    reducer.reduce(Strip(code, job, run, line, x.value, outputs, channel, lanes))
                x.value += outputs


def _list_pixels(code: Code, dtype: DataType, run: Run, line: Line, x: Value, outputs: int) -> None:
    job = code.record(Job[Value], code.arguments[0])
    pitch = _table_pitch(run.columns(outputs))
    spacing = code.index(1) if run.taps > 1 else job.stride_across
    row_bytes = job.source_width * job.source_pixel_bytes
    image = operand(code, 0, dtype.stored).address + line.image * job.source_height * row_bytes
    steps = code.constant(I64 * 4, range(4))
    with code.loop(job.runs_across) as across:
        left = job.left + x * job.stride_across + across * job.dilation_across
        starts = [left + spacing * first for first in range(0, pitch, 4)]
        inside = [(steps * spacing + start).within(job.source_width) for start in starts]
        spread = steps * (spacing * job.source_pixel_bytes)
        offsets = [spread + start * job.source_pixel_bytes for start in starts]
        with code.loop(job.taps_down) as down:
            y = job.top + line.y * job.stride_down + down * job.dilation_down
            table = code.arguments[3].pointer(I64) + (down * job.runs_across + across) * pitch
            for part, (offset, valid) in enumerate(zip(offsets, inside, strict=True)):
                pixels = offset + (image + y * row_bytes)
                wanted = valid & y.within(job.source_height)
                (table + 4 * part).store(wanted.select(pixels, job.padding))


@dataclass(frozen=True)
class SlidingWindow:
    target: Target
    reducer: Reducer
    windows: tuple[Window, Window]
    lanes: int

    @property
    def kernel(self) -> Kernel:
        return _slide(self.target, self.reducer, Run.of(self.windows[1]), self.lanes)

    def step(
        self,
        source: Image,
        result: Image,
        sweeps: Sequence[Sweep],
        padding_value: float,
        extra: Sequence[Field],
        threads: int,
        output_steps: Pair = (1, 1),
    ) -> Step:
        """`extra` is the reducer's own record."""
        (y, x), (down, across), dtype = sweeps, self.windows, self.reducer.dtype
        run = Run.of(across)
        rows, runs_across = result.batch * y.positions, across.size // run.taps
        vectors = rows * x.positions * result.channels / self.lanes
        tasks = task_count(vectors * (down.size * across.size + 8), rows, threads)
        job = Job[Field](
            result.batch,
            y.positions,
            x.positions,
            tasks,
            source.channels,
            np.full(source.channels, padding_value, dtype.numpy),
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
            output_steps[0] * result.row_pitch,
            output_steps[1] * result.pixel_stride,
        )
        pitch = _table_pitch(run.columns(min(_STRIPS[0], x.positions)))
        return Step(self.kernel.address, [*job, *extra], tasks, 8 * pitch * down.size * runs_across)
