"""Defines the commands that list, promote, roll back, pull and delete a server's models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from packwell.cli import output
from packwell.cli.options import calls_server, keep_option, option, version_or

if TYPE_CHECKING:
    from packwell import Client

_SHOWN_VERSIONS = 6
_DETAILS = ("TASK", "PRECISION", "BASE", "SIZE", "READY")


@click.command("list")
@click.argument("name", required=False)
@calls_server
def list_models(client: "Client", name: str | None, as_json: bool) -> None:
    """Show each model at its default version, or each version of one model."""
    headings: Sequence[str]
    if name is None:
        models = client.models()
        headings = ("MODEL", "DEFAULT", "VERSIONS", *_DETAILS)
        rows = [(m["name"], _default(m), _numbers(m["versions"]), *_details(m)) for m in models]
    else:
        default = client.model(name)
        models = [client.model(name, version) for version in default["versions"]]
        marks = {default["version"]: "promoted" if default["promoted"] else "latest"}
        headings = ("VERSION", "DEFAULT", *_DETAILS)
        rows = [(m["version"], marks.get(m["version"], "-"), *_details(m)) for m in models]
    if as_json:
        output.print_json({"models": models})
    else:
        output.print_table(headings, rows)


@click.command()
@click.argument("name")
@click.argument("version", type=version_or("latest"), metavar="VERSION|latest")
@calls_server
def promote(client: "Client", name: str, version: Any, as_json: bool) -> None:
    """Have a version answer the calls that name none, whatever is pushed later.

    With `latest`, the highest version does again.
    """
    _print_default(client.promote(name, version), as_json)


@click.command()
@click.argument("name")
@calls_server
def rollback(client: "Client", name: str, as_json: bool) -> None:
    """Promote the version that answered before the default one did."""
    _print_default(client.rollback(name), as_json)


@click.command()
@click.argument("name")
@click.argument("path", type=click.Path(path_type=Path))
@option("--version", type=click.IntRange(1), help="By default, the default version.")
@calls_server
def pull(client: "Client", name: str, path: Path, version: int | None, as_json: bool) -> None:
    """Write what was pushed to PATH, as an ONNX file or a folder. Nothing is overwritten."""
    with output.progress_bar(name, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        pulled = client.pull_model(name, path, version=version, progress=bar.update)
    if as_json:
        output.print_json(pulled)
    else:
        click.echo(output.printable(f"{name} version {pulled['version']} is in {pulled['path']}"))


@click.command()
@click.argument("name")
@option("--version", type=click.IntRange(1), help="Only this version.")
@keep_option
@calls_server
def delete(
    client: "Client", name: str, version: int | None, keep: int | None, as_json: bool
) -> None:
    """Delete a model with all its versions, or only one version, or only the old ones."""
    before = client.model(name)["versions"]
    client.delete_model(name, version, keep=keep)
    kept = client.model(name)["versions"] if keep else []
    deleted = [version] if version else [number for number in before if number not in kept]
    if as_json:
        output.print_json({"name": name, "deleted": deleted})
    else:
        click.echo(f"Deleted versions of {name}: {_numbers(deleted) or 'none'}")


def _print_default(model: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.print_json(model)
        return
    until = "until another is promoted" if model["promoted"] else "until the next push"
    click.echo(f"{model['name']} version {model['version']} answers calls, {until}")


def _default(model: dict[str, Any]) -> str:
    return f"{model['version']} ({'promoted' if model['promoted'] else 'latest'})"


def _numbers(versions: Sequence[int]) -> str:
    shown = ",".join(map(str, versions[-_SHOWN_VERSIONS:]))
    return f"...,{shown} ({len(versions)})" if len(versions) > _SHOWN_VERSIONS else shown


def _details(model: dict[str, Any]) -> tuple[object, ...]:
    adapter = model.get("adapter", {})
    return (
        model.get("task", {}).get("kind", "tensors").replace("_", " "),
        model["precision"] or "-",
        f"{adapter['base']}:{adapter['base_version']}" if adapter.get("base") else "-",
        output.size(model["cache"]["bytes"]),
        "yes" if model["ready"] else "no",
    )
