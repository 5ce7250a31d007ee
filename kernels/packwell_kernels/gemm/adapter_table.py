"""The table that tells a run which adapter each of its sequences has, and what that adds.

An adapter turns a layer's sums `y` into `y * scale + shift + (x @ down.T) @ up`. Its arrays have
the same layout on every target. The table holds their addresses, so no plan depends on them.

Narrow factors are in bf16. A 32-bit word then holds those of two neighbouring ranks.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from packwell_kernels.codegen.numba_support import (
    load_word,
    native_helper,
    read_record,
    write_record,
)
from packwell_kernels.datatypes import BFLOAT16, Array
from packwell_kernels.runtime.program import CACHE_LINE, Word, divide_up, round_up

LAYOUT = "lowrank1"
RANK_MULTIPLE = 4
LINE = CACHE_LINE // 4
"""Each row of an adapter's arrays is padded to so many numbers, the widest vector."""


class Term(NamedTuple):
    """What an adapter adds to one layer. It is all zeros where the adapter leaves a layer alone."""

    rank: int
    down: int  # [rank, inputs]
    up: int  # [rank, outputs]
    affine: int  # the scales and then the shifts, or 0
    is_narrow: int


class TermShape(NamedTuple):
    """The sizes of a term's arrays, and so their layout."""

    rank: int
    inputs: int
    outputs: int
    is_affine: bool = False
    is_narrow: bool = False

    @property
    def nbytes(self) -> int:
        return 4 * sum(rows * columns for rows, columns in self._padded)

    def pack(self, arrays: Sequence[Array], packed: Array) -> None:
        """Fill the start of the zeroed bytes `packed` with `down`, `up` and any `affine`."""
        start = 0
        if self.is_narrow:
            arrays = [*map(_in_pairs, arrays[:2]), *arrays[2:]]
        for array, (rows, columns) in zip(arrays, self._padded, strict=True):
            place = packed[start : start + 4 * rows * columns].view(np.float32)
            place.reshape(rows, columns)[: len(array), : array.shape[1]] = array
            start += place.nbytes

    def term(self, address: int) -> Term:
        """Return the term whose arrays were packed at `address`."""
        (rows, inputs), (_, outputs), *_ = self._padded
        up = address + 4 * rows * inputs
        affine = up + 4 * rows * outputs if self.is_affine else 0
        return Term(round_up(self.rank, RANK_MULTIPLE), address, up, affine, self.is_narrow)

    @property
    def _padded(self) -> list[tuple[int, int]]:
        rows = round_up(self.rank, RANK_MULTIPLE) // (2 if self.is_narrow else 1)
        outputs = round_up(self.outputs, LINE)
        shapes = [(rows, round_up(self.inputs, LINE)), (rows, outputs)]
        return [*shapes, (2, outputs)] if self.is_affine else shapes


def _in_pairs(factors: Array) -> Array:
    """Return narrow factors as words, which are only viewed as f32."""
    ranks, columns = factors.shape
    pairs = np.zeros((divide_up(ranks, 2), columns, 2), BFLOAT16.numpy)
    pairs[:, :, 0], pairs[: ranks // 2, :, 1] = factors[::2], factors[1::2]
    return pairs.view(np.float32)[:, :, 0]


class Group(NamedTuple):
    """Neighbouring sequences that have one adapter. They end where the next group starts."""

    first_token: int
    first_sequence: int
    terms: int  # a `Term` for each slot, or 0 for no adapter


class Part(NamedTuple, Generic[Word]):
    """The rows of a task's block that belong to one group, with that group's term."""

    first_row: Word
    end_row: Word
    rank: Word
    down: Word
    up: Word
    affine: Word
    is_narrow: Word


_TERM_BYTES, _GROUP_BYTES = 8 * len(Term._fields), 8 * len(Group._fields)
PART_BYTES = 8 * len(Part._fields)


def adapter_table(groups: Sequence[Group], tokens: int, sequences: int) -> Array:
    """Return a run's table: the number of groups, the groups, and one that marks their end."""
    words = [len(groups)]
    for group in groups:
        words += group
    return np.array([*words, tokens, sequences, 0], np.int64)


@native_helper
def _group(table: int, number: int) -> Group:
    return read_record(Group, table + 8 + number * _GROUP_BYTES)


@native_helper
def _first_row(table: int, number: int, rows: int) -> int:
    """Find a group among a layer's rows: one for each token, or equally many for each sequence."""
    group, end = _group(table, number), _group(table, load_word(table, 0))
    if rows == end.first_token:
        return group.first_token
    return group.first_sequence * rows // end.first_sequence


@native_helper
def list_parts(table: int, slot: int, rows: int, first: int, end: int, parts: int) -> int:
    """List the parts of the rows from `first` to `end`, of a layer that has `rows` in all.

    Return where the list ends. It is empty if no adapter changes any of these rows.
    """
    place, has_terms = parts, False
    for number in range(load_word(table, 0)):
        top = max(_first_row(table, number, rows), first) - first
        bottom = min(_first_row(table, number + 1, rows), end) - first
        if top >= bottom:
            continue
        write_record(place, Part(top, bottom, 0, 0, 0, 0, 0))
        group = _group(table, number)
        if group.terms:
            rank, down, up, affine, is_narrow = read_record(Term, group.terms + slot * _TERM_BYTES)
            write_record(place, Part(top, bottom, rank, down, up, affine, is_narrow))
            has_terms |= up != 0
        place += PART_BYTES
    return place if has_terms else parts
