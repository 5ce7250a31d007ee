"""A model's layer, as all models of its architecture share it, and the weights that each has."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from packwell.graph.lowering.image_layout import DATATYPE_OF
from packwell.graph.operations.layers import LayerLowRank
from packwell.graph.operations.windows import Windows
from packwell.operators import Quantization, Source
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell.operators.filters.packed_filter import CheckedFilter, checked_filter
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.filters import Filter
from packwell_kernels.gemm.epilogue import (
    RESIDUAL,
    Stage,
    constants_by_channel,
)
from packwell_kernels.runtime.program import Parameter
from packwell_kernels.targets import Target

LOW_RANK_WEIGHTS = 0
"""The place of an adapter's factors, for all its layers, in a model's `Weights`."""


class Layer:
    """It holds no weights. A run finds its packed filter at `number`, and `constants` after it."""

    def __init__(
        self,
        checked: CheckedFilter,
        target: Target,
        window: Mapping[str, Any],
        number: int = 0,
        low_rank: LayerLowRank | None = None,
    ) -> None:
        self.windows = Windows(**window) if window else None
        self.number, self.low_rank = number, low_rank
        self.whole = _kernels(checked.filter, target, _counts(checked.stages))
        self.stages, names = self.whole.stages, [stage.name for stage in checked.stages]
        self.residual_stage = names.index(RESIDUAL) if RESIDUAL in names else None
        self.signature = checked.filter, _counts(self.stages), dict(window), number, low_rank

    @property
    def before_residual(self) -> FilterKernels:
        """The filter up to its residual, for a sum that broadcasts."""
        first = _counts(self.stages[: self.residual_stage])
        return _kernels(self.whole.filter, self.whole.target, first)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that any input can need."""
        return [*self.whole.kernels, *self.before_residual.kernels]

    def constants(self, stages: Sequence[Stage]) -> list[np.ndarray]:
        """One model's: for `whole`, for `before_residual`, and the rest as [constant, channel]."""
        found = [self.whole.constants(stages)]
        if (cut := self.residual_stage) is not None:
            found.append(self.before_residual.constants(stages[:cut]))
            found.append(constants_by_channel(stages[cut:], self.whole.filter.channels))
        return found

    def parameter(self, place: int) -> Parameter:
        """0 is the packed filter, and the rest are `constants`."""
        return Parameter(self.number + place)


def _counts(stages: Sequence[Stage]) -> tuple[tuple[str, int], ...]:
    return tuple((name, len(constants)) for name, constants in stages)


@lru_cache(256)
def _kernels(filter_: Filter, target: Target, stages: Sequence[tuple[str, int]]) -> FilterKernels:
    return FilterKernels(filter_, target, [Stage(name, (0.0,) * count) for name, count in stages])


def layer_filter(
    *,
    kind: str,
    weights: Source,
    bias: Source | None,
    groups: int,
    window: Mapping[str, Any],
    stages: Sequence[Sequence[Any]] = (),
    quantization: Mapping[str, Any] | None = None,
    weights_zero_points: Sequence[int] = (0,),
) -> CheckedFilter:
    """Read the attributes of a Layer node."""
    rows, columns = Windows(**(window or {"kernel_shape": [1]})).pair
    return checked_filter(
        kind,
        weights,
        bias,
        DATATYPE_OF[weights.dtype],
        (rows.stride, columns.stride),
        (rows.dilation, columns.dilation),
        groups,
        stages=[Stage(name, tuple(constants)) for name, *constants in stages],
        weights_zero_points=tuple(weights_zero_points),
        **(_quantization(**quantization) if quantization else {}),
    )


def _quantization(
    *,
    weights_scale: np.ndarray,
    weights_zero_point: np.ndarray,
    output_min: int,
    output_max: int,
    exact_bias: Sequence[float] = (),
    **rest: Any,
) -> dict[str, Any]:
    scales, zero_points = tuple(weights_scale.tolist()), tuple(weights_zero_point.tolist())
    quantization = Quantization(
        weights_scales=scales,
        weights_zero_points=zero_points,
        exact_bias=tuple(exact_bias) or None,
        **rest,
    )
    return {"quantization": quantization, "bounds": (output_min, output_max)}
