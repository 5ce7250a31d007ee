"""Defines the commands that back a store up to a bucket, restore it, and tidy a bucket."""

from datetime import timedelta
from pathlib import Path

import click

from packwell.cli import output
from packwell.cli.options import json_option, open_store, option, read_only_option, store_option
from packwell.errors import InvalidState


@click.command()
@click.argument("url")
@store_option
@read_only_option
@json_option
def backup(url: str, store_path: Path, read_only: bool, as_json: bool) -> None:
    """Copy a store, which may be in use, to a bucket. Only what is new is sent."""
    from packwell.store import back_up, read_identity

    if identity := read_identity(store_path):
        raise InvalidState(
            f"{store_path} is only a cache of {identity.url}: copy that with `packwell restore`"
        )
    with open_store(store_path, read_only) as store, output.progress_reporter("backup") as progress:
        done = back_up(store, url, progress=progress)
    if as_json:
        output.print_json(done._asdict())
    else:
        click.echo(f"The backup has {done.versions} versions; {output.size(done.sent_bytes)} sent")


@click.command()
@click.argument("url")
@store_option
@json_option
def restore(url: str, store_path: Path, as_json: bool) -> None:
    """Make a new store of a backup, or of a bucket that hosts are using."""
    from packwell.store import restore as restore_store

    with output.progress_reporter("restore") as progress:
        versions = restore_store(url, store_path, progress=progress)
    if as_json:
        output.print_json({"versions": versions})
    else:
        click.echo(output.printable(f"{store_path} has {versions} versions"))


@click.command("gc")
@click.argument("url")
@option(
    "--grace-seconds",
    type=click.IntRange(0, 10**9),
    default=86400,
    metavar="N",
    help="Keep what was written or in use within this time.",
)
@option("--dry-run", is_flag=True, help="Only count.")
@json_option
def collect(url: str, grace_seconds: int, dry_run: bool, as_json: bool) -> None:
    """Remove a bucket's files that no version needs. Hosts may be pushing meanwhile."""
    from packwell.store import collect_garbage

    with output.progress_reporter("gc") as progress:
        grace = timedelta(seconds=grace_seconds)
        done = collect_garbage(url, grace, dry_run=dry_run, progress=progress)
    if as_json:
        output.print_json(done._asdict())
    else:
        action, size = "Would remove" if dry_run else "Removed", output.size(done.removed_bytes)
        click.echo(f"{action} {done.removed} files of {size}; {done.kept} stay")
