"""`packwell cache`, which maintains a store's caches, whether or not a server is using them."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from packwell.cli import output
from packwell.cli.options import FINALIZATION, json_option, option, store_option
from packwell.errors import NotFound

if TYPE_CHECKING:
    from packwell.cache import CacheStats
    from packwell.store import Store

# The exit statuses of `verify`, as fsck has them.
_REPAIRED, _DAMAGED = 1, 4

_read_only_option = option("--read-only", is_flag=True, help="Never write to the store.")


@click.group()
def cache() -> None:
    """Look after a store's caches. A server may be using it meanwhile."""


@cache.command("list")
@store_option
@_read_only_option
@json_option
def list_caches(store: Path, read_only: bool, as_json: bool) -> None:
    """Show each cache's state and counters."""
    with _open(store, read_only) as opened:
        found = opened.caches.all_stats()
    if as_json:
        output.emit({"caches": as_documents(found)})
    else:
        show(found)


@cache.command()
@click.argument("name", required=False)
@store_option
@_read_only_option
@json_option
def verify(name: str | None, store: Path, read_only: bool, as_json: bool) -> None:
    """Check the checksums in one cache or all, and rebuild damaged entries.

    The exit status is 0 if all was sound, 1 if damage was repaired, and 4 if some remains.
    """
    from packwell.store import verify as verify_store

    with _open(store, read_only) as opened, output.steps("verify") as progress:
        problems = verify_store(opened, name, progress=progress)
    if as_json:
        output.emit({"problems": [asdict(problem) for problem in problems]})
    elif problems:
        rows = [
            (
                p.cache,
                p.kind,
                p.key[:16],
                p.reason,
                "yes" if p.repaired else "no",
                " ".join(p.users),
            )
            for p in problems
        ]
        output.table(("CACHE", "KIND", "KEY", "PROBLEM", "REPAIRED", "USED BY"), rows)
    else:
        click.echo("No damage found.")
    if problems:
        sys.exit(_REPAIRED if all(problem.repaired for problem in problems) else _DAMAGED)


@cache.command()
@click.argument("name", default="default")
@store_option
@json_option
def prune(name: str, store: Path, as_json: bool) -> None:
    """Remove the entries that nothing uses."""
    with _open(store) as opened:
        _report(name, opened.caches.prune(name), as_json)


@cache.command()
@click.argument("name", default="default")
@option("--kind", type=FINALIZATION, required=True, help="Refuse new weights, or all weights.")
@store_option
@json_option
def finalize(name: str, kind: str, store: Path, as_json: bool) -> None:
    """Stop a cache from growing. It cannot be undone."""
    with _open(store) as opened:
        _report(name, opened.caches.finalize(name, kind), as_json)


def show(caches: Mapping[str, "CacheStats"]) -> None:
    rows = [
        (name, s.state, s.entries, *map(output.size, (s.bytes, s.bytes_saved)), s.hits, s.misses)
        for name, s in caches.items()
    ]
    output.table(("CACHE", "STATE", "ENTRIES", "STORED", "SAVED", "HITS", "MISSES"), rows)


def as_documents(caches: Mapping[str, "CacheStats"]) -> list[object]:
    from packwell.server.http import response_schemas as schemas

    return [schemas.cache(name, stats) for name, stats in caches.items()]


def _report(name: str, stats: "CacheStats", as_json: bool) -> None:
    if as_json:
        output.emit(as_documents({name: stats})[0])
    else:
        show({name: stats})


def _open(path: Path, read_only: bool = False) -> "Store":
    from packwell.store import Store

    if not Store.exists(path):
        raise NotFound(f"there is no store in {path}; name one with --store")
    return Store(path, read_only=read_only)
