"""Turns traced steps into programs for any shape that their guards admit, with no planning.

`Reshaper` compiles a trace into a short integer program, and the steps' rows and jobs into a
template of words. For a shape, `interpreter` runs that program, and its results fill the template.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.numba_support import compiled
from packwell_kernels.datatypes import Array
from packwell_kernels.runtime import interpreter
from packwell_kernels.runtime.program import (
    ABSOLUTE,
    ARENA,
    ROW_WORDS,
    Block,
    Field,
    Location,
    Parameter,
    Program,
    Step,
    Table,
    address_of,
    aligned_empty,
    round_up,
)
from packwell_kernels.runtime.symbols import (
    Op,
    Symbol,
    Trace,
    apply,
    bits,
    is_static,
    maximum,
    to_float,
)

BoundStep = tuple[Step, Sequence[Location]]

_BYTE = np.dtype(np.uint8)
_NONE = np.empty(0, np.int64)
# The bases that a word may be relative to. The blocks follow, and parameters count from the end.
_OWN_WORDS, _OWN_TABLES = 0, 1


class _Word(NamedTuple):
    """A word that is an offset from an address, which only a frame knows."""

    offset: int
    base: int


class Template:
    """Collects the words of rows and jobs, and the tables and blocks that they refer to."""

    def __init__(self, trace: Trace, blocks: Sequence[Block] = ()) -> None:
        self.trace, self.blocks = trace, {block: n for n, block in enumerate(blocks)}
        self.words: list[Any] = []
        self.arrays: list[Array] = []
        self.programs: list[tuple[int, int]] = []  # the first word of the rows, and their end
        self.tables: dict[object, tuple[Any, int, int, int]] = {}
        self.table_bytes = self.scratch_bytes = 0

    def add_program(self, steps: Iterable[BoundStep]) -> None:
        rows = []
        for step, places in steps:
            row = [step.kernel, self._word(step.job), step.tasks, step.shared, len(places)]
            row += [word for place in places for word in self._place(place)]
            rows += row + [0] * (ROW_WORDS - len(row))
            self.scratch_bytes = maximum(self.scratch_bytes, step.scratch_bytes)
        self.programs.append((len(self.words), len(self.words) + len(rows)))
        self.words += rows

    def table_offset(self, table: Table) -> int:
        """Where a table lies among a frame's tables. Equal tables are made once."""
        element = _stored(table.element(self.trace.index), table.dtype)
        key = tuple(id(n) if type(n) is Symbol else repr(n) for n in (element, table.length))
        if (key, table.dtype) not in self.tables:
            size = table.dtype.itemsize
            self.tables[key, table.dtype] = element, self.table_bytes, table.length, size
            self.table_bytes += round_up(table.length * size)
        return self.tables[key, table.dtype][1]

    def _place(self, place: Location) -> tuple[int, object]:
        base, offset = place
        if isinstance(base, Block):
            return ARENA, _Word(offset, _OWN_TABLES + 1 + self.blocks[base])
        if isinstance(base, Table):
            return ABSOLUTE, _Word(self.table_offset(base) + offset, _OWN_TABLES)
        if isinstance(base, Parameter):
            return ABSOLUTE, self._word(base[offset:])
        return base, offset

    def _word(self, field: Field) -> object:
        if isinstance(field, Parameter):
            return _Word(field.offset, ~field.number)
        if isinstance(field, np.ndarray) and field.dtype != object:
            self.arrays.append(np.ascontiguousarray(field))
            return address_of(self.arrays[-1])
        if isinstance(field, Table):
            if is_static(field.length, element := field.element(self.trace.index)):
                return self._word(np.full(field.length, element, field.dtype))
            return _Word(self.table_offset(field), _OWN_TABLES)
        if not isinstance(field, np.ndarray | tuple | list):
            return field
        items = field.ravel().tolist() if isinstance(field, np.ndarray) else field
        record = [item if type(item) in (int, Symbol) else self._word(item) for item in items]
        self.words += record
        return _Word(8 * (len(self.words) - len(record)), _OWN_WORDS)


class Reshaper:
    """A compiled template. `results` are further numbers for each frame to report."""

    def __init__(self, template: Template, results: Sequence[int] = ()) -> None:
        trace, words = template.trace, template.words
        self.programs, self._arrays = template.programs, template.arrays
        relative = [(n, word) for n, word in enumerate(words) if type(word) is _Word]
        self.relative = np.array([n for n, _ in relative], np.int32)
        self.bases = np.array([word.base for _, word in relative], np.int32)
        words = [word.offset if type(word) is _Word else word for word in words]
        self.words = np.array([0 if type(word) is Symbol else word for word in words], np.int64)
        self.symbolic = np.array([n for n, w in enumerate(words) if type(w) is Symbol], np.int32)

        registers = _Registers(trace)
        self.sources = registers.of(word for word in words if type(word) is Symbol)
        self.results = registers.of(
            [template.table_bytes, round_up(template.scratch_bytes), *results]
        )
        sizes = registers.of(block.nbytes for block in template.blocks)
        lives = np.array([(block.first, block.last) for block in template.blocks], np.int64)
        self.blocks = np.column_stack([sizes, lives.reshape(-1, 2)])
        self.tables = [
            (registers.code([numbers[0]], varying=True), *registers.of(numbers).tolist())
            for numbers in template.tables.values()
        ]
        self._code = registers.code([each for each in trace.symbols if each.op is Op.GUARD])
        self.inputs, self._registers = len(trace.inputs), np.array(registers.values, np.int64)
        self.size = len(self.words) + self._code.size
        """The words that each frame reads or writes, apart from its tables."""
        self.constant_bytes = sum({id(each): each.nbytes for each in self._arrays}.values())
        """The bytes of the arrays that it keeps alive."""

    def frame(self, inputs: Sequence[int]) -> "Frame | None":
        """Compute all sizes from the trace's inputs, as `bits`. Return None if a guard fails."""
        registers = self._registers.copy()
        registers[: self.inputs] = inputs
        address, code = address_of(registers), self._code
        if not compiled(interpreter.evaluate)(address, address_of(code), len(code)):
            return None
        return Frame(self, registers, address)


class Frame:
    """The sizes at one shape. Check them against the limits, and then ask for the programs."""

    def __init__(self, reshaper: Reshaper, registers: Array, address: int) -> None:
        self._reshaper, self._registers, self._address = reshaper, registers, address
        self.table_bytes, self.scratch_bytes, *self.results = registers[reshaper.results].tolist()
        count = len(reshaper.blocks)
        self._bases, self.arena_bytes = np.zeros(2 + 2 * count, np.int64), 0
        self.block_offsets = self._bases[2:]
        self._tables: Array | None = None
        if count:
            offsets, blocks = address_of(self.block_offsets), address_of(reshaper.blocks)
            lay_out = compiled(interpreter.lay_out)
            self.arena_bytes = lay_out(address, blocks, count, offsets, offsets + 8 * count)

    def programs(self, parameters: Array = _NONE) -> tuple[list[Program], Array | None]:
        """Fill the tables and the template. Return the programs, and the tables' memory.

        `parameters` are their addresses. The programs do not keep that memory alive. Once a frame
        has given programs, any number of threads may ask it for those of other parameters.
        """
        reshaper, words = self._reshaper, self._reshaper.words.copy()
        if reshaper.tables and self._tables is None:
            self._tables = self._tabulate()
        tables = self._tables
        words[reshaper.symbolic] = self._registers.take(reshaper.sources)
        bases = np.concatenate([self._bases, parameters[::-1]])
        bases[_OWN_WORDS] = address_of(words)
        words[reshaper.relative] += bases.take(reshaper.bases)
        return [
            Program(words[start:end].reshape(-1, ROW_WORDS), self.scratch_bytes, (reshaper, tables))
            for start, end in reshaper.programs
        ], tables

    def _tabulate(self) -> Array:
        tables, index = aligned_empty([self.table_bytes], _BYTE), self._reshaper.inputs
        self._bases[_OWN_TABLES] = start = address_of(tables)
        for code, element, *numbers in self._reshaper.tables:
            offset, length, size = map(self._registers.item, numbers)
            replay = self._address, address_of(code), len(code), index, element
            compiled(interpreter.tabulate)(*replay, start + offset, length, size)
        return tables


def program_of(steps: Iterable[BoundStep]) -> Program:
    """The program of steps that hold no symbols."""
    (template := Template(Trace())).add_program(steps)
    frame = Reshaper(template).frame(())
    assert frame
    return frame.programs()[0][0]


def prepare() -> None:
    for entry in (interpreter.evaluate, interpreter.tabulate, interpreter.lay_out):
        compiled(entry)


class _Registers:
    """Gives a register to each number that is asked for, and to those that it is computed from."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._numbers: dict[object, int] = {}
        self.values: list[int] = []
        self.of([*trace.inputs, trace.index])

    def of(self, numbers: Iterable[Any]) -> Array:
        return np.array([self._register(number) for number in numbers], np.int32)

    def code(self, roots: Sequence[Any], varying: bool = False) -> Array:
        """The instructions for `roots`: those that vary in a table, or else all the others."""
        needed, code = {id(root) for root in roots}, []
        symbols = self._trace.varying if varying else self._trace.symbols
        for symbol in reversed(symbols):
            wanted = id(symbol) in needed or (not varying and id(symbol) in self._numbers)
            if wanted and symbol.op is not Op.INPUT:
                needed.update(map(id, symbol.operands))
                registers = [*map(self._register, (symbol, *symbol.operands)), 0, 0]
                code.append([symbol.op, *registers][: interpreter.INSTRUCTION_WORDS])
        return np.array(code[::-1], np.int32)

    def _register(self, number: Any) -> int:
        is_symbol = type(number) is Symbol
        key = id(number) if is_symbol else (bits(number),)
        if key not in self._numbers:
            self._numbers[key] = len(self.values)
            self.values.append(0 if is_symbol else bits(number))
        return self._numbers[key]


def _stored(element: Any, dtype: np.dtype[Any]) -> Any:
    """The number whose low bytes are `element` as `dtype`."""
    if type(element) is not Symbol:
        return int(np.array(element, dtype).view(f"i{dtype.itemsize}"))
    if dtype.kind != "f":
        return element
    assert dtype.itemsize > 2
    return apply(Op.F32_BITS, to_float(element)) if dtype.itemsize == 4 else to_float(element)
