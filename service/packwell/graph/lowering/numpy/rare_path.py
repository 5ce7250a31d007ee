"""Defines the builder for the rare path, on which NumPy computes a node during each run."""

from collections.abc import Callable, Mapping, Sequence

from packwell.graph.lowering.numpy.primitives import NumpyBuilder
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View
from packwell_kernels.elementwise import Positions


class RarePath(NumpyBuilder):
    """Records NumPy calls among a recorder's steps. Elements of any type still move natively."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.meter)
        self._recorder = recorder

    def call(self, tensors: Sequence[View], function: Callable[..., None]) -> None:
        self._recorder.call(tensors, function)

    def copy(self, source: View, result: View) -> None:
        self._recorder.copy(source, result)

    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        self._recorder.gather(source, positions, result, fill)
