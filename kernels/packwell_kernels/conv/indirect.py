"""Packs and plans one subconvolution as an indirect GEMM. `indirect_task` runs it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.codegen.numba_support import NativeTask
from packwell_kernels.codegen.types import F32
from packwell_kernels.conv.blocks import Blocks, partition
from packwell_kernels.conv.columns import Columns
from packwell_kernels.conv.filters import Filter, Problem, Subconvolution
from packwell_kernels.conv.indirect_task import Job, multiply_block, rows_bytes
from packwell_kernels.conv.staging import Staging, joins_taps, most_positions, patch_length
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm import low_rank
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.gemm.operands import middle
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.geometry import Image, Pair, PositionRange, Window
from packwell_kernels.runtime.program import Field, Memory, Step, divide_up, round_up
from packwell_kernels.runtime.symbols import (
    both,
    is_static,
    maximum,
    minimum,
    select,
)
from packwell_kernels.targets import Target, l2_bytes

_PATCH_BYTES = l2_bytes() * 5 // 16  # It also holds a panel and the next.
_MOST_POSITIONS = max(512, l2_bytes() // 2048)  # Their rows and results stay there too.
_FEWEST_POSITIONS = 96
_ROWS_PER_FETCH = 8  # Fewer rows take as long as so many, since they wait for the weights.
_GATHERED_BYTES = 512 * 1024  # of a block's rows for the matrix unit, whose CPUs have 2 MiB of L2
_RESIDENT_BYTES = 128 * 1024  # weights that stay in L2 from block to block


class IndirectGemm:
    """A weight matrix with a column for each phase and channel, and a row for each tap's inputs."""

    tasks: tuple[NativeTask, ...] = (multiply_block,)

    def __init__(self, filter_: Filter, target: Target, subconvolution: Subconvolution) -> None:
        self._filter, self._target, self.subconvolution = filter_, target, subconvolution
        self._operands = filter_.operands(target)
        self._windows = down, across = subconvolution[0].window, subconvolution[1].window
        pointwise = down == across == Window(1) and not filter_.transposed
        self._runs_across = 1 if joins_taps(across) else across.size
        runs = down.size * self._runs_across
        self._run = filter_.group_in * (across.size if joins_taps(across) else 1)
        self._depth = runs * divide_up(self._run, self._operands.depth)
        self._columns = Columns(filter_, subconvolution, target.lanes, self._depth)
        columns, format_ = len(self._columns), filter_.weight_format
        is_deep = filter_.dtype.stored == F32 and self._depth > target.deepest_wide_panel
        self.is_narrow = is_deep and columns > 2 * target.lanes and not format_
        if format_:
            self.panels = format_.panels(target, filter_.dtype, columns, self._run)
        else:
            self.panels = Panels(
                target, self._operands, filter_.groups, columns, runs, self._run, self.is_narrow
            )
        self._may_be_one_row = pointwise and self.panels.has_single_row_kernel
        self.nbytes = self.panels.nbytes

    def kernels(self, epilogue: Epilogue) -> list[Kernel]:
        panels, stores = self.panels, self._columns.stores
        kernels = [
            *panels.kernels(epilogue, stores),
            *panels.kernels(epilogue, stores, self._may_be_one_row),
        ]
        if panels.widen:
            kernels += [*panels.kernels(epilogue, stores, widened=True), panels.widen]
        if epilogue.has_low_rank:
            kernels += [
                *low_rank.kernels(self._target, self._filter.dtype),
                *self.kernels(epilogue.without_low_rank),
            ]
        if panels.prepare_rows:
            kernels.append(panels.prepare_rows)
        return kernels

    def _addresses(self, epilogue: Epilogue, is_one_row: int, widens: int) -> list[int]:
        """Each panel's micro-kernel. Only a choice that some shape makes is compiled."""
        kernels = [k.address for k in self.panels.kernels(epilogue, self._columns.stores)]
        for name, condition in {"single_row": is_one_row, "widened": widens}.items():
            if not is_static(condition) or condition:
                special = self.panels.kernels(epilogue, self._columns.stores, **{name: True})
                kernels = list(
                    map(partial(select, condition), (k.address for k in special), kernels)
                )
        return kernels

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_, phases = self._filter, self.subconvolution[0].width * self.subconvolution[1].width
        run = weights.shape[-1] if filter_.weight_format else self._run  # It may count words.
        shape = filter_.groups, phases * filter_.group_out, self.panels.runs, run
        matrix = filter_.weights_of(self.subconvolution, weights).reshape(shape)
        bias, zero_points = (
            np.tile(by_channel.reshape(filter_.groups, -1), phases)
            for by_channel in (bias, filter_.zero_points)
        )
        if filter_.dtype.quantized:
            depth = np.int64(matrix[0, 0].size)
            sums = matrix.sum(axis=(2, 3), dtype=np.int64) - zero_points * depth
            staged_zero = self._operands.input_shift(zero := filter_.input_zero_point) + zero
            bias = (bias - staged_zero * sums).astype(np.int32)
            centre = middle(filter_.dtype)
            matrix, zero_points = matrix ^ matrix.dtype.type(centre), zero_points - centre
        self.panels.pack(matrix, self._columns.order, bias, zero_points, packed)

    def step(self, packed: Memory, problem: Problem, y: PositionRange, x: PositionRange) -> Step:
        blocks = self._partition(problem.source, (y.positions, x.positions), problem.threads)
        return self._step_in(blocks, packed, problem, y, x)

    def _step_in(
        self, blocks: Blocks, packed: Memory, problem: Problem, y: PositionRange, x: PositionRange
    ) -> Step:
        """Plan a step that has a task for each of these blocks."""
        stages, constants, source, result, *_ = problem
        filter_ = self._filter
        origins = y.input_origin, x.input_origin
        staging = Staging(self._target, filter_, source, self._windows, origins, blocks.block)
        epilogue = Epilogue.of(filter_.dtype, stages)
        segments, segment_ranges = self._columns.segments(self.panels, result)
        positions = blocks.block_height * blocks.block_width
        # The kernel for a single row adds in another order than the others.
        may_be_one_row = self._may_be_one_row and not problem.is_batch_invariant
        is_one_row = both(may_be_one_row, y.positions * x.positions == 1)
        widens = self.panels.widens(positions)
        kernels = adapted = self._addresses(epilogue, is_one_row, widens)
        if problem.low_rank:
            kernels = self._addresses(epilogue.without_low_rank, is_one_row, widens)
        prepare_rows, widen = self.panels.prepare_rows, self.panels.widen
        panel_records = np.column_stack(
            [
                np.array(kernels, object),
                np.array(adapted, object),
                self.panels.offsets[:-1],
                np.diff(self.panels.offsets),
                self.panels.first_columns[:-1],
                self.panels.widths,
                segment_ranges,
                self._columns.boxes(self.panels, (y, x), result),
            ]
        )
        shrinks = self._windows == (Window(1),) * 2 and filter_.dtype.stored == F32
        shrinks = shrinks and filter_.group_in > len(self._columns)
        elements = (
            positions * source.pixel_stride if shrinks else _block_outputs(blocks, result, y, x)
        )
        # With few weights, it is the larger of the input and the output that waits for memory.
        prefetched = elements * epilogue.result.size if self.nbytes <= _RESIDENT_BYTES else 0
        workspace = round_up(self.panels.workspace_bytes(positions))
        adapters, tile = problem.low_rank, (positions, max(self.panels.widths))
        sizes = filter_.group_in, self._columns.channel, result.pixel_stride, tile
        job = Job[Field](
            blocks=blocks,
            staging=staging.table,
            panels=panel_records,
            segments=segments,
            taps=self._tap_offsets(staging),
            tap_count=self.panels.runs,
            runs_across=self._runs_across,
            steps=self.panels.steps,
            packed=packed,
            packed_group_bytes=self.panels.group_bytes,
            constants=constants,
            columns=len(self._columns),
            source_image_bytes=source.image_pitch * filter_.dtype.size,
            source_group_bytes=filter_.group_in * filter_.dtype.size,
            result_size=epilogue.result.size,
            result_group=filter_.group_out,
            row_pitch=result.row_pitch,
            image_pitch=result.image_pitch,
            origin_down=y.output_origin * result.row_pitch,
            origin_across=x.output_origin * result.pixel_stride,
            step_down=y.output_step * result.row_pitch,
            step_across=x.output_step * result.pixel_stride,
            prefetched_bytes=prefetched,
            prefetches_source=shrinks,
            has_residual=epilogue.has_residual,
            is_listed=problem.is_listed,
            patch_bytes=round_up(staging.nbytes),
            rows_bytes=round_up(rows_bytes(positions)),
            prepare_rows=select(is_one_row, 0, prepare_rows.address) if prepare_rows else 0,
            widen_panel=select(widens, widen.address, 0) if widen else 0,
            workspace_bytes=workspace,
            low_rank=adapters.job(self._target, filter_.dtype, *sizes) if adapters else 0,
        )
        scratch = job.patch_bytes + job.rows_bytes + workspace
        scratch += adapters.scratch_bytes(tile) if adapters else 0
        return Step(multiply_block.address, job, blocks.tasks, scratch, blocks.shared)

    def _partition(self, source: Image, size: Pair, threads: int) -> Blocks:
        images, groups = source.batch, self._filter.groups
        pixels = _PATCH_BYTES // self.panels.row_bytes(self._filter.group_in)
        down, across = self._windows
        most = (
            min(_MOST_POSITIONS, _GATHERED_BYTES // (4 * self._depth))
            if self.panels.on_amx
            else _MOST_POSITIONS
        )

        def longest(along: Window, other: Window, breadth: int) -> int:
            within = most_positions(along, pixels // maximum(1, patch_length(other, breadth)))
            small = minimum(within, most // breadth)
            return maximum(small, _FEWEST_POSITIONS // 2 // breadth)

        # Row by row, each block skips the many taps that miss so flat an image.
        skips_taps = down.size > 1 and not self.panels.on_amx
        is_flat = skips_taps and 2 * source.height <= down.size
        rows = maximum(images * size[0] * size[1], _ROWS_PER_FETCH)
        vectors = rows * groups * len(self._columns) // self._target.lanes
        return partition(
            images,
            size,
            groups,
            len(self.panels),
            tallest=lambda width: select(is_flat, 1, longest(down, across, width)),
            widest=longest(across, down, 1),
            work=vectors * (self._depth // self.panels.speedup + 4),
            fewest_positions=_FEWEST_POSITIONS,
            threads=threads,
        )

    def _tap_offsets(self, staging: Staging) -> Array:
        y, x = staging.y, staging.x
        down, across = np.arange(y.taps)[:, None], np.arange(self._runs_across)
        staged = down * y.tap_bytes + across * x.tap_bytes
        return np.stack([staged, down * y.dilation * y.pitch + across * x.dilation * x.pitch])

    def constants(self, stages: Sequence[Stage]) -> Array:
        filter_ = self._filter
        table = constants_by_channel(stages, filter_.channels)
        table = table.reshape(-1, filter_.groups, filter_.group_out)[..., self._columns.channel]
        # A segment loads a whole vector, wherever it starts.
        return np.append(table, np.zeros(self._target.lanes, np.float32))


def _block_outputs(blocks: Blocks, result: Image, y: PositionRange, x: PositionRange) -> int:
    return select(
        blocks.block_width < blocks.width,
        blocks.block_width * x.output_step * result.pixel_stride,
        blocks.block_height * y.output_step * result.row_pitch,
    )
