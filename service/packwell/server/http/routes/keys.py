"""Serves the routes under /api/v1/keys."""

from typing import Annotated, NotRequired, cast

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.server.access import Role
from packwell.server.access.keys import DescribedKey, describe
from packwell.server.http.listing import listing
from packwell.server.http.parameters import (
    After,
    Limit,
    Name,
    next_page,
    one_more,
    only_creates,
)
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.store import KeyRights

routes = Routes("Keys", example_name="acme")
_KEY_PATH = "/api/v1/keys/{name}"


class IssuedKey(DescribedKey):
    token: NotRequired[str]


class Keys(TypedDict):
    keys: list[DescribedKey]
    next: NotRequired[str | None]


@routes.add(
    f"PUT {_KEY_PATH}", Role.CHANGE, status_code=201, responses={200: {"model": DescribedKey}}
)
async def put_key(
    request: CurrentRequest, response: Response, name: Name, rights: KeyRights
) -> IssuedKey:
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
    return {**describe(key), "token": token} if token else cast(IssuedKey, describe(key))


@routes.add("GET /api/v1/keys", Role.PRIVATE_READ, response_model=Keys)
async def list_keys(
    request: CurrentRequest,
    limit: Limit = None,
    after: After = "",
    search: Annotated[str, Query(description="A part of a name, in any case.")] = "",
) -> Response:
    """List the keys by name, expired ones too."""
    worker = request.worker
    worker.access.check_manages_keys()
    keys = await worker.reads.call(worker.store.keys.page, after, one_more(limit), search)
    page = next_page((key.name for key in keys), limit)
    return await listing(request, "keys", map(describe, keys[:limit]), page)


@routes.add(f"GET {_KEY_PATH}", Role.PRIVATE_READ)
async def describe_key(request: CurrentRequest, name: Name) -> DescribedKey:
    """Return a key's rights."""
    worker = request.worker
    worker.access.check_manages_keys()
    return describe(await worker.reads.call(worker.store.keys.get, name))


@routes.add(f"DELETE {_KEY_PATH}", Role.CHANGE, status_code=204)
async def revoke_key(request: CurrentRequest, name: Name) -> None:
    """Revoke a key, in every worker at once. Its models and its usage stay."""
    request.worker.access.check_manages_keys()
    await request.worker.changes.call(request.management.revoke_key, name)
