"""What the commands print: results on stdout, and progress on stderr."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click


def emit(value: object) -> None:
    from packwell.wire.documents import dumps

    click.echo(dumps(value))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def plain(text: object) -> str:
    """Escape control characters. Names come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[plain(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def bar(label: str, **details: Any) -> Any:
    """A progress bar, drawn only on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=label, disable=None, leave=False, **details)


@contextmanager
def steps(label: str) -> Iterator[Callable[[int, int, str], None]]:
    """A bar for work that reports (done, total, what is being worked on)."""
    with bar(label, unit="") as progress:

        def report(done: int, total: int, what: str) -> None:
            progress.total, progress.n = total, done
            progress.set_postfix_str(plain(what))

        yield report
