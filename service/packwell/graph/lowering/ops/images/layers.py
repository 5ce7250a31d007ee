"""Lowers the layers whose weights are in the cache."""

from collections.abc import Sequence
from itertools import count, islice
from math import prod
from typing import Any

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32, Weight
from packwell.graph.lowering.actions import Access, NativeAction
from packwell.graph.lowering.image_layout import as_pixels, check_channels, image, new_pixels
from packwell.graph.lowering.layer import LOW_RANK_WEIGHTS, Layer
from packwell.graph.lowering.ops.images.unfolding import batch_as_depth, depth_as_batch, unfolded
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Shape, View, broadcast_shape, channels_last
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.gemm.low_rank import LowRank
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import Parameter, Step
from packwell_kernels.runtime.symbols import is_static, maximum


def apply_layer(
    b: Recorder, x: View, residual: View | None = None, *parameters: View, layer: Layer
) -> View:
    """Lower a layer. `parameters` are its input's zero point and scale, if the run gives them.

    If it has a low-rank product too, the input from before its quantization follows them.
    """
    filter_, output_axes, windows = layer.whole.filter, [], []
    channel_axis = 1 if layer.windows else x.rank - 1
    if layer.windows:
        output_axes = layer.windows.output_axes(x.shape, filter_.transposed)
        windows = layer.windows.axes
    stacked = windows[0].size if len(windows) == 3 else 1
    check_channels(x, channel_axis, filter_.groups * filter_.group_in // stacked)
    if any(each.size != 1 for each in parameters[:2]):
        raise InvalidParameter("the input's zero point and scale must each be one value")
    if parameters and windows:
        x, output_axes = _padded(b, x, output_axes, parameters[0])
    shape = (*x.shape[:channel_axis], filter_.channels, *(out.size for out in output_axes))
    if residual is None or broadcast_shape(shape, residual.shape) == shape:
        apply = _Application(b, layer, parameters)
        return apply(x, residual and residual.broadcast(shape), shape, windows, output_axes)

    head = _Application(b, layer, parameters, before_residual=True)
    return add_residual(b, layer, head(x, None, shape, windows, output_axes), residual)


def add_residual(b: Recorder, layer: Layer, y: View, residual: View) -> View:
    """Finish a layer's epilogue as a map, for a residual that broadcasts the layer's own output."""
    expression: list[Any] = ["add", y, residual]
    shape = (layer.whole.filter.channels, *[1] * len(layer.windows.axes if layer.windows else ()))
    first = View.of_weight(Weight(layer.parameter(3).number, shape), FLOAT32)
    columns = (first._replace(offset=offset) for offset in count(0, first.size))
    for name, constants in layer.stages[layer.residual_stage :][1:]:
        expression = [name, expression, *islice(columns, len(constants))]
    return b.compute(expression, y.dtype)


def _padded(
    b: Recorder, x: View, outputs: Sequence[OutputAxis], zero_point: View
) -> tuple[View, list[OutputAxis]]:
    """Pad an input with its zero point, which the kernels' own padding cannot know."""
    if all(is_static(*out[1:]) and not any(out[1:]) for out in outputs):
        return x, list(outputs)
    sides = (out.before + size + out.after for size, out in zip(x.shape[2:], outputs, strict=True))
    padded = inside = b.new((*x.shape[:2], *sides), x.dtype, channels_last(x.rank))
    b.copy(b.reshaped(zero_point, ()).broadcast(padded.shape), padded)
    for axis, out in enumerate(outputs, 2):
        inside = inside.sliced(axis, out.before, x.shape[axis])
    b.copy(x, inside)
    return padded, [OutputAxis(out.size, 0, 0) for out in outputs]


class _Application:
    """Records a packed filter on a tensor of any rank, as the image that its kernels take."""

    def __init__(
        self, b: Recorder, layer: Layer, parameters: Sequence[View], before_residual: bool = False
    ) -> None:
        self._b, self._layer, self._parameters = b, layer, list(parameters)
        self._filter = layer.before_residual if before_residual else layer.whole
        self._memory = layer.parameter(0), layer.parameter(1 + before_residual)

    def __call__(
        self,
        x: View,
        residual: View | None,
        shape: Shape,
        windows: Sequence[Window],
        outputs: Sequence[OutputAxis],
    ) -> View:
        b = self._b
        if not windows:
            return self._rows(x, residual, shape)
        if len(windows) == 3:
            x = self._stacked(x, windows[0], outputs[0])
            planes = (x.shape[0], shape[1], *shape[3:])
            y = self(x, residual and depth_as_batch(b, residual), planes, windows[1:], outputs[1:])
            return batch_as_depth(b, y, shape[0], shape[2])
        x, y = as_pixels(b, x), new_pixels(b, shape, self._filter.result)
        return self._multiply(x, y, residual, outputs)

    def _stacked(self, x: View, window: Window, out: OutputAxis) -> View:
        """An image for each output depth, whose channels are those of all the planes it reads."""
        b, spec = self._b, self._filter.filter
        batch, channels, _, *plane = x.shape
        taps = unfolded(b, x, [window], [out], spec.input_zero_point, spec.transposed)
        grouped = b.reshaped(taps, (batch, spec.groups, channels // spec.groups, *taps.shape[2:]))
        pixels = grouped.transposed((0, 3, 5, 6, 1, 4, 2))
        images = b.reshaped(pixels, (batch * out.size, *plane, channels * window.size))
        return images.transposed((0, 3, 1, 2))

    def _rows(self, x: View, residual: View | None, shape: Shape) -> View:
        """A fully connected layer sees a 1-D image of the rows."""
        b, rows = self._b, prod(shape[:-1])

        def as_row(tensor: View) -> View:
            return b.reshaped(tensor, (1, rows, tensor.shape[-1])).transposed((0, 2, 1))

        y = b.result(shape, self._filter.result)
        if not (y.reshaped((rows, shape[-1])) and as_row(y).pixel_stride):
            y = b.new(shape, y.dtype)
        self._parameters[2:] = [as_pixels(b, as_row(each)) for each in self._parameters[2:]]
        row = as_pixels(b, as_row(x)), as_row(y), residual and as_row(residual)
        return b.reshaped(
            self._multiply(*row, [OutputAxis(rows, 0, 0)], True).transposed((0, 2, 1)), shape
        )

    def _multiply(
        self,
        x: View,
        y: View,
        residual: View | None,
        outputs: Sequence[OutputAxis],
        by_row: bool = False,
    ) -> View:
        """Record the filter's steps from `x` into `y`, or into a tensor that takes its place."""
        b, filter_, shape = self._b, self._filter, y.shape
        if residual:
            # The kernels give the residual the result's pixel stride.
            residual = as_pixels(b, residual)
            if residual.pixel_stride != y.pixel_stride:
                wide = (shape[0], image(residual).pixel_stride, *shape[2:])
                y = b.new(wide, y.dtype, channels_last(x.rank)).sliced(1, 0, shape[1])
        spec = filter_.filter
        taps = spec.windows[0].size * spec.windows[1].size
        pairs = x.size * spec.group_out if spec.transposed else y.size * spec.group_in
        b.meter.charge(0, maximum(taps * pairs, y.size))
        tensors, padding = (
            [x, y, *filter(None, [residual]), *self._parameters],
            leading_padding(outputs),
        )

        low_rank = None
        if self._layer.low_rank:
            factors, offset = self._layer.low_rank
            b.meter.charge(0, (x.size + y.size) * factors.rank)
            operand = len(tensors) - 1 if self._parameters else 0
            packed = Parameter(LOW_RANK_WEIGHTS, offset)
            low_rank = LowRank(factors, packed, operand, image(tensors[operand]).pixel_stride)

        def action(*rows: View) -> NativeAction:
            def steps() -> list[Step]:
                return filter_.steps(
                    *self._memory, image(x), image(y), padding, b.threads, bool(rows), low_rank
                )

            return NativeAction(label, [*tensors, *rows], steps)

        label, access = b.label, Access([y])
        if by_row:
            listable = x.dtype == FLOAT32 and filter_.method == "gemm"
            access = Access([y], [x, *filter(None, [residual])], [2], action if listable else None)
        if y.size:
            b.actions.append(action()._replace(access=access))
        return y
