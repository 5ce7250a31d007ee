"""The 2-D deconvolution operator, or transposed convolution."""

import math
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from packwell.operators.base import Outline
from packwell.operators.filters.weighted import FilterOperator
from packwell.operators.parameters import invalid_value, pair
from packwell.operators.plan import Shape
from packwell.operators.windows import OutputAxis, cropped_output
from packwell_kernels.geometry import Pair
from packwell_kernels.runtime.program import divide_up


class Deconvolution2D(FilterOperator):
    """Deconvolves NHWC images with weights `[groups * group_out, height, width, group_in]`.

    Input pixel `i` and tap `k` add to output `i * stride + k * dilation - padding_before`. It also
    takes `dtype`, the clamp, the pixel strides and, when quantized, scales and zero points. The
    setup option `adjustment` adds rows and columns at the end of the output.
    """

    type = "deconvolution2d"
    option_readers = MappingProxyType({"adjustment": partial(pair, lowest=0)})

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse an adjustment that the padding, the stride and the dilation do not allow."""
        adjustment = options.get("adjustment", (0, 0))
        if any(adjustment) and self._padding == "same":
            raise invalid_value("adjustment", adjustment, '0 with "same" padding')
        limits = tuple(map(max, self._stride, self._dilation))
        if any(extra >= limit for extra, limit in zip(adjustment, limits, strict=True)):
            raise invalid_value(
                "adjustment", adjustment, f"below the stride or the dilation, {limits}"
            )

    def _outline(self, shape: Shape, adjustment: Pair = (0, 0), **options: Any) -> Outline:
        self._check_options({"adjustment": adjustment})
        source, windows = self._source(shape), self._packed.filter.windows
        if self._padding == "same":
            axes = [
                OutputAxis.split(length * window.stride, window.extent - window.stride)
                for length, window in zip(source.size, windows, strict=True)
            ]
        else:
            height, width = (
                window.stride * (length - 1) + extra + window.extent
                for length, window, extra in zip(source.size, windows, adjustment, strict=True)
            )
            axes = cropped_output((height, width), self._padding)
        path = "subconv2d" if max(self._stride) > 1 and max(self._dilation) == 1 else "igemm"
        # Along each axis, at most so many of the kernel's taps reach one output.
        taps = math.prod(
            divide_up(size * math.gcd(stride, dilation), stride)
            for size, stride, dilation in windows
        )
        return self._outline_of(source, axes, path, taps)
