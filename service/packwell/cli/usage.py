"""Defines `packwell usage`, which says how much each key has called each model."""

import csv
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from packwell.cli import output
from packwell.cli.options import calls_server, option

if TYPE_CHECKING:
    from packwell import Client

_COLUMNS = ("hour", "key", "model", "requests", "failures", "tokens", "compute_seconds")
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(rf"[-\d].*|true|false|({_MONTHS})[-.]?\d[-.\d]*", re.IGNORECASE)


@click.command()
@option("--key", group="usage", help="Only this key's calls.")
@option("--model", group="usage", help="Only this model's.")
@option("--since", group="usage", metavar="TIME", help="Such as 2027-01-01, in UTC.")
@option("--until", group="usage", metavar="TIME", help="Only the hours that start before this.")
@option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@calls_server
def usage(client: "Client", as_csv: bool, as_json: bool, **selection: Any) -> None:
    """Show the inference calls by hour, key and model. A key is shown only its own."""
    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json")
    rows = client.usage(**selection)
    if as_json:
        output.print_json({"usage": rows})
        return
    for row in rows:
        row["compute_seconds"] = f"{row['compute_seconds']:.6f}"
    if as_csv:
        writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {n: _as_text(row[n]) for n in ("key", "model")} for row in rows)
    else:
        headings = [column.replace("_", " ").upper() for column in _COLUMNS]
        output.print_table(headings, [[row[column] for column in _COLUMNS] for row in rows])


def _as_text(name: str) -> str:
    """Put an apostrophe, which no name holds, before one that a spreadsheet would convert."""
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name
