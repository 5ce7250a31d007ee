"""Lowers Layer, a convolution or a matrix product whose packed weights are in the cache."""

from collections.abc import Sequence
from itertools import count, islice
from math import prod
from typing import Any

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32, Weight
from packwell.graph.lowering.actions import Access, NativeAction
from packwell.graph.lowering.image_layout import (
    check_channels,
    image_of,
    new_image_output,
    pixel_stride,
    to_channels_last,
)
from packwell.graph.lowering.layer import Layer
from packwell.graph.lowering.ops.images.unfolding import batch_as_depth, depth_as_batch, unfolded
from packwell.graph.lowering.recorder import ADAPTER_TABLE, Recorder
from packwell.graph.lowering.views import (
    Shape,
    View,
    broadcast_shape,
    channels_last,
    weight_view,
    with_size,
)
from packwell.operators.windows import OutputAxis, leading_padding
from packwell_kernels.gemm.low_rank import LowRank
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.symbols import is_static, maximum


def apply_layer(
    b: Recorder, x: View, residual: View | None = None, *parameters: View, layer: Layer
) -> View:
    """Lower Layer. `parameters` are its input's zero point and scale, if the run computes them.

    If adapters may change such a layer, the input from before its quantization follows them.
    """
    filter_ = layer.whole.filter
    channel_axis = x.rank - 1
    output_axes, windows = [], []
    if layer.windows:
        channel_axis = 1
        output_axes = layer.windows.output_axes(x.shape, filter_.transposed)
        windows = layer.windows.axes
    kernel_depth = windows[0].size if len(windows) == 3 else 1
    check_channels(x, channel_axis, filter_.groups * filter_.group_in // kernel_depth)
    if any(parameter.size != 1 for parameter in parameters[:2]):
        raise InvalidParameter("the input's zero point and scale must each be one value")
    if parameters and windows:
        x, output_axes = _padded(b, x, output_axes, parameters[0])
    shape = (*x.shape[:channel_axis], filter_.channels, *(out.size for out in output_axes))
    if residual is None or broadcast_shape(shape, residual.shape) == shape:
        fused = _FilterRecorder(b, layer, parameters)
        return fused.record(x, residual and residual.broadcast(shape), shape, windows, output_axes)

    unfused = _FilterRecorder(b, layer, parameters, before_residual=True)
    return add_residual(b, layer, unfused.record(x, None, shape, windows, output_axes), residual)


def add_residual(b: Recorder, layer: Layer, y: View, residual: View) -> View:
    """Finish a layer's epilogue as a map, for a residual that broadcasts the layer's own output."""
    expression: list[Any] = ["add", y, residual]
    spatial_rank = len(layer.windows.axes) if layer.windows else 0
    shape = (layer.whole.filter.channels, *[1] * spatial_rank)
    # The layer's last array has a vector of channels for each constant of the remaining stages.
    first = weight_view(Weight(layer.parameter(3).number, shape), FLOAT32)
    vectors = (first._replace(offset=offset) for offset in count(0, first.size))
    for name, constants in layer.stages[layer.residual_stage :][1:]:
        expression = [name, expression, *islice(vectors, len(constants))]
    return b.compute(expression, y.dtype)


def _padded(
    b: Recorder, x: View, outputs: Sequence[OutputAxis], zero_point: View
) -> tuple[View, list[OutputAxis]]:
    """Pad an input with its zero point, which the kernels' own padding cannot know."""
    amounts = [amount for out in outputs for amount in (out.before, out.after)]
    if is_static(*amounts) and not any(amounts):
        return x, list(outputs)
    sides = (out.before + size + out.after for size, out in zip(x.shape[2:], outputs, strict=True))
    padded = inside = b.new((*x.shape[:2], *sides), x.dtype, channels_last(x.rank))
    b.copy(b.reshaped(zero_point, ()).broadcast(padded.shape), padded)
    for axis, out in enumerate(outputs, 2):
        inside = inside.sliced(axis, out.before, x.shape[axis])
    b.copy(x, inside)
    return padded, [OutputAxis(out.size, 0, 0) for out in outputs]


class _FilterRecorder:
    """Records a layer's kernels on a tensor of any rank, by viewing it as the image they take."""

    def __init__(
        self, b: Recorder, layer: Layer, parameters: Sequence[View], before_residual: bool = False
    ) -> None:
        self._b = b
        self._layer = layer
        self._parameters = list(parameters)
        self._slot = layer.adapter_slot if b.options.most_rank else None
        self._filter = layer.filter_kernels(
            before_residual=before_residual, is_adapted=self._slot is not None
        )
        self._packed = layer.parameter(0)
        self._constants = layer.parameter(2 if before_residual else 1)

    def record(
        self,
        x: View,
        residual: View | None,
        shape: Shape,
        windows: Sequence[Window],
        outputs: Sequence[OutputAxis],
    ) -> View:
        """Record the layer on `x`, and return its output, which has this `shape`."""
        b = self._b
        if not windows:
            return self._rows(x, residual, shape)
        if len(windows) == 3:
            x = self._stacked(x, windows[0], outputs[0])
            planes = (x.shape[0], shape[1], *shape[3:])
            y = self.record(
                x, residual and depth_as_batch(b, residual), planes, windows[1:], outputs[1:]
            )
            return batch_as_depth(b, y, shape[0], shape[2])
        x = to_channels_last(b, x)
        y = new_image_output(b, shape, self._filter.result)
        return self._multiply(x, y, residual, outputs)

    def _stacked(self, x: View, window: Window, out: OutputAxis) -> View:
        """Return an image for each output depth, whose channels are the planes that it reads."""
        b = self._b
        spec = self._filter.filter
        batch, channels, _, *plane = x.shape
        taps = unfolded(b, x, [window], [out], spec.input_zero_point, spec.transposed)
        grouped = b.reshaped(taps, (batch, spec.groups, channels // spec.groups, *taps.shape[2:]))
        pixels = grouped.transposed((0, 3, 5, 6, 1, 4, 2))
        images = b.reshaped(pixels, (batch * out.size, *plane, channels * window.size))
        return images.transposed((0, 3, 1, 2))

    def _rows(self, x: View, residual: View | None, shape: Shape) -> View:
        """Record a fully connected layer, on a 1-D image in which each row is a pixel."""
        b = self._b
        rows = prod(shape[:-1])

        def as_image(tensor: View) -> View:
            return b.reshaped(tensor, (1, rows, tensor.shape[-1])).transposed((0, 2, 1))

        y = b.new_output(shape, self._filter.result)
        if not (y.reshaped((rows, shape[-1])) and pixel_stride(as_image(y))):
            y = b.new(shape, y.dtype)
        self._parameters[2:] = [to_channels_last(b, as_image(p)) for p in self._parameters[2:]]
        images = to_channels_last(b, as_image(x)), as_image(y), residual and as_image(residual)
        result = self._multiply(*images, [OutputAxis(rows, 0, 0)], by_row=True)
        return b.reshaped(result.transposed((0, 2, 1)), shape)

    def _multiply(
        self,
        x: View,
        y: View,
        residual: View | None,
        outputs: Sequence[OutputAxis],
        by_row: bool = False,
    ) -> View:
        """Record the kernels' steps, and return `y` or a tensor that takes its place.

        `by_row` says that each output pixel reads only its own input pixel, so rows can be skipped.
        """
        b = self._b
        kernels = self._filter
        label = b.label
        residuals = []
        if residual:
            # The kernels read the residual with the result's pixel stride.
            residual = to_channels_last(b, residual)
            residuals.append(residual)
            if pixel_stride(residual) != pixel_stride(y):
                wide = with_size(y.shape, 1, image_of(residual).pixel_stride)
                y = b.new(wide, y.dtype, channels_last(x.rank)).sliced(1, 0, y.shape[1])
        spec = kernels.filter
        taps = spec.windows[0].size * spec.windows[1].size
        products_per_tap = x.size * spec.group_out if spec.transposed else y.size * spec.group_in
        b.meter.charge(0, maximum(taps * products_per_tap, y.size))
        tensors = [x, y, *residuals, *self._parameters]
        padding = leading_padding(outputs)

        if self._slot is not None:
            b.meter.charge(0, (x.size + y.size) * b.options.most_rank)
        floats = len(tensors) - 1 if self._parameters else 0  # the input that adapters multiply

        def action(*row_list: View) -> NativeAction:
            operands, low_rank = [*tensors, *row_list], None
            if self._slot is not None:
                source = floats, image_of(tensors[floats]).pixel_stride
                low_rank = LowRank(len(operands), self._slot, b.options.most_rank, *source)
                operands.append(ADAPTER_TABLE)

            def steps() -> list[Step]:
                return kernels.steps(
                    self._packed,
                    self._constants,
                    image_of(x),
                    image_of(y),
                    padding,
                    b.threads,
                    bool(row_list),
                    low_rank,
                    b.options.is_batch_invariant,
                )

            return NativeAction(label, operands, steps)

        access = Access([y])
        if by_row:
            access = Access([y], aligned=[x, *residuals], row_axes=[2])
            if x.dtype == FLOAT32 and kernels.method == "gemm":
                access = access._replace(for_listed_rows=action)
        if y.size:
            b.actions.append(action()._replace(access=access))
        return y
