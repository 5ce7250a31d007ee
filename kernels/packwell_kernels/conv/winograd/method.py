"""Packs and plans dense 3 x 3 and 2 x 2 subconvolutions by Winograd's method.

A plain GEMM already runs at the core's limit, so only fewer multiplies are faster. The price is
larger weights, and a check of each tile for outliers, round which the direct method takes over.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.blocks import ROW_MULTIPLE, Blocks, partition
from packwell_kernels.conv.filters import Filter, Problem, Subconvolution
from packwell_kernels.conv.staging import Staging
from packwell_kernels.conv.winograd.direct import finish_outputs, recover_panel
from packwell_kernels.conv.winograd.schemes import Scheme
from packwell_kernels.conv.winograd.task import ChannelRange, Job, convolve_block, lists_bytes
from packwell_kernels.conv.winograd.transforms import transform_input, transform_output
from packwell_kernels.datatypes import FLOAT32, Array
from packwell_kernels.gemm.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.gemm.microkernel import MOST_ROWS, Stores
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.geometry import Image, Pair, PositionRange, Window
from packwell_kernels.runtime.program import Field, Memory, Step, divide_up, odd_lines, round_up
from packwell_kernels.runtime.symbols import maximum
from packwell_kernels.targets import Target

_MATRIX_BYTES = 320 * 1024  # of a block's inputs and sums, to stay in L2
_FEWEST_TILES = 30  # a block reads all the weights, which must not take longer than using them
_PART_CHANNELS = 64


class WinogradGemm:
    """A matrix for each point of a transformed tile, with a column for each phase and channel."""

    tasks = (convolve_block,)

    def __init__(
        self, filter_: Filter, target: Target, subconvolution: Subconvolution, scheme: Scheme
    ) -> None:
        self._filter, self._target, self.subconvolution, self._scheme = (
            filter_,
            target,
            subconvolution,
            scheme,
        )
        self._points = scheme.inputs**2
        self._outputs = (
            self.subconvolution[0].width * self.subconvolution[1].width * filter_.channels
        )
        self._columns = round_up(self._outputs, target.lanes)
        tile_bytes = 4 * self._points * (filter_.group_in + self._columns)
        self._most_tiles = max(_FEWEST_TILES, _MATRIX_BYTES // tile_bytes)
        self._panels = Panels(
            target, Operands(filter_.dtype), self._points, self._columns, 1, filter_.group_in
        )
        self._products = self._panels.kernels(Epilogue(FLOAT32), Stores(target.lanes))
        # The direct method's panels are never stored: a task recovers one when it needs it.
        run = scheme.taps * filter_.group_in
        self._direct_panels = Panels(target, Operands(FLOAT32), 1, self._columns, scheme.taps, run)
        self._direct_products = self._direct_panels.kernels(Epilogue(FLOAT32), Stores(target.lanes))
        self.nbytes = round_up(self._panels.nbytes + 8 * filter_.channels)  # and scales and biases

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_, taps = self._filter, self._scheme.taps
        # Each channel is scaled by a power of two into the middle of f16's narrow range.
        exponents = np.frexp(np.abs(weights).max(axis=(1, 2, 3)).astype(np.float32))[1]
        scales = np.ldexp(np.float32(1), np.clip(exponents - 8, -100, 100))
        scaled = filter_.weights_of(self.subconvolution, weights / scales[:, None, None, None])
        by_tap = scaled.reshape(self._outputs, taps, taps, -1).transpose(2, 1, 0, 3).copy()
        matrix = self._scheme.weights_matrix.astype(np.float32)
        with np.errstate(all="ignore"):
            halfway = np.einsum("qy,xyoi->xqoi", matrix, by_tap)
            transformed = np.einsum("px,xqoi->pqoi", matrix, halfway).astype(filter_.dtype.numpy)
        order = np.minimum(np.arange(self._columns), self._outputs - 1)
        zeros = np.zeros((self._points, self._outputs), np.int32)
        matrices, rest = np.split(packed, [self._panels.nbytes])
        shape = self._points, self._outputs, 1, filter_.group_in
        self._panels.pack(transformed.reshape(shape), order, zeros, zeros, matrices)
        rest.view(np.float32)[: 2 * filter_.channels] = np.concatenate([scales, bias])

    def _transforms(self, epilogue: Epilogue) -> list[Kernel]:
        filter_, target, scheme = self._filter, self._target, self._scheme
        output_lanes = min(filter_.channels, target.lanes)
        return [
            transform_input(target, scheme, filter_.dtype, min(filter_.group_in, target.lanes)),
            transform_output(target, scheme, output_lanes, epilogue),
            recover_panel(target, scheme, filter_.dtype),
            finish_outputs(target, output_lanes, epilogue),
        ]

    def kernels(self, epilogue: Epilogue) -> list[Kernel]:
        return [*self._products, *self._direct_products, *self._transforms(epilogue)]

    def constants(self, stages: Sequence[Stage]) -> Array:
        return constants_by_channel(stages, self._filter.channels)

    def step(self, packed: Memory, problem: Problem, y: PositionRange, x: PositionRange) -> Step:
        stages, constants, source, result, _, threads, *_ = problem
        filter_, scheme, size = self._filter, self._scheme, self._filter.dtype.size
        epilogue = Epilogue.of(filter_.dtype, stages)
        parts = list(self._parts(y, x, result))
        blocks = self._partition(result.batch, (y.positions, x.positions), len(parts), threads)
        window, origins = Window(scheme.inputs, scheme.outputs), (y.input_origin, x.input_origin)
        staging = Staging(self._target, filter_, source, (window, window), origins, blocks.block)
        rows = blocks.block_height * blocks.block_width + MOST_ROWS
        tiles = np.arange(self._most_tiles + ROW_MULTIPLE + MOST_ROWS)
        input_bytes, sums_bytes = (
            odd_lines(4 * rows * count) for count in (filter_.group_in, self._columns)
        )
        kernels = (
            [*(kernel.address for kernel in each), 0]
            for each in (self._products, self._direct_products)
        )
        direct_panel_bytes = int(np.diff(self._direct_panels.offsets).max())
        vectors = np.arange(self._target.panel_vectors[-1]) * self._target.lanes
        transforms = [kernel.address for kernel in self._transforms(epilogue)]
        job = Job[Field](
            blocks=blocks,
            staging=staging.table,
            panels=np.column_stack([*kernels, self._panels.offsets, self._panels.first_columns]),
            parts=[word for part in parts for word in part],
            rows=np.column_stack([tiles * 4 * filter_.group_in, tiles * self._columns, 0 * tiles]),
            segments=np.column_stack([vectors, 0 * vectors + self._target.lanes, vectors, vectors]),
            packed=packed,
            constants=constants,
            transform_input=transforms[0],
            transform_output=transforms[1],
            recover_panel=transforms[2],
            finish_outputs=transforms[3],
            height=y.positions,
            width=x.positions,
            taps=scheme.taps,
            side=scheme.outputs,
            points=self._points,
            inputs=filter_.group_in,
            outputs=filter_.channels,
            columns=self._columns,
            packed_point_bytes=self._panels.group_bytes,
            patch_bytes=round_up(staging.nbytes),
            inputs_bytes=maximum(self._points * input_bytes, direct_panel_bytes),
            input_point_bytes=input_bytes,
            sums_point_bytes=sums_bytes,
            source_image_bytes=source.image_pitch * size,
            result_image_bytes=result.image_pitch * size,
            down_bytes=y.output_step * result.row_pitch * size,
            across_bytes=x.output_step * result.pixel_stride * size,
            has_residual=epilogue.has_residual,
        )
        scratch = job.patch_bytes + job.inputs_bytes + self._points * sums_bytes
        scratch += lists_bytes(blocks.block_height * blocks.block_width, scheme.outputs)
        return Step(convolve_block.address, job, blocks.tasks, scratch, blocks.shared)

    def _parts(self, y: PositionRange, x: PositionRange, result: Image) -> Iterator[ChannelRange]:
        channels, panel_starts = self._filter.channels, self._panels.first_columns
        bounds = [*range(0, max(1, channels - _PART_CHANNELS + 1), _PART_CHANNELS), channels]
        phases = np.ndindex(self.subconvolution[0].width, self.subconvolution[1].width)
        for phase, (down, across) in enumerate(phases):
            corner = (y.output_origin + down) * result.width + x.output_origin + across
            for first, end in pairwise(bounds):
                yield ChannelRange(
                    bisect_right(panel_starts, phase * channels + first) - 1,
                    bisect_left(panel_starts, phase * channels + end),
                    phase * channels + first,
                    first,
                    end - first,
                    (corner * result.pixel_stride + first) * self._filter.dtype.size,
                    *(y.reaching(edge, down) for edge in (0, result.height)),
                    *(x.reaching(edge, across) for edge in (0, result.width)),
                )

    def _partition(self, images: int, positions: Pair, parts: int, threads: int) -> Blocks:
        height, width = (divide_up(side, self._scheme.outputs) for side in positions)
        inputs = self._filter.group_in
        vectors = images * height * width * self._points * (self._columns // self._target.lanes)
        return partition(
            images,
            (height, width),
            1,
            parts,
            tallest=lambda width: self._most_tiles // width,
            widest=self._most_tiles,
            work=vectors * (inputs + 8),
            fewest_positions=_FEWEST_TILES,
            threads=threads,
        )
