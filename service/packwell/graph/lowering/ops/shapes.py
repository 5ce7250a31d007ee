"""Lowers the operations that change how a tensor is indexed, and mostly move nothing."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT64
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import (
    View,
    broadcast_shape,
    channels_last,
    checked_axes,
    symbolic_view,
)
from packwell_kernels.runtime.program import Table, divide_up
from packwell_kernels.runtime.symbols import (
    ceil,
    clip,
    hint,
    holds,
    is_finite,
    is_static,
    maximum,
    select,
    to_integer,
)

_LONGEST_STEP = 1 << 48  # longer than any axis, and far from overflowing


def shape(b: Builder, x: View, *, start: int = 0, end: int | None = None) -> View:
    """Lower Shape, to a tensor of symbols that the plan can read."""
    sizes = x.shape[start:end]
    return symbolic_view(sizes, (len(sizes),), INT64)


def reshape(b: Builder, x: View, shape: View, *, allowzero: int = 0) -> View:
    """Lower Reshape. A size of -1 is inferred, and 0 copies the input's unless `allowzero`."""
    asked = shape.values()
    sizes = [
        x.shape[axis] if not allowzero and axis < x.rank and size == 0 else size
        for axis, size in enumerate(asked)
    ]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -prod(sizes)
    if any(size < 0 for size in sizes) or prod(sizes) != x.size:
        raise InvalidParameter(f"a tensor of shape {list(x.shape)} cannot take the shape {asked}")
    if len(sizes) == 4 and x.rank and hint(x.strides[-1]) != 1 and not x.reshaped(tuple(sizes)):
        # A channel shuffle must copy, but it can leave the channels last.
        result = b.new_output(sizes, x.dtype, channels_last(4))
        if alias := result.reshaped(x.shape):
            b.copy(x, alias)
            return result
    return b.reshaped(x, sizes)


def flatten(b: Builder, x: View, *, axis: int = 1) -> View:
    """Lower Flatten, to a matrix whose rows are the axes before `axis`."""
    cut = axis if axis == x.rank else x.axis(axis)
    return b.reshaped(x, (prod(x.shape[:cut]), prod(x.shape[cut:])))


def squeeze(b: Builder, x: View, axes: View | None = None) -> View:
    """Lower Squeeze. With no axes, it drops every axis of size 1."""
    ones = (axis for axis, size in enumerate(x.shape) if size == 1)
    dropped = checked_axes(axes.values(), x.rank) if axes and axes.size else list(ones)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise InvalidParameter(f"axes {dropped} of shape {list(x.shape)} must all have size 1")
    return x.transposed([axis for axis in range(x.rank) if axis not in dropped])


def unsqueeze(b: Builder, x: View, axes: View) -> View:
    """Lower Unsqueeze, whose axes are positions in the result."""
    b.check_tensor([1] * (x.rank + axes.size), x.dtype)
    for axis in sorted(checked_axes(axes.values(), x.rank + axes.size)):
        x = x.unsqueezed(axis)
    return x


def transpose(b: Builder, x: View, *, perm: Sequence[int] | None = None) -> View:
    """Lower Transpose. With no `perm`, it reverses the axes."""
    if perm is not None and sorted(perm) != list(range(x.rank)):
        raise InvalidParameter(f"perm {list(perm)} must list each of the {x.rank} axes once")
    return x.transposed(range(x.rank)[::-1] if perm is None else perm)


def move_axis(b: Builder, x: View, *, source: int, destination: int) -> View:
    return x.moved(x.axis(source), x.axis(destination))


def expand(b: Builder, x: View, shape: View) -> View:
    """Lower Expand, to a view that broadcasts its input."""
    sizes = broadcast_shape(x.shape, tuple(shape.values()))
    b.check_tensor(sizes, x.dtype)
    return x.broadcast(sizes)


def slice_(
    b: Builder,
    x: View,
    starts: View,
    ends: View,
    axes: View | None = None,
    steps: View | None = None,
) -> View:
    """Lower Slice, to a view of its input."""
    sliced_axes = checked_axes(axes.values() if axes else range(starts.size), x.rank)
    strides = [int(step) for step in steps.values()] if steps else [1] * starts.size
    if not starts.size == ends.size == len(sliced_axes) == len(strides) or 0 in strides:
        raise InvalidParameter("starts, ends, axes and steps must be as many, and no step 0")
    for axis, start, end, step in zip(
        sliced_axes, starts.values(), ends.values(), strides, strict=True
    ):
        length = x.shape[axis]
        backwards = step < 0
        last = length - 1 if backwards else length
        # Unlike Python, ONNX moves a start before the tensor onto its first element.
        first = _position(start, length, 0, last)
        stop = _position(end, length, -1 if backwards else 0, last)
        step = clip(step, -_LONGEST_STEP, _LONGEST_STEP)
        count = maximum(divide_up(first - stop if backwards else stop - first, abs(step)), 0)
        x = x.sliced(axis, maximum(first, 0), count, step)
    return x


def _position(index: int, length: int, low: int, high: int) -> int:
    """Clamp an index that may count from the end. The extremes of int64 are common here."""
    if is_static(index) and length and (index == 0 or index >= _LONGEST_STEP):
        return high if index else 0  # A whole axis thus keeps the symbol of its length.
    return clip(index + select(index < 0, length, 0), low, high)


def split(
    b: Builder, x: View, split: View | None = None, *, axis: int = 0, num_outputs: int
) -> list[View]:
    """Lower Split, to views of its input. With no sizes, all parts but the last are equal."""
    axis = x.axis(axis)
    length = x.shape[axis]
    part = -(-length // num_outputs)
    even = [clip(length - n * part, 0, part) for n in range(num_outputs)]
    sizes = split.values() if split and split.size else even
    if len(sizes) != num_outputs or any(size < 0 for size in sizes) or sum(sizes) != length:
        raise InvalidParameter(f"split {sizes} must be {num_outputs} sizes that sum to {length}")
    starts = accumulate(sizes, initial=0)
    return [x.sliced(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def range_(b: Builder, start: View, limit: View, delta: View) -> View:
    """Lower Range, to a table that is filled for each shape."""
    first, stop, step = map(scalar, (start, limit, delta))
    is_float = start.dtype.kind == "f"
    if not step or (is_float and not is_finite(span := (stop - first) / step)):
        raise InvalidParameter(f"the range from {first} to {stop} by {step} has no end")
    count = to_integer(ceil(clip(span, 0, 2.0**62))) if is_float else divide_up(stop - first, step)
    if not holds(count > 0):
        count = maximum(count, 0)
    return b.tabulated(Table(count, start.dtype, lambda index: first + index * step))


def scalar(tensor: View) -> Any:
    """Return the only element of a determined tensor, as a number or a symbol."""
    if tensor.size != 1:
        raise InvalidParameter(f"a tensor of shape {list(tensor.shape)} must hold one value")
    return tensor.values()[0]
