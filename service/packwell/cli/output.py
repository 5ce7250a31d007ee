"""Prints the commands' results on stdout, and their progress on stderr."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from packwell.progress import Progress

_SHOWN_LABELS = 12


def print_json(value: object) -> None:
    from packwell.wire.documents import dumps

    click.echo(dumps(value))


def size(nbytes: int) -> str:
    """Format a number of bytes in the largest binary unit that it fills, such as "1.5 MiB"."""
    for unit, unit_bytes in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(nbytes) >= unit_bytes:
            return f"{nbytes / unit_bytes:.1f} {unit}"
    return f"{nbytes} B"


def printable(text: object) -> str:
    """Escape control characters. Names come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def task_summary(task: Mapping[str, Any]) -> str:
    """Describe a model's task and its labels in one line."""
    line: str = task["kind"].replace("_", " ")
    if labels := task["labels"]:
        shown = ", ".join(labels[:_SHOWN_LABELS]) + (", ..." if labels[_SHOWN_LABELS:] else "")
        line += f"; labels: {shown}; problem type: {task['problem_type'] or 'the default'}"
    return line


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def progress_bar(label: str, **options: Any) -> Any:
    """Return a tqdm progress bar, which is drawn only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=label, disable=None, leave=False, **options)


@contextmanager
def progress_reporter(label: str) -> Iterator[Progress]:
    """Show a progress bar, and yield the callback through which the library moves it."""
    with progress_bar(label, unit="") as bar:

        def report(done: int, total: int, item: str) -> None:
            bar.total = total
            bar.n = done
            bar.set_postfix_str(printable(item))

        yield report
