"""ONNX's window attributes, and the image layouts that the convolution and pooling kernels take."""

from typing import Any

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import Shape, View, channels_last
from packwell_kernels.datatypes import DATATYPES
from packwell_kernels.geometry import Image

DATATYPE_OF = {row.numpy: row for row in DATATYPES.values()}


def as_pixels(b: Builder, x: View) -> View:
    """Return the tensor channels-last, as the image kernels read it, copying it only if need be."""
    return x if x.pixel_stride else b.copied(x, channels_last(x.rank))


def new_pixels(b: Builder, shape: Shape, dtype: Any) -> View:
    result = b.result(shape, dtype, channels_last(len(shape)))
    return result if result.pixel_stride else b.new(shape, dtype, channels_last(len(shape)))


def image(x: View) -> Image:
    assert x.pixel_stride
    *_, height, width = 1, *x.shape[2:]
    return Image(x.shape[0], height, width, x.shape[1], x.pixel_stride)


def check_channels(x: View, axis: int, channels: int) -> None:
    if not x.rank or x.shape[axis] != channels:
        shape = list(x.shape)
        raise InvalidParameter(
            f"the input has shape {shape}, but the weights take {channels} channels"
        )
