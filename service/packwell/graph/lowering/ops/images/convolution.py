"""Lowers the convolutions that are not layers, such as those whose weights the run computes.

Those of f32 and f16 in one or two dimensions pack their weights in each run. The rest are a matrix
product with the unfolded input.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from packwell.cache.sessions import UNCACHED
from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.image_layout import (
    DATATYPE_OF,
    check_channels,
    image_of,
    new_image_output,
    to_channels_last,
)
from packwell.graph.lowering.ops.arithmetic import narrowed, per_axis, widened
from packwell.graph.lowering.ops.images.unfolding import unfolded
from packwell.graph.lowering.ops.products import centred, matrix_product, without_wrapping
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Buffer, View
from packwell.graph.operations.windows import Windows, check_groups, grouped, window_of
from packwell.operators import PackedFilter
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location, address_of, round_up
from packwell_kernels.runtime.reshape import program_of


def convolution(
    b: Builder, x: View, w: View, bias: View | None = None, *, transposed: bool, **attributes: Any
) -> View:
    """Lower Conv or ConvTranspose."""
    w = w._replace(shape=tuple(map(int, w.shape)))
    groups = attributes.get("group", 1)
    window = window_of(w.shape, attributes)
    check_groups(w.shape, groups)
    w = b.reshaped(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    if transposed:
        w = w.transposed((0, 2, 1, *range(3, w.rank)))
    output_axes = Windows(**window).output_axes(x.shape, transposed)
    check_channels(x, 1, groups * w.shape[2])
    channels = groups * w.shape[1]
    if bias and bias.shape != (channels,):
        raise InvalidParameter(f"the bias has shape {list(bias.shape)}, and must be [{channels}]")
    if isinstance(b, Recorder) and x.dtype.kind == "f" and len(output_axes) < 3:
        return _packed_each_run(b, x, w, bias, window, output_axes, transposed)
    y = _by_unfolding(b, widened(b, x), widened(b, w), Windows(**window), output_axes, transposed)
    return (
        b.compute(["add", y, per_axis(b, bias, y, 1)], x.dtype) if bias else narrowed(b, y, x.dtype)
    )


def integer_convolution(
    b: Builder,
    x: View,
    w: View,
    x_zero: View | None = None,
    w_zero: View | None = None,
    **attributes: Any,
) -> View:
    """Lower ConvInteger, as a convolution of values less their zero points."""
    x = centred(b, x, x_zero)
    w = centred(b, w, w_zero and per_axis(b, w_zero, w, 0))
    multiply = partial(convolution, transposed=False, **attributes)
    return without_wrapping(b, multiply, x, w, prod(w.shape[1:]))


def _by_unfolding(
    b: Builder, x: View, w: View, windows: Windows, outputs: Sequence[OutputAxis], transposed: bool
) -> View:
    """Multiply `w`, as [group, output, input, taps...], by a matrix of the input's windows."""
    groups, channels = w.shape[:2]
    sizes = [out.size for out in outputs]
    depth = prod(w.shape[2:])
    taps = unfolded(b, x, windows.axes, outputs, 0, transposed)
    taps = taps.transposed([0, 1, *range(3, taps.rank, 2), *range(2, taps.rank, 2)])
    columns = b.reshaped(taps, (x.shape[0], groups, depth, prod(sizes)))
    product = matrix_product(b, b.reshaped(w, (groups, channels, depth)), columns)
    return b.reshaped(product, (x.shape[0], groups * channels, *sizes))


def _packed_each_run(
    b: Recorder,
    x: View,
    w: View,
    bias: View | None,
    window: Mapping[str, Any],
    output_axes: Sequence[OutputAxis],
    transposed: bool,
) -> View:
    """Record a Python call that packs the weights, plans the kernels and runs them."""
    groups, outputs = w.shape[:2]
    x = to_channels_last(b, x)
    y = new_image_output(
        b, (x.shape[0], groups * outputs, *(out.size for out in output_axes)), x.dtype
    )
    windowed = x if transposed else y  # It has a window for each pixel.
    pixels = windowed.size // windowed.shape[1]
    # Packing pads each group's outputs to a vector, and Winograd's transform takes four times that.
    packed_bytes = 16 * w.size // outputs * round_up(outputs, b.target.lanes)
    b.meter.charge(packed_bytes, w.size * pixels)

    target, pool = b.target, b.pool  # The plan keeps `run`, and must not keep the recorder.

    def run(source: np.ndarray, result: np.ndarray, w: np.ndarray, *bias: np.ndarray) -> None:
        """Convolve the channels-last array `source` into `result`."""
        weights = grouped(w.reshape(-1, *w.shape[2:]), groups, transposed=False)
        rows, columns = Windows(**window).pair
        packed = PackedFilter(
            "deconvolution2d" if transposed else "convolution2d",
            weights.reshape(-1, *weights.shape[2:]),
            bias[0].astype(FLOAT32) if bias else None,
            dtype=DATATYPE_OF[w.dtype],
            target=target,
            cache=UNCACHED,
            stride=(rows.stride, columns.stride),
            dilation=(rows.dilation, columns.dilation),
            groups=groups,
        )
        padding = leading_padding(Windows(**window).output_axes(source.shape, transposed))
        steps = packed.steps(
            _image_of_array(source), _image_of_array(result), padding, pool.threads
        )
        program = program_of((step, [Location(0), Location(1)]) for step in steps)
        pool.run(program, [address_of(source), address_of(result)])

    if y.size:
        b.call([x, y, w, *filter(None, [bias])], run)
    return y


def _image_of_array(array: np.ndarray) -> Image:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return image_of(View(Buffer(0), array.dtype, array.shape, strides))
