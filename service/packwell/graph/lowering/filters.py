"""Lowers convolutions, deconvolutions and matrix products."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from packwell.cache.sessions import UNCACHED
from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import FLOAT32
from packwell.graph.lowering.layer import Layer
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Buffer, Shape, View, broadcast_shape, channels_last
from packwell.graph.lowering.windows import (
    Windows,
    as_pixels,
    image,
    new_pixels,
)
from packwell.operators import PackedFilter, Source
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.elementwise import matmul_step
from packwell_kernels.geometry import Image
from packwell_kernels.runtime.program import Location, address_of, round_up
from packwell_kernels.runtime.reshape import program_of
from packwell_kernels.runtime.symbols import (
    holds,
    maximum,
)


def cached_layer(b: Recorder, x: View, residual: View | None = None, *, layer: Layer) -> View:
    """Lower a layer whose weights are in the cache."""
    filter_, output_axes = layer.packed.filter, []
    channel_axis = 1 if layer.windows else x.rank - 1
    if layer.windows:
        output_axes = layer.windows.output_axes(x.shape, filter_.transposed)
    _check_channels(x, channel_axis, filter_.groups * filter_.group_in)
    shape = (*x.shape[:channel_axis], filter_.channels, *(out.size for out in output_axes))
    if residual is None or broadcast_shape(shape, residual.shape) == shape:
        return _apply(
            b, layer.packed, x, residual and residual.broadcast(shape), shape, output_axes
        )

    head, _ = layer.before_residual()
    return add_residual(b, layer, _apply(b, head, x, None, shape, output_axes), residual)


def add_residual(b: Recorder, layer: Layer, y: View, residual: View) -> View:
    """Finish a layer's epilogue as a map, for a residual that broadcasts the layer's own output."""
    expression: list[Any] = ["add", y, residual]
    for name, constants in layer.before_residual()[1]:
        spread = [1] * len(layer.windows.kernel_shape if layer.windows else ())
        columns = (np.reshape(each, (-1, *spread)) for each in constants)
        expression = [name, expression, *map(View.of_constant, columns)]
    return b.compute(expression, y.dtype)


def _apply(
    b: Recorder,
    filter_: PackedFilter,
    x: View,
    residual: View | None,
    shape: Shape,
    output_axes: Sequence[OutputAxis],
) -> View:
    if output_axes:
        x, y = as_pixels(b, x), new_pixels(b, shape, x.dtype)
        return _multiply(b, filter_, x, y, residual, output_axes)

    # Fully connected: a 1-D image of the rows.
    rows = prod(shape[:-1])

    def as_row(tensor: View) -> View:
        return b.reshaped(tensor, (1, rows, tensor.shape[-1])).transposed((0, 2, 1))

    y = b.result(shape, x.dtype)
    if not (y.reshaped((rows, shape[-1])) and as_row(y).pixel_stride):
        y = b.new(shape, x.dtype)
    row = as_pixels(b, as_row(x)), as_row(y), residual and as_row(residual)
    return b.reshaped(
        _multiply(b, filter_, *row, [OutputAxis(rows, 0, 0)]).transposed((0, 2, 1)), shape
    )


def _multiply(
    b: Recorder,
    filter_: PackedFilter,
    x: View,
    y: View,
    residual: View | None,
    output_axes: Sequence[OutputAxis],
) -> View:
    """Record the filter's steps from `x` into `y`, or into a tensor that takes its place."""
    shape = y.shape
    tensors = [x, y]
    if residual:
        # The kernels give the residual the result's pixel stride.
        residual = as_pixels(b, residual)
        if residual.pixel_stride != y.pixel_stride:
            wide = (shape[0], image(residual).pixel_stride, *shape[2:])
            y = b.new(wide, x.dtype, channels_last(x.rank)).sliced(1, 0, shape[1])
        tensors = [x, y, residual]
    spec = filter_.filter
    taps = spec.windows[0].size * spec.windows[1].size
    pairs = x.size * spec.group_out if spec.transposed else y.size * spec.group_in
    b.meter.charge(0, maximum(taps * pairs, y.size))
    if y.size:
        b.native(
            tensors,
            lambda: filter_.steps(image(x), image(y), leading_padding(output_axes), b.threads),
        )
    return y


def filter_with_runtime_weights(
    b: Recorder, x: View, w: View, bias: View | None = None, *, transposed: bool, **attributes: Any
) -> View:
    """Lower a filter whose weights arrive with the run. They are packed for that run alone."""
    w = w._replace(shape=tuple(map(int, w.shape)))
    groups, window = attributes.get("group", 1), window_of(w.shape, attributes)
    _, outputs, *_, inputs = grouped(
        np.broadcast_to(np.empty((), bool), w.shape), groups, transposed
    ).shape
    output_axes = Windows(**window).output_axes(x.shape, transposed)
    _check_channels(x, 1, groups * inputs)
    x = as_pixels(b, x)
    y = new_pixels(b, (x.shape[0], groups * outputs, *(out.size for out in output_axes)), x.dtype)
    pixels = (x if transposed else y).size // (x if transposed else y).shape[1]
    # Packing pads each group's outputs to a vector, and Winograd's transform takes four times that.
    packed_bytes = 16 * w.size // outputs * round_up(outputs, b.target.lanes)
    b.meter.charge(packed_bytes, w.size * pixels)

    target, pool = b.target, b.pool

    def run(source: np.ndarray, result: np.ndarray, w: np.ndarray, *bias: np.ndarray) -> None:
        weights = grouped(w, groups, transposed)
        layer = Layer(
            UNCACHED,
            target,
            kind="deconvolution2d" if transposed else "convolution2d",
            weights=Source.of(weights.reshape(-1, *weights.shape[2:])),
            bias=Source.of(bias[0].astype(FLOAT32)) if bias else None,
            groups=groups,
            window=window,
        )
        padding = leading_padding(Windows(**window).output_axes(source.shape, transposed))
        steps = layer.packed.steps(_image_of(source), _image_of(result), padding, pool.threads)
        program = program_of((step, [Location(0), Location(1)]) for step in steps)
        pool.run(program, [address_of(source), address_of(result)])

    if y.size:
        b.call([x, y, w, *filter(None, [bias])], run)
    return y


def _image_of(array: np.ndarray) -> Image:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return image(View(Buffer(0), array.dtype, array.shape, strides))


def matrix_product(
    b: Recorder, x: View, y: View, *, transpose_a: int = 0, transpose_b: int = 0
) -> View:
    """Lower a product of two activations, by NumPy's rules for vectors and batches."""
    if not x.rank or not y.rank:
        raise InvalidParameter("a matrix product cannot take a scalar")
    left = x.unsqueezed(0) if x.rank == 1 else _swapped(x, transpose_a)
    right = y.unsqueezed(1) if y.rank == 1 else _swapped(y, transpose_b)
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if depth != right.shape[-2]:
        raise InvalidParameter(f"shapes {list(left.shape)} and {list(right.shape)} do not multiply")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    right = right if holds(right.strides[-1] == 1) else b.copied(right)
    left, right = (each.broadcast((*batch, *each.shape[-2:])) for each in (left, right))
    result = b.new((*batch, rows, columns), x.dtype)
    b.meter.charge(0, result.size * depth)
    b.native([left, right, result], lambda: [matmul_step(b.target, left, right, result, b.threads)])
    return b.reshaped(result, (*batch, *[rows] * (x.rank > 1), *[columns] * (y.rank > 1)))


def window_of(shape: Shape, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Windows`, from a node's attributes and the shape of its weights."""
    window = {"kernel_shape": list(shape[2:]), **attributes}
    window.pop("group", None)
    if window["kernel_shape"] != list(shape[2:]):
        given = window["kernel_shape"]
        raise InvalidParameter(f"kernel_shape {given} contradicts the weights' shape {list(shape)}")
    Windows(**window)
    return window


def grouped(weights: np.ndarray, groups: int, transposed: bool) -> np.ndarray:
    """View ONNX's weights as [group, output, height, width, input]."""
    if groups < 1 or not weights.size or weights.shape[0] % groups:
        shape = list(weights.shape)
        raise InvalidParameter(f"weights of shape {shape} do not divide into {groups} groups")
    *_, height, width = 1, *weights.shape[2:]
    split = weights.reshape(groups, -1, weights.shape[1], height, width)
    return np.moveaxis(split, 1 if transposed else 2, -1)


def _swapped(x: View, wanted: int) -> View:
    return x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if wanted else x


def _check_channels(x: View, axis: int, channels: int) -> None:
    if not x.rank or x.shape[axis] != channels:
        shape = list(x.shape)
        raise InvalidParameter(
            f"the input has shape {shape}, but the weights take {channels} channels"
        )
