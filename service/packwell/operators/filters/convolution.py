"""The 2-D convolution operator."""

from typing import Any

from packwell.operators.base import Outline
from packwell.operators.filters.weighted import FilterOperator
from packwell.operators.plan import Shape
from packwell.operators.windows import sliding_output


class Convolution2D(FilterOperator):
    """Convolves NHWC images with weights `[groups * group_out, height, width, group_in]`.

    It also takes `dtype`, the clamp, the pixel strides and, when quantized, scales and zero points.
    """

    type = "convolution2d"

    def _outline(self, shape: Shape, **options: Any) -> Outline:
        source, windows = self._source(shape), self._packed.filter.windows
        axes = sliding_output(source.size, windows, self._padding)
        return self._outline_of(
            source, axes, self._packed.method, windows[0].size * windows[1].size
        )
