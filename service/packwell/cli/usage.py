"""Defines `packwell usage`, which says how much each key has called each model."""

from typing import TYPE_CHECKING, Any

import click

from packwell.cli import output
from packwell.cli.options import calls_server, option
from packwell.wire import usage_csv

if TYPE_CHECKING:
    from packwell import Client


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
    elif as_csv:
        click.echo(usage_csv.dumps(rows), nl=False)
    else:
        headings = [column.replace("_", " ").upper() for column in usage_csv.COLUMNS]
        output.print_table(headings, list(map(usage_csv.cells, rows)))
