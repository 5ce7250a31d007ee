"""The attention kernel. It keeps one tile of scores at a time, and a running softmax over them.

A vector's lanes are queries. So the softmax needs no sum across lanes, and keys and values are used
one number at a time: they are read from wherever they lie, once for all of a head's queries, and
any key can be left out. Only a block's queries and results are transposed, in registers.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Generic, NamedTuple

import numpy as np

from packwell_kernels.attention.mask_summary import summarized_queries
from packwell_kernels.attention.scores import Modifier, ScoreFormula
from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.math_functions import decay
from packwell_kernels.codegen.types import F32, I32, I64
from packwell_kernels.codegen.values import Pointer, Value, transposed
from packwell_kernels.elementwise.formulas import stored_type, widen
from packwell_kernels.elementwise.loop_nest import Axis, LoopNest, Strided, iterations
from packwell_kernels.gemm.microkernel import MOST_ROWS, rows_that_fit
from packwell_kernels.rows.selection import Chosen
from packwell_kernels.runtime.program import Field, Step, Word, divide_up, round_up
from packwell_kernels.targets import Target

TILE_KEYS = 64  # Their scores stay in L1.
_VECTORS = 3  # of queries in a block
_CHUNK = 16  # A tile of keys or values is [chunk of the depth, key, element], padded with zeros.
_UNROLL = 4
_Q, _K, _V, _RESULT, QUERY_LIST, _KEY_LIST, _ENDS, _MASKS = range(8)

EMPTY_ROWS: dict[str, Callable[[Value], Value]] = {
    "nan": lambda total: total < 0,
    "zero_if_masked": lambda total: total.equals(0),
    "zero_if_nan": lambda total: ~(total > 0),
}
"""For each way to treat a row without weights: which sums of weights give a result of zeros."""


class Job(NamedTuple, Generic[Word]):
    queries: Word
    keys: Word
    depth: Word
    value_depth: Word
    query_pitch: Word
    query_step: Word
    key_pitch: Word
    key_step: Word
    value_pitch: Word
    value_step: Word
    result_pitch: Word
    result_step: Word
    listed_queries: Word  # the rows of that list, or 0
    listed_keys: Word
    summarized: Word
    numbers: Word
    mask_strides: Word


def attention_step(
    target: Target,
    tensors: Sequence[Strided],
    modifier: Modifier,
    empty_rows: str,
    is_listed: bool,
    threads: int,
) -> Step:
    """Plan a step on `tensors`, a list of queries, and the summary's list of keys, ends and masks.

    The tensors are f32 queries, keys, values and results, each [batch..., token, depth]. The last
    three operands are absent without masks. The first list is read only if `is_listed`.
    """
    kernel = _attend(target, modifier.formula, empty_rows)
    is_summarized = bool(modifier.masks)
    return tiled_step(kernel, target, tensors, modifier, threads, is_listed, is_summarized)


def tiled_step(
    kernel: Kernel,
    target: Target,
    tensors: Sequence[Strided],
    modifier: Modifier,
    threads: int,
    is_listed: bool = False,
    is_summarized: bool = False,
    more: Sequence[Field] = (),
) -> Step:
    """Divide the heads' blocks of queries among tasks. The kernel finds `more` after its `Job`."""
    q, k, v, result = tensors
    (*batch, queries, depth), (keys, value_depth) = q.shape, v.shape[-2:]
    width, every = _VECTORS * target.lanes, [*tensors, *modifier.masks]
    axes = [Axis(divide_up(queries, width), (*[0] * len(every), 0, 0, 1))]
    for axis in reversed(range(len(batch))):
        counters = int(not axis), prod(batch[axis + 1 :]), 0  # the entry, the head, the block
        axes.append(Axis(batch[axis], (*(each.strides[axis] for each in every), *counters)))
    vectors = prod(batch) * divide_up(queries, target.lanes)
    nest = LoopNest.over(axes, vectors * (keys + 8) * (depth + value_depth + 16), threads)
    job = Job[Field](
        queries,
        keys,
        depth,
        value_depth,
        query_pitch=q.strides[-2],
        query_step=q.strides[-1],
        key_pitch=k.strides[-2],
        key_step=k.strides[-1],
        value_pitch=v.strides[-2],
        value_step=v.strides[-1],
        result_pitch=result.strides[-2],
        result_step=result.strides[-1],
        listed_queries=batch[0] * queries if is_listed else 0,
        listed_keys=batch[0] * keys if is_summarized else 0,
        summarized=summarized_queries(modifier) if is_summarized else 0,
        numbers=modifier.numbers,
        mask_strides=modifier.strides,
    )
    depths = [round_up(each, _CHUNK) for each in (depth, value_depth)]
    rows = TILE_KEYS * (1 + len(modifier.masks)) + sum(depths)
    scratch = 4 * (width * rows + round_up(keys, TILE_KEYS) * sum(depths))
    return Step(kernel.address, [*nest, *job, *more], nest.tasks, scratch)


@generated
def _attend(code: FunctionBuilder, formula: ScoreFormula, empty_rows: str) -> None:
    attend_blocks(code, Block, formula, empty_rows)


def attend_blocks(
    code: FunctionBuilder, kind: "type[Block]", formula: ScoreFormula, empty_rows: str
) -> None:
    """Emit a task, which goes through its share of the blocks of queries."""
    lanes, widest = code.target.lanes, _VECTORS
    packed = Variable(code.index(-1))  # the head whose keys and values the scratch holds
    with iterations(code, 7 + len(formula.mask_types)) as (*offsets, entry, head, number):
        block = kind(code, formula, offsets, entry)
        # The vectors are dealt out evenly, so that few blocks are much narrower than the rest.
        vectors = (block.chosen.length + (lanes - 1)) // lanes
        blocks = (vectors + (widest - 1)) // widest
        with code.when(number < blocks):
            first, end = vectors * number // blocks, vectors * (number + 1) // blocks
            with code.when(packed.value.differs(head)):
                block.pack()
                packed.value = head
            block.start(first * lanes, end - first)
            for width in range(1, widest + 1):
                with code.when((end - first).equals(width)):
                    block.attend(width)
            block.finish(end - first, EMPTY_ROWS[empty_rows])


def _padded(depth: Value) -> Value:
    return (depth + (_CHUNK - 1)) & -_CHUNK


def _at(tile: Pointer, key: Value | int, element: Value) -> Pointer:
    return tile + ((element & -_CHUNK) * TILE_KEYS + (element & (_CHUNK - 1)) + key * _CHUNK)


class Block:
    """Emits the code for a few vectors of one head's queries, of which scratch holds rows."""

    def __init__(
        self, code: FunctionBuilder, formula: ScoreFormula, offsets: Sequence[Value], entry: Value
    ) -> None:
        self.code, self.formula, self.entry, self.lanes = code, formula, entry, code.target.lanes
        self.pitch, job = _VECTORS * self.lanes, self.job
        self.q, self.k, self.v, self.result = (code.operand(n, F32) + offsets[n] for n in range(4))
        self.masks = [
            code.operand(_MASKS + n, stored_type(dtype)) + offsets[4 + n]
            for n, dtype in enumerate(formula.mask_types)
        ]
        listed = code.operand(QUERY_LIST, I64), job.listed_queries
        self.chosen = Chosen.among(code, *listed, entry * job.queries, job.queries)
        self.query_rows, self.key_rows = code.stack(I64, self.pitch), code.stack(I64, TILE_KEYS)
        self.totals = code.stack(F32, self.pitch)
        # The block's queries read the keys between these. The first starts a tile.
        self.begin, self.end = Variable(code.index(0)), Variable(job.keys)
        self.scores = code.arguments[3].pointer(F32)
        tile = TILE_KEYS * self.pitch
        self.stages = [self.scores + tile * (1 + n) for n in range(len(self.masks))]
        self.queries = self.scores + tile * (1 + len(self.masks))
        self.sums = self.queries + _padded(job.depth) * self.pitch
        self.packed_keys = self.sums + _padded(job.value_depth) * self.pitch
        room = (job.keys + (TILE_KEYS - 1)) & -TILE_KEYS
        self.packed_values = self.packed_keys + room * _padded(job.depth)

    @property
    def job(self) -> Job[Value]:
        # Read again at each use: fields held across the inner loops would crowd out their pointers.
        return self.code.record(Job[Value], self.code.arguments[0] + 8 * len(LoopNest._fields))

    @property
    def _ends(self) -> Pointer:
        return self.code.operand(_ENDS, I32) + self.entry * (self.job.summarized + 1)

    def _keys(self, end: Value) -> Chosen:
        listed = self.code.operand(_KEY_LIST if self.masks else QUERY_LIST, I64)
        return Chosen.among(
            self.code, listed, self.job.listed_keys, self.entry * self.job.keys, end
        )

    def _bound_keys(self, queries: Value) -> None:
        """Narrow `begin` and `end` to the keys that the first `queries` of `query_rows` need."""
        if self.masks:
            self.end.value = self.code.index(0)
            with self.code.loop(queries) as n:
                own = self._ends[self.query_rows[n].minimum(self.job.summarized - 1)]
                self.end.value = self.end.value.maximum(own.to(I64))

    def _varies_by_query(self, mask: int) -> Value:
        """Return 1 if a mask differs between queries, and otherwise 0."""
        return (self._ends[self.job.summarized].to(I64) >> mask) & 1

    def _hidden(self, score: Value, key: Value, column: int) -> Value:
        """Return a key's scores for a vector of queries, with -inf for those that cannot see it."""
        return score

    def pack(self) -> None:
        """Copy the head's live keys and values into tiles. The last fills a register tile."""
        code, job = self.code, self.job
        keys = self._keys(job.keys)
        with code.loop((keys.length + (MOST_ROWS - 1)) & -MOST_ROWS) as n:
            row, first = keys.row(n.minimum(keys.length - 1)), n & -TILE_KEYS
            for source, step, depth, packed in (
                (self.k + row * job.key_pitch, job.key_step, job.depth, self.packed_keys),
                (
                    self.v + row * job.value_pitch,
                    job.value_step,
                    job.value_depth,
                    self.packed_values,
                ),
            ):
                with code.loop(depth, step=_CHUNK) as start:
                    chunk = _at(packed + first * _padded(depth), n - first, start)
                    length = (depth - start).minimum(_CHUNK)
                    with code.either(step.equals(1) & length.equals(_CHUNK)) as (whole, ragged):
                        with whole:
                            chunk.store((source + start).load(_CHUNK))
                        with ragged:
                            chunk.store(code.constant(F32 * _CHUNK, 0))
                            with code.loop(length) as element:
                                chunk[element] = source[(start + element) * step]

    def start(self, first: Value, vectors: Value) -> None:
        """List the block's queries, the last repeated to fill a vector, and transpose them."""
        code, job = self.code, self.job
        with code.loop(vectors * self.lanes) as n:
            self.query_rows[n] = self.chosen.row((first + n).minimum(self.chosen.length - 1))
        self._bound_keys(vectors * self.lanes)
        self._exchange(
            self.q, job.query_pitch, job.query_step, job.depth, self.queries, vectors, True
        )
        rows = _padded(job.depth) + _padded(job.value_depth)  # The queries' padding, and the sums.
        with code.loop(rows * self.pitch, start=job.depth * self.pitch, step=self.lanes) as n:
            self.queries[n] = code.constant(F32 * self.lanes, 0)

    def finish(self, vectors: Value, is_empty: Callable[[Value], Value]) -> None:
        code, job = self.code, self.job
        with code.loop(vectors * self.lanes, step=self.lanes) as column:
            total = (self.totals + column).load(self.lanes)
            inverse, empty = 1 / total, is_empty(total)
            with code.loop(job.value_depth) as n:
                place = self.sums + (n * self.pitch + column)
                place.store(empty.select(0, place.load(self.lanes) * inverse))
        pitch, step = job.result_pitch, job.result_step
        self._exchange(self.result, pitch, step, job.value_depth, self.sums, vectors, False)

    def _exchange(
        self,
        tensor: Pointer,
        pitch: Value,
        step: Value,
        depth: Value,
        staged: Pointer,
        vectors: Value,
        reads: bool,
    ) -> None:
        """Move the block's rows of a tensor to their transposition in scratch, or back."""
        code, lanes = self.code, self.lanes
        with code.either(step.equals(1) & (depth >= lanes)) as (by_squares, by_elements):
            with (
                by_squares,
                code.loop(vectors * lanes, step=lanes) as column,
                code.vectors(depth, lanes) as first,
            ):
                rows = [
                    tensor + (self.query_rows[column + n] * pitch + first) for n in range(lanes)
                ]
                lines = [staged + ((first + n) * self.pitch + column) for n in range(lanes)]
                sources, places = (rows, lines) if reads else (lines, rows)
                for place, line in zip(
                    places, transposed([each.load(lanes) for each in sources]), strict=True
                ):
                    place.store(line)
            with by_elements, code.loop(vectors * lanes) as column, code.loop(depth) as n:
                in_tensor = tensor + (self.query_rows[column] * pitch + n * step)
                in_scratch = staged + (n * self.pitch + column)
                if reads:
                    in_scratch.store(in_tensor.load())
                else:
                    in_tensor.store(in_scratch.load())

    def attend(self, width: int) -> None:
        """Go through the keys, a tile at a time, for a block of `width` vectors."""
        code, columns = self.code, range(0, width * self.lanes, self.lanes)
        height = rows_that_fit(code.target, _VECTORS)
        # The lowest finite peak, so that a key of -inf weighs nothing even before any other is met.
        peaks = [
            Variable(code.constant(F32 * self.lanes, float(np.finfo(np.float32).min)))
            for _ in columns
        ]
        totals = [Variable(code.constant(F32 * self.lanes, 0)) for _ in columns]
        keys = self._keys(self.end.value)
        with code.loop(keys.length, start=self.begin.value, step=TILE_KEYS) as first:
            count = (keys.length - first).minimum(TILE_KEYS)
            with code.loop(count if self.masks else 0) as n:
                self.key_rows[n] = keys.row(first + n)
            tile = self.packed_keys + first * _padded(self.job.depth)
            with code.loop(count, step=height) as top:
                self._score(tile, top, height, columns)
            decays = self._weigh(first, count, columns, peaks, totals)
            tile = self.packed_values + first * _padded(self.job.value_depth)
            with code.loop(self.job.value_depth, step=height) as top:
                self._accumulate(_at(tile, 0, top), top, height, count, columns, decays)
        for column, total in zip(columns, totals, strict=True):
            self.totals[column] = total.value

    def _multiply(
        self,
        sums: Sequence[Sequence[Variable]],
        factors: Sequence[Pointer],
        row: Pointer,
        columns: range,
    ) -> None:
        vectors = [(row + column).load(self.lanes) for column in columns]
        for factor, own in zip(factors, sums, strict=True):
            spread = factor.load().splat(self.lanes)
            for total, vector in zip(own, vectors, strict=True):
                total.value = spread.multiply_add(vector, total.value)

    def _store(self, sums: Sequence[Sequence[Variable]], first: Pointer, columns: range) -> None:
        for n, own in enumerate(sums):
            for column, total in zip(columns, own, strict=True):
                first[n * self.pitch + column] = total.value

    def _score(self, tile: Pointer, top: Value, height: int, columns: range) -> None:
        code = self.code
        sums = [
            [Variable(code.constant(F32 * self.lanes, 0)) for _ in columns] for _ in range(height)
        ]
        with code.loop(self.job.depth, step=_UNROLL) as element:
            keys, line = _at(tile, top, element), self.queries + element * self.pitch
            for step in range(_UNROLL):
                factors = [keys + (n * _CHUNK + step) for n in range(height)]
                self._multiply(sums, factors, line + step * self.pitch, columns)
        self._store(sums, self.scores + top * self.pitch, columns)

    def _weigh(
        self,
        first: Value,
        count: Value,
        columns: range,
        peaks: Sequence[Variable],
        totals: Sequence[Variable],
    ) -> list[Value]:
        """Turn the tile's scores into weights. Return what the earlier sums must be scaled by."""
        code, lanes, numbers = self.code, self.lanes, self.job.numbers
        spreads = [self._stage_mask(n, count, columns) for n in range(len(self.masks))]
        earlier = [peak.value for peak in peaks]
        with code.loop(count * self.pitch, step=self.pitch) as line:
            for column, peak in zip(columns, peaks, strict=True):
                staged = zip(self.stages, spreads, strict=True)
                masks = [
                    (stage + (line + (spread & column))).load(lanes) for stage, spread in staged
                ]
                place = self.scores + (line + column)
                score = self.formula.apply(place.load(lanes), masks, numbers)
                score = self._hidden(score, first + line // self.pitch, column)
                place.store(score)
                peak.value = peak.value.maximum(score)
        decays = [decay(before - peak.value) for before, peak in zip(earlier, peaks, strict=True)]
        for total, factor in zip(totals, decays, strict=True):
            total.value *= factor
        with code.loop(count * self.pitch, step=self.pitch) as line:
            for column, peak, total in zip(columns, peaks, totals, strict=True):
                place = self.scores + (line + column)
                place.store(weight := decay(place.load(lanes) - peak.value))
                total.value += weight
        return decays

    def _stage_mask(self, number: int, count: Value, columns: range) -> Value:
        """Lay a mask's tile out like the scores, and return -1; or only its first vector, and 0."""
        code, lanes, dtype = self.code, self.lanes, self.formula.mask_types[number]
        mask, stage, strides = self.masks[number], self.stages[number], self.job.mask_strides
        pitch, step = (strides.pointer(I64)[2 * number + n] for n in range(2))
        varies = self._varies_by_query(number)
        with code.either(varies.differs(0)) as (by_query, alike):
            with by_query, code.loop(columns.stop, step=lanes) as column:
                offsets = (self.query_rows + column).load(lanes) * pitch
                with code.loop(count) as n:
                    loaded = (mask + self.key_rows[n] * step).gather_lanes(offsets)
                    stage[n * self.pitch + column] = widen(loaded, dtype, F32)
            with alike, code.loop(count) as n:
                stage[n * self.pitch] = widen(mask[self.key_rows[n] * step], dtype, F32).splat(
                    lanes
                )
        return -varies

    def _accumulate(
        self,
        values: Pointer,
        top: Value,
        height: int,
        count: Value,
        columns: range,
        decays: Sequence[Value],
    ) -> None:
        code, first = self.code, self.sums + top * self.pitch
        sums = [
            [
                Variable((first + (n * self.pitch + column)).load(self.lanes) * factor)
                for column, factor in zip(columns, decays, strict=True)
            ]
            for n in range(height)
        ]
        with code.loop(count) as key:
            factors = [values + key * _CHUNK + n for n in range(height)]
            self._multiply(sums, factors, self.scores + key * self.pitch, columns)
        self._store(sums, first, columns)
