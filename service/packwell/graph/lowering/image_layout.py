"""Puts tensors into the channels-last layout that the convolution and pooling kernels take."""

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import Shape, View, channels_last, dense_strides
from packwell_kernels.datatypes import DATATYPES
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.symbols import holds, is_one

DATATYPE_OF = {row.numpy: row for row in DATATYPES.values()}


def pixel_stride(x: View) -> int | None:
    """Return the distance between pixels, or None unless the image kernels can read the tensor.

    They need the channels last in memory, and allow gaps only between one pixel and the next.
    """
    order = channels_last(x.rank)
    channels = x.shape[1]
    if not x.size:
        return channels or 1
    outer_strides = (x.strides[axis] for axis in reversed(order[:-1]) if not is_one(x.shape[axis]))
    stride = next(outer_strides, channels)
    if not holds(stride >= channels):
        return None
    strides = dense_strides((x.shape[0], stride, *x.shape[2:]), order)
    return stride if x.has_strides(strides) else None


def to_channels_last(b: Builder, x: View) -> View:
    """Return the tensor as the image kernels read it, copying it only if need be."""
    return x if pixel_stride(x) else b.copied(x, channels_last(x.rank))


def new_image_output(b: Builder, shape: Shape, dtype: np.dtype) -> View:
    """Allocate the node's output in a layout that the image kernels can write."""
    result = b.new_output(shape, dtype, channels_last(len(shape)))
    return result if pixel_stride(result) else b.new(shape, dtype, channels_last(len(shape)))


def image_of(x: View) -> Image:
    """Describe a channels-last tensor to the kernels. A 1-D signal is an image of height 1."""
    stride = pixel_stride(x)
    assert stride
    *_, height, width = 1, *x.shape[2:]
    return Image(x.shape[0], height, width, x.shape[1], stride)


def check_channels(x: View, axis: int, channels: int) -> None:
    """Raise unless the input has as many channels along `axis` as the weights take."""
    if not x.rank or x.shape[axis] != channels:
        shape = list(x.shape)
        raise InvalidParameter(
            f"the input has shape {shape}, but the weights take {channels} channels"
        )
