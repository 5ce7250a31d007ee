"""Serves the routes that Prometheus and the console poll."""

from typing import Annotated

from fastapi import Depends, Query
from fastapi.responses import PlainTextResponse

from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.parameters import DIGITS, Name, Version
from packwell.server.http.request import HttpRequest
from packwell.server.http.routing import CurrentRequest, CurrentWorker, Routes
from packwell.server.monitoring import listings, overview, prometheus
from packwell.server.worker import Worker
from packwell.store import Key

routes = Routes("Monitoring", example_name="net")


class CacheInUse(schemas.Cache):
    unused_entries: int
    unused_bytes: int


class Overview(overview.Totals):
    caches: list[CacheInUse]
    damaged_caches: dict[str, str]


async def _selection(
    search: Annotated[str, Query(description="A part of `name:version`, or a cache's name.")] = "",
    offset: Annotated[int, Query(ge=0, description="How many to skip."), DIGITS] = 0,
    limit: Annotated[int, Query(ge=1, le=1000, description="How many to give."), DIGITS] = 25,
) -> listings.Selection:
    return listings.Selection(search, offset, limit)


Selection = Annotated[listings.Selection, Depends(_selection)]


@routes.add("GET /metrics", Role.READ, response_class=PlainTextResponse)
async def metrics(worker: CurrentWorker) -> PlainTextResponse:
    """Return the counters of all workers, in Prometheus's text format."""
    text = await worker.reads.call(_exposition, worker)
    return PlainTextResponse(text, media_type=prometheus.MEDIA_TYPE)


def _exposition(worker: Worker) -> bytes:
    report = worker.metrics_report()
    return prometheus.exposition(worker.store, report, worker.metrics, worker.settings)


@routes.add("GET /api/v1/overview", Role.READ, takes_keys=True)
async def server_overview(request: CurrentRequest) -> Overview | overview.KeyOverview:
    """Return what this request's token may do, and but for a key the totals and the caches."""
    if isinstance(request.principal, Key):
        return overview.for_key(request.principal, request.worker.access)
    return await request.worker.reads.call(_overview, request)


def _overview(request: HttpRequest) -> Overview:
    worker = request.worker
    survey = worker.store.caches.survey()
    caches: list[CacheInUse] = [
        {**schemas.cache(name, stats), "unused_entries": len(sizes), "unused_bytes": sum(sizes)}
        for name, stats, sizes in survey.sound
    ]
    access = overview.describe_access(worker.access, request)
    totals = overview.totals(worker.metrics_report(), worker.metrics, worker.store, access)
    return {**totals, "caches": caches, "damaged_caches": survey.damaged}


@routes.add("GET /api/v1/registrations", Role.READ, takes_keys=True)
async def search_registrations(
    request: CurrentRequest,
    selection: Selection,
    sort: Annotated[
        listings.Order, Query(description="`state` gives the failed first, and then the busiest.")
    ] = "state",
    bases: Annotated[bool, Query(description="Leave out adapters and operators.")] = False,
) -> listings.Registrations:
    """List a page of operators and model versions, with the bytes and the traffic of each."""
    worker, by = request.worker, request.principal
    return await worker.reads.call(
        listings.search_registrations, worker.store, worker.metrics, by, selection, sort, bases
    )


@routes.add("GET /api/v1/families", Role.READ)
async def search_families(worker: CurrentWorker, selection: Selection) -> listings.Families:
    """List a page of the groups that have entries in common, the greatest saving first."""
    return await worker.reads.call(listings.search_families, worker.store, selection)


@routes.add("GET /api/v1/families/{name}", Role.READ)
async def describe_family(
    worker: CurrentWorker,
    name: Name,
    selection: Selection,
    version: Annotated[Version | None, Query(description="By default, the highest.")] = None,
) -> listings.FamilyPage:
    """Describe the family of a model or an operator: its largest shared blocks, and its members."""
    return await worker.reads.call(listings.describe_family, worker.store, name, version, selection)
