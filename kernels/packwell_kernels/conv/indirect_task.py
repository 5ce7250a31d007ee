"""The task of an indirect GEMM: it stages a block, lists its rows, and calls the micro-kernel."""

from typing import Generic, NamedTuple

from packwell_kernels.codegen.numba_support import (
    NativeTask,
    call,
    load_word,
    native_helper,
    read_record,
    stack_words,
    store_word,
    write_record,
)
from packwell_kernels.conv.blocks import Blocks, Task, task_at
from packwell_kernels.conv.staging import live_taps, stage
from packwell_kernels.gemm.adapter_table import PART_BYTES, list_parts
from packwell_kernels.gemm.low_rank import LowRankJob
from packwell_kernels.gemm.microkernel import (
    MOST_ROWS,
    ROW_BYTES,
    SEGMENT_BYTES,
    GemmArguments,
    Row,
)
from packwell_kernels.runtime.program import Word


class Job(NamedTuple, Generic[Word]):
    blocks: Word
    staging: Word
    panels: Word  # Panel records
    segments: Word
    taps: Word  # for a staged patch, and then for one read in place
    tap_count: int
    runs_across: int
    steps: int
    packed: Word
    packed_group_bytes: int
    constants: Word  # [constant, group, column]
    columns: int
    source_image_bytes: int
    source_group_bytes: int
    result_size: int  # bytes of an element; the rest of these count elements
    result_group: int
    row_pitch: int
    image_pitch: int
    origin_down: int  # the offset of the first position's first phase
    origin_across: int
    step_down: int
    step_across: int
    has_residual: int
    is_listed: int  # the operand after the residual is a list of rows, which the blocks divide
    patch_bytes: int
    rows_bytes: int
    prepare_rows: int  # the kernel that prepares the rows, if they need one
    widen_panel: int  # and the panels
    prefetched_bytes: int  # of the next block, or 0 to prefetch the next panel instead
    prefetches_source: int  # and not its results
    workspace_bytes: int
    low_rank: Word  # a LowRankJob, or 0


class Box(NamedTuple):
    """A rectangle of positions."""

    top: int
    bottom: int
    left: int
    right: int


class Panel(NamedTuple):
    """A panel's record. Two `Box` records follow it in memory: see `Columns.boxes`."""

    kernel: int
    adapted_kernel: int  # for a block in which adapters change some rows
    offset: int
    nbytes: int
    first_column: int
    columns: int
    first_segment: int
    segment_count: int
    whole_vectors: int


_PANEL_WORD = GemmArguments._fields.index("panel")
_COLUMNS_OFFSET = 8 * Panel._fields.index("first_column")
_BOX_BYTES = 8 * len(Box._fields)
_BOXES_OFFSET = 8 * len(Panel._fields)
_PANEL_BYTES = _BOXES_OFFSET + 2 * _BOX_BYTES


def rows_bytes(positions: int) -> int:
    return (positions + MOST_ROWS) * ROW_BYTES


@native_helper
def panel_at(job: Job[int], number: int) -> tuple[Panel, Box, Box]:
    record = job.panels + number * _PANEL_BYTES
    boxes = record + _BOXES_OFFSET
    return read_record(Panel, record), read_record(Box, boxes), read_record(Box, boxes + _BOX_BYTES)


@native_helper
def _clip(box: Box, bounds: Box) -> Box:
    top, left = min(max(box.top, bounds.top), bounds.bottom), max(box.left, bounds.left)
    left = min(left, bounds.right)
    bottom, right = min(box.bottom, bounds.bottom), min(box.right, bounds.right)
    return Box(top, max(top, bottom), left, max(left, right))


@native_helper
def _area(box: Box) -> int:
    return (box.bottom - box.top) * (box.right - box.left)


@native_helper
def _list_box(job: Job[int], task: Task, box: Box, down: int, across: int, table: int) -> int:
    for y in range(box.top, box.bottom):
        source = (y - task.top) * down + (box.left - task.left) * across
        result = job.origin_down + y * job.step_down
        x = job.origin_across + box.left * job.step_across
        for _ in range(box.right - box.left):
            write_record(table, Row(source, result + x, x))
            table, source, x = table + ROW_BYTES, source + across, x + job.step_across
    return table


@native_helper
def _list_rows(
    job: Job[int], task: Task, some: Box, whole: Box, down: int, across: int, table: int
) -> None:
    """Write the rows of `whole`, and then those that are in `some` but not in `whole`."""
    for box in (
        whole,
        Box(some.top, whole.top, some.left, some.right),
        Box(whole.top, whole.bottom, some.left, whole.left),
        Box(whole.top, whole.bottom, whole.right, some.right),
        Box(whole.bottom, some.bottom, some.left, some.right),
    ):
        table = _list_box(job, task, box, down, across, table)
    repeat_last_row(table)


@native_helper
def _list_chosen(job: Job[int], numbers: int, block: Box, across: int, table: int) -> None:
    """Write the rows that a list has at a block's positions."""
    for position in range(block.left, block.right):
        row = load_word(numbers, position)
        x = row * job.step_across
        write_record(table, Row((row - block.left) * across, x, x))
        table += ROW_BYTES
    repeat_last_row(table)


@native_helper
def repeat_last_row(end: int) -> None:
    """Follow a list of rows with the copies of its last that the micro-kernel may read."""
    last = read_record(Row, end - ROW_BYTES)
    for extra in range(MOST_ROWS):
        write_record(end + extra * ROW_BYTES, last)


@NativeTask
def multiply_block(job_address: int, operands: int, index: int, scratch: int) -> None:
    job = read_record(Job, job_address)
    blocks = read_record(Blocks, job.blocks)
    task = task_at(blocks, index)
    image = load_word(operands, 0) + task.image * job.source_image_bytes
    image += task.group * job.source_group_bytes
    source, down, across = stage(
        job.staging, image, task.top, task.left, task.height, task.width, scratch
    )
    taps = job.taps if source == scratch else job.taps + 8 * job.tap_count
    first_row, end_row = live_taps(job.staging, task.top, task.height)
    if job.prepare_rows:
        first_row, end_row = 0, job.tap_count // job.runs_across
    result = (task.image * job.image_pitch + task.group * job.result_group) * job.result_size
    corner = job.origin_down + task.top * job.step_down + task.left * job.step_across
    own = (
        source
        if job.prefetches_source
        else load_word(operands, 1) + result + corner * job.result_size
    )
    block = Box(task.top, task.top + task.height, task.left, task.left + task.width)
    rows, product = scratch + job.patch_bytes, stack_words()
    listed = Box(0, 0, 0, 0), Box(0, 0, 0, 0)
    if job.is_listed:
        words = load_word(operands, 2 + job.has_residual)
        block = _clip(block, Box(0, 1, 0, load_word(words, blocks.width)))
        if _area(block):
            _list_chosen(job, words + 8 * (blocks.width + 1), block, across, rows)
        listed = block, block
    update = parts = end_part = rows + job.rows_bytes + job.workspace_bytes
    if job.low_rank:
        adapters = read_record(LowRankJob, job.low_rank)
        table, parts = load_word(operands, adapters.table_operand), update + adapters.update_bytes
        end_part = list_parts(table, adapters.slot, blocks.width, block.left, block.right, parts)
    for number in range(task.first_panel, task.end_panel):
        panel, some, whole = panel_at(job, number)
        # Padding crops each phase differently, and a panel skips what it crops from all of its.
        some = _clip(some, block)
        whole = _clip(whole, some)
        if not _area(some):
            continue
        is_new = (some, whole) != listed
        if is_new:
            _list_rows(job, task, some, whole, down, across, rows)
            listed = some, whole
        weights = job.packed + task.group * job.packed_group_bytes + panel.offset
        tap_row_bytes = panel.nbytes * job.runs_across // max(1, job.tap_count)
        ahead = weights + panel.nbytes + first_row * tap_row_bytes
        ahead_bytes = (end_row - first_row) * tap_row_bytes
        if job.prefetched_bytes:
            ahead_bytes = job.prefetched_bytes // blocks.panels
            ahead = own + job.prefetched_bytes + number * ahead_bytes
        arguments = GemmArguments(
            source=source,
            taps=taps,
            first_tap=first_row * job.runs_across,
            end_tap=end_row * job.runs_across,
            steps=job.steps,
            rows=rows,
            row_count=_area(some),
            whole_rows=_area(whole) * panel.whole_vectors,
            panel=weights,
            prefetch=ahead,
            prefetch_bytes=ahead_bytes,
            segments=job.segments + panel.first_segment * SEGMENT_BYTES,
            segment_count=panel.segment_count,
            constants=job.constants + 4 * (task.group * job.columns + panel.first_column),
            constants_pitch=blocks.groups * job.columns,
            result=load_word(operands, 1) + result,
            residual=load_word(operands, 1 + job.has_residual) + result,
            row_pitch=job.row_pitch,
            image_pitch=job.image_pitch,
            workspace=rows + job.rows_bytes,
            operands=operands,
            update=update,
        )
        write_record(product, arguments)
        if job.prepare_rows and (is_new or number == task.first_panel):
            call(job.prepare_rows, product)
        for part in range(parts, end_part, PART_BYTES):
            kernels = read_record(LowRankJob, job.low_rank)
            if number == task.first_panel:
                call(kernels.project_down, product, job.low_rank, part)
            columns = job.panels + number * _PANEL_BYTES + _COLUMNS_OFFSET
            call(kernels.project_up, product, job.low_rank, part, columns)
        if job.widen_panel:
            call(job.widen_panel, product, panel.columns, job.tap_count)
            store_word(product, _PANEL_WORD, arguments.workspace)
        call(panel.adapted_kernel if end_part > parts else panel.kernel, product)
