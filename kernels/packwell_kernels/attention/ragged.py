"""Attention within each of several sequences that lie end to end, with no padding between them.

A sequence's blocks and tiles depend on its own length alone, so its result has the same bits
whichever others share the run. The kernel reads the offsets itself, and keeps them within bounds.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from packwell_kernels.attention.scores import Modifier, ScoreFormula
from packwell_kernels.attention.tiles import (
    QUERY_LIST,
    TILE_KEYS,
    Block,
    Job,
    attend_blocks,
    tiled_step,
)
from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import I32, I64
from packwell_kernels.codegen.values import Value
from packwell_kernels.elementwise.loop_nest import LoopNest, Strided
from packwell_kernels.rows.selection import Chosen
from packwell_kernels.runtime.program import Field, Step, Word
from packwell_kernels.targets import Target

UNLIMITED = (1 << 31) - 1
"""A window of so many keys hides none."""


class Sequences(NamedTuple, Generic[Word]):
    """Says how many tokens there are, and which keys of its sequence a query sees."""

    tokens: Word
    before: Word
    after: Word
    mask_pitch: Word
    """What each token before a sequence adds to the address of its mask, in elements."""


def ragged_attention_step(
    target: Target,
    tensors: Sequence[Strided],
    modifier: Modifier,
    sequences: Sequences[int],
    threads: int,
) -> Step:
    """Plan a step on queries, keys, values and results, thrice the dense offsets, and any mask.

    `tensors` are described as [sequence, head..., longest, depth], with a stride of 0 by sequence.
    Queries and results may instead have one row for each sequence, and a stride of 0 by row.
    """
    has_window = min(sequences.before, sequences.after) < UNLIMITED
    kernel = _attend(target, modifier.formula, has_window)
    more: list[Field] = list(sequences)
    return tiled_step(kernel, target, tensors, modifier, threads, more=more)


@generated
def _attend(code: FunctionBuilder, formula: ScoreFormula, has_window: bool) -> None:
    attend_blocks(code, _WindowBlock if has_window else _RaggedBlock, formula, "nan")


class _RaggedBlock(Block):
    """A block of one sequence, whose queries see all of its keys."""

    def __init__(
        self, code: FunctionBuilder, formula: ScoreFormula, offsets: Sequence[Value], entry: Value
    ) -> None:
        super().__init__(code, formula, offsets, entry)
        job, sequences, bounds = self.job, self.sequences, code.operand(QUERY_LIST, I64)
        first = bounds[entry].maximum(0).minimum(sequences.tokens)
        end = bounds[entry + 1].maximum(first).minimum(sequences.tokens)
        self.length = (end - first).minimum(job.keys)
        self.q += first * job.query_pitch
        self.k += first * job.key_pitch
        self.v += first * job.value_pitch
        self.result += first * job.result_pitch
        self.masks = [mask + first * sequences.mask_pitch for mask in self.masks]
        self.chosen = self._keys(job.queries)

    @property
    def sequences(self) -> Sequences[Value]:
        words = len(LoopNest._fields) + len(Job._fields)
        return self.code.record(Sequences[Value], self.code.arguments[0] + 8 * words)

    def _keys(self, end: Value) -> Chosen:
        code, zero = self.code, self.code.index(0)
        return Chosen.among(
            code, code.operand(QUERY_LIST, I64), zero, zero, end.minimum(self.length)
        )

    def _bound_keys(self, queries: Value) -> None:
        pass

    def _varies_by_query(self, mask: int) -> Value:
        return self.code.index(1)


class _WindowBlock(_RaggedBlock):
    """A block whose queries see only the keys near them, or only those before them."""

    def _bound_keys(self, queries: Value) -> None:
        sequences = self.sequences
        self.begin.value = (self.query_rows[0] - sequences.before).maximum(0) & -TILE_KEYS
        self.end.value = self.query_rows[queries - 1] + sequences.after + 1

    def _hidden(self, score: Value, key: Value, column: int) -> Value:
        sequences, queries = self.sequences, (self.query_rows + column).load(self.lanes).to(I32)
        behind = queries - key.to(I32)
        is_hidden = (behind > sequences.before.to(I32)) | (behind < -sequences.after.to(I32))
        return is_hidden.select(-np.inf, score)
