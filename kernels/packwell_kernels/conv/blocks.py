"""Partitions an indirect or Winograd GEMM into tasks that suit the caches and the threads."""

from collections.abc import Callable
from typing import NamedTuple

from packwell_kernels.codegen.numba_support import native_helper
from packwell_kernels.geometry import Pair
from packwell_kernels.runtime.program import divide_up, round_up, task_count
from packwell_kernels.runtime.symbols import (
    both,
    maximum,
    minimum,
    select,
)


class Blocks(NamedTuple):
    """A partition. A task is a block of one image's positions, times some of a group's panels."""

    images: int
    height: int
    width: int
    block_height: int
    block_width: int
    groups: int
    panels: int
    chunks: int
    shared: int

    @property
    def block(self) -> Pair:
        return self.block_height, self.block_width

    @property
    def tasks(self) -> int:
        blocks = divide_up(self.height, self.block_height) * divide_up(self.width, self.block_width)
        return self.images * blocks * self.groups * self.chunks


class Task(NamedTuple):
    image: int
    top: int
    left: int
    height: int
    width: int
    group: int
    first_panel: int
    end_panel: int


# Rows of a tile are 3, 4, 6 or 8, and a block of a multiple of this many has no short tile.
ROW_MULTIPLE = 24


def partition(
    images: int,
    size: Pair,
    groups: int,
    panels: int,
    *,
    tallest: Callable[[int], int],
    widest: int,
    work: int,
    fewest_positions: int,
    threads: int,
) -> Blocks:
    """Choose the largest even blocks that suit the caches, then split them among the threads.

    A block may be one row of `widest` positions, or `tallest(width)` whole rows. One below
    `fewest_positions` would spend too long fetching weights, so from there on the threads divide
    the panels instead.
    """
    height, width = size
    positions = height * width
    wanted = task_count(work, images * groups * positions * panels, threads)
    shares = maximum(1, divide_up(wanted, maximum(1, images * groups)))
    most = minimum(positions, maximum(fewest_positions, divide_up(positions, shares)))
    widest = maximum(1, minimum(widest, most))

    count = divide_up(height, maximum(1, minimum(tallest(width), most // width)))
    count = select(count > threads, minimum(height, round_up(count, threads)), count)
    even = divide_up(width, divide_up(width, widest))
    even = select(even > 2 * ROW_MULTIPLE, round_up(even, ROW_MULTIPLE), even)
    block = select(width <= widest, divide_up(height, count), 1), minimum(width, even)
    blocks = Blocks(images, height, width, *block, groups, panels, 1, wanted > 1)
    # Each chunk stages its block again, so there are no more than it takes to even out.
    too_few = both(blocks.tasks % threads > 0, blocks.tasks <= wanted // 2) if threads > 1 else 0
    return blocks._replace(chunks=select(too_few, min(panels, threads), 1))


@native_helper
def task_at(blocks: Blocks, index: int) -> Task:
    """Find the block and the panels of task number `index`."""
    index, chunk = divmod(index, blocks.chunks)
    index, group = divmod(index, blocks.groups)
    index, column = divmod(index, (blocks.width + blocks.block_width - 1) // blocks.block_width)
    image, row = divmod(index, (blocks.height + blocks.block_height - 1) // blocks.block_height)
    top, left = row * blocks.block_height, column * blocks.block_width
    return Task(
        image,
        top,
        left,
        min(blocks.block_height, blocks.height - top),
        min(blocks.block_width, blocks.width - left),
        group,
        blocks.panels * chunk // blocks.chunks,
        blocks.panels * (chunk + 1) // blocks.chunks,
    )
