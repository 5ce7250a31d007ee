"""Divides the output rows of a batch among the tasks of a spatial kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.values import Value


class OutputRow(NamedTuple):
    image: Value
    y: Value


@contextmanager
def task_rows(code: FunctionBuilder, job: Any) -> Iterator[OutputRow]:
    """Loop over this task's rows. The job has the fields `images`, `height` and `tasks`."""
    index, rows = code.arguments[2], job.images * job.height
    with code.loop(rows * (index + 1) // job.tasks, start=rows * index // job.tasks) as row:
        yield OutputRow(row // job.height, row % job.height)
