"""Defines `packwell cache`, which maintains a store's caches, even while a server uses them."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from packwell.cli import output
from packwell.cli.options import (
    FINALIZATION,
    json_option,
    open_store,
    option,
    read_only_option,
    store_option,
)

if TYPE_CHECKING:
    from packwell.cache import CacheStats

# `verify` exits with the statuses that fsck does.
_EXIT_REPAIRED = 1
_EXIT_DAMAGED = 4


@click.group()
def cache() -> None:
    """Look after a store's caches. A server may be using it meanwhile."""


@cache.command("list")
@store_option
@read_only_option
@json_option
def list_caches(store_path: Path, read_only: bool, as_json: bool) -> None:
    """Show each cache's state and counters."""
    with open_store(store_path, read_only) as store:
        caches = store.caches.all_stats()
    if as_json:
        output.print_json({"caches": describe_caches(caches)})
    else:
        print_caches(caches)


@cache.command()
@click.argument("name", required=False)
@store_option
@read_only_option
@json_option
def verify(name: str | None, store_path: Path, read_only: bool, as_json: bool) -> None:
    """Check the checksums in one cache or all, and rebuild damaged entries.

    The exit status is 0 if all was sound, 1 if damage was repaired, and 4 if some remains.
    """
    from packwell.store import verify as verify_store

    with (
        open_store(store_path, read_only) as store,
        output.progress_reporter("verify") as progress,
    ):
        problems = verify_store(store, name, progress=progress)
    if as_json:
        output.print_json({"problems": [asdict(problem) for problem in problems]})
    elif problems:
        rows = []
        for problem in problems:
            repaired = "yes" if problem.repaired else "no"
            users = " ".join(problem.users)
            rows.append(
                (problem.cache, problem.kind, problem.key[:16], problem.reason, repaired, users)
            )
        output.print_table(("CACHE", "KIND", "KEY", "PROBLEM", "REPAIRED", "USED BY"), rows)
    else:
        click.echo("No damage found.")
    if problems:
        sys.exit(_EXIT_REPAIRED if all(problem.repaired for problem in problems) else _EXIT_DAMAGED)


@cache.command()
@click.argument("name", default="default")
@store_option
@json_option
def prune(name: str, store_path: Path, as_json: bool) -> None:
    """Remove the entries that nothing uses."""
    with open_store(store_path) as store:
        _print_cache(name, store.caches.prune(name), as_json)


@cache.command()
@click.argument("name", default="default")
@option("--kind", type=FINALIZATION, required=True, help="Refuse new weights, or all weights.")
@store_option
@json_option
def finalize(name: str, kind: str, store_path: Path, as_json: bool) -> None:
    """Stop a cache from growing. It cannot be undone."""
    with open_store(store_path) as store:
        _print_cache(name, store.caches.finalize(name, kind), as_json)


def print_caches(caches: Mapping[str, "CacheStats"]) -> None:
    """Print a table with a row for each cache."""
    rows = []
    for name, stats in caches.items():
        stored, saved = output.size(stats.bytes), output.size(stats.bytes_saved)
        rows.append((name, stats.state, stats.entries, stored, saved, stats.hits, stats.misses))
    output.print_table(("CACHE", "STATE", "ENTRIES", "STORED", "SAVED", "HITS", "MISSES"), rows)


def describe_caches(caches: Mapping[str, "CacheStats"]) -> list[object]:
    """Return each cache as the HTTP API describes it."""
    from packwell.server.http import response_schemas

    return [response_schemas.cache(name, stats) for name, stats in caches.items()]


def _print_cache(name: str, stats: "CacheStats", as_json: bool) -> None:
    if as_json:
        output.print_json(describe_caches({name: stats})[0])
    else:
        print_caches({name: stats})
