"""The task of a Winograd GEMM: transform a block, multiply at each point, transform back."""

from typing import Generic, NamedTuple

from packwell_kernels.codegen.numba_support import (
    NativeTask,
    call,
    load_word,
    native_helper,
    read_record,
    stack_words,
    write_record,
)
from packwell_kernels.conv.blocks import Blocks, Task, task_at
from packwell_kernels.conv.staging import stage
from packwell_kernels.conv.winograd_transforms import OutputArguments, Tiles
from packwell_kernels.gemm.microkernel import GemmArguments
from packwell_kernels.runtime.program import Word


class Job(NamedTuple, Generic[Word]):
    blocks: Word
    staging: Word
    panels: Word  # Panel records, and one for the end
    parts: Word  # Part records, which the blocks count as their panels
    rows: Word
    segments: Word
    packed: Word
    constants: Word
    transform_input: Word
    transform_output: Word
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
    result_image_bytes: int
    down_bytes: int  # between the outputs of one phase
    across_bytes: int
    has_residual: int


class Panel(NamedTuple):
    kernel: int
    offset: int
    first_column: int


class ChannelRange(NamedTuple):
    """Some channels of one phase, and the positions at which they fall in the result."""

    first_panel: int
    end_panel: int
    first_column: int
    first_channel: int
    channels: int
    result_offset: int  # bytes
    top: int
    bottom: int
    left: int
    right: int


_PANEL_BYTES, _PART_BYTES = 8 * len(Panel._fields), 8 * len(ChannelRange._fields)


@native_helper
def _part(job: Job[int], number: int) -> ChannelRange:
    return read_record(ChannelRange, job.parts + number * _PART_BYTES)


@native_helper
def _panel(job: Job[int], number: int) -> Panel:
    return read_record(Panel, job.panels + number * _PANEL_BYTES)


@native_helper
def _multiply(job: Job[int], tiles: int, first: int, end: int, inputs: int, sums: int) -> None:
    product = stack_words()
    for point in range(job.points):
        weights = job.packed + point * job.packed_point_bytes
        for number in range(first, end):
            panel, following = _panel(job, number), _panel(job, number + 1).offset
            nbytes = following - panel.offset
            if number + 1 == end:
                following = job.packed_point_bytes + _panel(job, first).offset
            arguments = GemmArguments(
                source=inputs + point * job.input_point_bytes,
                taps=0,
                first_tap=0,
                end_tap=1,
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
                workspace=0,
                operands=0,
                update=0,
            )
            write_record(product, arguments)
            call(panel.kernel, product)


@native_helper
def _finish(job: Job[int], task: Task, part: ChannelRange, sums: int, operands: int) -> None:
    top, left = task.top * job.side, task.left * job.side
    corner = task.image * job.result_image_bytes + top * job.down_bytes + left * job.across_bytes
    block = Tiles(
        height=task.height,
        width=task.width,
        channels=part.channels,
        matrices=sums + 4 * part.first_column,
        point_bytes=job.sums_point_bytes,
        tile_bytes=4 * job.columns,
        image=load_word(operands, 1) + part.result_offset + corner,
        row_bytes=job.down_bytes,
        pixel_bytes=job.across_bytes,
    )
    scales = job.packed + job.points * job.packed_point_bytes + 4 * part.first_channel
    finish = OutputArguments(
        top=top - part.top,
        left=left - part.left,
        rows=part.bottom - part.top,
        columns=part.right - part.left,
        scales=scales,
        biases=scales + 4 * job.outputs,
        constants=job.constants + 4 * part.first_channel,
        constants_pitch=job.outputs,
        residual_distance=load_word(operands, 1 + job.has_residual) - load_word(operands, 1),
    )
    block_record, finish_record = stack_words(), stack_words()
    write_record(block_record, block)
    write_record(finish_record, finish)
    call(job.transform_output, block_record, finish_record)


@NativeTask
def convolve_block(job_address: int, operands: int, index: int, scratch: int) -> None:
    job = read_record(Job, job_address)
    task = task_at(read_record(Blocks, job.blocks), index)
    tiles = stack_words()
    inputs = scratch + job.patch_bytes
    sums = inputs + job.points * job.input_point_bytes

    image = load_word(operands, 0) + task.image * job.source_image_bytes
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

    first, last = _part(job, task.first_panel), _part(job, task.end_panel - 1)
    _multiply(job, task.height * task.width, first.first_panel, last.end_panel, inputs, sums)
    for number in range(task.first_panel, task.end_panel):
        _finish(job, task, _part(job, number), sums, operands)
