"""Times each node within whole runs, so that caches are as warm as they really are."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

import packwell as pw
from benchmarks.timing import print_table
from packwell.graph.plan import execution_plan, runner
from packwell_kernels.runtime.program import JOB, KERNEL, LOOP, Program


def node_seconds(
    path: Path, feeds: Mapping[str, np.ndarray], threads: int, rounds: int
) -> tuple[dict[str, float], pw.Model]:
    """Return each node's best time by its label, the rare path's included, and the model."""
    timer = _Timer(threads)
    with timer.watching():
        model, best = pw.Model(path, pool=timer), {}
        for _ in range(rounds + 1):
            timer.seconds.clear()
            model.run(feeds)
            best = {label: min(t, best.get(label, t)) for label, t in timer.seconds.items()}
    return best, model


def print_profile(name: str, seconds: Mapping[str, float]) -> None:
    print(f"\n{name}: {sum(seconds.values()) * 1e3:.2f} ms\n")
    print_table(["Node", "Microseconds"], ([n, f"{t * 1e6:.0f}"] for n, t in seconds.items()))


class _Timer(pw.ThreadPool):
    """Runs a program one step at a time. A loop and its body count as one."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seconds: dict[str, float] = defaultdict(float)
        self._labels: Iterator[str] = iter(())

    def run(self, program: Program, *arguments: object) -> None:
        row = 0
        while row < len(program.table):
            kernel, job = program.table[row, [KERNEL, JOB]].tolist()
            count = 1 + (ctypes.c_int64.from_address(job).value if kernel == LOOP else 0)
            label, *_ = islice(self._labels, count)
            step = program._replace(table=program.table[row : row + count])
            self._timed(label, super().run, step, *arguments)
            row += count

    def watching(self) -> ExitStack:
        """Learn each plan's labels as it starts, and time what Python computes."""
        run, within, between = execution_plan.RegionPlan.run, execution_plan._call, runner._call

        def run_plan(plan: execution_plan.RegionPlan, *arguments: object) -> object:
            self._labels = iter(plan.labels)
            return run(plan, *arguments)

        def call_between(label: str, *arguments: object) -> object:
            return self._timed(label, between, label, *arguments)

        stack = ExitStack()
        stack.enter_context(patch.object(execution_plan.RegionPlan, "run", run_plan))
        stack.enter_context(
            patch.object(
                execution_plan,
                "_call",
                lambda call, *rest: self._timed(call.label, within, call, *rest),
            )
        )
        stack.enter_context(patch.object(runner, "_call", call_between))
        return stack

    def _timed(self, label: str, function: Callable[..., object], *arguments: object) -> object:
        started = time.perf_counter()
        result = function(*arguments)
        self.seconds[label] += time.perf_counter() - started
        return result
