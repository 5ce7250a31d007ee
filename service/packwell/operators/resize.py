"""Implements the bilinear resize operator."""

from collections.abc import Callable, Iterable
from functools import partial
from types import MappingProxyType
from typing import Any

from packwell.errors import InvalidParameter
from packwell.operators.base import Operator, Outline
from packwell.operators.parameters import one_of, pair
from packwell.operators.plan import Shape
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Location, Step
from packwell_kernels.runtime.reshape import BoundStep
from packwell_kernels.runtime.symbols import maximum
from packwell_kernels.spatial.resize import bilinear

# Each mode maps output `o` to its coordinate in the input, given the lengths of both.
_MODES: dict[str, Callable[[int, int, int], float]] = {
    "half_pixel": lambda inputs, outputs, o: (o + 0.5) * inputs / outputs - 0.5,
    "align_corners": lambda inputs, outputs, o: o * (inputs - 1) / maximum(1, outputs - 1),
    "tensorflow_legacy": lambda inputs, outputs, o: o * inputs / outputs,
}


class ResizeBilinear2D(Operator):
    """Resizes images to the setup option `output_size`."""

    type = "resize_bilinear2d"
    option_readers = MappingProxyType({"output_size": pair})

    def __init__(
        self,
        mode: str = "half_pixel",
        layout: str = "nhwc",
        *,
        cache: object = None,
        target: str | None = None,
        **others: object,
    ) -> None:
        with self._reading(target, mode=mode, layout=layout, **others) as parameters:
            self._mode = parameters.require("mode", one_of(_MODES), "half_pixel")
            self._layout = parameters.require("layout", one_of(("nhwc", "nchw")), "nhwc")
            self._read_channels(parameters)

    def _shape(self, image: Image) -> Shape:
        if self._layout == "nhwc":
            return super()._shape(image)
        return image.batch, image.pixel_stride, *image.size

    def _outline(self, shape: Shape, output_size: Pair | None = None, **options: Any) -> Outline:
        if output_size is None:
            raise InvalidParameter("output_size is missing: give it at creation or at setup")
        source = self._source(shape, self._layout.upper())
        return Outline(source, self._result(source, output_size), self._layout, 4)

    def _steps(self, outline: Outline, threads: int) -> list[Step]:
        images = source, result = outline.source, outline.result
        rows = partial(_MODES[self._mode], source.height, result.height)
        columns = partial(_MODES[self._mode], source.width, result.width)
        if self._layout == "nchw":
            batch = 1 if self._has_unused_planes(source, result) else source.batch
            images = _planes(source, batch), _planes(result, batch)
        return [bilinear(self._target, self._dtype, *images, rows, columns, threads)]

    def _has_unused_planes(self, *images: Image) -> bool:
        return self._layout == "nchw" and any(i.pixel_stride > i.channels for i in images)

    def _bound_steps(self, outline: Outline, operands: int, threads: int) -> Iterable[BoundStep]:
        images = outline.source, outline.result
        if not self._has_unused_planes(*images):
            return super()._bound_steps(outline, operands, threads)
        # Unused planes lie between the images of the batch, so each gets the step to itself.
        (step,) = self._steps(outline, threads)
        sizes = [image.image_pitch * self._dtype.size for image in images]
        return (
            (step, [Location(slot, item * size) for slot, size in enumerate(sizes)])
            for item in range(outline.source.batch)
        )


def _planes(image: Image, batch: int) -> Image:
    """Describe NCHW images as a batch of images with one channel each."""
    return Image(batch * image.channels, *image.size, 1, 1)
