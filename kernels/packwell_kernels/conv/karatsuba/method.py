"""Plans a subconvolution by Karatsuba's method, on the packed weights of its indirect GEMM.

A task adds up a panel's taps just before it uses them. So the cache holds no more than the
weights, and an image that is too small to repay those additions takes the indirect GEMM.
"""

import math
from functools import partial
from itertools import accumulate

import numpy as np

from packwell_kernels.codegen.builder import lanes_within
from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.blocks import Blocks, partition
from packwell_kernels.conv.filters import Filter, Problem, Subconvolution
from packwell_kernels.conv.indirect import IndirectGemm
from packwell_kernels.conv.indirect_task import rows_bytes
from packwell_kernels.conv.karatsuba import factors, sums
from packwell_kernels.conv.karatsuba.task import Job, multiply_tiles
from packwell_kernels.conv.karatsuba.tiles import Tile
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.microkernel import ROUND, KernelVariant, rows_that_fit
from packwell_kernels.geometry import Pair, PositionRange
from packwell_kernels.runtime.program import Field, Memory, Step, divide_up, odd_lines, round_up
from packwell_kernels.runtime.symbols import select
from packwell_kernels.targets import Target, l2_bytes

_LARGEST_WINDOW, _MOST_TERMS = 4, 36  # The factors of a larger tile do not fit in registers.
_INPUTS = range(16, 1025)  # Fewer do not repay keeping a sum, and more need too much scratch.
_FACTOR_COST = 1.25  # An input's factor takes as long as so many vector multiply-adds.
_FACTORS_BYTES = l2_bytes() * 5 // 16  # of a block, to stay in L2 beside a panel
_FEWEST_TILES = 128  # of a block, since each block adds up all taps again
_ADDING_TAPS = 6  # takes as long as so many tiles


def repays(filter_: Filter, target: Target, subconvolution: Subconvolution) -> bool:
    """Whether the multiplies that are saved take longer than making the input's factors."""
    y, x = subconvolution
    if filter_.dtype.quantized or filter_.groups > 1 or filter_.group_in not in _INPUTS:
        return False
    tile = Tile((y.window, x.window))
    if not all(0 < each.size <= _LARGEST_WINDOW and each.dilation == 1 for each in tile.windows):
        return False
    terms, vectors = len(tile.terms), y.width * x.width * filter_.channels / target.lanes
    return terms <= _MOST_TERMS and (tile.plain_terms - terms) * vectors >= _FACTOR_COST * terms


class KaratsubaGemm(IndirectGemm):
    tasks = (*IndirectGemm.tasks, multiply_tiles)

    def __init__(self, filter_: Filter, target: Target, subconvolution: Subconvolution) -> None:
        super().__init__(filter_, target, subconvolution)
        self._tile = tile = Tile(self._windows)
        lanes = lanes_within(filter_.group_in, target.lanes)
        self._subtract_pixels = factors.subtract_pixels(target, tile, filter_.dtype, lanes)
        self._add_taps = factors.add_taps(target, tile, filter_.dtype)
        self._steps = len(tile.terms) * filter_.group_in
        self._tile_bytes = odd_lines(4 * self._steps)
        self._row_multiple = math.lcm(*(rows_that_fit(target, n) for n in self.panels.vectors))

    def _products(self, epilogue: Epilogue) -> list[Kernel]:
        whole_rounds = self._filter.group_in % ROUND == 0
        variant = KernelVariant(0, self._columns.stores, True, whole_rounds, False)
        return [
            sums.multiply_factors(self._target, self._tile, variant._replace(vectors=n), epilogue)
            for n in self.panels.vectors
        ]

    def kernels(self, epilogue: Epilogue) -> list[Kernel]:
        own = self._subtract_pixels, self._add_taps, *self._products(epilogue)
        return [*super().kernels(epilogue), *own]

    def step(self, packed: Memory, problem: Problem, y: PositionRange, x: PositionRange) -> Step:
        filter_, tile, source, result = self._filter, self._tile, problem.source, problem.result
        size = y.positions, x.positions
        down, across = map(divide_up, size, tile.size)
        choose = partial(select, self._is_faster(size, down * across))
        blocks = self._partition_tiles(source.batch, down * across, problem.threads)
        by_tile = Blocks(source.batch, *size, *tile.size, 1, blocks.panels, blocks.chunks, False)
        plain_blocks = Blocks(*map(choose, by_tile, self._partition(source, size, problem.threads)))
        plain = self._step_in(plain_blocks, packed, problem, y, x)
        *offsets, scratch = accumulate(map(round_up, [plain.scratch_bytes, *self._scratch(blocks)]))
        layout = factors.Source[Field](
            *source.size,
            filter_.group_in,
            source.pixel_stride * filter_.dtype.size,
            y.input_origin,
            x.input_origin,
            across,
            self._tile_bytes,
            np.zeros(filter_.group_in, filter_.dtype.numpy),
        )
        steps = y.output_step * result.row_pitch, x.output_step * result.pixel_stride
        job = Job[Field](
            blocks,
            layout,
            sums.sum_records(tile, filter_.group_in, *steps),
            plain.kernel,
            self._subtract_pixels.address,
            self._add_taps.address,
            [each.address for each in self._products(Epilogue.of(filter_.dtype, problem.stages))],
            *tile.size,
            len(tile.terms),
            *offsets,
        )
        return Step(
            choose(multiply_tiles.address, plain.kernel),
            [*plain.job, *job],
            choose(blocks.tasks, plain.tasks),
            choose(scratch, plain.scratch_bytes),
            choose(blocks.shared, plain.shared),
        )

    def _is_faster(self, size: Pair, tiles: int) -> bool:
        """Compare the methods on one image, so that its bits depend on no batch and no threads."""
        down, across = self._windows
        own = (round_up(tiles, self._row_multiple) + _ADDING_TAPS) * len(self._tile.terms)
        return own < size[0] * size[1] * down.size * across.size

    def _scratch(self, blocks: Blocks) -> list[int]:
        """List the sizes of the parts whose offsets end the job."""
        tiles, columns = blocks.block_width, max(self.panels.widths)
        workspace = sums.workspace_bytes(self._tile, columns)
        panel = 4 * columns * (1 + self._steps)
        return [8 * tiles, rows_bytes(tiles), workspace, panel, tiles * self._tile_bytes]

    def _partition_tiles(self, images: int, tiles: int, threads: int) -> Blocks:
        blocks = partition(
            images,
            (1, tiles),
            1,
            len(self.panels),
            tallest=lambda _: 1,
            widest=max(_FEWEST_TILES, _FACTORS_BYTES // self._tile_bytes),
            work=images * tiles * self._steps * (len(self._columns) // self._target.lanes),
            fewest_positions=_FEWEST_TILES,
            threads=threads,
        )
        even = divide_up(tiles, divide_up(tiles, blocks.block_width))
        return blocks._replace(block_width=round_up(even, self._row_multiple))
