"""A model's layer after loading: its packed filter, made by one look-up in the cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packwell.cache import EntrySource
from packwell.graph.ir import Node
from packwell.graph.lowering.windows import DATATYPE_OF, Windows
from packwell.operators import PackedFilter, Quantization, Source
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.gemm.epilogue import RESIDUAL, Stage
from packwell_kernels.targets import Target


class Layer:
    """Built from the attributes of a Layer node. It keeps none of the unpacked weights."""

    def __init__(
        self,
        cache: EntrySource,
        target: Target,
        *,
        kind: str,
        weights: Source,
        bias: Source | None,
        groups: int,
        window: Mapping[str, Any],
        stages: Sequence[Sequence[Any]] = (),
        quantization: Mapping[str, Any] | None = None,
        weights_zero_points: Sequence[int] = (0,),
    ) -> None:
        self.kind = kind
        self.windows = Windows(**window) if window else None
        self.stages = [Stage(name, tuple(constants)) for name, *constants in stages]
        rows, columns = (self.windows or Windows([1])).pair
        self.packed = PackedFilter(
            kind,
            weights,
            bias,
            dtype=DATATYPE_OF[weights.dtype],
            target=target,
            cache=cache,
            stride=(rows.stride, columns.stride),
            dilation=(rows.dilation, columns.dilation),
            groups=groups,
            stages=self.stages,
            weights_zero_points=tuple(weights_zero_points),
            **(_quantization(**quantization) if quantization else {}),
        )

    @property
    def kernels(self) -> list[Kernel]:
        """Those that any input can need, a residual that broadcasts included."""
        has_residual = RESIDUAL in (stage.name for stage in self.stages)
        return [*self.packed.kernels, *(self.before_residual()[0].kernels if has_residual else ())]

    def before_residual(self) -> tuple[PackedFilter, list[Stage]]:
        """The filter up to its residual, and the stages left, for a sum that broadcasts."""
        cut = [stage.name for stage in self.stages].index(RESIDUAL)
        return self.packed.with_stages(self.stages[:cut]), self.stages[cut + 1 :]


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


def layer_identity(node: Node) -> str:
    """A text that is equal for two Layer nodes if they are one entry of a cache."""
    layer, window = node.attributes, node.attributes["window"]
    digests = [layer[name].digest for name in ("weights", "bias") if layer[name]]
    steps = [[1, 1, *window.get(name, ())][-2:] for name in ("strides", "dilations")]
    quantization = layer.get("quantization", {})
    zeros = (
        quantization.get("input_zero_point"),
        np.asarray(quantization.get("weights_zero_point")).tolist(),
        layer.get("weights_zero_points"),
    )
    return repr((layer["kind"], layer["groups"], digests, steps, zeros))
