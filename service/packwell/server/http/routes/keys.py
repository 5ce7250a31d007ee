"""Serves the routes under /api/v1/keys, and the usage of each key."""

from typing import Annotated, NotRequired

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.server.access import Role
from packwell.server.http.listing import listing
from packwell.server.http.parameters import (
    DIGITS,
    After,
    Limit,
    Name,
    next_page,
    one_more,
    only_creates,
)
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.store import Key, KeyRights, Moment, UsagePage, UsageQuery

routes = Routes("Keys and usage", example_name="acme")
_KEY_PATH = "/api/v1/keys/{name}"


class DescribedKey(TypedDict):
    name: str
    models: list[str]
    push: bool
    bases: list[str]
    requests_per_second: float | None
    max_bytes: int | None
    expires: str | None
    token: NotRequired[str]


class Keys(TypedDict):
    keys: list[DescribedKey]
    next: NotRequired[str | None]


@routes.add(
    f"PUT {_KEY_PATH}", Role.CHANGE, status_code=201, responses={200: {"model": DescribedKey}}
)
async def put_key(
    request: CurrentRequest, response: Response, name: Name, rights: KeyRights
) -> DescribedKey:
    """Create a key, whose token is in this answer and in no other.

    A key that exists gets these rights and keeps its token, unless `If-None-Match: *` forbids it.
    With `If-Match: *`, none is created.
    """
    request.worker.access.check_manages_keys()
    key, token = await request.worker.changes.call(
        request.management.put_key,
        name,
        rights,
        create_only=only_creates(request.headers),
        update_only="if-match" in request.headers,
    )
    response.status_code = 201 if token else 200
    return {**_described(key), "token": token} if token else _described(key)


@routes.add("GET /api/v1/keys", Role.PRIVATE_READ, response_model=Keys)
async def list_keys(request: CurrentRequest, limit: Limit = None, after: After = "") -> Response:
    """List the keys by name, expired ones too."""
    worker = request.worker
    worker.access.check_manages_keys()
    keys = await worker.reads.call(worker.store.keys.page, after, one_more(limit))
    page = next_page((key.name for key in keys), limit)
    return await listing(request, "keys", map(_described, keys[:limit]), page)


@routes.add(f"GET {_KEY_PATH}", Role.PRIVATE_READ)
async def describe_key(request: CurrentRequest, name: Name) -> DescribedKey:
    """Return a key's rights."""
    worker = request.worker
    worker.access.check_manages_keys()
    return _described(await worker.reads.call(worker.store.keys.get, name))


@routes.add(f"DELETE {_KEY_PATH}", Role.CHANGE, status_code=204)
async def revoke_key(request: CurrentRequest, name: Name) -> None:
    """Revoke a key, in every worker at once. Its models and its usage stay."""
    request.worker.access.check_manages_keys()
    await request.worker.changes.call(request.management.revoke_key, name)


@routes.add(
    "GET /api/v1/usage", Role.READ, takes_keys=True, exact_query=True, response_model=UsagePage
)
async def usage(
    request: CurrentRequest,
    key: Annotated[str | None, Query(min_length=1, description="Only this key's calls.")] = None,
    model: Annotated[str | None, Query(min_length=1, description="Only this name's calls.")] = None,
    since: Annotated[Moment | None, Query(description="From the hour that holds it.")] = None,
    until: Annotated[Moment | None, Query(description="The hours that start before it.")] = None,
    limit: Annotated[int, Query(ge=1, le=10000, description="Rows on a page."), DIGITS] = 1000,
    after: After = "",
) -> Response:
    """List the inference calls by hour, key and model. A key gets only its own."""
    query = UsageQuery(key, model, since, until, after, limit)
    page = await request.worker.reads.call(request.repository.usage, query)
    return await listing(request, "usage", page["usage"], {"next": page["next"]})


def _described(key: Key) -> DescribedKey:
    return {"name": key.name, **key.rights.model_dump(mode="json")}  # type: ignore[typeddict-item]
