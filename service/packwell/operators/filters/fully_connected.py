"""The fully connected operator."""

import math
from dataclasses import replace
from typing import Any

from packwell.cache import EntrySource
from packwell.operators.base import Outline
from packwell.operators.filters.weighted import WeightedOperator
from packwell.operators.parameters import invalid_value
from packwell.operators.plan import Shape, Signature
from packwell.operators.source import Source
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image


class FullyConnected(WeightedOperator):
    """Multiplies the last axis of a tensor of any rank by weights `[out, in]`.

    It also takes `dtype`, the clamp, the pixel strides and, when quantized, scales and zero points.
    """

    type = "fully_connected"

    def __init__(
        self,
        weights: Array | Source,
        bias: Array | Source | None = None,
        *,
        cache: EntrySource | None = None,
        target: str | None = None,
        **other_arguments: object,
    ) -> None:
        with self._reading(target, **other_arguments) as arguments:
            self._look_up(arguments, weights, bias, cache)

    def _shape(self, image: Image) -> Shape:
        return image.batch, image.pixel_stride

    def _outline(self, shape: Shape, **options: Any) -> Outline:
        if not shape:
            raise invalid_value("the input shape", shape, "of one axis or more")
        source = self._source((math.prod(shape[:-1]), 1, 1, shape[-1]))
        result = self._result(source, (1, 1))
        return Outline(source, result, self._packed.method, source.channels)

    def _signature(self, shape: Shape, outline: Outline) -> Signature:
        """Give the input and the output their leading axes back, which the outline flattens."""
        flat = super()._signature(shape, outline)
        inputs, outputs = (
            [spec._replace(shape=(*shape[:-1], spec.shape[-1])) for spec in specs]
            for specs in (flat.inputs, flat.outputs)
        )
        return replace(flat, inputs=inputs, outputs=outputs)
