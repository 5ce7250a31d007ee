"""Defines the builder that computes at once, on tensors whose values are known."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from packwell.graph.lowering.numpy.primitives import BLOCK, NumpyBuilder
from packwell.graph.lowering.views import Shape, View, with_size
from packwell_kernels.elementwise import Positions
from packwell_kernels.runtime.program import Table


class ConstantFolder(NumpyBuilder):
    """Runs each primitive when it is applied. It serves loading and planning alike."""

    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        function(*(tensor.array() for tensor in tensors))

    def new(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        view = super().new(shape, dtype)
        self.meter.charge(view.buffer.nbytes)
        view.buffer.data = np.empty(view.buffer.nbytes, np.uint8)
        return view

    def tabulated(self, table: Table) -> View:
        self.meter.charge_numpy(table.length)
        view = self.new([table.length], table.dtype)
        values = view.array()
        for start in range(0, table.length, BLOCK):
            indices = np.arange(start, min(table.length, start + BLOCK))
            values[start : start + BLOCK] = table.element(indices)
        return view

    def copy(self, source: View, result: View) -> None:
        self.meter.charge_numpy(result.size)
        result.array()[...] = source.array()

    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        self.meter.charge_numpy((source.size + result.size) * len(positions))
        self.meter.charge_table(sum(result.shape[axis] for axis in positions))
        array = source.array()
        for axis in sorted(positions, key=lambda axis: result.shape[axis] > source.shape[axis]):
            indices = positions[axis](np.arange(result.shape[axis]))
            if (indices < 0).any():  # An index of -1 then takes the border.
                border = np.full(with_size(array.shape, axis, 1), fill, array.dtype)
                array = np.concatenate([array, border], axis)
            array = array.take(indices, axis)
        result.array()[...] = array
