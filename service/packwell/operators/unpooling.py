"""Implements the unpooling operator, the inverse of argmax pooling."""

from functools import partial
from typing import Any

from packwell.operators.base import Operator, Outline
from packwell.operators.parameters import (
    IntOrPair,
    Sides,
    error_context,
    invalid_value,
    stored_integer,
)
from packwell.operators.parameters import padding as read_padding
from packwell.operators.plan import Shape, TensorSpec
from packwell.operators.pooling import index_spec, read_pool_size
from packwell.operators.windows import by_axis, cropped_output, leading_padding
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Step
from packwell_kernels.spatial.unpooling import unpooling


class Unpooling2D(Operator):
    """Puts each input at its index in a window of zeros, or of `output_zero_point` if quantized."""

    type = "unpooling2d"

    def __init__(
        self,
        pool_size: IntOrPair | None = None,
        padding: int | Sides = 0,
        *,
        cache: object = None,
        target: str | None = None,
        **others: object,
    ) -> None:
        with self._reading(target, pool_size=pool_size, padding=padding, **others) as parameters:
            self._size = size = read_pool_size(parameters)
            sides = parameters.require("padding", read_padding, 0)
            # The windows tile the output exactly, so "same" has nothing to crop.
            self._padding = (0, 0, 0, 0) if sides == "same" else sides
            if any(max(ends) >= n for ends, n in zip(by_axis(self._padding), size, strict=True)):
                raise invalid_value("padding", sides, f"below pool_size, {size}, on every side")
            self._zero = 0
            if self._dtype.quantized:
                self._zero = parameters.require("output_zero_point", stored_integer(self._dtype), 0)
            self._read_channels(parameters)
            self._check_values = partial(_check_indices, size)

    def _input_specs(self, source: Image) -> tuple[TensorSpec, ...]:
        return *super()._input_specs(source), index_spec(source)

    def _outline(self, shape: Shape, **options: Any) -> Outline:
        source = self._source(shape)
        size = self._size
        axes = cropped_output((source.height * size[0], source.width * size[1]), self._padding)
        result = self._result(source, (axis.size for axis in axes))
        return Outline(source, result, "unpooling", 1, axes)

    def _steps(self, outline: Outline, threads: int) -> list[Step]:
        geometry = outline.source, outline.result, self._size, leading_padding(outline.axes)
        return [unpooling(self._target, self._dtype, *geometry, self._zero, threads)]


def _check_indices(size: Pair, _: Array, index: Array) -> None:
    """Raise if an index lies outside a window of this size."""
    if (largest := int(index.max(initial=0))) >= size[0] * size[1]:
        with error_context(Unpooling2D.__name__):
            raise invalid_value(
                "an index", largest, f"below {size[0] * size[1]}, the size of the window"
            )
