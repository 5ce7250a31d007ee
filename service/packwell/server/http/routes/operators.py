"""Serves the routes under /api/v1/operators."""

from typing import Annotated, NotRequired

import numpy as np
from fastapi import Depends, Response
from typing_extensions import TypedDict

from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.inference_codec import HttpCodec
from packwell.server.http.listing import listing
from packwell.server.http.parameters import (
    After,
    Limit,
    Name,
    next_page,
    one_more,
    only_creates,
    run_options,
)
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import OperatorDefinition, RunRequest, SetupRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.store import DEFAULT_CACHE, check_name
from packwell.wire import tensors

routes = Routes("Operators", example_name="upsample", takes_keys=True)

_OPERATOR_PATH = "/api/v1/operators/{name}"


class Operators(TypedDict):
    operators: list[schemas.Operator]
    next: NotRequired[str | None]


def _put_signature(name: Name, body: OperatorDefinition) -> None:
    """Declare the parameters of `put_operator` for the OpenAPI document."""


def _run_signature(name: Name, body: RunRequest, _: Annotated[None, Depends(run_options)]) -> None:
    """Declare the parameters of `run_operator` for the OpenAPI document."""


@routes.add(
    f"PUT {_OPERATOR_PATH}",
    Role.CHANGE,
    raw=_put_signature,
    status_code=201,
    response_model=schemas.Operator,
    responses={200: {"model": schemas.Operator}},
)
async def put_operator(request: HttpRequest) -> HttpResponse:
    """Create an operator, or replace it atomically. `cache.hit` says if its weights were known."""
    worker = request.worker
    name = request.path_params["name"]
    check_name(name)
    definition, arrays = await worker.changes.call(_decode_definition, request)
    registered = await worker.changes.call(
        request.management.put_operator,
        name,
        definition.type,
        definition.parameters or {},
        arrays,
        cache=DEFAULT_CACHE if definition.cache is None else definition.cache,
        create_only=only_creates(request.headers),
    )
    described = schemas.operator(registered.registration)
    return HttpResponse.of(described, 201 if registered.created else 200)


def _decode_definition(request: HttpRequest) -> tuple[OperatorDefinition, dict[str, np.ndarray]]:
    """Return the definition in a request's body, and the arrays of its weights. It blocks."""
    definition = request.document(OperatorDefinition)
    binary = request.body.payload().binary
    limit = request.worker.settings.max_request_bytes
    arrays = tensors.decode(definition.inputs or [], binary, limit, request.reservation.add)
    return definition, arrays


@routes.add(f"POST {_OPERATOR_PATH}/setup", Role.RUN)
async def set_up_operator(
    request: CurrentRequest, name: Name, body: SetupRequest
) -> schemas.SetupResult:
    """Check a shape, and build its plan ahead of traffic. Tensors need no data."""
    layouts = tensors.layouts(body.inputs, request.worker.settings.max_request_bytes)
    parameters = request.query | (body.parameters or {})
    plan = await request.worker.inference.set_up(name, layouts, parameters)
    return {"outputs": protocol.tensors(plan.outputs), "path": plan.path}


@routes.add(
    f"POST {_OPERATOR_PATH}/run", Role.RUN, raw=_run_signature, response_model=schemas.RunResult
)
async def run_operator(request: HttpRequest) -> HttpResponse:
    """Run an operator on JSON, on binary tensors, or on a .npy file."""
    name = request.path_params["name"]
    codec = HttpCodec(request, RunRequest)
    return await request.worker.inference.infer(name, codec, only_operator=True)


@routes.add("GET /api/v1/operators", Role.READ, response_model=Operators)
async def list_operators(
    request: CurrentRequest, limit: Limit = None, after: After = ""
) -> Response:
    """List the operators by name."""
    worker = request.worker
    operators = await worker.reads.call(
        request.repository.describe_page, "operator", after, one_more(limit)
    )
    page = next_page((operator.registration.name for operator in operators), limit)
    rows = (schemas.operator(operator.registration) for operator in operators[:limit])
    return await listing(request, "operators", rows, page)


@routes.add(f"GET {_OPERATOR_PATH}", Role.READ)
async def describe_operator(request: CurrentRequest, name: Name) -> schemas.Operator:
    """Describe an operator as it was registered."""
    operator = await request.worker.reads.call(request.repository.describe_stored, "operator", name)
    return schemas.operator(operator.registration)


@routes.add(f"DELETE {_OPERATOR_PATH}", Role.CHANGE, status_code=204)
async def delete_operator(request: CurrentRequest, name: Name) -> None:
    """Delete an operator. Runs in progress finish first."""
    await request.worker.changes.call(request.management.delete, "operator", name)
