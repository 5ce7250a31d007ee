"""Lowers running sums and products."""

from functools import partial

import numpy as np

from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import View, checked_axis, one_value

_FUNCTIONS = {"add": np.add, "mul": np.multiply, "log_add_exp": np.logaddexp}


def accumulate(
    b: Builder, x: View, axis: View, *, function: str, exclusive: int = 0, reverse: int = 0
) -> View:
    """Lower Accumulate. With `exclusive`, each total leaves out its own element."""
    definition = partial(_accumulate, _FUNCTIONS[function], exclusive, -1 if reverse else 1)
    return b.compute_in_numpy(definition, [x, axis], x.shape, x.dtype)


def _accumulate(
    function: np.ufunc, exclusive: int, step: int, x: np.ndarray, axis_tensor: np.ndarray
) -> np.ndarray:
    """Return the running totals along an axis, from its end if `step` is -1."""
    axis = checked_axis(one_value(axis_tensor, "the axis"), x.ndim)
    wide = np.float32 if x.dtype == np.float16 else x.dtype
    totals = function.accumulate(np.moveaxis(x, axis, 0)[::step], dtype=wide)
    if exclusive:
        totals = np.concatenate([np.full_like(totals[:1], function.identity), totals[:-1]])
    return np.moveaxis(totals[::step], 0, axis)
