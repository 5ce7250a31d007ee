"""Lowers elementwise operations and reductions."""

from collections.abc import Sequence

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import BOOL, FLOAT32, INT64
from packwell.graph.lowering.builder import Builder, working_type
from packwell.graph.lowering.views import View, checked_axes
from packwell_kernels.elementwise import Formula
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import is_one

_EXACT_INTEGERS = 2**24  # f32 holds every whole number up to here


def map_(b: Builder, *operands: View, formula: Formula, dtype: str) -> View:
    """Lower Map, which applies a formula to operands that broadcast together."""
    return b.apply(formula, operands, np.dtype(dtype), is_output=True)


def widened(b: Builder, x: View) -> View:
    """Return an f16 tensor as f32, for steps whose results f16 might not hold."""
    return b.compute(["cast", x], FLOAT32) if x.dtype == np.float16 else x


def narrowed(b: Builder, x: View, dtype: np.dtype) -> View:
    """Return a result that was computed in f32 in the operation's own type."""
    return x if x.dtype == dtype else b.compute(["cast", x], dtype)


def per_axis(b: Builder, vector: View, x: View, axis: int) -> View:
    """Reshape one value, or one for each index of an axis of `x`, to broadcast to `x`."""
    if is_one(vector.size) or (vector.rank != 1 and vector.size == 1):
        return b.reshaped(vector, ())
    axis = x.axis(axis)
    if vector.shape != (x.shape[axis],) and vector.size != 1:
        raise InvalidParameter(
            f"a parameter of shape {list(vector.shape)} must hold one value, "
            f"or one for each index of axis {axis} of shape {list(x.shape)}"
        )
    return b.reshaped(vector, (vector.size, *[1] * (x.rank - axis - 1)))


def reduce(
    b: Builder,
    x: View,
    axes: View | None = None,
    *,
    function: str,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    """Lower Reduce. With no axes it reduces them all, or none if `noop_with_empty_axes`."""
    reduced_axes = checked_axes(axes.values(), x.rank) if axes else []
    if not reduced_axes and noop_with_empty_axes:
        return x
    reduced_axes = reduced_axes or list(range(x.rank))
    return _without_axes(
        b.reduced(function, x, reduced_axes, x.dtype), [] if keepdims else reduced_axes
    )


def global_pool(b: Builder, x: View, *, function: str) -> View:
    """Lower GlobalPool, which reduces all spatial axes."""
    check_min_rank(x, 3)
    return b.reduced(function, x, range(2, x.rank), x.dtype)


def arg_extreme(
    b: Builder,
    x: View,
    *,
    function: str,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> View:
    """Lower ArgExtreme: the index of the maximum or the minimum along an axis."""
    axis = x.axis(axis)
    if not x.shape[axis]:
        raise InvalidParameter(f"axis {axis} of shape {list(x.shape)} is empty")
    positions = per_axis(b, float_indices(b, x.shape[axis]), x, axis)
    if working_type(x) == FLOAT32:
        extreme = b.reduced(function, x, [axis])
    else:  # f32 would round, so compare in the tensor's own type, and then find a 1.
        is_extreme = b.compute(["equal", x, b.reduced(function, x, [axis], x.dtype)], BOOL)
        x = b.compute(["where", ["equal", x, x], is_extreme, 1], BOOL)
        extreme = View.of(np.ones((), FLOAT32))
    indices = position_of(b, x, extreme, positions, [axis], last=bool(select_last_index))
    return _without_axes(indices, [] if keepdims else [axis])


def float_indices(b: Builder, count: int) -> View:
    """Return the vector 0, 1, ... in f32, the type in which kernels reduce."""
    if count > _EXACT_INTEGERS:
        raise UnsupportedParameter(f"indices run to {count}, and the limit is {_EXACT_INTEGERS}")
    return b.tabulated(Table(count, FLOAT32, lambda index: index))


def position_of(
    b: Builder, x: View, extreme: View, positions: View, axes: Sequence[int], last: bool = False
) -> View:
    """Return the first or last of `positions` at which `x` equals `extreme`, or is NaN."""
    elsewhere = ["where", ["equal", x, x], -np.inf if last else np.inf, positions]
    candidates = b.compute(["where", ["equal", x, extreme], positions, elsewhere])
    return b.reduced("max" if last else "min", candidates, axes, INT64)


def _without_axes(x: View, axes: Sequence[int]) -> View:
    return x.transposed([axis for axis in range(x.rank) if axis not in axes])


def check_min_rank(x: View, least: int) -> None:
    if x.rank < least:
        raise InvalidParameter(
            f"the input has shape {list(x.shape)}, and needs {least} axes or more"
        )
