"""Defines `packwell keys`, which manages the keys of a running server's tenants."""

from typing import TYPE_CHECKING, Any

import click

from packwell.cli import output
from packwell.cli.options import Command, calls_server, option

if TYPE_CHECKING:
    from packwell import Client

_LIMITS = ("requests_per_second", "max_bytes", "expires")


def _rights_options(command: Command) -> Command:
    """Add the flags that say what a key may do. `serve` has the variable PACKWELL_MODELS."""
    patterns: dict[str, Any] = {"multiple": True, "metavar": "PATTERNS"}
    for add in (
        option("--expires", group="key", metavar="TIME", help="Such as 2027-06-30, in UTC."),
        option("--max-bytes", group="key", type=click.IntRange(0), help="What it may store."),
        option("--requests-per-second", group="key", type=float, help="Its rate."),
        option("--bases", group="key", **patterns, help="Names that it may call and build on."),
        option("--push/--no-push", group="key", default=None, help="Let it push and pull."),
        option("--models", group="key", **patterns, help="Its names, with * for any text."),
    ):
        command = add(command)
    return command


def _given_rights(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the rights that have a flag. Patterns may be repeated, or have commas between."""
    rights = {name: value for name, value in flags.items() if value not in (None, ())}
    for name in rights.keys() & {"models", "bases"}:
        patterns = (pattern.strip() for pattern in ",".join(rights[name]).split(","))
        rights[name] = list(filter(None, patterns))
    return rights


@click.group()
def keys() -> None:
    """Give tenants keys, which have only their own models. It takes the admin token."""


@keys.command()
@click.argument("name")
@_rights_options
@calls_server
def create(client: "Client", name: str, as_json: bool, **flags: Any) -> None:
    """Create a key, and print its token, which cannot be shown again."""
    rights = _given_rights(flags)
    if not (rights.get("models") or rights.get("bases")):
        raise click.UsageError("give the key's names with --models, or --bases")
    key = client.create_key(name, rights.pop("models", []), **rights)
    if as_json:
        output.print_json(key)
    else:
        click.echo(f"The token of {name} follows. It cannot be shown again.", err=True)
        click.echo(key["token"])


@keys.command()
@click.argument("name")
@_rights_options
@option(
    "--unset",
    group="key",
    multiple=True,
    type=click.Choice([limit.replace("_", "-") for limit in _LIMITS]),
    help="A limit to lift. It may be repeated.",
)
@calls_server
def update(
    client: "Client", name: str, unset: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Change what the flags name of a key's rights. It keeps its token."""
    lifted = dict.fromkeys(limit.replace("-", "_") for limit in unset)
    key = client.update_key(name, **(lifted | _given_rights(flags)))
    if as_json:
        output.print_json(key)
    else:
        _print_keys([key])


@keys.command("list")
@calls_server
def list_keys(client: "Client", as_json: bool) -> None:
    """Show each key's rights."""
    if as_json:
        output.print_json({"keys": client.keys()})
    else:
        _print_keys(client.keys())


@keys.command()
@click.argument("name")
@calls_server
def revoke(client: "Client", name: str, as_json: bool) -> None:
    """Stop a key at once. Its models and its usage stay."""
    client.revoke_key(name)
    if as_json:
        output.print_json({"revoked": name})
    else:
        click.echo(f"Revoked {name}")


def _print_keys(described: list[dict[str, Any]]) -> None:
    rows = [
        (
            key["name"],
            ",".join(key["models"]) or "-",
            "yes" if key["push"] else "no",
            ",".join(key["bases"]) or "-",
            f"{key['requests_per_second']:g}/s" if key["requests_per_second"] else "-",
            "-" if key["max_bytes"] is None else output.size(key["max_bytes"]),
            key["expires"] or "-",
        )
        for key in described
    ]
    output.print_table(("KEY", "MODELS", "PUSH", "BASES", "RATE", "MAX BYTES", "EXPIRES"), rows)
