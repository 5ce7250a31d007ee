"""Partitions an indirect or Winograd GEMM into tasks that suit the caches and the threads."""

from collections.abc import Callable
from typing import NamedTuple

from packwell_kernels.codegen.numba_support import native_helper
from packwell_kernels.geometry import Pair
from packwell_kernels.runtime.program import divide_up, task_count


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
_ROW_MULTIPLE = 24


def partition(
    images: int,
    size: Pair,
    groups: int,
    panels: int,
    *,
    fits: Callable[[Pair], bool],
    work: float,
    fewest_positions: int,
    threads: int,
) -> Blocks:
    """Choose the largest even blocks that `fits` accepts, then split them among the threads.

    A block below `fewest_positions` would spend too long fetching weights, so from there on the
    threads divide the panels instead.
    """
    height, width = size
    positions = height * width
    wanted = task_count(work, images * groups * positions * panels, threads)
    shares = divide_up(wanted, max(1, images * groups))
    most = min(positions, max(fewest_positions, divide_up(positions, shares)))
    if fits((1, min(width, most))) and width <= most:
        tallest = _largest(lambda rows: fits((rows, width)), most // width)
        count = divide_up(height, tallest)
        if count > threads:
            count = min(height, divide_up(count, threads) * threads)
        block = divide_up(height, count), width
    else:
        widest = _largest(lambda columns: fits((1, columns)), min(width, most))
        even = divide_up(width, divide_up(width, widest))
        multiple = _ROW_MULTIPLE if even > 2 * _ROW_MULTIPLE else 1
        block = 1, min(width, divide_up(even, multiple) * multiple)
    blocks = Blocks(images, height, width, *block, groups, panels, 1, wanted > 1)
    chunks = 1
    if 0 < blocks.tasks < wanted // 2 + 1 and wanted > 1:
        # Each chunk stages its block again, so there are no more than it takes to even out.
        chunks = min(panels, threads if blocks.tasks % threads else 1)
    return blocks._replace(chunks=chunks)


def _largest(accepts: Callable[[int], bool], most: int) -> int:
    """The largest number up to `most` that is accepted, and 1 if none is."""
    low = 1
    while low < most:
        trial = (low + most + 1) // 2
        low, most = (trial, most) if accepts(trial) else (low, trial - 1)
    return low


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
