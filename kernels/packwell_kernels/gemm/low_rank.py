"""What LoRA adapters add to a layer, computed within that layer's tasks.

A task projects each adapter's rows down once. Before each panel it projects them up into scratch,
from where the epilogue takes them. No row's result depends on the other rows or their adapters.
"""

from collections.abc import Iterator
from functools import partial
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.partial_vectors import load_first
from packwell_kernels.codegen.types import F32, I32, I64
from packwell_kernels.codegen.values import Pointer, Value, reduced_each
from packwell_kernels.datatypes import FLOAT32, Array, DataType
from packwell_kernels.gemm.adapter_table import LINE, PART_BYTES, RANK_MULTIPLE, Part
from packwell_kernels.gemm.microkernel import MOST_ROWS, ROW_BYTES, GemmArguments, Row
from packwell_kernels.runtime.program import Field, Word, round_up
from packwell_kernels.targets import Target

_RANKS = RANK_MULTIPLE  # in a tile of the projection down
_ROWS = 4  # in a tile of the projection up


class LowRankJob(NamedTuple, Generic[Word]):
    project_down: Word
    project_up: Word
    table_operand: Word
    slot: Word
    most_rank: Word
    inputs: Word
    outputs: Word  # padded
    source_operand: Word
    source_stride: Word  # between rows, in elements
    result_stride: Word
    channels: Word  # the output channel of each of the panels' columns
    parts_bytes: Word  # In scratch, the update is followed by the parts and the projections.
    update_bytes: Word


class LowRank(NamedTuple):
    """Says where a layer's step finds its adapters, and the floats that they multiply."""

    table_operand: int
    slot: int
    most_rank: int
    """No adapter in the table may have a higher rank, since this sizes the scratch."""
    source_operand: int
    source_stride: int

    def job(
        self,
        target: Target,
        dtype: DataType,
        inputs: int,
        channels: Array,
        result_stride: int,
        tile: tuple[int, int],
    ) -> LowRankJob[Field]:
        """Make the job for blocks and panels whose rows and columns are at most `tile`."""
        down, up = kernels(target, dtype)
        return LowRankJob[Field](
            project_down=down.address,
            project_up=up.address,
            table_operand=self.table_operand,
            slot=self.slot,
            most_rank=self.most_rank,
            inputs=inputs,
            outputs=round_up(int(channels.max()) + 1, LINE),
            source_operand=self.source_operand,
            source_stride=self.source_stride,
            result_stride=result_stride,
            channels=channels,
            parts_bytes=round_up(tile[0] * PART_BYTES),
            update_bytes=_matrix_bytes(tile[0], 2 * tile[1]),
        )

    def scratch_bytes(self, tile: tuple[int, int]) -> int:
        rows, columns = tile
        update, projections = _matrix_bytes(rows, 2 * columns), _matrix_bytes(rows, self.most_rank)
        return update + round_up(rows * PART_BYTES) + projections


def _matrix_bytes(rows: int, columns: int) -> int:
    return round_up(4 * (rows + MOST_ROWS) * columns)


def kernels(target: Target, dtype: DataType) -> list[Kernel]:
    """Return those for a layer of this type. An integer layer's adapters take floats."""
    return [project_down(target, FLOAT32 if dtype.quantized else dtype), project_up(target)]


class _Arguments(NamedTuple):
    """The three records that both kernels are called with.

    A tile may run past its part's last row. So parts are taken in order, and the next one
    overwrites what that tile wrote.
    """

    product: GemmArguments[Value]
    job: LowRankJob[Value]
    part: Part[Value]

    @classmethod
    def of(cls, code: FunctionBuilder) -> "_Arguments":
        records = GemmArguments[Value], LowRankJob[Value], Part[Value]
        return cls(*map(code.record, records, code.arguments))

    def projection(self, row: Value) -> Pointer:
        """Point to what one of the block's rows is projected down to."""
        first = self.product.update + self.job.update_bytes + self.job.parts_bytes
        own = first.pointer(F32) + self.part.first_row * self.job.most_rank
        return own + (row - self.part.first_row) * self.part.rank

    def for_each_width(self, code: FunctionBuilder) -> Iterator["_Factors"]:
        """Emit a branch for narrow factors, and one for those in f32."""
        with code.either(self.part.is_narrow.differs(0)) as branches:
            for branch, ranks_in_word in zip(branches, (2, 1), strict=True):
                with branch:
                    yield _Factors(ranks_in_word, code.target.lanes)


class _Factors(NamedTuple):
    ranks_in_word: int
    lanes: int

    def row(self, array: Value, rank: Value, pitch: Value) -> Pointer:
        return array.pointer(F32) + (rank >> self.ranks_in_word - 1) * pitch

    def load(self, row: Pointer, pitch: Value, ranks: int) -> Iterator[Value]:
        """Yield a vector of each of so many ranks, from that of `row` on."""
        for n in range(ranks // self.ranks_in_word):
            words = (row + n * pitch).load(self.lanes)
            if self.ranks_in_word == 2:
                yield (words.view(I32) << 16).view(F32)
                words = (words.view(I32) & -(1 << 16)).view(F32)
            yield words


@partial(generated, arity=3)
def project_down(code: FunctionBuilder, dtype: DataType) -> None:
    """Multiply a part's inputs by its first factor."""
    product, job, part = arguments = _Arguments.of(code)
    lanes, height = code.target.lanes, code.target.registers // (2 * _RANKS)
    source = product.operands.pointer(I64)[job.source_operand].pointer(dtype.stored)
    pitch, whole = (job.inputs + (LINE - 1)) & -LINE, job.inputs & -lanes

    def row_at(index: Value) -> Pointer:
        row = code.record(Row[Value], product.rows + index * ROW_BYTES)
        return source + row.result // job.result_stride * job.source_stride

    def write_tile(factors: _Factors, top: Value, rows: list[Pointer], first: Value) -> None:
        down = factors.row(part.down, first, pitch)
        sums = [[Variable(code.constant(F32 * lanes, 0)) for _ in range(_RANKS)] for _ in rows]

        def accumulate(inputs: list[Value], start: Value) -> None:
            for n, weights in enumerate(factors.load(down + start, pitch, _RANKS)):
                for x, totals in zip(inputs, sums, strict=True):
                    totals[n].value = x.multiply_add(weights, totals[n].value)

        with code.loop(whole, step=lanes) as start:
            accumulate([dtype.load(row + start, lanes) for row in rows], start)
        with code.when(whole < job.inputs):
            rest = (job.inputs - whole).to(I32)
            last = (load_first(code, row + whole, rest, lanes) for row in rows)
            accumulate(list(map(dtype.widen, last)), whole)
        for at in range(0, height, together := lanes // _RANKS):
            square = [total.value for row in sums[at:][:together] for total in row]
            found = reduced_each(square, Value.__add__)
            for n in range(together):
                place = arguments.projection(top + at + n) + first
                place.store(found.shuffle(range(n * _RANKS, (n + 1) * _RANKS)))

    for factors in arguments.for_each_width(code):
        with code.loop(part.end_row, start=part.first_row, step=height) as top:
            rows = [row_at(top + n) for n in range(height)]
            with code.loop(part.rank, step=_RANKS) as first:
                write_tile(factors, top, rows, first)


@partial(generated, arity=4)
def project_up(code: FunctionBuilder) -> None:
    """Write a part's rows of the `update`. The last argument points to a first column and a count.

    A row of the update has what is added to each column's sum, and then what that is scaled by.
    """
    product, job, part = arguments = _Arguments.of(code)
    lanes = code.target.lanes
    first_column, columns = (code.arguments[3].pointer(I64)[n] for n in range(2))
    channels = job.channels.pointer(I64) + first_column

    def affine(row: int, neutral: float, starts: range) -> list[Variable]:
        vectors = [Variable(code.constant(F32 * lanes, neutral)) for _ in starts]
        with code.when(part.affine.differs(0)):
            for vector, start in zip(vectors, starts, strict=True):
                place = part.affine.pointer(F32) + (job.outputs * row + channels[start])
                vector.value = place.load(lanes)
        return vectors

    def write_tile(
        factors: _Factors, top: Value, starts: range, scales: list[Variable], shifts: list[Variable]
    ) -> None:
        last = part.end_row - 1  # Rows after it may not have been projected down.
        rows = [arguments.projection((top + n).minimum(last)) for n in range(_ROWS)]
        sums = [[Variable(shift.value) for shift in shifts] for _ in rows]
        own = [channels[start] for start in starts]
        # Each tile fetches one more line of every rank, for the next panels.
        ahead = own[0] + (columns + (top - part.first_row) * (LINE // _ROWS))
        with code.loop(part.rank, step=factors.ranks_in_word) as first:
            up = factors.row(part.up, first, job.outputs)
            (up + ahead).prefetch()
            loads = [factors.load(up + each, job.outputs, factors.ranks_in_word) for each in own]
            for n, weights in enumerate(zip(*loads, strict=True)):
                for row, totals in zip(rows, sums, strict=True):
                    x = row[first + n].splat(lanes)
                    for total, vector in zip(totals, weights, strict=True):
                        total.value = x.multiply_add(vector, total.value)
        for n, totals in enumerate(sums):
            update = product.update.pointer(F32) + (top + n) * (2 * columns)
            for total, scale, start in zip(totals, scales, starts, strict=True):
                update[start], update[columns + start] = total.value, scale.value

    for vectors in range(1, code.target.panel_vectors.stop):
        with code.when(columns.equals(vectors * lanes)):
            starts = range(0, vectors * lanes, lanes)
            # With these, a row that has no adapter keeps its bits, even those of a zero.
            scales, shifts = affine(0, 1.0, starts), affine(1, -0.0, starts)
            for factors in arguments.for_each_width(code):
                with code.loop(part.end_row, start=part.first_row, step=_ROWS) as top:
                    write_tile(factors, top, starts, scales, shifts)
