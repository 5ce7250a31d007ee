"""Writes rows of usage as CSV, in which a spreadsheet takes every name for text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

COLUMNS = ("hour", "key", "model", "requests", "failures", "tokens", "compute_seconds")

_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(rf"[-\d].*|true|false|({_MONTHS})[-.]?\d[-.\d]*", re.IGNORECASE)


def cells(row: Mapping[str, Any]) -> list[Any]:
    """Return a row's values in the order of `COLUMNS`, with its time to the microsecond."""
    return [*(row[column] for column in COLUMNS[:-1]), f"{row['compute_seconds']:.6f}"]


def dumps(rows: Iterable[Mapping[str, Any]], *, with_heading: bool = True) -> str:
    """Return a line for each row."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    if with_heading:
        writer.writerow(COLUMNS)
    for hour, key, model, *counts in map(cells, rows):
        writer.writerow([hour, _as_text(key), _as_text(model), *counts])
    return text.getvalue()


def _as_text(name: str) -> str:
    """Put an apostrophe, which no name holds, before one that a spreadsheet would convert."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name
