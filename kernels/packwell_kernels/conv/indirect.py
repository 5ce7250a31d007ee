"""Packs and plans one subconvolution as an indirect GEMM. `indirect_task` runs it."""

from collections.abc import Sequence

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.blocks import Blocks, partition
from packwell_kernels.conv.columns import Columns
from packwell_kernels.conv.filters import Filter, Problem, Subconvolution
from packwell_kernels.conv.indirect_task import Job, multiply_block, rows_bytes
from packwell_kernels.conv.staging import Staging, joins_taps, most_positions, patch_length
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.gemm.operands import middle
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.geometry import Image, Pair, PositionRange, Window
from packwell_kernels.runtime.program import Field, Step, divide_up, round_up
from packwell_kernels.runtime.symbols import (
    maximum,
    minimum,
    select,
)
from packwell_kernels.targets import Target

_PATCH_BYTES = 160 * 1024  # a third of a small L2, which also holds a panel and the next
_MOST_POSITIONS = 512  # their rows and their results stay in the cache from panel to panel
_FEWEST_POSITIONS = 96
_RESIDENT_BYTES = 128 * 1024  # weights that stay in L2 from block to block


class IndirectGemm:
    """A weight matrix with a column for each phase and channel, and a row for each tap's inputs."""

    task = multiply_block

    def __init__(self, filter_: Filter, target: Target, subconvolution: Subconvolution) -> None:
        self._filter, self._target, self.subconvolution = filter_, target, subconvolution
        self._operands = filter_.operands(target)
        self._windows = down, across = subconvolution[0].window, subconvolution[1].window
        self._pointwise = down == across == Window(1) and not filter_.transposed
        self._runs_across = 1 if joins_taps(across) else across.size
        runs = down.size * self._runs_across
        self._run = filter_.group_in * (across.size if joins_taps(across) else 1)
        self._depth = runs * divide_up(self._run, self._operands.depth)
        self._columns = Columns(filter_, subconvolution, target.lanes, self._depth)
        self.panels = Panels(
            target, self._operands, filter_.groups, len(self._columns), runs, self._run
        )
        self.nbytes = self.panels.nbytes

    def kernels(self, epilogue: Epilogue) -> list[Kernel]:
        choices = (False, True) if self._pointwise else (False,)
        return [
            k
            for single_row in choices
            for k in self.panels.kernels(epilogue, self._columns.stores, single_row)
        ]

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_, phases = self._filter, self.subconvolution[0].width * self.subconvolution[1].width
        shape = filter_.groups, phases * filter_.group_out, self.panels.runs, self._run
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

    def step(self, packed: Array, problem: Problem, y: PositionRange, x: PositionRange) -> Step:
        stages, source, result, _, threads, _ = problem
        filter_ = self._filter
        blocks = self._partition(source, (y.positions, x.positions), threads)
        origins = y.input_origin, x.input_origin
        staging = Staging(self._target, filter_, source, self._windows, origins, blocks.block)
        epilogue = Epilogue.of(filter_.dtype, stages)
        segments, segment_ranges = self._columns.segments(self.panels, result)
        kernels = [k.address for k in self.panels.kernels(epilogue, self._columns.stores)]
        if self._pointwise:
            for_one_row = self.panels.kernels(epilogue, self._columns.stores, single_row=True)
            kernels = [
                select(y.positions * x.positions == 1, special.address, usual)
                for special, usual in zip(for_one_row, kernels, strict=True)
            ]
        panel_records = np.column_stack(
            [
                np.array(kernels, object),
                self.panels.offsets[:-1],
                np.diff(self.panels.offsets),
                self.panels.first_columns[:-1],
                segment_ranges,
                self._columns.boxes(self.panels, (y, x), result),
            ]
        )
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
            constants=self._constants(stages),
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
            prefetched_results=self._prefetched_results(blocks, result, y, x)
            * epilogue.result.size,
            has_residual=epilogue.has_residual,
            is_listed=problem.is_listed,
            patch_bytes=round_up(staging.nbytes),
        )
        scratch = job.patch_bytes + rows_bytes(blocks.block_height * blocks.block_width)
        return Step(self.task.address, job, blocks.tasks, scratch, blocks.shared)

    def _prefetched_results(
        self, blocks: Blocks, result: Image, y: PositionRange, x: PositionRange
    ) -> int:
        """The outputs to prefetch. With few weights, stores are what waits for memory."""
        if self.nbytes > _RESIDENT_BYTES:
            return 0
        return select(
            blocks.block_width < blocks.width,
            blocks.block_width * x.output_step * result.pixel_stride,
            blocks.block_height * y.output_step * result.row_pitch,
        )

    def _partition(self, source: Image, size: Pair, threads: int) -> Blocks:
        images, groups = source.batch, self._filter.groups
        pixels = _PATCH_BYTES // (self._filter.group_in * self._operands.staged.size)
        down, across = self._windows

        def longest(along: Window, other: Window, breadth: int) -> int:
            within = most_positions(along, pixels // maximum(1, patch_length(other, breadth)))
            small = minimum(within, _MOST_POSITIONS // breadth)
            return maximum(small, _FEWEST_POSITIONS // 2 // breadth)

        # Row by row, each block skips the many taps that miss so flat an image.
        is_flat = down.size > 1 and 2 * source.height <= down.size
        vectors = images * size[0] * size[1] * groups * len(self._columns) // self._target.lanes
        return partition(
            images,
            size,
            groups,
            len(self.panels),
            tallest=lambda width: select(is_flat, 1, longest(down, across, width)),
            widest=longest(across, down, 1),
            work=vectors * (self._depth + 4),
            fewest_positions=_FEWEST_POSITIONS,
            threads=threads,
        )

    def _tap_offsets(self, staging: Staging) -> Array:
        y, x = staging.y, staging.x
        down, across = np.arange(y.taps)[:, None], np.arange(self._runs_across)
        staged = down * y.tap_bytes + across * x.tap_bytes
        return np.stack([staged, down * y.dilation * y.pitch + across * x.dilation * x.pitch])

    def _constants(self, stages: Sequence[Stage]) -> Array:
        filter_ = self._filter
        table = constants_by_channel(stages, filter_.channels)
        table = table.reshape(-1, filter_.groups, filter_.group_out)[..., self._columns.channel]
        # A segment loads a whole vector, wherever it starts.
        return np.append(table, np.zeros(self._target.lanes, np.float32))
