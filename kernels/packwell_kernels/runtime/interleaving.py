"""Joins independent steps into one whose tasks take a share of each, to meet in the same cache."""

from collections.abc import Sequence
from functools import reduce

from packwell_kernels.codegen.numba_support import NativeTask, call, load_word
from packwell_kernels.runtime.program import Field, Step
from packwell_kernels.runtime.symbols import either, maximum


def interleaved(steps: Sequence[Step]) -> Step:
    tasks, scratch = (
        reduce(maximum, (getattr(s, name) for s in steps)) for name in ("tasks", "scratch_bytes")
    )
    parts: list[Field] = [[step.kernel, step.job, step.tasks] for step in steps]
    shared = reduce(either, (step.shared for step in steps))
    return Step(run_shares.address, [tasks, len(steps), *parts], tasks, scratch, shared)


@NativeTask
def run_shares(job: int, operands: int, index: int, scratch: int) -> None:
    for number in range(load_word(job, 1)):
        part = load_word(job, 2 + number)
        own, shares = load_word(part, 2), load_word(job, 0)
        for task in range(own * index // shares, own * (index + 1) // shares):
            call(load_word(part, 0), load_word(part, 1), operands, task, scratch)
