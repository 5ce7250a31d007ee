"""The routes that Prometheus and the console watch."""

from functools import partial
from typing import Annotated

from fastapi import Depends, Query
from fastapi.responses import PlainTextResponse

from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.parameters import DIGITS, Name, Version
from packwell.server.http.routing import CurrentRequest, Routes, Service
from packwell.server.monitoring import listings, overview
from packwell.server.monitoring.prometheus import MEDIA_TYPE

routes = Routes("Monitoring", example_name="net")


class CacheInUse(schemas.Cache):
    unused_entries: int
    unused_bytes: int


class Overview(overview.Totals):
    caches: list[CacheInUse]


async def _selection(
    search: Annotated[str, Query(description="A part of a name, or of `name:version`.")] = "",
    offset: Annotated[int, Query(ge=0, description="How many to skip."), DIGITS] = 0,
    limit: Annotated[int, Query(ge=1, le=1000, description="How many to give."), DIGITS] = 25,
) -> listings.Selection:
    return listings.Selection(search, offset, limit)


Selection = Annotated[listings.Selection, Depends(_selection)]


@routes.add("GET /metrics", Role.READ, response_class=PlainTextResponse)
async def metrics(service: Service) -> PlainTextResponse:
    """The counters of all workers, in Prometheus's text format."""
    return PlainTextResponse(await service.prometheus_text(), media_type=MEDIA_TYPE)


@routes.add("GET /api/v1/overview", Role.READ)
async def server_overview(request: CurrentRequest) -> Overview:
    """The server's totals and caches, and what this request's token may do."""

    def read() -> Overview:
        caches: list[CacheInUse] = [
            {**schemas.cache(name, stats), "unused_entries": len(sizes), "unused_bytes": sum(sizes)}
            for name, stats, sizes in request.service.store.caches.all_stats_with_unused()
        ]
        return {**overview.totals(request.service, request), "caches": caches}

    return await request.service.submit(Role.READ, read)


@routes.add("GET /api/v1/registrations", Role.READ)
async def search_registrations(
    service: Service,
    selection: Selection,
    sort: Annotated[
        listings.Order, Query(description="`state` gives the failed first, and then the busiest.")
    ] = "state",
) -> listings.Registrations:
    """A page of operators and model versions, with the bytes and the traffic of each."""
    read = partial(listings.registrations, service, selection, sort)
    return await service.submit(Role.READ, read)


@routes.add("GET /api/v1/families", Role.READ)
async def search_families(service: Service, selection: Selection) -> listings.Families:
    """A page of the groups that have entries in common, the greatest saving first."""
    return await service.submit(Role.READ, partial(listings.families, service.store, selection))


@routes.add("GET /api/v1/families/{name}", Role.READ)
async def describe_family(
    service: Service,
    name: Name,
    selection: Selection,
    version: Annotated[Version | None, Query(description="By default, the highest.")] = None,
) -> listings.FamilyPage:
    """The family of a model or an operator: its largest shared blocks, and a page of members."""
    read = partial(listings.family, service.store, name, version, selection)
    return await service.submit(Role.READ, read)
