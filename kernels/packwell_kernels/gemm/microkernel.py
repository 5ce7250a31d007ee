"""The indirect GEMM micro-kernel, where layers spend their time: some rows times one weight panel.

A row is an offset into the input, and a tap is an offset from the row, so the kernel never sees a
stride, a dilation or a border. Its sums stay in registers until the epilogue has run.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.partial_vectors import load_first, store_first
from packwell_kernels.codegen.types import F32, I8, I16, I32, I64
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.runtime.program import Word, divide_up
from packwell_kernels.targets import Target

MOST_ROWS = 8  # each takes a general register, and x86 has no more to spare
ROUND = 4  # steps of the unrolled loop


class GemmArguments(NamedTuple, Generic[Word]):
    """The record that the micro-kernel is called with."""

    source: Word
    taps: Word  # byte offsets of the runs of input that a row reads
    first_tap: Word  # the taps outside this range would read nothing but zeros
    end_tap: Word
    steps: Word  # in each run
    rows: Word  # Row records; the last is repeated MOST_ROWS times more
    row_count: Word
    whole_rows: Word  # so many of the first rows can be stored as whole vectors
    panel: Word  # a vector of biases, one of zero points if the weights have them, the weights
    prefetch: Word  # memory that is needed next, to be fetched little by little
    prefetch_bytes: Word
    segments: Word  # Segment records
    segment_count: Word
    constants: Word
    constants_pitch: Word
    result: Word
    residual: Word
    row_pitch: Word  # of the result, as are the offsets in rows and segments
    image_pitch: Word
    workspace: Word  # for rows that a kernel has prepared, or a panel that one has widened
    operands: Word  # of the step, for the epilogue
    update: Word  # f32 [row, 2, panel column], for its LOW_RANK stage


class Row(NamedTuple, Generic[Word]):
    """An entry of the indirection table: where one output position reads and writes."""

    source: Word  # bytes
    result: Word
    across: Word  # the horizontal part of `result`


class Segment(NamedTuple, Generic[Word]):
    """Columns of one vector that are adjacent in the result too, and so are stored together."""

    column: Word
    length: Word
    result: Word
    across: Word


class Stores(NamedTuple):
    """How a vector of a whole row is stored: as so many segments of `lanes` columns."""

    lanes: int
    segments: int = 1


class KernelVariant(NamedTuple):
    """What the generated code may assume of a panel. Each assumption removes a loop or a branch."""

    vectors: int
    stores: Stores
    one_run: bool
    whole_rounds: bool  # a run's steps are a multiple of ROUND
    single_row: bool  # the product has a single row, as a fully connected layer often has


ROW_BYTES, SEGMENT_BYTES = 8 * len(Row._fields), 8 * len(Segment._fields)


def rows_that_fit(target: Target, vectors: int, spare_registers: int = 0) -> int:
    """The most rows whose sums fit in registers beside the weights and one input."""
    return min(MOST_ROWS, (target.registers - vectors - 1 - spare_registers) // vectors)


def register_tiles(code: FunctionBuilder, tallest: int) -> Iterator[tuple[Value, int]]:
    """Emit loops over a product's rows, and yield each one's first row and height within it."""
    row_count = code.record(GemmArguments[Value], code.arguments[0]).row_count
    heights = sorted({tallest, tallest * 2 // 3, 1}, reverse=True)  # the short ones finish the rows
    row = Variable(code.index(0))
    for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
        with code.repeat(partial(lambda least: row_count - row.value > least, shorter)):
            yield row.value, height
            row.value += height


class Prefetcher:
    """Spreads the memory that is needed next over `fetches` in each tile of `height` rows."""

    def __init__(self, job: GemmArguments[Value], height: int, fetches: Value) -> None:
        fetches *= (job.row_count + (height - 1)) // height
        self._next = Variable(job.prefetch)
        self._pace = (job.prefetch_bytes + fetches - 1) // fetches.maximum(1)

    def fetch(self) -> None:
        self._next.value.pointer(I8).prefetch()
        self._next.value += self._pace


@partial(generated, arity=1)
def multiply_panel(
    code: FunctionBuilder, operands: Operands, variant: KernelVariant, epilogue: Epilogue
) -> None:
    if variant.single_row:
        tile = RegisterTile(code, operands, variant, epilogue, code.index(0), 1)
        tile.multiply_single_row()
        tile.store()
        return
    products = 1 if operands.dot and not operands.dot.accumulates else 0
    tallest = rows_that_fit(code.target, variant.vectors + operands.sums_inputs, products)
    # Given several steps at once, LLVM regroups integer additions until the sums spill.
    unroll = 1 if operands.dot else ROUND
    job = code.record(GemmArguments[Value], code.arguments[0])
    rounds = (job.end_tap - job.first_tap) * (job.steps // unroll)
    ahead = Prefetcher(job, tallest, rounds * divide_up(unroll, code.target.prefetch_interval))
    for top, height in register_tiles(code, tallest):
        tile = RegisterTile(code, operands, variant, epilogue, top, height)
        tile.multiply(unroll, ahead)
        tile.store()


class RegisterTile:
    """Emits the code for one register tile: `height` rows by a panel's columns."""

    def __init__(
        self,
        code: FunctionBuilder,
        operands: Operands,
        variant: KernelVariant,
        epilogue: Epilogue,
        first_row: Value,
        height: int,
    ) -> None:
        self.code, self.operands, self.variant, self.epilogue = code, operands, variant, epilogue
        self.first_row, self.height = first_row, height
        self.lanes = code.target.lanes
        self.width = variant.vectors * self.lanes
        self.header = self.job.panel.pointer(operands.dtype.computed)
        starts = [(self.header + column).load(self.lanes) for column in self._columns]
        if operands.sums_inputs:
            starts.append(starts[0].like(0))
        if operands.column_lanes > 1:
            starts = [starts[0].like(0)]  # The biases are in other lanes, until `store`.
        self.sums = [[Variable(start) for start in starts] for _ in range(height)]

    @property
    def job(self) -> GemmArguments[Value]:
        # Read again at each use: fields held across the inner loop would crowd out its pointers.
        return self.code.record(GemmArguments[Value], self.code.arguments[0])

    @property
    def _columns(self) -> range:
        return range(0, self.width, self.lanes)

    def _row(self, job: GemmArguments[Value], index: Value | int) -> Row[Value]:
        return self.code.record(Row[Value], job.rows + (self.first_row + index) * ROW_BYTES)

    def _segment(self, job: GemmArguments[Value], index: Value | int) -> Segment[Value]:
        return self.code.record(Segment[Value], job.segments + index * SEGMENT_BYTES)

    def _zero_points(self, column: int) -> Value:
        return (self.header + self.width + column).load(self.lanes)

    def multiply(self, unroll: int, ahead: Prefetcher) -> None:
        def sums_for(step: int) -> list[list[Variable]]:
            if step % self.code.target.prefetch_interval == 0:
                ahead.fetch()
            return self.sums

        self._loop_over_steps(unroll, sums_for)

    def multiply_single_row(self) -> None:
        """Multiply with separate sums for each unrolled step, so that none waits for the last."""
        (sums,) = self.sums
        chains = [sums, *([Variable(s.value.like(0)) for s in sums] for _ in range(ROUND - 1))]
        self._loop_over_steps(ROUND, lambda step: [chains[step]])
        for total, *parts in zip(*chains, strict=True):
            total.value = sum((part.value for part in parts), total.value)

    def _loop_over_steps(
        self, unroll: int, sums_for: Callable[[int], list[list[Variable]]]
    ) -> None:
        """Emit the loop over taps and depth. `sums_for` gives the sums of each unrolled step."""
        code, job, dtype = self.code, self.job, self.operands.dtype
        rows = [(job.source + self._row(job, i).source).pointer(I8) for i in range(self.height)]
        first_weights = self.header + self.width * self.operands.header_rows
        step_bytes = self.width * self.operands.depth * self.operands.weights.size
        consumed, size = Variable(code.index(0)), 4 * self.operands.column_lanes

        def advance(start: Value, stop: Value, steps: int) -> None:
            with code.loop(stop, start=start, step=size * steps) as offset:
                weights = first_weights.view(I8) + consumed.value
                for step in range(steps):
                    inputs = [(row + offset + size * step).view(dtype.computed) for row in rows]
                    panel = (weights + step * step_bytes).view(self.operands.weights.stored)
                    self._step(inputs, panel, sums_for(step))
                consumed.value += steps * step_bytes

        def take_run(start: Value) -> None:
            unrolled = start + size * (job.steps & -unroll)
            advance(start, unrolled, unroll)
            if unroll > 1 and not self.variant.whole_rounds:
                advance(unrolled, start + size * job.steps, 1)

        if self.variant.one_run:
            take_run(code.index(0))
        else:
            consumed.value = job.first_tap * job.steps * step_bytes
            with code.loop(job.end_tap, start=job.first_tap) as tap:
                take_run(job.taps.pointer(I64)[tap])

    def _step(
        self, inputs: list[Pointer], first_weights: Pointer, rows: list[list[Variable]]
    ) -> None:
        operands = self.operands
        weights = []
        for column in self._columns:
            vector = operands.load_weights(first_weights + column * operands.depth, self.lanes)
            if operands.subtracts_offsets:
                vector -= self._zero_points(column).view(I16)
            weights.append(vector)
        if operands.sums_inputs:
            weights.append(weights[0].like(1))
        for pointer, sums in zip(inputs, rows, strict=True):
            spread = operands.load_inputs(pointer, self.lanes)
            for total, vector in zip(sums, weights, strict=True):
                total.value = operands.accumulate(total.value, spread, vector)

    def store(self) -> None:
        if self.operands.column_lanes > 1:
            for (total,) in self.sums:
                total.value = self.operands.column_sums(total.value) + self.header.load(self.lanes)
        if self.operands.sums_inputs:
            for sums in self.sums:
                inputs = sums.pop().value
                for total, column in zip(sums, self._columns, strict=True):
                    total.value -= inputs * self._zero_points(column)
        job = self.job
        end = (self.first_row + self.height).minimum(job.row_count)
        with self.code.either(end <= job.whole_rows) as (whole, ragged):
            with whole:
                self._store_vectors()
            with ragged:
                self._store_segments(end - self.first_row)

    def _finish(
        self,
        job: GemmArguments[Value],
        total: Value,
        index: Value | int,
        column: Value | int,
        residual: Callable[[], Value],
    ) -> Value:
        """Apply the epilogue to one vector of sums."""
        first, lanes = job.constants.pointer(F32) + column, self.lanes
        constants = self.epilogue.load_constants(first, job.constants_pitch, lanes, job.operands)
        row = (self.first_row + index).minimum(job.row_count - 1)  # The last row is repeated.
        update = job.update.pointer(F32) + (row * (2 * self.width) + column)
        return self.epilogue.apply(total, constants, residual, (update, update + self.width))

    def _store_vectors(self) -> None:
        job, stored, (lanes, count) = self.job, self.epilogue.result.stored, self.variant.stores
        offsets = [
            [self._segment(job, vector * count + part).result for part in range(count)]
            for vector in range(self.variant.vectors)
        ]
        rows = [self._row(job, index).result for index in range(self.height)]
        for index, (row, sums) in enumerate(zip(rows, self.sums, strict=True)):
            result, residual = (base.pointer(stored) + row for base in (job.result, job.residual))
            for total, parts, column in zip(sums, offsets, self._columns, strict=True):
                load = partial(self._load_parts, residual, parts)
                value = self._finish(job, total.value, index, column, load)
                for part, offset in enumerate(parts):
                    (result + offset).store(value.shuffle(range(part * lanes, (part + 1) * lanes)))

    def _load_parts(self, row: Pointer, parts: list[Value]) -> Value:
        if self.variant.stores.lanes == self.lanes:
            return (row + parts[0]).load(self.lanes)
        offsets = [part + lane for part in parts for lane in range(self.variant.stores.lanes)]
        return row.gather(offsets + offsets[:1] * (self.lanes - len(offsets)))

    def _store_segments(self, height: Value) -> None:
        """Store rows that cross the result's edge, or columns that lie apart, with masks."""
        code, job, stored = self.code, self.job, self.epilogue.result.stored
        spilled = code.stack(self.operands.dtype.computed, self.height * self.width + self.lanes)
        for position, total in enumerate(total for sums in self.sums for total in sums):
            (spilled + position * self.lanes).store(total.value)
        with code.loop(job.segment_count) as number:
            segment = self._segment(job, number)
            with code.loop(height) as index:
                row = self._row(job, index)
                across, offset = row.across + segment.across, row.result + segment.result
                skipped = (-across).maximum(0)
                count = segment.length.minimum(job.row_pitch - across) - skipped
                with code.when((offset - across).within(job.image_pitch) & (count > 0)):
                    column, offset = segment.column + skipped, offset + skipped
                    ragged = (spilled + index * self.width + column).load(self.lanes)
                    residual = job.residual.pointer(stored) + offset
                    load = partial(load_first, code, residual, count.to(I32), self.lanes)
                    value = self._finish(job, ragged, index, column, load)
                    store_first(code, job.result.pointer(stored) + offset, count.to(I32), value)
