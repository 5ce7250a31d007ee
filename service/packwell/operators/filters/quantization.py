"""The scales and zero points of a quantized operator or layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.operators.parameters import Parameters, invalid_value, items, number, stored_integer
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Stage, bias_correction, requantization

Number = TypeVar("Number", int, float)

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Quantization:
    """Holds the scales and zero points of a filter's input, weights and output.

    The weights have one of each, or one for each output channel.
    """

    input_scale: float
    weights_scales: tuple[float, ...]
    output_scale: float
    input_zero_point: int = 0
    weights_zero_points: tuple[int, ...] = (0,)
    output_zero_point: int = 0
    exact_bias: tuple[float, ...] | None = None
    """The bias in units of the sum. It is given only if the packed int32 bias is not exact, or
    could make the sum overflow."""

    @classmethod
    def read(cls, arguments: Parameters, dtype: DataType, channels: int) -> "Quantization":
        """Read and check the scales and zero points among an operator's parameters."""
        zero_point = stored_integer(dtype)
        return cls(
            arguments.require("input_scale", _scale),
            _as_tuple(arguments.require("weights_scale", _per_channel(_scale, channels))),
            arguments.require("output_scale", _scale),
            arguments.require("input_zero_point", zero_point, 0),
            _as_tuple(
                arguments.require("weights_zero_point", _per_channel(zero_point, channels), 0)
            ),
            arguments.require("output_zero_point", zero_point, 0),
        )

    def stages(
        self, low: float, high: float, middles: tuple[int, ...] | None = None
    ) -> list[Stage]:
        """Return the epilogue that requantizes the sums, and clamps them from `low` to `high`.

        `middles` comes from `middle_of_sums`, for a filter whose sums int32 may not hold.
        """
        multiplier = (
            self.input_scale * np.array(self.weights_scales, np.float64) / self.output_scale
        )
        if multiplier.max() > _FLOAT32.max:
            raise UnsupportedParameter(
                f"input_scale * weights_scale / output_scale is {multiplier.max():g}: "
                "it must be finite in f32"
            )
        corrections = []
        if self.exact_bias or middles:
            bias = np.array(self.exact_bias or 0.0)
            corrections.append(bias_correction(bias, np.array(middles or 0)))
        return corrections + requantization(
            multiplier.astype(np.float32), self.output_zero_point, low, high
        )


def can_overflow(bias: Array, taps: int) -> bool:
    """Return whether `bias` plus `taps` products of 8-bit values can overflow int32."""
    return bool(np.abs(bias, dtype=np.float64).max() + taps * 255 * 255 >= 2**31)


def _scale(name: str, value: object) -> float:
    scale = number(name, value)
    if not float(_FLOAT32.smallest_normal) <= scale <= float(_FLOAT32.max):
        raise invalid_value(name, value, "positive, finite and normal in f32")
    return scale


def _per_channel(
    read: Callable[[str, object], Number], channels: int
) -> Callable[[str, object], Number | tuple[Number, ...]]:
    """Extend a reader of one number to accept one number for each channel as well."""

    def read_all(name: str, value: object) -> Number | tuple[Number, ...]:
        members = items(value)
        if len(members) == 1:
            return read(name, members[0])
        if len(members) != channels:
            raise invalid_value(
                name, value, f"one value, or one for each of {channels} output channels"
            )
        return tuple(read(f"{name}[{channel}]", member) for channel, member in enumerate(members))

    return read_all


def _as_tuple(value: Number | tuple[Number, ...]) -> tuple[Number, ...]:
    return value if isinstance(value, tuple) else (value,)
