"""Max, average and argmax pooling, as reducers of the sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import Variable, lanes_within
from packwell_kernels.codegen.math_functions import clamp, round_to_integer
from packwell_kernels.codegen.types import F32, F64, I16, I32, U16, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.geometry import Image, Pair, PositionRange, Window
from packwell_kernels.runtime.program import Field, Step, Table, Word
from packwell_kernels.runtime.symbols import (
    clip,
    is_static,
    select,
)
from packwell_kernels.spatial.sliding_window import Reducer, SlidingWindow, Strip
from packwell_kernels.targets import Target

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-np.inf, np.inf)

LARGEST_WINDOW = 1 << 23
"""The most pixels in a window: the sum of so many bytes, and every index, fits in an i32."""


class _Tables(NamedTuple, Generic[Word]):
    numbers: Word  # f32: the two bounds, and what an average's padding holds
    counts_down: Word = 0  # type: ignore[assignment]
    counts_across: Word = 0  # type: ignore[assignment]


def _numbers(strip: Strip) -> list[Value]:
    first = strip.code.record(_Tables[Value], strip.extra).numbers.pointer(F32)
    return [first[position] for position in range(3)]


def _store(strip: Strip, output: int, value: Value) -> None:
    result = strip.code.operand(1, value.type * 1)
    (result + strip.result_offset(output) + strip.channel).store(value)


@dataclass(frozen=True)
class _Pool:
    dtype: DataType
    # With so little arithmetic, reading memory nearly in order gains more than sharing columns.
    strips: ClassVar[tuple[int, ...]] = 2, 1
    sums_channels: ClassVar[bool] = False


class _Maximum(_Pool):
    def reduce(self, strip: Strip) -> None:
        dtype = self.dtype
        low, high = (_rank(dtype.narrow(n.to(dtype.computed))) for n in _numbers(strip)[:2])
        code, start = strip.code, low.splat(strip.lanes)
        bests = [Variable(start) for _ in range(strip.outputs)]
        products = Variable(start.like(0))
        with code.loop(strip.runs) as run:
            previous = start.like(0)
            for column, pixel in enumerate(strip.pixels(run)):
                x = _rank(strip.load(pixel, dtype))
                for output, _ in strip.users(column):
                    bests[output].value = bests[output].value.maximum(x)
                if dtype.stored == F32 and (strip.run.columns(strip.outputs) - column) % 2:
                    products.value = x.multiply_add(previous, products.value)
                previous = x
        if dtype.stored == F32:
            # `maximum` passes over a NaN, but a sum of products keeps it, at one instruction for
            # two inputs. That is rare, as is a false alarm from an infinity: so look again.
            seen = products.value.is_nan().view(Type("u", strip.lanes)).differs(0)
            with code.when(seen), code.loop(strip.runs) as run:
                for column, pixel in enumerate(strip.pixels(run)):
                    x = strip.load(pixel, dtype)
                    for output, _ in strip.users(column):
                        bests[output].value = x.is_nan().select(x, bests[output].value)
        for output, variable in enumerate(bests):
            best = variable.value.minimum(high)
            if dtype.stored == U16:
                best = (variable.value > 0x7C00 - _HALF_NANS).select(variable.value, best)
                best = _flip_negatives(best + _HALF_NANS).view(U16)
            _store(strip, output, best)


_HALF_NANS = 0x3FF  # of each sign


def _rank(stored: Value) -> Value:
    """Map stored values to ones that compare in the same order, without widening them."""
    if stored.type * 1 != U16:
        return stored
    # As integers the negative NaNs come lowest, and the subtraction wraps them round to the top.
    return _flip_negatives(stored.view(I16)) - _HALF_NANS


def _flip_negatives(half: Value) -> Value:
    return half ^ ((half >> 15) & 0x7FFF)


class _Average(_Pool):
    def reduce(self, strip: Strip) -> None:
        code, dtype = strip.code, self.dtype
        zero = code.constant(dtype.computed * strip.lanes, 0)
        sums = [Variable(zero) for _ in range(strip.outputs)]
        with code.loop(strip.runs) as run:
            for column, pixel in enumerate(strip.pixels(run)):
                x = dtype.widen(strip.load(pixel, dtype))
                for output, _ in strip.users(column):
                    sums[output].value += x
        tables, (low, high, zero_point) = code.record(_Tables[Value], strip.extra), _numbers(strip)
        down = tables.counts_down.pointer(I32)[strip.line.y]
        taps = (strip.runs * strip.run.taps).to(I32)
        for output, total in enumerate(sums):
            count = down * tables.counts_across.pointer(I32)[strip.x + output]
            if dtype.quantized:
                counted = total.value - (taps - count) * zero_point.to(I32)
                # In f64 the quotient is a tie only if the exact one is.
                quotient = counted.to(F64) / count.to(F64)
                mean = ((quotient + 1.5 * 2.0**52) - 1.5 * 2.0**52).to(F32)
                value = round_to_integer(clamp(mean, low, high))
            else:
                value = clamp(total.value / count.to(F32), low, high)
            _store(strip, output, dtype.narrow(value))


class _Argmax(_Pool):
    def reduce(self, strip: Strip) -> None:
        code, job, dtype, lanes = strip.code, strip.job, self.dtype, strip.lanes
        lowest = code.constant(dtype.computed * lanes, dtype.limits[0])
        nowhere = code.constant(I32, LARGEST_WINDOW)  # padding loses even a tie
        bests = [(Variable(lowest), Variable(nowhere.splat(lanes))) for _ in range(strip.outputs)]
        with code.loop(strip.runs) as run:
            down, across = run // job.runs_across, run % job.runs_across
            for column, pixel in enumerate(strip.pixels(run)):
                x = dtype.widen(strip.load(pixel, dtype))
                for output, tap in strip.users(column):
                    best, where = bests[output]
                    index = ((across + tap) * job.taps_down + down).to(I32)
                    index = pixel.equals(job.padding).select(nowhere, index)
                    nan, nan_before = x.is_nan(), best.value.is_nan()
                    larger = (x > best.value) | (nan & ~nan_before)
                    tied = x.equals(best.value) | (nan & nan_before)
                    wins = larger | (tied & (index < where.value))
                    best.value = wins.select(x, best.value)
                    where.value = wins.select(index, where.value)
        first_pixel = (strip.line.image * job.height + strip.line.y) * job.width + strip.x
        for output, (best, where) in enumerate(bests):
            _store(strip, output, dtype.narrow(best.value))
            indices = code.operand(2, I32) + (first_pixel + output) * job.channels
            (indices + strip.channel).store(where.value)


@dataclass(frozen=True)
class Pooling:
    """Plans a pooling step on (source, result). Any result size and padding is safe."""

    target: Target
    dtype: DataType
    windows: tuple[Window, Window]
    source: Image
    result: Image
    padding: Pair  # top and left
    threads: int

    def maximum(self, bounds: Bounds = UNBOUNDED) -> Step:
        # A vector of stored values, or two of f32, which halves the work of finding the pixels.
        lanes = self.target.lanes * max(2, 4 // self.dtype.size)
        tables = _Tables[Field](self._numbers(bounds))
        return self._step(_Maximum(self.dtype), lanes, self.dtype.limits[0], tables)

    def average(
        self, counts: Sequence[Table], bounds: Bounds = UNBOUNDED, zero_point: int = 0
    ) -> Step:
        """Plan a mean. Its divisor is the product of the int32 `counts` by row and by column."""
        down, across = counts
        tables = _Tables[Field](self._numbers(bounds, zero_point), down, across)
        return self._step(_Average(self.dtype), self.target.lanes, zero_point, tables)

    def argmax(self) -> Step:
        """Plan a maximum that also writes its index in the window, `x * height + y`, as an i32."""
        return self._step(_Argmax(self.dtype), self.target.lanes, self.dtype.limits[0], ())

    def _numbers(self, bounds: Bounds, zero_point: int = 0) -> Array:
        with np.errstate(over="ignore"):
            return np.array([*np.clip(bounds, *self.dtype.limits), zero_point], np.float32)

    def _step(self, reducer: Reducer, lanes: int, padding: float, extra: Sequence[Field]) -> Step:
        sizes = zip(self.result.size, self.padding, strict=True)
        ranges = [PositionRange(outputs, -before, 0) for outputs, before in sizes]
        channels = self.source.channels
        # The widest vector that the channels fill. If their count is free, so is the kernel.
        widths = [1 << n for n in range(lanes.bit_length())]
        narrowest, *wider = (
            SlidingWindow(self.target, reducer, self.windows, width)
            for width in ([lanes_within(channels, lanes)] if is_static(channels) else widths)
        )
        step = narrowest.step(self.source, self.result, ranges, padding, extra, self.threads)
        for window in wider:
            kernel = select(channels >= window.lanes, window.kernel.address, step.kernel)
            step = step._replace(kernel=kernel)
        return step


def taps_within(window: Window, output: int, before: int, start: int, stop: int) -> int:
    """How many of an output's taps fall on the inputs from `start` up to `stop`."""
    first = output * window.stride - before
    low, high = (
        clip(-((first - edge) // window.dilation), 0, window.size) for edge in (start, stop)
    )
    return high - low
