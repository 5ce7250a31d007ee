"""The task of a Winograd convolution: transform a block, multiply at each point, transform back."""

from typing import Generic, NamedTuple, TypeVar

from packwell_kernels.gemm.blocks import Blocks, Task, task_at
from packwell_kernels.gemm.microkernel import Product
from packwell_kernels.gemm.staging import stage
from packwell_kernels.gemm.winograd_transforms import Finish, Tiles
from packwell_kernels.native import (
    NativeTask,
    call,
    helper,
    peek,
    read_record,
    stack_words,
    write_record,
)

Table = TypeVar("Table")


class Job(NamedTuple, Generic[Table]):
    blocks: Table
    staging: Table
    panels: Table  # Panel records, and one for the end
    rows: Table
    segments: Table
    taps: Table
    packed: Table
    constants: Table
    transform_input: Table
    transform_output: Table
    side: int  # the outputs along a tile
    points: int
    inputs: int
    outputs: int
    columns: int
    packed_point_bytes: int
    patch_bytes: int
    input_point_bytes: int
    sums_point_bytes: int
    source_image_bytes: int
    result_height: int
    result_width: int
    result_size: int
    result_pixel_bytes: int
    has_residual: int


class Panel(NamedTuple):
    kernel: int
    offset: int
    first_column: int


_PANEL_BYTES = 8 * len(Panel._fields)


@helper
def _panel(job: Job[int], number: int) -> Panel:
    return read_record(Panel, job.panels + number * _PANEL_BYTES)


@helper
def _multiply(job: Job[int], task: Task, inputs: int, sums: int) -> None:
    product, tiles = stack_words(), task.height * task.width
    for point in range(job.points):
        weights = job.packed + point * job.packed_point_bytes
        for number in range(task.first_panel, task.end_panel):
            panel, following = _panel(job, number), _panel(job, number + 1).offset
            nbytes = following - panel.offset
            if number + 1 == task.end_panel:
                following = job.packed_point_bytes + _panel(job, task.first_panel).offset
            arguments = Product(
                source=inputs + point * job.input_point_bytes,
                taps=job.taps,
                tap_count=1,
                steps=job.inputs,
                rows=job.rows,
                row_count=tiles,
                whole_rows=tiles,
                panel=weights + panel.offset,
                prefetch=weights + following,
                prefetch_bytes=nbytes,
                segments=job.segments,
                segment_count=0,
                constants=0,
                constants_pitch=0,
                result=sums + point * job.sums_point_bytes + 4 * panel.first_column,
                residual=0,
                row_pitch=0,
                image_pitch=0,
            )
            write_record(product, arguments)
            call(panel.kernel, product)


@NativeTask
def convolve_block(job_address: int, operands: int, index: int, scratch: int) -> None:
    job = read_record(Job, job_address)
    task = task_at(read_record(Blocks, job.blocks), index)
    tiles, finish = stack_words(), stack_words()
    inputs = scratch + job.patch_bytes
    sums = inputs + job.points * job.input_point_bytes

    image = peek(operands, 0) + task.image * job.source_image_bytes
    patch, down, across = stage(
        job.staging, image, task.top, task.left, task.height, task.width, scratch
    )
    block = Tiles(
        height=task.height,
        width=task.width,
        channels=job.inputs,
        matrices=inputs,
        point_bytes=job.input_point_bytes,
        tile_bytes=4 * job.inputs,
        image=patch,
        row_bytes=down // job.side,
        pixel_bytes=across // job.side,
    )
    write_record(tiles, block)
    call(job.transform_input, tiles)

    _multiply(job, task, inputs, sums)

    first = _panel(job, task.first_panel).first_column
    top, left = task.top * job.side, task.left * job.side
    corner = (task.image * job.result_height + top) * job.result_width + left
    block = Tiles(
        height=task.height,
        width=task.width,
        channels=min(job.outputs, _panel(job, task.end_panel).first_column) - first,
        matrices=sums + 4 * first,
        point_bytes=job.sums_point_bytes,
        tile_bytes=4 * job.columns,
        image=peek(operands, 1) + corner * job.result_pixel_bytes + first * job.result_size,
        row_bytes=job.result_width * job.result_pixel_bytes,
        pixel_bytes=job.result_pixel_bytes,
    )
    write_record(tiles, block)
    scales = job.packed + job.points * job.packed_point_bytes + 4 * first
    arguments = Finish(
        rows=job.result_height - top,
        columns=job.result_width - left,
        scales=scales,
        biases=scales + 4 * job.outputs,
        constants=job.constants + 4 * first,
        constants_pitch=job.outputs,
        residual_distance=peek(operands, 1 + job.has_residual) - peek(operands, 1),
    )
    write_record(finish, arguments)
    call(job.transform_output, tiles, finish)
