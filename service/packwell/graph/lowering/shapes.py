"""Lowers the operations that change how a tensor is indexed, and mostly move nothing."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, isfinite, prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.builder import INT64, Builder
from packwell.graph.lowering.views import View, broadcast_shape, channels_last, checked_axes
from packwell_kernels.runtime.program import divide_up

_BLOCK = 1 << 15  # elements of a range that are computed at once, in 64 bits


def shape(b: Builder, x: View, *, start: int = 0, end: int | None = None) -> View:
    return View.of(np.array(x.shape[start:end], INT64))


def reshape(b: Builder, x: View, shape: View, *, allowzero: int = 0) -> View:
    asked = shape.integers()
    sizes = [
        x.shape[axis] if size == 0 and not allowzero and axis < x.rank else size
        for axis, size in enumerate(asked)
    ]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // abs(prod(sizes))
    if min(sizes, default=0) < 0 or prod(sizes) != x.size:
        raise InvalidParameter(f"a tensor of shape {list(x.shape)} cannot take the shape {asked}")
    if len(sizes) == 4 and x.rank and x.strides[-1] != 1 and not x.reshaped(tuple(sizes)):
        # A channel shuffle must copy, but it can leave the channels last.
        result = b.result(sizes, x.dtype, channels_last(4))
        if alias := result.reshaped(x.shape):
            b.copy(x, alias)
            return result
    return b.reshaped(x, sizes)


def flatten(b: Builder, x: View, *, axis: int = 1) -> View:
    cut = axis if axis == x.rank else x.axis(axis)
    return b.reshaped(x, (prod(x.shape[:cut]), prod(x.shape[cut:])))


def squeeze(b: Builder, x: View, axes: View | None = None) -> View:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = checked_axes(axes.integers(), x.rank) if axes and axes.size else ones
    if not set(dropped) <= set(ones):
        raise InvalidParameter(f"axes {dropped} of shape {list(x.shape)} must all have size 1")
    return x.transposed([axis for axis in range(x.rank) if axis not in dropped])


def unsqueeze(b: Builder, x: View, axes: View) -> View:
    b.check([1] * (x.rank + axes.size), x.dtype)
    for axis in sorted(checked_axes(axes.integers(), x.rank + axes.size)):
        x = x.unsqueezed(axis)
    return x


def transpose(b: Builder, x: View, *, perm: Sequence[int] | None = None) -> View:
    if perm is not None and sorted(perm) != list(range(x.rank)):
        raise InvalidParameter(f"perm {list(perm)} must list each of the {x.rank} axes once")
    return x.transposed(range(x.rank)[::-1] if perm is None else perm)


def expand(b: Builder, x: View, shape: View) -> View:
    sizes = broadcast_shape(x.shape, tuple(shape.integers()))
    b.check(sizes, x.dtype)
    return x.broadcast(sizes)


def slice_(
    b: Builder,
    x: View,
    starts: View,
    ends: View,
    axes: View | None = None,
    steps: View | None = None,
) -> View:
    along = checked_axes(axes.integers() if axes else range(starts.size), x.rank)
    strides = steps.integers() if steps else [1] * starts.size
    if not starts.size == ends.size == len(along) == len(strides) or 0 in strides:
        raise InvalidParameter("starts, ends, axes and steps must be as many, and no step 0")
    for axis, start, end, step in zip(
        along, starts.integers(), ends.integers(), strides, strict=True
    ):
        # Unlike Python, ONNX moves a start before the tensor onto its first element.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.sliced(axis, max(taken.start, 0), len(taken), step)
    return x


def split(
    b: Builder, x: View, split: View | None = None, *, axis: int = 0, num_outputs: int
) -> list[View]:
    axis = x.axis(axis)
    length, part = x.shape[axis], -(-x.shape[axis] // num_outputs)
    even = [min(part, max(length - n * part, 0)) for n in range(num_outputs)]
    sizes = split.integers() if split and split.size else even
    if len(sizes) != num_outputs or min(sizes) < 0 or sum(sizes) != length:
        raise InvalidParameter(f"split {sizes} must be {num_outputs} sizes that sum to {length}")
    return [
        x.sliced(axis, *part) for part in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]


def range_(b: Builder, start: View, limit: View, delta: View) -> View:
    first, stop, step = (scalar(bound).item() for bound in (start, limit, delta))
    if not step or not isfinite(span := (stop - first) / step):
        raise InvalidParameter(f"the range from {first} to {stop} by {step} has no end")
    count = max(ceil(span) if start.dtype.kind == "f" else divide_up(stop - first, step), 0)
    b.check([count], start.dtype)
    b.meter.charge(count * start.dtype.itemsize)
    b.meter.charge_numpy(count)
    values = np.empty(count, start.dtype)
    for block in range(0, count, _BLOCK):
        values[block : block + _BLOCK] = first + np.arange(block, min(count, block + _BLOCK)) * step
    return View.of(values)


def scalar(tensor: View) -> np.ndarray:
    if tensor.size != 1:
        raise InvalidParameter(f"a tensor of shape {list(tensor.shape)} must hold one value")
    return tensor.array().reshape(())
