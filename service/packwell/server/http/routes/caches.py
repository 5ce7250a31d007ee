"""Serves the routes under /api/v1/caches."""

from typing import Annotated, NotRequired, cast

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.cache import EntryInfo
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.listing import listing
from packwell.server.http.parameters import DIGITS, After, Limit, Name, next_page, only_creates
from packwell.server.http.request_schemas import CacheDefinition, Finalization
from packwell.server.http.routing import CurrentRequest, CurrentWorker, Routes

routes = Routes("Caches", example_name="staging")

_CACHE_PATH = "/api/v1/caches/{name}"


class Caches(TypedDict):
    caches: list[schemas.Cache]
    next: NotRequired[str | None]


class Entries(TypedDict):
    entries: list[EntryInfo]
    next: str | None


@routes.add(f"PUT {_CACHE_PATH}", Role.CHANGE)
async def put_cache(
    request: CurrentRequest, name: Name, definition: CacheDefinition
) -> schemas.Cache:
    """Create a cache, or set its size limit."""
    create_only = only_creates(request.headers)
    stats = await request.worker.changes.call(
        request.management.put_cache, name, definition.max_bytes, create_only
    )
    return schemas.cache(name, stats)


@routes.add("GET /api/v1/caches", Role.READ)
async def list_caches(worker: CurrentWorker, limit: Limit = None, after: After = "") -> Caches:
    """List the caches by name."""
    all_stats = await worker.reads.call(worker.store.caches.all_stats)
    names = [name for name in all_stats if name > after]
    caches = [schemas.cache(name, all_stats[name]) for name in names[:limit]]
    return cast(Caches, {"caches": caches, **next_page(names, limit)})


@routes.add(f"GET {_CACHE_PATH}", Role.READ)
async def describe_cache(worker: CurrentWorker, name: Name) -> schemas.Cache:
    """Return a cache's state and counters."""
    return schemas.cache(name, await worker.reads.call(worker.store.caches.stats, name))


@routes.add(f"GET {_CACHE_PATH}/entries", Role.READ, response_model=Entries)
async def list_entries(
    request: CurrentRequest,
    name: Name,
    limit: Annotated[int, Query(ge=1, le=10000, description="Entries on a page."), DIGITS] = 1000,
    after: After = "",
) -> Response:
    """List a page of a cache's entries by key, with the operators and models that use each."""
    worker = request.worker
    entries = await worker.reads.call(
        worker.store.caches.entries, name, after=after, limit=limit + 1
    )
    page = next_page((entry.key for entry in entries), limit)
    return await listing(request, "entries", entries[:limit], page)


@routes.add(f"POST {_CACHE_PATH}/finalize", Role.CHANGE)
async def finalize_cache(request: CurrentRequest, name: Name, body: Finalization) -> schemas.Cache:
    """Stop the cache from taking new weights (`soft`), or any (`hard`). It cannot be undone."""
    stats = await request.worker.changes.call(request.management.finalize_cache, name, body.kind)
    return schemas.cache(name, stats)


@routes.add(f"POST {_CACHE_PATH}/prune", Role.CHANGE)
async def prune_cache(request: CurrentRequest, name: Name) -> schemas.Cache:
    """Remove the entries that nothing uses."""
    return schemas.cache(
        name, await request.worker.changes.call(request.management.prune_cache, name)
    )


@routes.add(f"DELETE {_CACHE_PATH}", Role.CHANGE, status_code=204)
async def delete_cache(request: CurrentRequest, name: Name) -> None:
    """Delete a cache that nothing uses. `default` comes back, open and empty."""
    await request.worker.changes.call(request.management.delete_cache, name)
