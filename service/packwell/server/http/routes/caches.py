"""The routes under /api/v1/caches."""

from typing import Annotated, NotRequired, cast

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.cache import EntryInfo
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.listing import listing
from packwell.server.http.parameters import DIGITS, After, Limit, Name, next_page, only_creates
from packwell.server.http.request_schemas import CacheDefinition, Finalization
from packwell.server.http.routing import CurrentRequest, Routes, Service

routes = Routes("Caches", example_name="staging")

ONE = "/api/v1/caches/{name}"


class Caches(TypedDict):
    caches: list[schemas.Cache]
    next: NotRequired[str | None]


class Entries(TypedDict):
    entries: list[EntryInfo]
    next: str | None


@routes.add(f"PUT {ONE}", Role.CHANGE)
async def put_cache(
    request: CurrentRequest, name: Name, definition: CacheDefinition
) -> schemas.Cache:
    """Create a cache, or set its size limit."""
    stats = await request.service.put_cache(
        name, definition.max_bytes, only_creates(request.headers)
    )
    return schemas.cache(name, stats)


@routes.add("GET /api/v1/caches", Role.READ)
async def list_caches(service: Service, limit: Limit = None, after: After = "") -> Caches:
    """All caches, by name."""
    found = {name: stats for name, stats in (await service.caches()).items() if name > after}
    listed = [schemas.cache(*each) for each in found.items()]
    return cast(Caches, {"caches": listed[:limit], **next_page(list(found), limit)})


@routes.add(f"GET {ONE}", Role.READ)
async def describe_cache(service: Service, name: Name) -> schemas.Cache:
    """A cache's state and counters."""
    return schemas.cache(name, await service.cache(name))


@routes.add(f"GET {ONE}/entries", Role.READ, response_model=Entries)
async def list_entries(
    request: CurrentRequest,
    name: Name,
    limit: Annotated[int, Query(ge=1, le=10000, description="Entries on a page."), DIGITS] = 1000,
    after: After = "",
) -> Response:
    """A page of a cache's entries by key, with the operators and models that use each."""
    found = await request.service.cache_entries(name, after, limit + 1)
    page = next_page((each.key for each in found), limit)
    return await listing(request, "entries", found[:limit], page)


@routes.add(f"POST {ONE}/finalize", Role.CHANGE)
async def finalize_cache(service: Service, name: Name, body: Finalization) -> schemas.Cache:
    """Stop the cache from taking new weights (`soft`), or any (`hard`). It cannot be undone."""
    return schemas.cache(name, await service.finalize_cache(name, body.kind))


@routes.add(f"POST {ONE}/prune", Role.CHANGE)
async def prune_cache(service: Service, name: Name) -> schemas.Cache:
    """Remove the entries that nothing uses."""
    return schemas.cache(name, await service.prune_cache(name))


@routes.add(f"DELETE {ONE}", Role.CHANGE, status_code=204)
async def delete_cache(service: Service, name: Name) -> None:
    """Delete a cache that nothing uses. `default` comes back, open and empty."""
    await service.delete_cache(name)
