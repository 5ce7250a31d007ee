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
    """An operator that looks its packed weights up in a cache when it is created."""

    weighted = True

    def _look_up(
        self,
        arguments: Parameters,
        weights: Array | Source,
        bias: Array | Source | None,
        cache: EntrySource | None,
        build: Callable[..., PackedFilter] = PackedFilter,
        groups: int = 1,
    ) -> None:
        """Finish a constructor: check the remaining parameters, and acquire the packed weights.

        The look-up comes last, so that a refusal leaves the cache as it was.
        """
        dtype = self._dtype
        sources = filter_sources(dtype, {"weights": weights, "bias": bias})
        outputs, height, width, inputs = filter_shape(self.type, sources, groups)
        self._read_channels(arguments, (inputs * groups, outputs))
        quantization = Quantization.read(arguments, dtype, outputs) if dtype.quantized else None
        bounds = read_bounds(arguments, dtype)
        arguments.refuse_unknown()
        if quantization and "bias" in sources:
            bias_values = sources["bias"].load()
            if can_overflow(bias_values, height * width * inputs):
                quantization = replace(quantization, exact_bias=tuple(bias_values.tolist()))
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
    """Reads the parameters that a convolution and a deconvolution have in common."""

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
        **other_arguments: object,
    ) -> None:
        geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        with self._reading(target, **geometry, **other_arguments) as arguments:
            self._stride = arguments.require("stride", pair, 1)
            self._dilation = arguments.require("dilation", pair, 1)
            self._padding = arguments.require("padding", parameters.padding, 0)
            self._check_options(arguments.accepted)
            build = partial(PackedFilter, stride=self._stride, dilation=self._dilation)
            groups = arguments.require("groups", axis_length, 1)
            self._look_up(arguments, weights, bias, cache, build, groups)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse a default setup option that no input could make valid."""

    def _outline_of(self, source: Image, axes: list[OutputAxis], path: str, taps: int) -> Outline:
        """Return the outline of a run in which `taps` of the filter's pixels reach an output."""
        result = self._result(source, (axis.size for axis in axes))
        return Outline(source, result, path, taps * self._packed.filter.group_in, axes)
