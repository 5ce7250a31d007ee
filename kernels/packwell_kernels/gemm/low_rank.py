"""The low-rank product of a LoRA adapter, computed within its layer's tasks.

A task projects its rows down once. Before each panel it projects them up into scratch, from where
the epilogue adds them. The factors' layout is the same on every target.
"""

from functools import partial
from typing import Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.partial_vectors import load_first
from packwell_kernels.codegen.types import F32, I32, I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.microkernel import MOST_ROWS, ROW_BYTES, GemmArguments, Row
from packwell_kernels.runtime.program import CACHE_LINE, Field, Memory, Word, round_up
from packwell_kernels.targets import Target

LAYOUT = "lowrank1"

_RANKS = 4  # in a tile of the projection down
_ROWS = 4  # in a tile of the projection up
_LINE = CACHE_LINE // 4  # Each row of a factor is padded to so many numbers, the widest vector.


class LowRankJob(NamedTuple, Generic[Word]):
    project_down: Word
    project_up: Word
    down: Word  # [rank, inputs]
    up: Word  # [rank, outputs]
    rank: Word
    inputs: Word
    outputs: Word
    operand: Word  # the step's f32 input
    source_stride: Word  # between rows, in elements
    result_stride: Word
    channels: Word  # the output channel of each of the panels' columns
    projection_bytes: Word


class Factors(NamedTuple):
    """The sizes of y += (x @ down.T) @ up, and so the layout of its two factors."""

    rank: int
    inputs: int
    outputs: int

    @property
    def padded(self) -> "Factors":
        return Factors(*map(round_up, self, (_RANKS, _LINE, _LINE)))

    @property
    def nbytes(self) -> int:
        rank, inputs, outputs = self.padded
        return 4 * rank * (inputs + outputs)

    def pack(self, down: Array, up: Array, packed: Array) -> None:
        """Fill the start of the zeroed bytes `packed`."""
        rank, inputs, _ = self.padded
        parts = np.split(packed[: self.nbytes].view(np.float32), [rank * inputs])
        for part, factor in zip(parts, (down, up), strict=True):
            part.reshape(rank, -1)[: self.rank, : factor.shape[1]] = factor


class LowRank(NamedTuple):
    """Packed factors, and which of a step's operands they multiply."""

    factors: Factors
    packed: Memory
    operand: int
    source_stride: int

    def job(
        self, target: Target, channels: Array, result_stride: int, rows: int
    ) -> LowRankJob[Field]:
        (rank, inputs, outputs), (down, up) = self.factors.padded, kernels(target)
        return LowRankJob[Field](
            project_down=down.address,
            project_up=up.address,
            down=self.packed,
            up=self.packed[4 * rank * inputs :],
            rank=rank,
            inputs=self.factors.inputs,
            outputs=outputs,
            operand=self.operand,
            source_stride=self.source_stride,
            result_stride=result_stride,
            channels=channels,
            projection_bytes=_matrix_bytes(rows, rank),
        )

    def scratch_bytes(self, rows: int, panel_columns: int) -> int:
        return _matrix_bytes(rows, self.factors.padded.rank) + _matrix_bytes(rows, panel_columns)


def _matrix_bytes(rows: int, columns: int) -> int:
    return round_up(4 * (rows + MOST_ROWS) * columns)


def kernels(target: Target) -> list[Kernel]:
    return [project_down(target), project_up(target)]


@partial(generated, arity=3)
def project_down(code: FunctionBuilder) -> None:
    """For a `GemmArguments` and a `LowRankJob`, write [row, rank] at the third argument."""
    product = code.record(GemmArguments[Value], code.arguments[0])
    job = code.record(LowRankJob[Value], code.arguments[1])
    lanes, height = code.target.lanes, code.target.registers // (2 * _RANKS)
    source = product.operands.pointer(I64)[job.operand].pointer(F32)
    pitch, whole = (job.inputs + (_LINE - 1)) & -_LINE, job.inputs & -lanes

    def row_at(index: Value) -> Pointer:
        row = code.record(Row[Value], product.rows + index * ROW_BYTES)
        return source + row.result // job.result_stride * job.source_stride

    with code.loop(product.row_count, step=height) as top:
        rows = [row_at(top + n) for n in range(height)]
        with code.loop(job.rank, step=_RANKS) as first:
            factors = [job.down.pointer(F32) + (first + n) * pitch for n in range(_RANKS)]
            sums = [[Variable(code.constant(F32 * lanes, 0)) for _ in factors] for _ in rows]

            def accumulate(inputs: list[Value], start: Value) -> None:
                for n, factor in enumerate(factors):
                    weights = (factor + start).load(lanes)
                    for x, totals in zip(inputs, sums, strict=True):
                        totals[n].value = x.multiply_add(weights, totals[n].value)

            with code.loop(whole, step=lanes) as start:
                accumulate([(row + start).load(lanes) for row in rows], start)
            with code.when(whole < job.inputs):
                rest = (job.inputs - whole).to(I32)
                accumulate([load_first(code, row + whole, rest, lanes) for row in rows], whole)
            for at in range(0, height, together := lanes // _RANKS):
                found = _lane_sums([total.value for row in sums[at:][:together] for total in row])
                for n in range(together):
                    place = code.arguments[2].pointer(F32) + ((top + at + n) * job.rank + first)
                    place.store(found.shuffle(range(n * _RANKS, (n + 1) * _RANKS)))


def _lane_sums(vectors: list[Value]) -> Value:
    """The sums of as many vectors as each has lanes. Horizontal additions are slow on AMD cores."""
    lanes = len(vectors)
    while half := len(vectors) // 2:
        low = [n + lanes - half if n & half else n for n in range(lanes)]
        high = [n + half for n in low]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
    return vectors[0]


@partial(generated, arity=4)
def project_up(code: FunctionBuilder) -> None:
    """Write the product's `update`. The last argument points to a first column and a count."""
    product = code.record(GemmArguments[Value], code.arguments[0])
    job, lanes = code.record(LowRankJob[Value], code.arguments[1]), code.target.lanes
    first_column, columns = (code.arguments[3].pointer(I64)[n] for n in range(2))
    projections, channels = code.arguments[2].pointer(F32), job.channels.pointer(I64) + first_column

    def write_tile(top: Value, vectors: int) -> None:
        starts = range(0, vectors * lanes, lanes)
        last = product.row_count - 1  # Rows after it may not have been projected down.
        rows = [projections + (top + n).minimum(last) * job.rank for n in range(_ROWS)]
        sums = [[Variable(code.constant(F32 * lanes, 0)) for _ in starts] for _ in rows]
        factors = [job.up.pointer(F32) + channels[start] for start in starts]
        # Each tile fetches one more line of every rank, for the next panels.
        ahead = factors[0] + (columns + top * (_LINE // _ROWS))
        with code.loop(job.rank) as rank:
            (ahead + rank * job.outputs).prefetch()
            weights = [(factor + rank * job.outputs).load(lanes) for factor in factors]
            for row, totals in zip(rows, sums, strict=True):
                x = row[rank].splat(lanes)
                for total, vector in zip(totals, weights, strict=True):
                    total.value = x.multiply_add(vector, total.value)
        for n, totals in enumerate(sums):
            for total, start in zip(totals, starts, strict=True):
                product.update.pointer(F32)[(top + n) * columns + start] = total.value

    for vectors in range(1, code.target.panel_vectors.stop):
        with (
            code.when(columns.equals(vectors * lanes)),
            code.loop(product.row_count, step=_ROWS) as top,
        ):
            write_tile(top, vectors)
