"""Serves the routes under /api/v1/usage."""

from typing import Annotated, Literal

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.server.access import Role
from packwell.server.http.listing import listing
from packwell.server.http.parameters import DIGITS, After
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.store import Moment, UsageHour, UsagePage, UsageQuery
from packwell.wire import usage_csv

routes = Routes("Usage", takes_keys=True, exact_query=True)

_Key = Annotated[str | None, Query(min_length=1, description="Only this key's calls.")]
_Model = Annotated[str | None, Query(min_length=1, description="Only this name's calls.")]
_Since = Annotated[Moment | None, Query(description="From the hour that holds it.")]
_Until = Annotated[Moment | None, Query(description="The hours that start before it.")]


class Hours(TypedDict):
    hours: list[UsageHour]


@routes.add("GET /api/v1/usage", Role.READ, response_model=UsagePage)
async def usage(
    request: CurrentRequest,
    key: _Key = None,
    model: _Model = None,
    since: _Since = None,
    until: _Until = None,
    limit: Annotated[int, Query(ge=1, le=10000, description="Rows on a page."), DIGITS] = 1000,
    after: After = "",
    format: Annotated[
        Literal["json", "csv"],
        Query(description="CSV has its `next` in the header `packwell-next`, unless that is null."),
    ] = "json",
) -> Response:
    """List the inference calls by hour, key and model. A key gets only its own."""
    worker, query = request.worker, UsageQuery(key, model, since, until, after, limit)
    page = await worker.reads.call(request.repository.usage, query)
    if format == "json":
        return await listing(request, "usage", page["usage"], {"next": page["next"]})
    text = await worker.translations.call(usage_csv.dumps, page["usage"], with_heading=not after)
    if page["next"]:
        request.answer_headers.append(("packwell-next", page["next"]))
    return Response(text, media_type="text/csv")


@routes.add("GET /api/v1/usage/hours", Role.READ, response_model=Hours)
async def hourly_usage(
    request: CurrentRequest,
    key: _Key = None,
    model: _Model = None,
    since: _Since = None,
    until: _Until = None,
) -> Response:
    """List the sums of those calls for each hour that had any."""
    query = UsageQuery(key, model, since, until)
    hours = await request.worker.reads.call(request.repository.hourly_usage, query)
    return await listing(request, "hours", hours)
