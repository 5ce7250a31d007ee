"""Filters, and how any of them becomes plain convolutions.

A strided deconvolution feeds each output phase (its position modulo the stride) from a subset of
the taps. Each phase is therefore a dense convolution of the input, and no multiply meets an
inserted zero. A convolution is the case of one phase.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.codegen.numba_support import NativeTask
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Stage
from packwell_kernels.gemm.formats.table import WeightFormat
from packwell_kernels.gemm.low_rank import LowRank
from packwell_kernels.gemm.operands import Operands, middle
from packwell_kernels.geometry import Image, Pair, PositionRange, Window
from packwell_kernels.runtime.program import Memory, Step, divide_up
from packwell_kernels.targets import Target


class Phases(NamedTuple):
    """Neighbouring output phases along one axis that read the same inputs.

    At position q, tap j reads input `q * window.stride + j * window.dilation + input_shift`, and
    phase p is output `q * output_step + output_shift + p`, both before padding.
    """

    window: Window
    first_tap: int = 0
    tap_step: int = 1
    input_shift: int = 0
    output_shift: int = 0
    output_step: int = 1
    width: int = 1

    @property
    def taps(self) -> Array:
        """The filter's own index of each [phase, tap]."""
        phases, taps = np.arange(self.width)[:, None], np.arange(self.window.size)
        return np.asarray(self.first_tap + phases + taps * self.tap_step)


Subconvolution = tuple[Phases, Phases]

_NO_TAPS = Phases(Window(0))


@dataclass(frozen=True)
class Filter:
    """A filter's type and geometry. With the target, it determines the packed layout."""

    dtype: DataType
    transposed: bool
    groups: int
    group_in: int
    group_out: int
    windows: tuple[Window, Window]
    input_zero_point: int = 0
    weights_zero_points: tuple[int, ...] = (0,)  # one, or one for each output channel
    weight_format: WeightFormat | None = None  # only for a fully connected layer of floats

    @property
    def channels(self) -> int:
        return self.groups * self.group_out

    @property
    def zero_points(self) -> Array:
        return np.broadcast_to(np.array(self.weights_zero_points, np.int32), self.channels)

    def operands(self, target: Target) -> Operands:
        """How the micro-kernel takes this filter's inputs and weights on `target`."""
        if not self.dtype.quantized:
            return Operands(self.dtype, column_lanes=self._column_lanes(target))
        offset = set(self.weights_zero_points) != {middle(self.dtype)}
        return Operands(self.dtype, target.dot, offset)

    def _column_lanes(self, target: Target) -> int:
        """The lanes that a vector can spare for each output, where that repays adding them up."""
        down, across = self.windows
        columns = self.group_out * (down.stride * across.stride if self.transposed else 1)
        fitting = (n for n in (4, 2) if n * columns <= target.lanes and not self.group_in % n)
        return next(fitting, 1) if self.group_in >= 16 and not self.weight_format else 1

    def subconvolutions(self, *, merged: bool) -> list[Subconvolution]:
        """List the plain convolutions that make the output, in the order in which they must run.

        With `merged`, phases that have equally many taps become the columns of one.
        """
        if not self.transposed:
            return [(Phases(self.windows[0]), Phases(self.windows[1]))]
        rows, columns = (_phases(window, merged) for window in self.windows)
        reached = sum(y.width for y in rows) * sum(x.width for x in columns)
        has_gaps = reached < self.windows[0].stride * self.windows[1].stride
        # Outputs that no tap reaches get the bias alone, from a first pass over all of them.
        first_pass = [(_NO_TAPS, _NO_TAPS)] if has_gaps else []
        return first_pass + list(product(rows, columns))

    def position_range(self, phases: Phases, padding: int, outputs: int) -> PositionRange:
        """The positions at which `phases` contribute to an output of this size and padding."""
        if not self.transposed:
            return PositionRange(outputs, -padding, 0)
        origin, step = phases.output_shift - padding, phases.output_step
        first = divide_up(-origin - phases.width + 1, step)
        end = divide_up(outputs - origin, step)
        return PositionRange(end - first, first + phases.input_shift, origin + first * step, step)

    def weights_of(self, subconvolution: Subconvolution, weights: Array) -> Array:
        """A subconvolution's weights as [group, phase y, phase x, output, tap y, tap x, input]."""
        grouped = weights.reshape(self.groups, self.group_out, *weights.shape[1:])
        if not self.transposed:
            return grouped[:, None, None]
        return grouped[:, :, subconvolution[0].taps][:, :, :, :, subconvolution[1].taps].transpose(
            0, 2, 4, 1, 3, 5, 6
        )


def _phases(window: Window, merged: bool) -> list[Phases]:
    size, stride, dilation = window
    common = math.gcd(stride, dilation)
    period, spacing = stride // common, dilation // common  # taps of a phase, and their inputs
    ends: Sequence[int] = range(1, min(size, period) + 1)
    if merged and dilation == 1:
        # Only phases with as many taps merge: a zero weight would turn an infinity into NaN.
        ends = sorted({size % period, min(size, period)} - {0})
    found = []
    for first, end in zip([0, *ends], ends, strict=False):
        taps = divide_up(size - first, period)
        found.append(
            Phases(
                Window(taps, 1, spacing),
                first_tap=first + (taps - 1) * period,
                tap_step=-period,
                input_shift=-(taps - 1) * spacing,
                output_shift=first * dilation,
                output_step=stride,
                width=end - first,
            )
        )
    return found


class Problem(NamedTuple):
    """One application of a filter: its epilogue, its tensors, and the top and left padding."""

    stages: Sequence[Stage]
    constants: Memory  # theirs, as the method has laid them out
    source: Image
    result: Image
    padding: Pair
    threads: int
    is_listed: bool = False
    """A last operand lists the rows to compute. Only for a fully connected layer of f32."""
    low_rank: LowRank | None = None
    """Where a LOW_RANK stage finds its adapters. Only for a fully connected layer."""
    is_batch_invariant: bool = False
    """Whether a row must get the same bits however many rows there are."""


class Method(Protocol):
    """An algorithm that applies a filter on a target. It owns its packed layout."""

    name: str
    layout: str  # `fingerprints` adds a hash of what `pack` writes
    nbytes: int
    tasks: tuple[NativeTask, ...]  # the loops in numba that call its kernels

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        """Fill the zeroed bytes `packed`."""

    def kernels(self, stages: Sequence[Stage]) -> list[Kernel]:
        """List every kernel that an input of any size can need."""

    def constants(self, stages: Sequence[Stage]) -> Array:
        """Lay out the stages' constants, in f32, as the kernels read them."""

    def steps(self, packed: Memory, problem: Problem) -> list[Step]:
        """Plan steps on (source, result), or on (source, result, residual).

        Any result size and leading padding is safe: what lies outside the source is padding.
        """
