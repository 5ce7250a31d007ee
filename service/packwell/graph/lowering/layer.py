"""Prepares the kernels of a Layer node, which all models of one architecture share."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from packwell.graph.ir import Node
from packwell.graph.lowering.image_layout import DATATYPE_OF
from packwell.graph.operations.layers import ADAPTER_SLOT
from packwell.graph.operations.windows import Windows
from packwell.operators import Quantization, Source
from packwell.operators.filters.filter_kernels import FilterKernels
from packwell.operators.filters.packed_filter import CheckedFilter, checked_filter
from packwell.operators.parameters import axis_length
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.filters import Filter
from packwell_kernels.gemm.epilogue import (
    INPUT_SCALE,
    LOW_RANK,
    RESIDUAL,
    Stage,
    constants_by_channel,
)
from packwell_kernels.gemm.formats.low_bit import LowBit
from packwell_kernels.gemm.formats.table import EXACT_FORMATS, WeightFormat
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import Parameter
from packwell_kernels.targets import Target


class Layer:
    """Holds a layer's kernels and geometry, and none of its weights.

    A run finds the packed filter at position `number` of the model's `Weights`, and the arrays of
    `constants` after it. `whole` has the kernels with the whole epilogue.
    """

    def __init__(
        self,
        checked: CheckedFilter,
        target: Target,
        window: Mapping[str, Any],
        number: int = 0,
        adapter_slot: int | None = None,
    ) -> None:
        self.windows = Windows(**window) if window else None
        self.number = number
        self.adapter_slot = adapter_slot
        self.whole = _kernels(checked.filter, target, _stage_arities(checked.stages))
        self.stages = self.whole.stages
        names = [stage.name for stage in checked.stages]
        self.residual_stage = names.index(RESIDUAL) if RESIDUAL in names else None
        # An adapter joins the sums as soon as they are floats.
        self._low_rank_stage = names.index(INPUT_SCALE) + 1 if INPUT_SCALE in names else 0
        self._geometry = checked.filter, _stage_arities(self.stages), dict(window)

    @property
    def signature(self) -> object:
        """Equal for two layers only if they are planned alike."""
        return self._geometry, self.number, self.adapter_slot

    @property
    def arrays(self) -> int:
        """How many of a model's `Weights` are the layer's."""
        return 2 if self.residual_stage is None else 4

    def filter_kernels(self, *, before_residual: bool, is_adapted: bool) -> FilterKernels:
        """Return the kernels. For a sum that broadcasts, their epilogue stops `before_residual`."""
        stages = self.stages[: self.residual_stage if before_residual else None]
        if is_adapted:
            stages.insert(self._low_rank_stage, Stage(LOW_RANK))
        return _kernels(self.whole.filter, self.whole.target, _stage_arities(stages))

    def kernels(self, is_adapted: bool = False) -> list[Kernel]:
        """Return every kernel that an input of any shape can need."""
        return [
            kernel
            for stops in (False, True)
            for kernel in self.filter_kernels(before_residual=stops, is_adapted=is_adapted).kernels
        ]

    def constants(self, stages: Sequence[Stage]) -> list[np.ndarray]:
        """Return the arrays of one model's epilogue constants.

        The first is for `whole`. With a residual, the second is for the stages before it, and the
        third holds the constants of the remaining stages as [constant, channel].
        """
        arrays = [self.whole.constants(stages)]
        if (cut := self.residual_stage) is not None:
            leading = self.filter_kernels(before_residual=True, is_adapted=False)
            arrays.append(leading.constants(stages[:cut]))
            arrays.append(constants_by_channel(stages[cut:], self.whole.filter.channels))
        return arrays

    def parameter(self, position: int) -> Parameter:
        """Refer to one of the layer's arrays: 0 is the packed filter, and `constants` follow."""
        return Parameter(self.number + position)


def _stage_arities(stages: Sequence[Stage]) -> tuple[tuple[str, int], ...]:
    """Return each stage's name and its number of constants, which are all that shape a kernel."""
    return tuple((name, len(constants)) for name, constants in stages)


@lru_cache(256)
def _kernels(filter_: Filter, target: Target, stages: Sequence[tuple[str, int]]) -> FilterKernels:
    return FilterKernels(filter_, target, [Stage(name, (0.0,) * count) for name, count in stages])


def layer_filter(
    dtype: np.dtype,
    weight_format: WeightFormat | None = None,
    *,
    kind: str,
    weights: Source,
    bias: Source | None,
    groups: int,
    window: Mapping[str, Any],
    stages: Sequence[Sequence[Any]] = (),
    quantization: Mapping[str, Any] | None = None,
    weights_zero_points: Sequence[int] = (0,),
    low_bit: Sequence[Any] = (),
) -> CheckedFilter:
    """Return the checked filter that the attributes of a Layer node describe.

    `dtype` is that of its input. Without a `weight_format`, the weights stay as they are given.
    `low_bit` has the number of inputs, and then the fields of that format.
    """
    epilogue = [Stage(name, tuple(constants)) for name, *constants in stages]
    outputs, inputs = weights.shape[0], weights.shape[-1]
    if low_bit:
        inputs, weight_format = low_bit[0], LowBit(*low_bit[1:])
    elif not weight_format and weights.dtype != dtype:
        weight_format = EXACT_FORMATS[weights.dtype]
    if weight_format:
        windows = Window(1), Window(1)
        axis_length("the number of inputs or outputs", max(inputs, outputs))
        filter_ = Filter(
            DATATYPE_OF[dtype], False, 1, inputs, outputs, windows, weight_format=weight_format
        )
        return CheckedFilter(
            filter_, epilogue, {"weights": weights} | ({"bias": bias} if bias else {})
        )
    rows, columns = Windows(**(window or {"kernel_shape": [1]})).pair
    return checked_filter(
        kind,
        weights,
        bias,
        DATATYPE_OF[dtype],
        (rows.stride, columns.stride),
        (rows.dilation, columns.dilation),
        groups,
        stages=epilogue,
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
    """Turn a Layer's `quantization` attribute into arguments for `checked_filter`."""
    quantization = Quantization(
        weights_scales=tuple(weights_scale.tolist()),
        weights_zero_points=tuple(weights_zero_point.tolist()),
        exact_bias=tuple(exact_bias) or None,
        **rest,
    )
    return {"quantization": quantization, "bounds": (output_min, output_max)}


def adapter_slot(node: Node) -> int | None:
    """Return where in an adapter's terms a loaded graph's node finds its own, if it takes any."""
    if node.op == "Layer":
        return cast(Layer, node.attributes["layer"]).adapter_slot
    return node.attributes.get(ADAPTER_SLOT)
