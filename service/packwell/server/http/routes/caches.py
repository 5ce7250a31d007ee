"""/api/v1/caches"""

from typing_extensions import TypedDict

from packwell.errors import InvalidParameter
from packwell.server.access import Role
from packwell.server.http import response_schemas as views
from packwell.server.http.request import Call, positive
from packwell.server.http.request_schemas import CacheDefinition, Finalization
from packwell.server.http.response import Answer
from packwell.server.http.routing import Routes

routes = Routes("Caches", example_name="staging")

ONE = "/api/v1/caches/{name}"
_PAGE, _LARGEST_PAGE = 1000, 10000


class Caches(TypedDict):
    caches: list[views.Cache]


class Entry(TypedDict):
    key: str
    bytes: int
    references: int
    users: list[str]


class Entries(TypedDict):
    entries: list[Entry]
    next: str | None


@routes.add(f"PUT {ONE}", Role.CHANGE, body=CacheDefinition)
def put_cache(call: Call) -> views.Cache:
    """Create a cache, or set its size limit."""
    call.service.store.caches.put(call.name, call.document(CacheDefinition).max_bytes)
    return describe_cache(call)


@routes.add("GET /api/v1/caches", Role.READ)
def list_caches(call: Call) -> Caches:
    """All caches, by name."""
    found = call.service.store.caches.all_stats()
    return {"caches": [views.cache(name, stats) for name, stats in found.items()]}


@routes.add(f"GET {ONE}", Role.READ)
def describe_cache(call: Call) -> views.Cache:
    """A cache's state and counters."""
    return views.cache(call.name, call.service.store.caches.stats(call.name))


@routes.add(
    f"GET {ONE}/entries",
    Role.READ,
    query={
        "limit": f"Entries on a page: {_PAGE} by default, {_LARGEST_PAGE} at most.",
        "after": "The `next` of the page before.",
    },
)
def list_entries(call: Call) -> Entries:
    """A page of a cache's entries by key, with the operators and models that use each."""
    limit = positive("limit", call.query.get("limit")) or _PAGE
    if limit > _LARGEST_PAGE:
        raise InvalidParameter(f"limit is {limit}; it must be at most {_LARGEST_PAGE}")
    after = call.query.get("after", "")
    found = call.service.store.caches.entries(call.name, after=after, limit=limit + 1)
    return {
        "entries": [
            {"key": e.key, "bytes": e.bytes, "references": e.references, "users": list(e.users)}
            for e in found[:limit]
        ],
        "next": found[limit - 1].key if len(found) > limit else None,
    }


@routes.add(f"POST {ONE}/finalize", Role.CHANGE, body=Finalization)
def finalize_cache(call: Call) -> views.Cache:
    """Stop the cache from taking new weights (`soft`), or any (`hard`). It cannot be undone."""
    kind = call.document(Finalization).kind
    return views.cache(call.name, call.service.store.caches.finalize(call.name, kind))


@routes.add(f"POST {ONE}/prune", Role.CHANGE)
def prune_cache(call: Call) -> views.Cache:
    """Remove the entries that nothing uses."""
    return views.cache(call.name, call.service.store.caches.prune(call.name))


@routes.add(f"DELETE {ONE}", Role.CHANGE, statuses=(204,))
def delete_cache(call: Call) -> Answer:
    """Delete a cache that nothing uses. `default` comes back, open and empty."""
    call.service.store.caches.delete(call.name)
    return Answer(status=204)
