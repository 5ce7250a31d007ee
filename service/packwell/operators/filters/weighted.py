"""The base classes of the operators that have weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from packwell.cache import EntrySource
from packwell.operators import parameters
from packwell.operators.base import Operator, Outline
from packwell.operators.filters.packed_filter import PackedFilter, filter_shape, filter_sources
from packwell.operators.filters.quantization import Quantization, can_overflow
from packwell.operators.parameters import (
    IntOrPair,
    Parameters,
    Sides,
    axis_length,
    pair,
    read_bounds,
)
from packwell.operators.source import Source
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Step


class WeightedOperator(Operator):
    weighted = True

    def _look_up(
        self,
        given: Parameters,
        weights: Array | Source,
        bias: Array | Source | None,
        cache: EntrySource | None,
        build: Callable[..., PackedFilter] = PackedFilter,
        groups: int = 1,
    ) -> None:
        """Finish a constructor: check everything else, and then acquire the packed weights."""
        dtype = self._dtype
        sources = filter_sources(dtype, {"weights": weights, "bias": bias})
        outputs, height, width, inputs = filter_shape(self.type, sources, groups)
        self._read_channels(given, (inputs * groups, outputs))
        quantization = Quantization.read(given, dtype, outputs) if dtype.quantized else None
        bounds = read_bounds(given, dtype)
        given.refuse_unknown()
        if quantization and "bias" in sources:
            values = sources["bias"].load()
            if can_overflow(values, height * width * inputs):
                quantization = replace(quantization, exact_bias=tuple(values.tolist()))
        self._packed = build(
            self.type,
            sources["weights"],
            sources.get("bias"),
            dtype=dtype,
            target=self._target,
            cache=cache,
            groups=groups,
            quantization=quantization,
            bounds=bounds,
        )
        self.entry = self._packed.entry

    def _steps(self, outline: Outline, threads: int) -> list[Step]:
        padding = leading_padding(outline.axes)
        return self._packed.steps(outline.source, outline.result, padding, threads)


class FilterOperator(WeightedOperator):
    """A convolution or a deconvolution."""

    def __init__(
        self,
        weights: Array | Source,
        bias: Array | Source | None = None,
        stride: IntOrPair = 1,
        dilation: IntOrPair = 1,
        padding: int | Sides | str = 0,
        groups: int = 1,
        *,
        cache: EntrySource | None = None,
        target: str | None = None,
        **others: object,
    ) -> None:
        own = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        with self._reading(target, **own, **others) as given:
            self._stride = given.require("stride", pair, 1)
            self._dilation = given.require("dilation", pair, 1)
            self._padding = given.require("padding", parameters.padding, 0)
            self._check_options(given.accepted)
            build = partial(PackedFilter, stride=self._stride, dilation=self._dilation)
            self._look_up(
                given, weights, bias, cache, build, given.require("groups", axis_length, 1)
            )

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse a default setup option that no input could make valid."""

    def _outline_of(self, source: Image, axes: list[OutputAxis], path: str, taps: int) -> Outline:
        result = self._result(source, (axis.size for axis in axes))
        return Outline(source, result, path, taps * self._packed.filter.group_in, axes)
