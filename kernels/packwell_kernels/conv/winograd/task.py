"""The task of a Winograd GEMM: transform a block, multiply at each point, transform back.

The outputs that an outlier in their tile would spoil are then computed by the direct method.
"""

from typing import Generic, NamedTuple

from packwell_kernels.codegen.numba_support import (
    NativeTask,
    call,
    fill,
    load_word,
    native_helper,
    read_record,
    stack_words,
    store_word,
    trailing_zeros,
    write_record,
)
from packwell_kernels.conv.blocks import Blocks, Task, task_at
from packwell_kernels.conv.indirect_task import repeat_last_row
from packwell_kernels.conv.staging import stage
from packwell_kernels.conv.winograd.direct import OUTPUT_BYTES, Output, RecoveryArguments
from packwell_kernels.conv.winograd.outliers import (
    DIRECT,
    MASK_SIDE,
    NAN,
    UNIFORM,
    UNTRANSFORMED,
    ZERO,
)
from packwell_kernels.conv.winograd.transforms import OutputArguments, Tiles
from packwell_kernels.gemm.microkernel import MOST_ROWS, ROW_BYTES, GemmArguments, Row
from packwell_kernels.runtime.program import Word, round_up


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
    recover_panel: Word
    finish_outputs: Word
    height: int  # these two count positions
    width: int
    taps: int  # along each axis
    side: int  # the outputs along a tile
    points: int
    inputs: int
    outputs: int
    columns: int
    packed_point_bytes: int
    patch_bytes: int
    inputs_bytes: int  # of all points, or of a panel of the direct method if that is larger
    input_point_bytes: int
    sums_point_bytes: int
    source_image_bytes: int
    result_image_bytes: int
    down_bytes: int  # between the outputs of one phase
    across_bytes: int
    has_residual: int


class Panel(NamedTuple):
    kernel: int
    direct_kernel: int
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


class _Scratch(NamedTuple):
    """The addresses of the parts of a task's scratch."""

    patch: int
    inputs: int
    sums: int
    verdicts: int
    rows: int  # Row records
    outputs: int  # Output records


_ZERO_ROW, _NAN_ROW, _FIRST_DIRECT_ROW = range(3)  # of the sums of listed outputs
_WHOLE_MASK = (1 << MASK_SIDE**2) - 1
_PANEL_BYTES, _PART_BYTES = 8 * len(Panel._fields), 8 * len(ChannelRange._fields)


@native_helper
def _part(job: Job[int], number: int) -> ChannelRange:
    return read_record(ChannelRange, job.parts + number * _PART_BYTES)


@native_helper
def _panel(job: Job[int], number: int) -> Panel:
    return read_record(Panel, job.panels + number * _PANEL_BYTES)


def lists_bytes(tiles: int, side: int) -> int:
    """Return the scratch that `_scratch` lays out after the sums."""
    outputs = tiles * side * side
    return round_up(8 * tiles + (outputs + MOST_ROWS) * ROW_BYTES + outputs * OUTPUT_BYTES)


@native_helper
def _scratch(job: Job[int], tiles: int, start: int) -> _Scratch:
    inputs = start + job.patch_bytes
    sums = inputs + job.inputs_bytes
    verdicts = sums + job.points * job.sums_point_bytes
    rows = verdicts + 8 * tiles
    outputs = rows + (tiles * job.side * job.side + MOST_ROWS) * ROW_BYTES
    return _Scratch(start, inputs, sums, verdicts, rows, outputs)


@native_helper
def _product(
    job: Job[int],
    source: int,
    taps: int,
    tap_count: int,
    rows: int,
    row_count: int,
    panel: int,
    result: int,
    prefetch: int,
    prefetch_bytes: int,
) -> GemmArguments[int]:
    """Describe a product without an epilogue, over a square of `tap_count` taps a side."""
    return GemmArguments(
        source=source,
        taps=taps,
        first_tap=0,
        end_tap=tap_count,
        steps=tap_count * job.inputs,
        rows=rows,
        row_count=row_count,
        whole_rows=row_count,
        panel=panel,
        prefetch=prefetch,
        prefetch_bytes=prefetch_bytes,
        segments=job.segments,
        segment_count=0,
        constants=0,
        constants_pitch=0,
        result=result,
        residual=0,
        row_pitch=0,
        image_pitch=0,
        workspace=0,
        operands=0,
        update=0,
    )


@native_helper
def _multiply(job: Job[int], room: _Scratch, rows: int, count: int, first: int, end: int) -> None:
    """Multiply `count` transformed tiles by the panels from `first` up to `end`, at each point."""
    product = stack_words()
    for point in range(job.points):
        weights = job.packed + point * job.packed_point_bytes
        source = room.inputs + point * job.input_point_bytes
        for number in range(first, end):
            panel, following = _panel(job, number), _panel(job, number + 1).offset
            nbytes = following - panel.offset
            if number + 1 == end:
                following = job.packed_point_bytes + _panel(job, first).offset
            own, ahead = weights + panel.offset, weights + following
            result = room.sums + point * job.sums_point_bytes + 4 * panel.first_column
            write_record(
                product, _product(job, source, 0, 1, rows, count, own, result, ahead, nbytes)
            )
            call(panel.kernel, product)


@native_helper
def _multiply_directly(
    job: Job[int], room: _Scratch, patch: Tiles[int], count: int, first: int, end: int
) -> None:
    """Multiply the windows of the `count` listed rows by the filter's own weights."""
    product, recovery, taps = stack_words(), stack_words(), stack_words()
    for tap in range(job.taps):  # Pixels are dense in a patch, so a row of taps is one run.
        store_word(taps, tap, tap * patch.row_bytes)
    weights = room.inputs  # The transformed inputs have been used.
    for number in range(first, end):
        panel = _panel(job, number)
        arguments = RecoveryArguments(
            transformed=job.packed + panel.offset,
            point_bytes=job.packed_point_bytes,
            inputs=job.inputs,
            first_column=panel.first_column,
            columns=_panel(job, number + 1).first_column - panel.first_column,
            scales=job.packed + job.points * job.packed_point_bytes,
            channels=job.outputs,
            result=weights,
        )
        write_record(recovery, arguments)
        call(job.recover_panel, recovery)
        result = room.sums + 4 * panel.first_column
        write_record(
            product,
            _product(job, patch.image, taps, job.taps, room.rows, count, weights, result, taps, 0),
        )
        call(panel.direct_kernel, product)


@native_helper
def _list_transformed_tiles(job: Job[int], room: _Scratch, tiles: int) -> int:
    """Write the rows of the tiles that need the transforms, and return their count."""
    count = 0
    for tile in range(tiles):
        if load_word(room.verdicts, tile) < UNTRANSFORMED:
            write_record(
                room.rows + count * ROW_BYTES, read_record(Row, job.rows + tile * ROW_BYTES)
            )
            count += 1
    if count:
        repeat_last_row(room.rows + count * ROW_BYTES)
    return count


@native_helper
def _list_outputs(job: Job[int], room: _Scratch, patch: Tiles[int]) -> tuple[int, int]:
    """List the outputs that the verdicts name, and the rows of those to be computed directly.

    Return both counts. The sums start with a row of zeros and one of NaNs, which outputs share.
    """
    outputs, rows, row_bytes = 0, 0, 4 * job.columns
    fill(room.sums + _ZERO_ROW * row_bytes, 0, row_bytes)
    fill(room.sums + _NAN_ROW * row_bytes, 0xFF, row_bytes)
    for down in range(patch.height):
        for across in range(patch.width):
            verdict = load_word(room.verdicts, down * patch.width + across)
            named = (verdict >> DIRECT | verdict >> ZERO | verdict >> NAN) & _WHOLE_MASK
            while named:
                bit = trailing_zeros(named)
                named &= named - 1
                y, x = down * job.side + bit // MASK_SIDE, across * job.side + bit % MASK_SIDE
                if verdict & UNIFORM and bit > 0:
                    sums = _FIRST_DIRECT_ROW + rows - 1  # The tile's first output was listed last.
                elif verdict >> (DIRECT + bit) & 1:
                    sums = _FIRST_DIRECT_ROW + rows
                    source = y * patch.row_bytes + x * patch.pixel_bytes
                    write_record(room.rows + rows * ROW_BYTES, Row(source, sums * job.columns, 0))
                    rows += 1
                else:
                    sums = _NAN_ROW if verdict >> (NAN + bit) & 1 else _ZERO_ROW
                write_record(room.outputs + outputs * OUTPUT_BYTES, Output(y, x, sums * row_bytes))
                outputs += 1
    if rows:
        repeat_last_row(room.rows + rows * ROW_BYTES)
    return outputs, rows


@native_helper
def _finish(
    job: Job[int], task: Task, room: _Scratch, operands: int, kernel: int, listed: int
) -> None:
    """Have `kernel` turn sums into outputs, for each range of channels."""
    top, left = task.top * job.side, task.left * job.side
    corner = task.image * job.result_image_bytes + top * job.down_bytes + left * job.across_bytes
    block_record, finish_record = stack_words(), stack_words()
    for number in range(task.first_panel, task.end_panel):
        part = _part(job, number)
        block = Tiles(
            height=task.height,
            width=task.width,
            channels=part.channels,
            matrices=room.sums + 4 * part.first_column,
            point_bytes=job.sums_point_bytes,
            tile_bytes=4 * job.columns,
            image=load_word(operands, 1) + part.result_offset + corner,
            row_bytes=job.down_bytes,
            pixel_bytes=job.across_bytes,
            verdicts=room.verdicts,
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
            listed=room.outputs,
            listed_count=listed,
        )
        write_record(block_record, block)
        write_record(finish_record, finish)
        call(kernel, block_record, finish_record)


@native_helper
def _transform_inputs(job: Job[int], task: Task, room: _Scratch, image: int) -> Tiles[int]:
    """Stage, transform and judge a block, and return where its pixels are."""
    pixels, down, across = stage(
        job.staging, image, task.top, task.left, task.height, task.width, room.patch
    )
    patch = Tiles(
        height=task.height,
        width=task.width,
        channels=job.inputs,
        matrices=room.inputs,
        point_bytes=job.input_point_bytes,
        tile_bytes=4 * job.inputs,
        image=pixels,
        row_bytes=down // job.side,
        pixel_bytes=across // job.side,
        verdicts=room.verdicts,
    )
    record = stack_words()
    write_record(record, patch)
    rows_left, columns_left = job.height - task.top * job.side, job.width - task.left * job.side
    call(job.transform_input, record, rows_left, columns_left)
    return patch


@NativeTask
def convolve_block(job_address: int, operands: int, index: int, scratch: int) -> None:
    job = read_record(Job, job_address)
    task = task_at(read_record(Blocks, job.blocks), index)
    tiles = task.height * task.width
    room = _scratch(job, tiles, scratch)
    image = load_word(operands, 0) + task.image * job.source_image_bytes
    patch = _transform_inputs(job, task, room, image)
    verdicts = 0
    for tile in range(tiles):
        verdicts |= load_word(room.verdicts, tile)

    first, end = _part(job, task.first_panel).first_panel, _part(job, task.end_panel - 1).end_panel
    rows, count = job.rows, tiles
    if verdicts & UNTRANSFORMED:
        rows, count = room.rows, _list_transformed_tiles(job, room, tiles)
    if count:
        _multiply(job, room, rows, count, first, end)
        _finish(job, task, room, operands, job.transform_output, 0)
    if verdicts:
        outputs, count = _list_outputs(job, room, patch)
        if count:
            _multiply_directly(job, room, patch, count, first, end)
        _finish(job, task, room, operands, job.finish_outputs, outputs)
