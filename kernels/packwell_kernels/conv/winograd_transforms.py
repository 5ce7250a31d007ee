"""Winograd's minimal filtering: the transforms of weights, inputs and sums.

They evaluate polynomials at 0, at some other points, and at infinity. Opposite points share
their even and odd parts, which LLVM then computes once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.runtime.program import Word


@dataclass(frozen=True)
class Scheme:
    """One Winograd algorithm: its filter size, and the points at which it evaluates."""

    taps: int
    points: tuple[float, ...]  # beside 0 and infinity

    @property
    def inputs(self) -> int:
        """The side of an input tile."""
        return len(self.points) + 2

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    def _others(self, *points: float) -> list[float]:
        return [other for other in (0, *self.points) if other not in points]

    @property
    def weights_matrix(self) -> Array:
        powers = np.arange(self.taps)
        finite = [
            point**powers / math.prod(point - other for other in self._others(point))
            for point in (0, *self.points)
        ]
        return np.array([*finite, powers == self.taps - 1])

    def transform_inputs(self, x: Sequence[Value]) -> list[Value]:
        def at(point: float) -> Value:
            if -point not in self.points:
                return _combine(polyfromroots(self._others(point)), x)
            shared = polyfromroots(self._others(point, -point))
            return _combine((point, 1), (_combine(shared, x), _combine(shared, x[1:])))

        return [*map(at, (0, *self.points)), _combine(polyfromroots(self._others()), x)]

    def transform_sums(self, x: Sequence[Value]) -> list[Value]:
        at = dict(zip((0, *self.points, math.inf), x, strict=True))

        def output(power: int) -> Value:
            terms = [(float(power == 0), at[0]), (float(power == self.outputs - 1), at[math.inf])]
            for point in (point for point in self.points if point > 0):
                pair = [at[each] for each in (point, -point) if each in at]
                terms.append((point**power, _combine((1, (-1) ** power), pair)))
            return _combine(*zip(*terms, strict=True))

        return [output(power) for power in range(self.outputs)]


def _combine(factors: Sequence[float] | Array, values: Sequence[Value]) -> Value:
    terms = [(round(float(f), 12), value) for f, value in zip(factors, values, strict=False)]
    (factor, total), *others = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = value.multiply_add(factor, total)
    return total


class Tiles(NamedTuple, Generic[Word]):
    """The argument of both kernels: a block of tiles, and the matrices [point, tile, channel]."""

    height: Word
    width: Word
    channels: Word
    matrices: Word
    point_bytes: Word
    tile_bytes: Word
    image: Word
    row_bytes: Word
    pixel_bytes: Word


class OutputArguments(NamedTuple, Generic[Word]):
    """The second argument of the output transform."""

    top: Word  # the block's corner, counted from the first output that lies in the result
    left: Word
    rows: Word  # the outputs that lie in the result
    columns: Word
    scales: Word
    biases: Word
    constants: Word
    constants_pitch: Word
    residual_distance: Word  # bytes from the result


def _each_vector(
    code: FunctionBuilder,
    scheme: Scheme,
    body: Callable[[Value, Value, Value, Value], None],
    lanes: int,
) -> None:
    """Call `body(top, left, matrix row, channel)` for each vector of each tile."""
    tiles = code.record(Tiles[Value], code.arguments[0])
    with (
        code.loop(tiles.height) as y,
        code.loop(tiles.width) as x,
        code.vectors(tiles.channels, lanes) as channel,
    ):
        row = tiles.matrices + (y * tiles.width + x) * tiles.tile_bytes + 4 * channel
        body(y * scheme.outputs, x * scheme.outputs, row, channel)


@partial(generated, arity=1)
def transform_input(code: FunctionBuilder, scheme: Scheme, lanes: int) -> None:
    tiles, side = code.record(Tiles[Value], code.arguments[0]), range(scheme.inputs)

    def transform(top: Value, left: Value, row: Value, channel: Value) -> None:
        corner = tiles.image + top * tiles.row_bytes + left * tiles.pixel_bytes + 4 * channel
        lines = []
        for y in side:
            line = corner + tiles.row_bytes * y
            pixels = [(line + tiles.pixel_bytes * x).pointer(F32).load(lanes) for x in side]
            lines.append(scheme.transform_inputs(pixels))
            code.compiler_barrier()
        for column in zip(*lines, strict=True):
            for value in scheme.transform_inputs(column):
                row.pointer(F32).store(value)
                row += tiles.point_bytes

    _each_vector(code, scheme, transform, lanes)


@partial(generated, arity=2)
def transform_output(code: FunctionBuilder, scheme: Scheme, lanes: int, epilogue: Epilogue) -> None:
    tiles, side = code.record(Tiles[Value], code.arguments[0]), range(scheme.inputs)
    finish, stored = code.record(OutputArguments[Value], code.arguments[1]), epilogue.dtype.stored
    halfway = code.stack(F32, scheme.inputs * scheme.outputs * lanes)

    def transform(top: Value, left: Value, row: Value, channel: Value) -> None:
        with code.loop(scheme.inputs) as x:
            first = row + x * scheme.inputs * tiles.point_bytes
            column = [(first + tiles.point_bytes * y).pointer(F32).load(lanes) for y in side]
            for down, value in enumerate(scheme.transform_sums(column)):
                (halfway + (x + down * scheme.inputs) * lanes).store(value)
        scale, bias, constant = (
            table.pointer(F32) + channel
            for table in (finish.scales, finish.biases, finish.constants)
        )
        constants = epilogue.load_constants(constant, finish.constants_pitch, lanes, code.index(0))
        with code.loop(scheme.outputs) as y, code.when((finish.top + top + y).within(finish.rows)):
            sums = [(halfway + (y * scheme.inputs + x) * lanes).load(lanes) for x in side]
            line = tiles.image + (top + y) * tiles.row_bytes + stored.size * channel
            for across, total in enumerate(scheme.transform_sums(sums)):
                with code.when((finish.left + left + across).within(finish.columns)):
                    pixel = line + (left + across) * tiles.pixel_bytes
                    residual = partial(
                        (pixel + finish.residual_distance).pointer(stored).load, lanes
                    )
                    value = total.multiply_add(scale.load(lanes), bias.load(lanes))
                    pixel.pointer(stored).store(epilogue.apply(value, constants, residual))

    _each_vector(code, scheme, transform, lanes)
