"""The kernel that multiplies the factors of Karatsuba's method, and adds up the outputs.

It is a GEMM whose rows are tiles, and whose depth is cut into a tile's sums. A sum that outputs
share waits in a slot of the workspace. The others take theirs in, and are stored as the
micro-kernel's are.
"""

from copy import copy
from functools import partial, reduce
from operator import and_
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Pointer, Value
from packwell_kernels.conv.karatsuba.tiles import Tile
from packwell_kernels.datatypes import FLOAT32
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.gemm.microkernel import (
    MOST_ROWS,
    ROUND,
    GemmArguments,
    KernelVariant,
    Prefetcher,
    RegisterTile,
    Row,
    rows_that_fit,
)
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.geometry import Pair
from packwell_kernels.runtime.program import Word

_ZEROS_SLOT, _BIASES_SLOT, _FIRST_SLOT = range(3)


class Placement(NamedTuple, Generic[Word]):
    """The kernel's second argument. Offsets count elements of the result, as in a `Row`."""

    sums: Word  # Sum records
    step_down: Word  # between the outputs of a tile
    step_across: Word
    top: Word  # Outputs at so many offsets from these on can be stored as whole vectors.
    height: Word
    left: Word
    width: Word


class Sum(NamedTuple, Generic[Word]):
    """One of a tile's sums."""

    end: Word  # of its steps, which follow those of the sum before
    first_addend: Word  # These two are slots.
    second_addend: Word
    result: Word  # from the tile's first output to this one
    across: Word


_SUM_BYTES = 8 * len(Sum._fields)


def sum_records(tile: Tile, inputs: int, step_down: int, step_across: int) -> list[int]:
    """Return the words of a tile's Sum records."""
    slots = {position: slot for slot, position in enumerate(tile.sums, _FIRST_SLOT)}
    words: list[int] = []
    end = 0
    for (y, x), terms in tile.sums.items():
        addends = [slots[each] for each in tile.addends(y, x)] if end else [_BIASES_SLOT]
        first, second, *_ = *addends, _ZEROS_SLOT, _ZEROS_SLOT
        end += len(terms) * inputs
        words += Sum(end, first, second, y * step_down + x * step_across, x * step_across)
    return words


def workspace_bytes(tile: Tile, columns: int) -> int:
    return 4 * (_FIRST_SLOT + len(tile.sums)) * MOST_ROWS * columns


@partial(generated, arity=2)
def multiply_factors(
    code: FunctionBuilder, tile: Tile, variant: KernelVariant, epilogue: Epilogue
) -> None:
    """Compute some tiles' outputs in a panel's columns. `steps` is the depth of all terms."""
    job = code.record(GemmArguments[Value], code.arguments[0])
    height, count = rows_that_fit(code.target, variant.vectors), len(tile.sums)
    shared = count - tile.size[0] * tile.size[1]
    ahead = Prefetcher(job, height, job.steps // ROUND)
    tiles_at = partial(_Tiles, code, Operands(FLOAT32), variant, epilogue)
    constants = tiles_at(code.index(0), height)
    constants.save(_BIASES_SLOT)
    constants.clear()
    constants.save(_ZEROS_SLOT)

    with code.loop(job.row_count, step=height) as row:
        tiles = tiles_at(row, height)
        is_whole, inputs, step = tiles.is_whole(tile.size), tiles.inputs(), Variable(code.index(0))
        with code.loop(shared) as number:
            tiles.output(count - 1 - number).prefetch()
            tiles.add_up(number, inputs, step, ahead)
            tiles.save(_FIRST_SLOT + number)
        with code.loop(count, start=shared) as number:
            tiles.add_up(number, inputs, step, ahead)
            if shared > 1:
                tiles.take_in(tiles.record(number).second_addend)
            with code.either(is_whole) as (whole, ragged):
                with whole:
                    tiles.output(number).store_vectors()
                with ragged:
                    tiles.save(_FIRST_SLOT + number)
        # Most outputs are whole even in tiles that meet the result's edge.
        with (
            code.when(~is_whole),
            code.loop(count, start=shared) as number,
            code.loop((job.row_count - row).minimum(height)) as index,
        ):
            output = tiles_at(row + index, 1).output(number)
            output.clear()
            output.take_in(_FIRST_SLOT + number, index)
            output.store()


class _Tiles(RegisterTile):
    """Emits the code for one sum at a time, of `height` tiles by a panel's columns."""

    _output: Sum[Value] | None = None

    @property
    def _placement(self) -> Placement[Value]:
        return self.code.record(Placement[Value], self.code.arguments[1])

    def record(self, number: Value) -> Sum[Value]:
        return self.code.record(Sum[Value], self._placement.sums + number * _SUM_BYTES)

    def output(self, number: Value) -> "_Tiles":
        """Return these sums with their rows moved to one of the tiles' outputs."""
        moved = copy(self)
        moved._output = self.record(number)
        return moved

    def _row(self, job: GemmArguments[Value], index: Value | int) -> Row[Value]:
        row, output = super()._row(job, index), self._output
        if output is None:
            return row
        return Row(row.source, row.result + output.result, row.across + output.across)

    def _rows(self) -> list[Row[Value]]:
        job = self.job
        return [self._row(job, index) for index in range(self.height)]

    def inputs(self) -> list[Pointer]:
        return [(self.job.source + row.source).pointer(F32) for row in self._rows()]

    def is_whole(self, size: Pair) -> Value:
        """Return whether so many outputs from each row on can be stored as whole vectors."""
        box = self._placement
        height = (box.height - (size[0] - 1) * box.step_down).maximum(0)
        width = (box.width - (size[1] - 1) * box.step_across).maximum(0)
        inside = (
            (row.result - row.across - box.top).within(height)
            & (row.across - box.left).within(width)
            for row in self._rows()
        )
        return reduce(and_, inside)

    def prefetch(self) -> None:
        job = self.job
        first = job.result.pointer(self.epilogue.result.stored) + self._segment(job, 0).result
        for row in self._rows():
            (first + (self.width - 1) + row.result).prefetch()

    def add_up(
        self, number: Value, inputs: list[Pointer], step: Variable, ahead: Prefetcher
    ) -> None:
        """Multiply the terms of a sum, which start at `step`, and take in its first addend."""
        self.clear()
        end = self.record(number).end
        for steps in (ROUND,) if self.variant.whole_rounds else (ROUND, 1):
            with self.code.repeat(partial(lambda last: step.value <= last, end - steps)):
                if steps == ROUND:
                    ahead.fetch()
                weights = self.header + (step.value + 1) * self.width
                for n in range(steps):
                    row = [first + step.value + n for first in inputs]
                    self._step(row, weights + n * self.width, self.sums)
                step.value += steps
        self.take_in(self.record(number).first_addend)

    def _in_slot(self, slot: Value | int, row: Value | int = 0) -> list[tuple[Variable, Pointer]]:
        first = self.job.workspace.pointer(F32) + (slot * MOST_ROWS + row) * self.width
        totals = (total for sums in self.sums for total in sums)
        return [(total, first + n * self.lanes) for n, total in enumerate(totals)]

    def clear(self) -> None:
        for sums in self.sums:
            for total in sums:
                total.value = total.value.like(0)

    def save(self, slot: Value | int) -> None:
        for total, place in self._in_slot(slot):
            place.store(total.value)

    def take_in(self, slot: Value, first_row: Value | int = 0) -> None:
        for total, place in self._in_slot(slot, first_row):
            total.value += place.load(self.lanes)

    def store_vectors(self) -> None:
        self._store_vectors()

    def store(self) -> None:
        with self.code.either(self.is_whole((1, 1))) as (whole, ragged):
            with whole:
                self._store_vectors()
            with ragged:
                self._store_segments(self.code.index(self.height))
