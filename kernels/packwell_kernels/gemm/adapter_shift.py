"""Adds to each row of a matrix the shift of its adapter, for a bias that is no layer's."""

from functools import partial
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.numba_support import NativeTask, call, load_word, move, read_record
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Value
from packwell_kernels.gemm.adapter_table import LINE, PART_BYTES, Part, list_parts
from packwell_kernels.runtime.program import Field, Step, Word, round_up
from packwell_kernels.targets import Target


class _Job(NamedTuple, Generic[Word]):
    shift_part: Word
    slot: Word
    rows: Word
    width: Word
    padded_width: Word


def adapter_shift_step(target: Target, slot: int, rows: int, width: int) -> Step:
    """Plan a step on a dense f32 matrix, the result, and the table of the run's adapters."""
    job = _Job[Field](_shift_part(target).address, slot, rows, width, round_up(width, LINE))
    return Step(_shift_rows.address, job, 1, rows * PART_BYTES)


@NativeTask
def _shift_rows(job_address: int, operands: int, _index: int, parts: int) -> None:
    job = read_record(_Job, job_address)
    move(load_word(operands, 1), load_word(operands, 0), 4 * job.rows * job.width)
    end = list_parts(load_word(operands, 2), job.slot, job.rows, 0, job.rows, parts)
    for part in range(parts, end, PART_BYTES):
        if read_record(Part, part).affine:
            call(job.shift_part, job_address, operands, part)


@partial(generated, arity=3)
def _shift_part(code: FunctionBuilder) -> None:
    job = code.record(_Job[Value], code.arguments[0])
    part = code.record(Part[Value], code.arguments[2])
    x, result = code.operand(0, F32), code.operand(1, F32)
    shifts = part.affine.pointer(F32) + job.padded_width
    with code.loop(part.end_row, start=part.first_row) as row:

        def shift(column: Value, lanes: int) -> None:
            place = row * job.width + column
            result[place] = (x + place).load(lanes) + (shifts + column).load(lanes)

        code.for_each_vector(job.width, code.target.lanes, shift)
