"""Lowers the conversions between floats and quantized integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.ops.arithmetic import along
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, resized
from packwell_kernels.elementwise import quantization_steps, range_parts
from packwell_kernels.runtime.program import divide_up

_UINT8 = np.dtype(np.uint8)


def convert(
    expression: Callable[..., list[Any]],
    b: Builder,
    x: View,
    *given: View,
    axis: int = 1,
    block_size: int = 0,
    dtype: str,
) -> View:
    """Lower Quantize or Dequantize, whose further inputs are the scale and the zero point."""
    scale, zero_point = (
        _by_block(b, each, x, axis, block_size)
        if block_size and each.rank
        else along(b, each, x, axis)
        for each in given
    )
    made = np.dtype(dtype)
    return b.compute(expression(x, scale, zero_point, made), made, final=True)


def _by_block(b: Builder, blocks: View, x: View, axis: int, size: int) -> View:
    """Repeat each parameter for the `size` elements of its block."""
    axis = x.axis(axis)
    if size < 1 or blocks.shape != resized(x.shape, axis, divide_up(x.shape[axis], size)):
        raise InvalidParameter(
            f"a parameter of shape {list(blocks.shape)} must hold a value for each block of {size} "
            f"along axis {axis} of shape {list(x.shape)}"
        )
    b.check_sides(x.shape)
    result = b.new(x.shape, blocks.dtype)
    b.gather(blocks, {axis: lambda index: index // size}, result, 0)
    return result


def dynamic_quantization(b: Recorder, x: View) -> list[View]:
    """Lower DynamicQuantizeLinear: the values, their scale and their zero point."""
    x, parts = b.arranged(x, order := x.order), range_parts(b.target, x.size, b.threads)
    made = [b.new(x.shape, _UINT8, order), b.new((), FLOAT32), b.new((), _UINT8)]
    b.meter.charge(0, 4 * x.size)
    tensors = [x, b.new((parts, 2), FLOAT32), *made]
    b.native(tensors, lambda: quantization_steps(b.target, x.size, parts))
    return made
