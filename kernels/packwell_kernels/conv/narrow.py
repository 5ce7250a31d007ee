"""Methods for convolutions with too few outputs in a group to fill a GEMM's vectors.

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
from packwell_kernels.codegen.types import F32, I16
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.conv.filters import Filter, Method, Problem
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.geometry import PositionRange
from packwell_kernels.runtime.program import Field, Memory, Step, Word, round_up
from packwell_kernels.spatial.sliding_window import Reducer, SlidingWindow, Strip, TapGroup
from packwell_kernels.targets import DotProduct, Target


def _operands(dtype: DataType) -> Operands:
    """Integers are multiplied in pairs of 16 bits, which hold a weight less its zero point."""
    return Operands(dtype, DotProduct(2, True) if dtype.quantized else None)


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

    @property
    def depth(self) -> int:
        """The inputs that a lane multiplies at once."""
        return _operands(self.dtype).depth

    def _weights(self, strip: Strip) -> Pointer:
        weights = strip.code.record(_Tables[Value], strip.extra).weights
        return weights.pointer(I16 if self.dtype.quantized else self.dtype.stored)

    def _widen(self, stored: Value) -> Value:
        return stored.to(I16) if self.dtype.quantized else self.dtype.widen(stored)

    def _zeros(self, strip: Strip) -> list[Variable]:
        zero = strip.code.constant(self.dtype.computed * strip.lanes, 0)
        return [Variable(zero) for _ in range(strip.outputs)]

    def _add_run(
        self,
        strip: Strip,
        run: Value,
        first: Pointer,
        sums: Sequence[Variable],
        load: Callable[[Value], Value],
    ) -> None:
        size, accumulate = strip.lanes * self.depth, _operands(self.dtype).accumulate
        weights = [self._widen((first + n * size).load(size)) for n in range(strip.run.taps)]
        for column, pixel in enumerate(strip.pixels(run)):
            x = load(pixel)
            for output, tap in strip.users(column):
                sums[output].value = accumulate(sums[output].value, x, weights[tap])

    def _store(self, strip: Strip, channel: Value, sums: Sequence[Value]) -> None:
        code, lanes, stored = strip.code, sums[0].type.lanes, self.epilogue.result.stored
        tables = code.record(_Tables[Value], strip.extra)
        first = tables.constants.pointer(F32) + channel
        bias = tables.biases.pointer(self.dtype.computed) + channel
        constants = self.epilogue.load_constants(first, tables.outputs, lanes, code.arguments[1])
        for output, total in enumerate(sums):
            place = strip.result_offset(output) + channel
            residuals = code.operand(2 if self.epilogue.has_residual else 1, stored)
            residual = partial((residuals + place).load, lanes)
            code.operand(1, stored)[place] = self.epilogue.apply(
                total + bias.load(lanes), constants, residual
            )


class _DotProducts(_Sum):
    sums_channels: ClassVar[bool] = True

    def reduce(self, strip: Strip) -> None:
        code, size = strip.code, strip.lanes * self.depth

        def inputs(start: Value, pixel: Value) -> Value:
            return self._widen((pixel.pointer(self.dtype.stored) + start).load(size))

        used = Variable(code.index(0))
        with code.loop(code.record(_Tables[Value], strip.extra).outputs) as channel:
            sums = self._zeros(strip)
            with code.loop(strip.runs) as run, code.loop(strip.job.channels, step=size) as start:
                first = self._weights(strip) + used.value
                self._add_run(strip, run, first, sums, partial(inputs, start))
                used.value += strip.run.taps * size
            self._store(strip, channel, [total.value.reduced(Value.__add__) for total in sums])


@dataclass(frozen=True)
class _Exchanges(_Sum):
    """Each lane meets every input of its group, as lanes whose numbers differ by an XOR."""

    size: int
    sums_channels: ClassVar[bool] = False

    def reduce(self, strip: Strip) -> None:
        code, dtype, lanes, taps = strip.code, self.dtype, strip.lanes, strip.run.taps
        weights, sums, depth = self._weights(strip), self._zeros(strip), self.depth

        def exchanged(bits: int, pixel: Value) -> Value:
            words = self._widen(strip.load(pixel, dtype)).view(dtype.computed)
            return words.shuffle([n // depth ^ bits for n in range(lanes)])

        with code.loop(strip.runs) as run:
            first = weights + (strip.channel * strip.runs + run * lanes) * (self.size * taps)
            for bits in range(self.size // depth):
                own = first + bits * taps * lanes * depth
                self._add_run(strip, run, own, sums, partial(exchanged, bits))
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
        self._depth = _operands(filter_.dtype).depth
        weight_size = filter_.dtype.size * self._depth
        self._weight_bytes = filter_.channels * window * filter_.group_in * weight_size
        self.nbytes = self._bias_bytes + round_up(self._weight_bytes)

    @abstractmethod
    def _arranged(self, weights: Array) -> Array:
        """Put weights [output, run, tap, input] in the order that the reducer reads them."""

    @abstractmethod
    def _reducer(self, epilogue: Epilogue) -> Reducer: ...

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_ = self._filter
        if filter_.dtype.quantized:
            weights = (weights.reshape(len(bias), -1) - filter_.zero_points[:, None]).astype(
                np.int16
            )
            bias = bias - filter_.input_zero_point * weights.sum(axis=1, dtype=np.int64)
        packed.view(filter_.dtype.bias)[: len(bias)] = bias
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
        window, zero = self._window(stages), self._filter.input_zero_point
        return [window.step(source, result, ranges, zero, tables, threads, self._work)]


class FewOutputs(_Narrow):
    """Each output is a dot product along the channels."""

    def __init__(self, filter_: Filter, target: Target) -> None:
        super().__init__(filter_, target, self.lanes(filter_, target))
        self.layout, self._work = f"dots1-{self._lanes}", filter_.channels

    @staticmethod
    def lanes(filter_: Filter, target: Target) -> int:
        """The widest vector that divides the input's channels."""
        return min(
            target.lanes, (filter_.group_in & -filter_.group_in) // _operands(filter_.dtype).depth
        )

    def _arranged(self, weights: Array) -> Array:
        by_vector = weights.reshape(*weights.shape[:3], -1, self._lanes * self._depth)
        return by_vector.transpose(0, 1, 3, 2, 4)

    def _reducer(self, epilogue: Epilogue) -> Reducer:
        return _DotProducts(epilogue)


class SmallGroups(_Narrow):
    """Several whole groups share a vector, as in ResNeXt and RegNet."""

    def __init__(self, filter_: Filter, target: Target) -> None:
        super().__init__(filter_, target, target.lanes)
        self.layout, self._work = f"groups1-{self._lanes}", filter_.group_in

    def _arranged(self, weights: Array) -> Array:
        words = weights.reshape(*weights.shape[:3], -1, self._depth)
        own = np.arange(len(weights)) % self._filter.group_in // self._depth
        partners = own[:, None] ^ np.arange(words.shape[3])
        by_exchange = np.take_along_axis(words, partners[:, None, None, :, None], 3)
        return by_exchange.reshape(-1, self._lanes, *words.shape[1:]).transpose(0, 2, 4, 3, 1, 5)

    def _reducer(self, epilogue: Epilogue) -> Reducer:
        return _Exchanges(epilogue, self._filter.group_in)
