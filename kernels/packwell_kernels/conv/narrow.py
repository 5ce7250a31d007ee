"""Methods for float convolutions with too few outputs in a group to fill a GEMM's vectors.

Both run on `spatial`'s sliding window, with vectors that span the input's channels.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import Variable
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.conv.filters import Filter, Method, Problem
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.geometry import PositionRange
from packwell_kernels.runtime.program import Field, Memory, Step, Word, round_up
from packwell_kernels.spatial.sliding_window import Reducer, SlidingWindow, Strip, TapGroup
from packwell_kernels.targets import Target


class _Tables(NamedTuple, Generic[Word]):
    biases: Word
    weights: Word
    outputs: Word
    constants: Word


@dataclass(frozen=True)
class _Sum:
    epilogue: Epilogue
    strips: ClassVar[tuple[int, ...]] = 8, 4, 2, 1

    @property
    def dtype(self) -> DataType:
        return self.epilogue.dtype

    def _add_run(
        self,
        strip: Strip,
        run: Value,
        first: Pointer,
        sums: Sequence[Variable],
        load: Callable[[Value], Value],
    ) -> None:
        weights = [
            self.dtype.load(first + n * strip.lanes, strip.lanes) for n in range(strip.run.taps)
        ]
        for column, pixel in enumerate(strip.pixels(run)):
            x = load(pixel)
            for output, tap in strip.users(column):
                sums[output].value = x.multiply_add(weights[tap], sums[output].value)

    def _store(self, strip: Strip, channel: Value, sums: Sequence[Value]) -> None:
        code, lanes, stored = strip.code, sums[0].type.lanes, self.dtype.stored
        tables = code.record(_Tables[Value], strip.extra)
        first, bias = tables.constants.pointer(F32) + channel, tables.biases.pointer(F32) + channel
        constants = self.epilogue.load_constants(first, tables.outputs, lanes, code.arguments[1])
        for output, total in enumerate(sums):
            place = strip.result_offset(output) + channel
            residual = partial(
                (code.operand(1 + self.epilogue.has_residual, stored) + place).load, lanes
            )
            code.operand(1, stored)[place] = self.epilogue.apply(
                total + bias.load(lanes), constants, residual
            )


class _DotProducts(_Sum):
    sums_channels: ClassVar[bool] = True

    def reduce(self, strip: Strip) -> None:
        code, dtype, lanes = strip.code, self.dtype, strip.lanes
        tables = code.record(_Tables[Value], strip.extra)
        used = Variable(code.index(0))
        with code.loop(tables.outputs) as channel:
            sums = [Variable(code.constant(F32 * lanes, 0)) for _ in range(strip.outputs)]
            with code.loop(strip.runs) as run, code.loop(strip.job.channels, step=lanes) as start:
                first = tables.weights.pointer(dtype.stored) + used.value
                self._add_run(
                    strip,
                    run,
                    first,
                    sums,
                    lambda at: dtype.load(at.pointer(dtype.stored) + start, lanes),
                )
                used.value += strip.run.taps * lanes
            self._store(strip, channel, [total.value.reduced(Value.__add__) for total in sums])


@dataclass(frozen=True)
class _Exchanges(_Sum):
    """Each lane meets every input of its group, as lanes whose numbers differ by an XOR."""

    size: int
    sums_channels: ClassVar[bool] = False

    def reduce(self, strip: Strip) -> None:
        code, dtype, lanes, taps = strip.code, self.dtype, strip.lanes, strip.run.taps
        weights = code.record(_Tables[Value], strip.extra).weights.pointer(dtype.stored)
        sums = [Variable(code.constant(F32 * lanes, 0)) for _ in range(strip.outputs)]

        def exchanged(bits: int, pixel: Value) -> Value:
            return dtype.widen(strip.load(pixel, dtype)).shuffle([n ^ bits for n in range(lanes)])

        with code.loop(strip.runs) as run:
            first = weights + (strip.channel * strip.runs + run * lanes) * (self.size * taps)
            for bits in range(self.size):
                self._add_run(
                    strip, run, first + bits * taps * lanes, sums, partial(exchanged, bits)
                )
        self._store(strip, strip.channel, [total.value for total in sums])


class _Narrow(Method):
    name = "igemm"  # as such filters are promised to be called
    tasks = ()
    _work: int  # multiply-adds for each tap and vector of inputs

    def __init__(self, filter_: Filter, target: Target, lanes: int) -> None:
        self._filter, self._target, self._lanes = filter_, target, lanes
        self._taps, self._bias_bytes = (
            TapGroup.of(filter_.windows[1]).taps,
            round_up(4 * filter_.channels),
        )
        window = filter_.windows[0].size * filter_.windows[1].size
        self._weight_bytes = filter_.channels * window * filter_.group_in * filter_.dtype.size
        self.nbytes = self._bias_bytes + round_up(self._weight_bytes)

    @abstractmethod
    def _arranged(self, weights: Array) -> Array:
        """Put weights [output, run, tap, input] in the order that the reducer reads them."""

    @abstractmethod
    def _reducer(self, epilogue: Epilogue) -> Reducer: ...

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        packed.view(np.float32)[: len(bias)] = bias
        by_run = weights.reshape(len(bias), -1, self._taps, self._filter.group_in)
        packed[self._bias_bytes :][: self._weight_bytes].view(weights.dtype)[:] = self._arranged(
            by_run
        ).ravel()

    def _window(self, stages: Sequence[Stage]) -> SlidingWindow:
        reducer = self._reducer(Epilogue.of(self._filter.dtype, stages))
        return SlidingWindow(self._target, reducer, self._filter.windows, self._lanes)

    def kernels(self, stages: Sequence[Stage]) -> list[Kernel]:
        return [self._window(stages).kernel]

    def constants(self, stages: Sequence[Stage]) -> Array:
        return constants_by_channel(stages, self._filter.channels)

    def steps(self, packed: Memory, problem: Problem) -> list[Step]:
        stages, constants, source, result, padding, threads, *_ = problem
        tables = _Tables[Field](
            packed, packed[self._bias_bytes :], self._filter.channels, constants
        )
        ranges = [
            PositionRange(size, -before, 0)
            for size, before in zip(result.size, padding, strict=True)
        ]
        return [self._window(stages).step(source, result, ranges, 0, tables, threads, self._work)]


class FewOutputs(_Narrow):
    """Each output is a dot product along the channels."""

    def __init__(self, filter_: Filter, target: Target) -> None:
        super().__init__(filter_, target, self.lanes(filter_, target))
        self.layout, self._work = f"dots1-{self._lanes}", filter_.channels

    @staticmethod
    def lanes(filter_: Filter, target: Target) -> int:
        """The widest vector that divides the input's channels."""
        return min(target.lanes, filter_.group_in & -filter_.group_in)

    def _arranged(self, weights: Array) -> Array:
        return weights.reshape(*weights.shape[:3], -1, self._lanes).transpose(0, 1, 3, 2, 4)

    def _reducer(self, epilogue: Epilogue) -> Reducer:
        return _DotProducts(epilogue)


class SmallGroups(_Narrow):
    """Several whole groups share a vector, as in ResNeXt and RegNet."""

    def __init__(self, filter_: Filter, target: Target) -> None:
        super().__init__(filter_, target, target.lanes)
        self.layout, self._work = f"groups1-{self._lanes}", filter_.group_in

    def _arranged(self, weights: Array) -> Array:
        size = self._filter.group_in
        partners = (np.arange(len(weights)) % size)[:, None, None, None] ^ np.arange(size)
        by_exchange = np.take_along_axis(weights, partners, 3)
        return by_exchange.reshape(-1, self._lanes, *weights.shape[1:]).transpose(0, 2, 4, 3, 1)

    def _reducer(self, epilogue: Epilogue) -> Reducer:
        return _Exchanges(epilogue, self._filter.group_in)
