"""Panels in which a column is a list of 32-bit words: its bias, and then what its format needs."""

import numpy as np

from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.targets import Target

_PACKED_AT_ONCE = 1 << 17  # weights, whose temporary arrays then stay in L2


class WordPanels(Panels):
    """Packs one matrix. A panel has the first word of each of its columns, then the second, etc.

    The micro-kernel's `steps` are the number of inputs.
    """

    has_single_row_kernel = False

    def __init__(self, target: Target, dtype: DataType, columns: int, inputs: int) -> None:
        super().__init__(target, Operands(dtype), 1, columns, 1, inputs)

    def words(self, weights: Array) -> Array:
        """Return the words that follow the bias, as [column, word], for `weights[column]`."""
        raise NotImplementedError

    def pack(
        self, matrix: Array, order: Array, bias: Array, zero_points: Array, packed: Array
    ) -> None:
        weights = matrix[0, :, 0]
        together = max(1, _PACKED_AT_ONCE // (self.widths[-1] * weights.shape[1]))
        for first in range(0, len(self), together):
            panels = range(len(self))[first : first + together]
            start = self.first_columns[first]
            columns = order[start : self.first_columns[panels.stop]]
            words = np.column_stack(
                [bias[0, columns].view(np.uint32), self.words(weights[columns])]
            )
            for panel in panels:
                own = words[self.first_columns[panel] - start :][: self.widths[panel]]
                room = packed[self.offsets[panel] :][: own.nbytes].view(np.uint32)
                room.reshape(-1, len(own))[:] = own.T
