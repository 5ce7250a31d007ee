"""Finds the most multiply-adds that a core can do, with a loop that touches no memory."""

from collections.abc import Callable
from functools import partial

import packwell as pw
from packwell.operators import find_target
from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32
from packwell_kernels.runtime.program import Step
from packwell_kernels.runtime.reshape import program_of

_SUMS, _ROUNDS = 12, 200_000


@generated
def _spin(code: FunctionBuilder) -> None:
    memory, lanes = code.arguments[0].pointer(F32), code.target.lanes
    factor, *starts = ((memory + n * lanes).load(lanes) for n in range(_SUMS + 1))
    sums = [Variable(start) for start in starts]
    with code.loop(_ROUNDS):
        for total in sums:
            total.value = total.value.multiply_add(factor, factor)
    for position, total in enumerate(sums):
        (memory + position * lanes).store(total.value)


def prepare(pool: pw.ThreadPool) -> tuple[Callable[[], object], int]:
    """Return a call that keeps every thread at the limit, and how many multiply-adds it does."""
    target = find_target()
    zeros = [0] * (_SUMS + 1) * target.lanes
    program = program_of([(Step(_spin(target).address, zeros, pool.threads), [])])
    return partial(pool.run, program, []), pool.threads * _ROUNDS * _SUMS * target.lanes
