"""The epilogue of a layer's kernel: activations, a residual sum or requantization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packwell_kernels.codegen.math_functions import FUNCTIONS, ROUNDER, clamp
from packwell_kernels.codegen.types import F32, F64, I32, I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import FLOAT32, INT32, Array, DataType

RESIDUAL = "residual"
"""Adds a second input, which has the shape and the pixel stride of the output."""

LOW_RANK = "low_rank"
"""Applies each row's adapter to the sums: see `low_rank`."""

INPUT_ZERO_POINT, INPUT_SCALE = "input_zero_point", "input_scale"
"""For an integer layer whose input's zero point and scale are only known during the run.

The first leaves exact int32 sums, and the second makes them f32. Each reads one more operand, in
that order, after any residual.
"""


class Stage(NamedTuple):
    """One step of an epilogue: a name from `math_functions`, or RESIDUAL, and its constants.

    A constant is one number, or one for each channel.
    """

    name: str
    constants: tuple[float | Array, ...] = ()


def requantization(
    multiplier: float | Array, zero_point: int, low: float, high: float
) -> list[Stage]:
    """The epilogue of an integer sum: clamp(rint(f32(sum) * multiplier) + zero_point)."""
    # The bounds are whole numbers, so clamping first changes nothing and keeps rounding in range.
    bounds = low - zero_point, high - zero_point
    return [Stage("requantize", (multiplier, *bounds, ROUNDER - zero_point))]


def bias_correction(bias: Array, middle: Array) -> Stage:
    """A stage before requantization, for an exact `bias` that is packed rounded to int32.

    It adds the fraction back, and undoes the wrapping of a sum that has left int32. For that, the
    products must sum to within 2^31 of `middle`.
    """
    whole = np.rint(bias)
    origin, fraction = (whole + middle).astype(np.float32), (bias - whole).astype(np.float32)
    return Stage("correct_bias", (origin, fraction))


def zero_point_correction(weight_sums: Array) -> Stage:
    """The stage that subtracts the input's zero point times each channel's sum of weights."""
    return Stage(INPUT_ZERO_POINT, (weight_sums.astype(np.int32).view(np.float32),))  # as bits


def _correct_bias(x: Value, origin: Value, fraction: Value) -> Value:
    distance = x - origin.to(I64).to(I32)  # It fits, wherever the sum has wrapped to.
    return (distance.to(F64) + origin.to(F64) + fraction.to(F64)).to(F32)


def _requantize(x: Value, multiplier: Value, low: Value, high: Value, origin: Value) -> Value:
    scaled = clamp(x.to(F32) * multiplier, low, high)
    return (scaled + ROUNDER).view(I32) - origin.view(I32)


_STAGES: dict[str, Callable[..., Value]] = {
    **FUNCTIONS,
    "correct_bias": _correct_bias,
    "requantize": _requantize,
    INPUT_ZERO_POINT: lambda x, excess: x - excess,
    INPUT_SCALE: lambda x, scale: x.to(F32) * scale,
}


def constants_by_channel(stages: Sequence[Stage], channels: int) -> Array:
    """Lay the stages' constants out as an f32 table of [constant, channel]."""
    constants = [constant for stage in stages for constant in stage.constants]
    table = np.empty((len(constants), channels), np.float32)
    with np.errstate(over="ignore"):
        for row, constant in zip(table, constants, strict=True):
            row[:] = constant
    return table


@dataclass(frozen=True)
class Epilogue:
    """The stages' names without their constants, as part of a kernel's specification."""

    dtype: DataType  # of the layer's input
    stages: tuple[tuple[str, int], ...] = ()  # a name, and how many constants it takes

    @classmethod
    def of(cls, dtype: DataType, stages: Sequence[Stage]) -> "Epilogue":
        return cls(dtype, tuple((stage.name, len(stage.constants)) for stage in stages))

    @property
    def has_residual(self) -> bool:
        return self._has(RESIDUAL)

    @property
    def has_low_rank(self) -> bool:
        return self._has(LOW_RANK)

    @property
    def without_low_rank(self) -> "Epilogue":
        """The epilogue for rows that no adapter changes."""
        return Epilogue(self.dtype, tuple(each for each in self.stages if each[0] != LOW_RANK))

    @property
    def result(self) -> DataType:
        if self._has(INPUT_ZERO_POINT):
            return FLOAT32 if self._has(INPUT_SCALE) else INT32
        return self.dtype

    def _has(self, stage: str) -> bool:
        return any(name == stage for name, _ in self.stages)

    def load_constants(
        self, first: Pointer, pitch: Value, lanes: int, operands: Value
    ) -> list[Value]:
        """Load one vector from each row of a table of constants.

        `operands` is the address of the step's operands, which some stages multiply theirs by.
        """
        names = [name for name, count in self.stages for _ in range(count)]
        rows = [(first + pitch * row).load(lanes) for row in range(len(names))]
        given = operands.pointer(I64) + (3 if self.has_residual else 2)
        for row, name in enumerate(names):
            if name == INPUT_ZERO_POINT:
                rows[row] = rows[row].view(I32) * self.dtype.load(
                    given[0].pointer(self.dtype.stored)
                )
            elif name == INPUT_SCALE:
                rows[row] *= given[1].pointer(F32)[0]
        return rows

    def apply(
        self,
        x: Value,
        constants: Sequence[Value],
        residual: Callable[[], Value],
        update: Sequence[Pointer] = (),
    ) -> Value:
        """Emit the stages on the sum `x`, and return it in the result's stored type.

        `residual` loads the second input, and is called only if a stage adds it. `update` points to
        what a LOW_RANK stage adds, and to what it scales by.
        """
        remaining = iter(constants)
        for name, count in self.stages:
            if name == RESIDUAL:
                x += self.result.widen(residual())
            elif name == LOW_RANK:
                addend, scale = (place.load(x.type.lanes) for place in update)
                x = x.multiply_add(scale, addend)
            else:
                x = _STAGES[name](x, *(next(remaining) for _ in range(count)))
        return self.result.narrow(x)
