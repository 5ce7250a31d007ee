"""The task of Karatsuba's method: make a block's factors, then each panel's, and multiply them.

A tile that holds a huge value or a NaN is then computed again, as a task of the indirect GEMM.
"""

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
from packwell_kernels.conv.indirect_task import Box, Panel, panel_at, repeat_last_row
from packwell_kernels.conv.indirect_task import Job as PlainJob
from packwell_kernels.conv.karatsuba.factors import Source, Tiles
from packwell_kernels.conv.karatsuba.sums import Placement
from packwell_kernels.gemm.microkernel import ROW_BYTES, SEGMENT_BYTES, GemmArguments, Row
from packwell_kernels.runtime.program import Word


class Job(NamedTuple, Generic[Word]):
    """It follows the job of an indirect GEMM, whose blocks are this one's tiles."""

    blocks: Word  # of a single row that has all of an image's tiles
    source: Word  # a Source record
    sums: Word  # Sum records
    multiply_plainly: int
    subtract_pixels: int
    add_taps: int
    multiply_factors: Word  # for each panel
    tile_height: int
    tile_width: int
    terms: int
    verdicts: int  # These are offsets in the scratch, beyond what the indirect GEMM needs.
    rows: int
    workspace: int
    panel: int
    factors: int


_JOB_OFFSET = 8 * len(PlainJob._fields)


@native_helper
def _list_tiles(plain: PlainJob[int], job: Job[int], task: Task, table: int) -> None:
    source = read_record(Source, job.source)
    y, x = divmod(task.left, source.tiles_across)
    for number in range(task.width):
        across = plain.origin_across + x * job.tile_width * plain.step_across
        down = plain.origin_down + y * job.tile_height * plain.step_down
        write_record(table, Row(number * source.tile_bytes, down + across, across))
        table, x = table + ROW_BYTES, x + 1
        if x == source.tiles_across:
            y, x = y + 1, 0
    repeat_last_row(table)


@native_helper
def _placement(plain: PlainJob[int], job: Job[int], panel: Panel, whole: Box) -> Placement[int]:
    return Placement(
        sums=job.sums,
        step_down=plain.step_down,
        step_across=plain.step_across,
        top=plain.origin_down + whole.top * plain.step_down,
        height=(whole.bottom - whole.top) * plain.step_down if panel.whole_vectors else 0,
        left=plain.origin_across + whole.left * plain.step_across,
        width=(whole.right - whole.left) * plain.step_across,
    )


@NativeTask
def multiply_tiles(job_address: int, operands: int, index: int, scratch: int) -> None:
    plain, job = read_record(PlainJob, job_address), read_record(Job, job_address + _JOB_OFFSET)
    blocks, inputs = read_record(Blocks, job.blocks), read_record(Source, job.source).channels
    task = task_at(blocks, index)
    image = load_word(operands, 0) + task.image * plain.source_image_bytes
    result = task.image * plain.image_pitch * plain.result_size
    record, placement = stack_words(), stack_words()
    verdicts, factors = scratch + job.verdicts, scratch + job.factors
    write_record(record, Tiles(image, task.left, task.width, factors, verdicts))
    call(job.subtract_pixels, job.source, record)
    _list_tiles(plain, job, task, scratch + job.rows)
    for number in range(task.first_panel, task.end_panel):
        panel, _, whole = panel_at(plain, number)
        weights = plain.packed + panel.offset
        call(job.add_taps, weights, scratch + job.panel, panel.columns, inputs)
        arguments = GemmArguments(
            source=factors,
            taps=0,
            first_tap=0,
            end_tap=0,
            steps=job.terms * inputs,
            rows=scratch + job.rows,
            row_count=task.width,
            whole_rows=0,
            panel=scratch + job.panel,
            prefetch=weights + panel.nbytes,
            prefetch_bytes=panel.nbytes,
            segments=plain.segments + panel.first_segment * SEGMENT_BYTES,
            segment_count=panel.segment_count,
            constants=plain.constants + 4 * panel.first_column,
            constants_pitch=plain.columns,
            result=load_word(operands, 1) + result,
            residual=load_word(operands, 1 + plain.has_residual) + result,
            row_pitch=plain.row_pitch,
            image_pitch=plain.image_pitch,
            workspace=scratch + job.workspace,
            operands=operands,
            update=0,
        )
        write_record(record, arguments)
        write_record(placement, _placement(plain, job, panel, whole))
        call(load_word(job.multiply_factors, number), record, placement)
    for number in range(task.width):
        if load_word(verdicts, number):
            tile = task.image * blocks.width + task.left + number
            plain_task = tile * blocks.chunks + index % blocks.chunks
            call(job.multiply_plainly, job_address, operands, plain_task, scratch)
