"""Implements max, average and argmax pooling. They accept `cache`, and do not use it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.operators.base import Operator, Outline
from packwell.operators.parameters import (
    IntOrPair,
    Parameters,
    Sides,
    flag,
    pair,
    read_bounds,
    stored_integer,
)
from packwell.operators.parameters import padding as read_padding
from packwell.operators.plan import Shape, TensorSpec
from packwell.operators.windows import AXES, OutputAxis, leading_padding, sliding_output, windows_of
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Step
from packwell_kernels.spatial.pooling import LARGEST_WINDOW, Pooling


def index_spec(image: Image) -> TensorSpec:
    """Describe the array of an image's argmax indices, which has one for each channel in use."""
    return TensorSpec("index", np.dtype(np.uint32), (image.batch, *image.size, image.channels))


def read_pool_size(parameters: Parameters) -> Pair:
    """Read the `pool_size` parameter, whose window must be one that the kernels take."""
    size = parameters.require("pool_size", pair)
    if size[0] * size[1] > LARGEST_WINDOW:
        raise UnsupportedParameter(f"pool_size is {size}: it must hold at most 2^23 pixels")
    return size


class _Pooling(Operator):
    """Slides a window over an image. A subclass says in `_step` what each window gives."""

    _ceil_mode = False

    def _read_window(
        self, parameters: Parameters, size: Pair, stride: Pair, dilation: Pair
    ) -> None:
        """Read the padding and the channels, and refuse a first window that is all padding."""
        self._windows = windows_of(size, stride, dilation)
        self._padding = parameters.require("padding", read_padding, 0)
        self._read_channels(parameters)
        if self._padding != "same":
            top, _, _, left = self._padding
            for axis, before, window in zip(AXES, (top, left), self._windows, strict=True):
                if before >= window.extent:
                    raise _empty_window_error(axis, 0)

    def _outline(self, shape: Shape, **options: Any) -> Outline:
        source = self._source(shape)
        windows = self._windows
        axes = sliding_output(source.size, windows, self._padding, self._ceil_mode)
        result = self._result(source, (axis.size for axis in axes))
        for name, window, axis, length in zip(AXES, windows, axes, source.size, strict=True):
            if (output := axis.empty_window(length, window)) is not None:
                raise _empty_window_error(name, output)
        return Outline(source, result, "pooling", windows[0].size * windows[1].size, axes)

    def _steps(self, outline: Outline, threads: int) -> list[Step]:
        geometry = outline.source, outline.result, leading_padding(outline.axes), threads
        return [
            self._step(Pooling(self._target, self._dtype, self._windows, *geometry), outline.axes)
        ]

    @abstractmethod
    def _step(self, pooling: Pooling, axes: Sequence[OutputAxis]) -> Step: ...


def _empty_window_error(axis: str, output: int) -> InvalidParameter:
    return InvalidParameter(
        f"the window of output {output} along the {axis} lies wholly in the padding: "
        "every window must hold a pixel of the input"
    )


class _ReducingPooling(_Pooling):
    """Holds the parameters that max and average pooling share."""

    def __init__(
        self,
        pool_size: IntOrPair | None = None,
        stride: IntOrPair | None = None,
        dilation: IntOrPair = 1,
        padding: int | Sides | str = 0,
        ceil_mode: bool = False,
        *,
        cache: object = None,
        target: str | None = None,
        **others: object,
    ) -> None:
        named = {"stride": stride, "dilation": dilation, "padding": padding, "ceil_mode": ceil_mode}
        with self._reading(target, pool_size=pool_size, **named, **others) as parameters:
            size = read_pool_size(parameters)
            steps = (
                parameters.require("stride", pair, size),
                parameters.require("dilation", pair, 1),
            )
            self._read_window(parameters, size, *steps)
            self._ceil_mode = parameters.require("ceil_mode", flag, False)
            self._bounds = read_bounds(parameters, self._dtype)
            self._read_extra_parameters(parameters)

    def _read_extra_parameters(self, parameters: Parameters) -> None:
        """Read the parameters that only this kind of pooling has."""


class MaxPooling2D(_ReducingPooling):
    """Takes the largest value of each window. Padding never wins, and a NaN always does."""

    type = "max_pooling2d"

    def _step(self, pooling: Pooling, axes: Sequence[OutputAxis]) -> Step:
        return pooling.maximum(self._bounds)


class AveragePooling2D(_ReducingPooling):
    """Takes the mean of each window.

    With `count_include_pad` the padding counts as zeros, or as `input_zero_point` when quantized.
    """

    type = "average_pooling2d"

    def _read_extra_parameters(self, parameters: Parameters) -> None:
        self._counts_padding = parameters.require("count_include_pad", flag, False)
        self._zero_point = 0
        if self._dtype.quantized:
            self._zero_point = parameters.require(
                "input_zero_point", stored_integer(self._dtype), 0
            )

    def _step(self, pooling: Pooling, axes: Sequence[OutputAxis]) -> Step:
        counts = [
            axis.tap_counts(length, window, self._counts_padding)
            for axis, length, window in zip(axes, pooling.source.size, self._windows, strict=True)
        ]
        return pooling.average(counts, self._bounds, self._zero_point)


class ArgmaxPooling2D(_Pooling):
    """Takes the largest value of each window, and its index there, `x * pool_height + y`."""

    type = "argmax_pooling2d"

    def __init__(
        self,
        pool_size: IntOrPair | None = None,
        padding: int | Sides | str = 0,
        *,
        cache: object = None,
        target: str | None = None,
        **others: object,
    ) -> None:
        with self._reading(target, pool_size=pool_size, padding=padding, **others) as parameters:
            size = read_pool_size(parameters)
            self._read_window(parameters, size, size, (1, 1))

    def _output_specs(self, result: Image) -> tuple[TensorSpec, ...]:
        return *super()._output_specs(result), index_spec(result)

    def _step(self, pooling: Pooling, axes: Sequence[OutputAxis]) -> Step:
        return pooling.argmax()
