"""The packed layout of a matrix: panels of columns, each stored in the order that it is read."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from packwell_kernels.compiler import Kernel
from packwell_kernels.datatypes import Array
from packwell_kernels.epilogue import Epilogue
from packwell_kernels.gemm.microkernel import ROUND, Form, Stores, multiply_panel
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.native import entry
from packwell_kernels.program import divide_up, round_up
from packwell_kernels.targets import Target


class Panels:
    """`groups` matrices of `columns` columns (whole vectors) and `runs` runs of `run` weights."""

    def __init__(
        self, target: Target, operands: Operands, groups: int, columns: int, runs: int, run: int
    ) -> None:
        self.target, self.operands, self.groups, self.runs = target, operands, groups, runs
        self.steps = divide_up(run, operands.depth)
        self.vectors = _even_split(columns // target.lanes, target.panel_vectors)
        self.widths = [vectors * target.lanes for vectors in self.vectors]
        self.first_columns = [0, *accumulate(self.widths)]
        self._header_rows = 1 + operands.offset_weights
        self._depth_bytes = runs * self.steps * operands.depth * operands.dtype.size
        column_bytes = 4 * self._header_rows + self._depth_bytes
        self.offsets = [0, *accumulate(round_up(width * column_bytes) for width in self.widths)]
        self.group_bytes = self.offsets[-1]
        self.nbytes = groups * self.group_bytes

    def __len__(self) -> int:
        return len(self.widths)

    def kernels(self, epilogue: Epilogue, stores: Stores, lone_row: bool = False) -> list[Kernel]:
        """The micro-kernel of each panel."""
        unrolled = lone_row or not self.operands.dot
        form = Form(0, stores, self.runs == 1, unrolled and self.steps % ROUND == 0, lone_row)
        kernels = {
            vectors: multiply_panel(
                self.target, self.operands, form._replace(vectors=vectors), epilogue
            )
            for vectors in set(self.vectors)
        }
        return [kernels[vectors] for vectors in self.vectors]

    def pack(
        self, matrix: Array, order: Array, bias: Array, zero_points: Array, packed: Array
    ) -> None:
        """Pack `matrix[group, column, run, weight]`, with its columns in `order`.

        `bias` and `zero_points` are by [group, column] too. Integer weights must be signed.
        """
        bits = np.dtype(f"u{matrix.itemsize}")
        matrix = _frozen(np.ascontiguousarray(matrix).view(bits))
        # What fills up a run's last step must count as zero.
        filler = np.ascontiguousarray(zero_points.astype(bits))
        if self.operands.subtracts_offsets:
            zero_points = (zero_points.astype(np.uint32) & 0xFFFF) * 0x10001  # in both halves
        header = np.stack([bias.view(np.uint32), zero_points.astype(np.uint32)], axis=1)
        for columns, head, body in self._parts(packed.reshape(self.groups, -1), order):
            head[:] = header[:, : self._header_rows, columns].reshape(head.shape)
            _interleave(matrix, columns, filler, self.operands.depth, body.view(bits))

    def _parts(self, packed: Array, order: Array) -> Iterator[tuple[Array, Array, Array]]:
        for first, width, start in zip(self.first_columns, self.widths, self.offsets, strict=False):
            body = start + 4 * self._header_rows * width
            head = packed[:, start:body].view(np.uint32)
            yield (
                order[first : first + width],
                head,
                packed[:, body : body + width * self._depth_bytes],
            )


def _even_split(vectors: int, widths: range) -> list[int]:
    """Panels as even as can be, and within `widths` if they can."""
    count = max(divide_up(vectors, widths[-1]), vectors // max(widths[0], widths[-1] & -2))
    narrow, wider = divmod(vectors, count)
    return [narrow] * (count - wider) + [narrow + 1] * wider


def _frozen(array: Array) -> Array:
    """numba compiles anew for writable arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


@entry
def _interleave(matrix: Array, columns: Array, filler: Array, depth: int, body: Array) -> None:
    groups, _, runs, run = matrix.shape
    for group in range(groups):
        position = 0
        for tap in range(runs):
            for first in range(0, run, depth):
                for column in columns:
                    for k in range(first, first + depth):
                        weight = matrix[group, column, tap, k] if k < run else filler[group, column]
                        body[group, position] = weight
                        position += 1
