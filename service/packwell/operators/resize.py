"""The bilinear resize operator."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators.base import Operator, Outline
from packwell.operators.parameters import one_of, pair
from packwell.operators.plan import Shape
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Location, Program, Step
from packwell_kernels.spatial.resize import bilinear

# The source coordinate of each output, from the lengths of the input and the output.
_MODES: dict[str, Callable[[Array, int, int], Array]] = {
    "half_pixel": lambda o, inputs, outputs: (o + 0.5) * inputs / outputs - 0.5,
    "align_corners": lambda o, inputs, outputs: o * (inputs - 1) / max(1, outputs - 1),
    "tensorflow_legacy": lambda o, inputs, outputs: o * inputs / outputs,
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
        with self._reading(target, mode=mode, layout=layout, **others) as given:
            self._mode = given.require("mode", one_of(_MODES), "half_pixel")
            self._layout = given.require("layout", one_of(("nhwc", "nchw")), "nhwc")
            self._read_channels(given)

    def _shape(self, image: Image) -> Shape:
        if self._layout == "nhwc":
            return super()._shape(image)
        return image.batch, image.pixel_stride, *image.size

    def _outline(self, shape: Shape, output_size: Pair | None = None, **options: Any) -> Outline:
        if output_size is None:
            raise InvalidParameter("output_size is missing: give it at creation or at setup")
        source = self._source(shape, self._layout.upper())
        result = self._result(source, output_size)

        def steps(threads: int) -> list[Step]:
            rows, columns = (
                _MODES[self._mode](np.arange(outputs), inputs, outputs)
                for inputs, outputs in zip(source.size, result.size, strict=True)
            )
            images = source, result
            if self._layout == "nchw":
                batch = 1 if self._leaves_planes(source, result) else source.batch
                images = _planes(source, batch), _planes(result, batch)
            return [bilinear(self._target, self._dtype, *images, rows, columns, threads)]

        return Outline(source, result, self._layout, 4, steps)

    def _leaves_planes(self, *images: Image) -> bool:
        return self._layout == "nchw" and any(i.pixel_stride > i.channels for i in images)

    def _program(self, outline: Outline, operands: int, threads: int) -> Program:
        images = outline.source, outline.result
        if not self._leaves_planes(*images):
            return super()._program(outline, operands, threads)
        # Unused planes lie between the images of the batch, so each gets the step to itself.
        (step,) = outline.steps(threads)
        sizes = [image.image_pitch * self._dtype.size for image in images]
        return Program(
            (step, [Location(slot, item * size) for slot, size in enumerate(sizes)])
            for item in range(outline.source.batch)
        )


def _planes(image: Image, batch: int) -> Image:
    return Image(batch * image.channels, *image.size, 1, 1)
