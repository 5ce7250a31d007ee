"""The method for depthwise filters, with any channel multiplier, on `spatial`'s sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import Variable, lanes_within
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.codegen.types import F32, I16, I32
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.filters import Filter, Method, Problem, Subconvolution
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.runtime.program import Field, Memory, Step, Word, round_up
from packwell_kernels.spatial.sliding_window import SlidingWindow, Strip
from packwell_kernels.targets import Target


class _Tables(NamedTuple, Generic[Word]):
    packed: Word  # for each vector of inputs and each multiple: the biases, then each tap's weights
    block_bytes: Word
    multiplier: Word
    constants: Word  # [constant, multiple, input channel]


@dataclass(frozen=True)
class _WeightedSum:
    epilogue: Epilogue
    multiplies: bool  # an input channel has several outputs, so a vector's results lie apart
    strips: ClassVar[tuple[int, ...]] = 8, 4, 2, 1  # eight sums keep two multipliers busy
    sums_channels: ClassVar[bool] = False

    @property
    def dtype(self) -> DataType:
        return self.epilogue.dtype

    def reduce(self, strip: Strip) -> None:
        tables = strip.code.record(_Tables[Value], strip.extra)
        vector = (strip.channel + strip.lanes - 1) >> (strip.lanes.bit_length() - 1)
        if self.multiplies:
            with strip.code.loop(tables.multiplier) as multiple:
                self._convolve(strip, tables, vector * tables.multiplier + multiple, multiple)
        else:
            self._convolve(strip, tables, vector, strip.code.index(0))

    def _convolve(
        self, strip: Strip, tables: _Tables[Value], block: Value, multiple: Value
    ) -> None:
        dtype, lanes = self.dtype, strip.lanes
        bias = (tables.packed + block * tables.block_bytes).pointer(dtype.computed)
        first_weights = (bias + lanes).view(I16 if dtype.quantized else dtype.stored)
        sums = [Variable(bias.load(lanes)) for _ in range(strip.outputs)]
        with strip.code.loop(strip.runs) as run:
            row = first_weights + run * (strip.run.taps * lanes)
            stored = [(row + tap * lanes).load(lanes) for tap in range(strip.run.taps)]
            weights = [each.to(I32) if dtype.quantized else dtype.widen(each) for each in stored]
            for column, pixel in enumerate(strip.pixels(run)):
                x = dtype.widen(strip.load(pixel, dtype))
                for output, tap in strip.users(column):
                    sums[output].value = x.multiply_add(weights[tap], sums[output].value)
        channels = strip.job.channels
        first = tables.constants.pointer(F32) + multiple * channels + strip.channel
        pitch, made = channels * tables.multiplier, self.epilogue.result.stored
        constants = self.epilogue.load_constants(first, pitch, lanes, strip.code.arguments[1])
        result = strip.code.operand(1, made)
        residual = strip.code.operand(2 if self.epilogue.has_residual else 1, made)
        for output, total in enumerate(sums):
            pixel = strip.result_offset(output)
            if self.multiplies:
                first_lane = pixel + strip.channel * tables.multiplier + multiple
                offsets = [first_lane + tables.multiplier * lane for lane in range(lanes)]
                value = self.epilogue.apply(
                    total.value, constants, partial(residual.gather, offsets)
                )
                for lane, offset in enumerate(offsets):
                    result[offset] = value.lane(lane)
            else:
                load = partial((residual + pixel + strip.channel).load, lanes)
                value = self.epilogue.apply(total.value, constants, load)
                (result + pixel + strip.channel).store(value)


class Depthwise(Method):
    name = "depthwise"
    tasks = ()

    def __init__(self, filter_: Filter, target: Target) -> None:
        self._filter, self._target = filter_, target
        self._lanes = lanes = lanes_within(filter_.groups, target.lanes)
        starts = np.minimum(np.arange(0, filter_.groups, lanes), filter_.groups - lanes)
        self._vectors = starts[:, None] + np.arange(lanes)
        # A weight less its zero point takes nine bits.
        self._weight = np.dtype(np.int16) if filter_.dtype.quantized else filter_.dtype.numpy
        self._subconvolutions = filter_.subconvolutions(merged=False)
        blocks = len(starts) * filter_.group_out
        sizes = (
            round_up(blocks * self._block_bytes(subconvolution))
            for subconvolution in self._subconvolutions
        )
        self._offsets = [0, *accumulate(sizes)]
        self.layout = f"depthwise1-{lanes}"
        self.nbytes = self._offsets[-1]

    def _block_bytes(self, subconvolution: Subconvolution) -> int:
        taps = subconvolution[0].window.size * subconvolution[1].window.size
        return self._lanes * (4 + taps * self._weight.itemsize)

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_ = self._filter
        by_multiple = filter_.groups, filter_.group_out
        for subconvolution, offset in zip(self._subconvolutions, self._offsets, strict=False):
            taps = filter_.weights_of(subconvolution, weights).reshape(*by_multiple, -1)
            start = bias.reshape(*by_multiple, 1)
            if filter_.dtype.quantized:
                taps = taps - filter_.zero_points.reshape(start.shape)
                folded = start - filter_.input_zero_point * taps.sum(axis=2, keepdims=True)
                start, taps = folded.astype(np.int32), taps.astype(self._weight)
            parts = [
                part[self._vectors]
                .transpose(0, 2, 3, 1)
                .reshape(len(self._vectors), by_multiple[1], -1)
                for part in (start, taps)
            ]
            blocks = np.concatenate([np.ascontiguousarray(p).view(np.uint8) for p in parts], axis=2)
            packed[offset : offset + blocks.size] = blocks.ravel()

    def _window(self, subconvolution: Subconvolution, stages: Sequence[Stage]) -> SlidingWindow:
        reducer = _WeightedSum(Epilogue.of(self._filter.dtype, stages), self._filter.group_out > 1)
        windows = subconvolution[0].window, subconvolution[1].window
        return SlidingWindow(self._target, reducer, windows, self._lanes)

    def kernels(self, stages: Sequence[Stage]) -> list[Kernel]:
        return list(
            {
                self._window(subconvolution, stages).kernel: None
                for subconvolution in self._subconvolutions
            }
        )

    def constants(self, stages: Sequence[Stage]) -> Array:
        filter_ = self._filter
        table = constants_by_channel(stages, filter_.channels)
        return table.reshape(-1, filter_.groups, filter_.group_out).transpose(0, 2, 1)

    def steps(self, packed: Memory, problem: Problem) -> list[Step]:
        stages, constants, source, result, padding, threads, *_ = problem
        filter_, steps = self._filter, []
        for subconvolution, offset in zip(self._subconvolutions, self._offsets, strict=False):
            ranges = list(map(filter_.position_range, subconvolution, padding, result.size))
            tables = _Tables[Field](
                packed[offset:], self._block_bytes(subconvolution), filter_.group_out, constants
            )
            steps.append(
                self._window(subconvolution, stages).step(
                    source, result, ranges, filter_.input_zero_point, tables, threads
                )
            )
        return steps
