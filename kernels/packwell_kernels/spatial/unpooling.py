"""The unpooling kernel.

Each output pixel reads the one input whose window covers it, so an index is compared and never used
as an address.
"""

from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import I32
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import DataType
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Step, Word, task_count
from packwell_kernels.spatial.rows import task_rows
from packwell_kernels.targets import Target


class _Job(NamedTuple, Generic[Word]):
    images: Word
    height: Word
    width: Word
    channels: Word
    result_pixel_stride: Word
    source_height: Word
    source_width: Word
    source_pixel_stride: Word
    pool_height: Word
    pool_width: Word
    top: Word
    left: Word
    zero: Word
    tasks: Word


def unpooling(
    target: Target,
    dtype: DataType,
    source: Image,
    result: Image,
    pool: Pair,
    padding: Pair,
    zero: int,
    threads: int,
) -> Step:
    """Plan a step on (source, dense indices, result). The result must lie within the windows."""
    rows = result.batch * result.height
    tasks = task_count(8 * rows * result.width * result.channels // target.lanes, rows, threads)
    job = _Job(*result, *source.size, source.pixel_stride, *pool, *padding, zero, tasks)
    return Step(unpool(target, dtype).address, job, tasks)


def _place(output: Value, outputs: Value, before: Value, pool: Value) -> tuple[Value, Value, Value]:
    """Return an output's input, and the range of window positions that land on it."""
    local = (output + before) % pool
    # The border also takes the positions that fall in the padding.
    first = output.equals(0).select(0, local)
    end = output.equals(outputs - 1).select(pool, local + 1)
    return (output + before) // pool, first, end


@generated
def unpool(code: FunctionBuilder, dtype: DataType) -> None:
    job = code.record(_Job[Value], code.arguments[0])
    with task_rows(code, job) as line:
        source_y, top, bottom = _place(line.y, job.height, job.top, job.pool_height)
        with code.loop(job.width) as x:
            source_x, left, right = _place(x, job.width, job.left, job.pool_width)
            pixel = (line.image * job.source_height + source_y) * job.source_width + source_x
            source = code.operand(0, dtype.stored) + pixel * job.source_pixel_stride
            indices = code.operand(1, I32) + pixel * job.channels
            pixel = (line.image * job.height + line.y) * job.width + x
            result = code.operand(2, dtype.stored) + pixel * job.result_pixel_stride

            def pick(channel: Value, lanes: int) -> None:
                index = (indices + channel).load(lanes)
                lands = Variable(code.constant(I32 * lanes, 0))
                with code.loop(right, start=left) as column:
                    down = index - (column * job.pool_height + top).to(I32)
                    lands.value |= down.within((bottom - top).to(I32)).to(I32)
                value, zero = (source + channel).load(lanes), job.zero.to(dtype.stored)
                (result + channel).store(lands.value.differs(0).select(value, zero))

            code.for_each_vector(job.channels, code.target.lanes, pick)
