"""The routes under /api/v1/operators."""

from typing import Annotated, NotRequired

import numpy as np
from fastapi import Depends, Response
from typing_extensions import TypedDict

from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.inference_codec import HttpCodec
from packwell.server.http.listing import listing
from packwell.server.http.parameters import After, Limit, Name, next_page, only_creates, run_options
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import OperatorDefinition, RunRequest, SetupRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import CurrentRequest, Routes, Service
from packwell.store import DEFAULT_CACHE, check_name
from packwell.wire import tensors
from packwell.wire.documents import loads

routes = Routes("Operators", example_name="upsample")

ONE = "/api/v1/operators/{name}"


class Operators(TypedDict):
    operators: list[schemas.Operator]
    next: NotRequired[str | None]


def _put_signature(name: Name, body: OperatorDefinition) -> None: ...


def _run_signature(
    name: Name, body: RunRequest, _: Annotated[None, Depends(run_options)]
) -> None: ...


@routes.add(
    f"PUT {ONE}",
    Role.CHANGE,
    raw=_put_signature,
    status_code=201,
    response_model=schemas.Operator,
    responses={200: {"model": schemas.Operator}},
)
async def put_operator(request: HttpRequest) -> HttpResponse:
    """Create an operator, or replace it atomically. `cache.hit` says if its weights were known."""
    service, name = request.service, request.path["name"]

    def decode() -> tuple[str, dict[str, object], dict[str, np.ndarray], str]:
        payload, limit = request.body.payload(), service.settings.max_request_bytes
        given = loads(payload.require_document(), OperatorDefinition, request.reservation.add)
        arrays = tensors.decode(given.inputs or [], payload.binary, limit, request.reservation.add)
        cache = DEFAULT_CACHE if given.cache is None else given.cache
        return given.type, given.parameters or {}, arrays, cache

    check_name(name)
    created, record = await service.put_operator(
        name, *await service.submit(Role.CHANGE, decode), only_creates(request.headers)
    )
    return HttpResponse.of(schemas.operator(record), 201 if created else 200)


@routes.add(f"POST {ONE}/setup", Role.RUN)
async def set_up_operator(
    request: CurrentRequest, name: Name, body: SetupRequest
) -> schemas.SetupResult:
    """Check a shape, and build its plan ahead of traffic. Tensors need no data."""
    layouts = tensors.layouts(body.inputs, request.service.settings.max_request_bytes)
    plan = await request.service.set_up(name, layouts, request.query | (body.parameters or {}))
    return {"outputs": protocol.tensors(plan.outputs), "path": plan.path}


@routes.add(f"POST {ONE}/run", Role.RUN, raw=_run_signature, response_model=schemas.RunResult)
async def run_operator(request: HttpRequest) -> HttpResponse:
    """Run an operator on JSON, on binary tensors, or on a .npy file."""
    return await request.service.run_operator(request.path["name"], HttpCodec(request, RunRequest))


@routes.add("GET /api/v1/operators", Role.READ, response_model=Operators)
async def list_operators(
    request: CurrentRequest, limit: Limit = None, after: After = ""
) -> Response:
    """All operators, by name."""
    found = await request.service.describe_all("operator", after, limit and limit + 1)
    page = next_page((each.registration.name for each in found), limit)
    rows = (schemas.operator(each.registration) for each in found[:limit])
    return await listing(request, "operators", rows, page)


@routes.add(f"GET {ONE}", Role.READ)
async def describe_operator(service: Service, name: Name) -> schemas.Operator:
    """An operator, as it was registered."""
    return schemas.operator((await service.describe("operator", name)).registration)


@routes.add(f"DELETE {ONE}", Role.CHANGE, status_code=204)
async def delete_operator(service: Service, name: Name) -> None:
    """Delete an operator. Runs in progress finish first."""
    await service.delete("operator", name)
