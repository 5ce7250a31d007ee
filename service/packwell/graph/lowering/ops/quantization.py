"""Lowers the conversions between floats and quantized integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.builder import Builder, check_axis_lengths
from packwell.graph.lowering.ops.arithmetic import per_axis
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, with_size
from packwell_kernels.elementwise import quantization_steps, range_parts
from packwell_kernels.runtime.program import divide_up

_UINT8 = np.dtype(np.uint8)


def convert(
    expression: Callable[..., list[Any]],
    b: Builder,
    x: View,
    *parameters: View,
    axis: int = 1,
    block_size: int = 0,
    dtype: str,
) -> View:
    """Lower Quantize or Dequantize, whose further inputs are the scale and the zero point."""
    scale, zero_point = (
        _by_block(b, parameter, x, axis, block_size)
        if block_size and parameter.rank
        else per_axis(b, parameter, x, axis)
        for parameter in parameters
    )
    result_type = np.dtype(dtype)
    return b.compute(expression(x, scale, zero_point, result_type), result_type, is_output=True)


def _by_block(b: Builder, blocks: View, x: View, axis: int, size: int) -> View:
    """Repeat each parameter for the `size` elements of its block."""
    axis = x.axis(axis)
    if size < 1 or blocks.shape != with_size(x.shape, axis, divide_up(x.shape[axis], size)):
        raise InvalidParameter(
            f"a parameter of shape {list(blocks.shape)} must hold a value for each block of {size} "
            f"along axis {axis} of shape {list(x.shape)}"
        )
    check_axis_lengths(x.shape)
    result = b.new(x.shape, blocks.dtype)
    b.gather(blocks, {axis: lambda index: index // size}, result, 0)
    return result


def dynamic_quantization(b: Recorder, x: View) -> list[View]:
    """Lower DynamicQuantize. Return the uint8 values, their scale and their zero point."""
    order = x.order
    x = b.arranged(x, order)
    parts = range_parts(b.target, x.size, b.threads)
    outputs = [b.new(x.shape, _UINT8, order), b.new((), FLOAT32), b.new((), _UINT8)]
    b.meter.charge(0, 4 * x.size)
    tensors = [x, b.new((parts, 2), FLOAT32), *outputs]
    b.add_steps(tensors, lambda: quantization_steps(b.target, x.size, parts))
    return outputs
