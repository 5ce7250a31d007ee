"""Packs a weight matrix for the micro-kernel: panels of columns, each in the order it is read."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.codegen.numba_support import fill, load_word, move, native_entry, read_record
from packwell_kernels.codegen.types import U16
from packwell_kernels.datatypes import FLOAT32, Array
from packwell_kernels.gemm import amx, widening
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.microkernel import ROUND, KernelVariant, Stores, multiply_panel
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.runtime.program import address_of, divide_up, round_up
from packwell_kernels.targets import Target


class Panels:
    """The packed layout of `groups` matrices, each `columns` wide and `runs * run` deep.

    `columns` is a whole number of vectors. The subclasses in `formats` have other layouts.
    """

    has_single_row_kernel = True

    def __init__(
        self,
        target: Target,
        operands: Operands,
        groups: int,
        columns: int,
        runs: int,
        run: int,
        narrow: bool = False,
    ) -> None:
        self.target, self.operands, self.groups, self.runs = target, operands, groups, runs
        self.steps = divide_up(run, operands.depth)
        self.vectors = _even_split(
            columns // target.lanes, range(2, 3) if narrow else target.panel_vectors
        )
        self.widths = [vectors * target.lanes for vectors in self.vectors]
        self.first_columns = [0, *accumulate(self.widths)]
        column_bytes = self.column_bytes
        self.offsets = [0, *accumulate(round_up(width * column_bytes) for width in self.widths)]
        self.group_bytes = self.offsets[-1]
        self.nbytes = groups * self.group_bytes

    @property
    def layout(self) -> str:
        """What tells this layout from that of weights which have their inputs' type."""
        return weights.name if (weights := self.operands.narrow_weights) else ""

    def __len__(self) -> int:
        return len(self.widths)

    @property
    def on_amx(self) -> bool:
        """Whether products of several rows run on the matrix unit."""
        return bool(
            self.target.has_amx and self.operands.dot and self.runs * self.steps in amx.DEPTHS
        )

    @property
    def speedup(self) -> int:
        """Roughly how many of its steps take the time of one in f32."""
        return 4 if self.on_amx else 1

    @property
    def column_bytes(self) -> int:
        weights = self.runs * self.steps * self.operands.depth
        return 4 * self.operands.header_rows + weights * self.operands.weights.size

    @property
    def prepare_rows(self) -> Kernel | None:
        """The kernel that writes a block's rows to the workspace, if they are read from there."""
        return amx.gather_rows(self.target) if self.on_amx else None

    @property
    def widen(self) -> Kernel | None:
        """The kernel that writes a panel to the workspace in f32, if any block needs that."""
        weights = self.operands.weights
        is_slow = weights.stored == U16 and self.target.slow_f16_loads
        if is_slow and self.operands.depth == 1 and self._widened_bytes <= widening.LARGEST_BYTES:
            return widening.widen_panel(self.target, weights)
        return None

    def widens(self, rows: int) -> int:
        """Return whether a block of so many rows widens its panels."""
        return 0 if self.widen is None else rows >= widening.FEWEST_ROWS

    def row_bytes(self, inputs: int) -> int:
        """Return the size of so many inputs, as the micro-kernel reads them."""
        return inputs * self.operands.staged.size

    def workspace_bytes(self, rows: int) -> int:
        if self.on_amx:
            return amx.workspace_bytes(rows, self.runs * self.steps)
        return self._widened_bytes if self.widen else 0

    @property
    def _widened_bytes(self) -> int:
        return 4 * self.widths[-1] * (1 + self.runs * self.steps)

    def kernels(
        self, epilogue: Epilogue, stores: Stores, single_row: bool = False, widened: bool = False
    ) -> list[Kernel]:
        """The micro-kernel of each panel."""
        unrolled = single_row or not self.operands.dot
        variant = KernelVariant(
            0, stores, self.runs == 1, unrolled and self.steps % ROUND == 0, single_row
        )
        kernels = {
            vectors: self._kernel(variant._replace(vectors=vectors), epilogue, widened)
            for vectors in set(self.vectors)
        }
        return [kernels[vectors] for vectors in self.vectors]

    def _kernel(self, variant: KernelVariant, epilogue: Epilogue, widened: bool) -> Kernel:
        multiply = amx.multiply_tiles if self.on_amx and not variant.single_row else multiply_panel
        return multiply(
            self.target, Operands(FLOAT32) if widened else self.operands, variant, epilogue
        )

    def pack(
        self, matrix: Array, order: Array, bias: Array, zero_points: Array, packed: Array
    ) -> None:
        """Pack `matrix[group, column, run, weight]`, with its columns in `order`.

        `bias` and `zero_points` are by [group, column] too. Integer weights must be signed.
        """
        narrow = self.operands.narrow_weights
        matrix = np.ascontiguousarray(matrix, narrow.numpy if narrow else None)
        order = np.ascontiguousarray(order, np.int64)
        filler = np.ascontiguousarray(zero_points, np.int64)  # it must count as zero
        groups, count, runs, run = matrix.shape
        rows = _Rows(
            address_of(matrix),
            address_of(filler),
            groups,
            count,
            runs,
            run_bytes=run * matrix.itemsize,
            step_bytes=self.operands.depth * matrix.itemsize,
            packed_group_bytes=self.group_bytes,
        )
        record = np.array(rows, np.int64)
        if self.operands.subtracts_offsets:
            zero_points = (zero_points.astype(np.uint32) & 0xFFFF) * 0x10001  # in both halves
        header = np.stack([bias.view(np.uint32), zero_points.astype(np.uint32)], axis=1)
        by_group = packed.reshape(self.groups, -1)
        for first, width, start in zip(self.first_columns, self.widths, self.offsets, strict=False):
            columns, body = (
                order[first : first + width],
                start + 4 * self.operands.header_rows * width,
            )
            head = by_group[:, start:body].view(np.uint32)
            head[:] = header[:, : self.operands.header_rows, columns].reshape(head.shape)
            _interleave(address_of(record), address_of(columns), width, address_of(packed) + body)


def _even_split(vectors: int, widths: range) -> list[int]:
    """Split `vectors` into panels of nearly equal width, within `widths` where possible."""
    count = max(divide_up(vectors, widths[-1]), vectors // max(widths[0], widths[-1] & -2))
    narrow, wider = divmod(vectors, count)
    return [narrow] * (count - wider) + [narrow + 1] * wider


class _Rows(NamedTuple):
    matrix: int
    filler: int  # by [group, column]: the byte that fills up a run's last step
    groups: int
    columns: int
    runs: int
    run_bytes: int
    step_bytes: int
    packed_group_bytes: int


@native_entry
def _interleave(record: int, columns: int, width: int, body: int) -> None:
    """Write one panel of each group: for each step, that step's weights of every column."""
    rows = read_record(_Rows, record)
    for group in range(rows.groups):
        place = body + group * rows.packed_group_bytes
        for run in range(rows.runs):
            for offset in range(0, rows.run_bytes, rows.step_bytes):
                size = min(rows.step_bytes, rows.run_bytes - offset)
                for position in range(width):
                    column = group * rows.columns + load_word(columns, position)
                    source = rows.matrix + (column * rows.runs + run) * rows.run_bytes + offset
                    if size < rows.step_bytes:
                        fill(place, load_word(rows.filler, column), rows.step_bytes)
                    # A size that is known here is one load and one store.
                    if size == 4:
                        move(place, source, 4)
                    elif size == 2:
                        move(place, source, 2)
                    else:
                        move(place, source, size)
                    place += rows.step_bytes
