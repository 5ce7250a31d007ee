"""Serves the routes under /api/v1/models, and the query that precedes an upload in parts."""

from typing import Annotated, NotRequired

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.errors import InvalidParameter
from packwell.formats.peft import beside
from packwell.models.precision import Precision
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.listing import listing
from packwell.server.http.model_push import ModelPush
from packwell.server.http.parameters import (
    NAME_RULE,
    After,
    Keep,
    Limit,
    Name,
    NewVersion,
    Version,
    next_page,
    one_more,
    only_creates,
)
from packwell.server.http.request_schemas import PartsQuery
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.server.protocol import parse_version
from packwell.store import DEFAULT_CACHE, Destination

routes = Routes("Models", example_name="net", takes_keys=True)

_MODEL_PATH = "/api/v1/models/{name}"


class Models(TypedDict):
    models: list[schemas.Model]
    next: NotRequired[str | None]


class Missing(TypedDict):
    missing: list[str]


@routes.add(
    f"PUT {_MODEL_PATH}",
    Role.CHANGE,
    upload=True,
    status_code=201,
    responses={200: {"model": schemas.Model}},
)
async def put_model(
    request: CurrentRequest,
    response: Response,
    name: Name,
    cache: Annotated[
        str | None,
        Query(
            description="The weights cache: `default`, or a base's.", json_schema_extra=NAME_RULE
        ),
    ] = None,
    version: Annotated[
        NewVersion | None,
        Query(
            description="A number, or `next`. `auto` is the next too, unless the highest is the "
            "same. By default, the highest, or 1."
        ),
    ] = None,
    precision: Annotated[
        Precision | None,
        Query(description="Narrows the weights. An adapter has its base's, and can have no other."),
    ] = None,
    base: Annotated[
        str | None,
        Query(
            description="An adapter's base. By default, the one it names.",
            json_schema_extra=NAME_RULE,
        ),
    ] = None,
    base_version: Annotated[
        Version | None, Query(description="By default, the one that is served.")
    ] = None,
    ignore_modules: Annotated[
        list[str] | None,
        Query(description="An adapter's modules that the base need not have, with commas."),
    ] = None,
    allow_other_base: Annotated[
        bool, Query(description="Take an adapter that names another model of the Hub.")
    ] = False,
    labels: Annotated[
        str | None, Query(description="The names of an adapter's labels in order, with commas.")
    ] = None,
    problem_type: Annotated[
        beside.ProblemType | None, Query(description="How an adapter's logits become scores.")
    ] = None,
    keep: Keep = None,
) -> schemas.Model:
    """Upload an ONNX file, a folder as a tar archive, or an adapter's files as a form.

    No request fails meanwhile. With `If-None-Match: *` it creates, and never replaces.
    """
    options = {
        "precision": precision,
        "base": base,
        "base_version": base_version,
        "ignore_modules": ignore_modules,
        "allow_other_base": allow_other_base,
        "labels": [label.strip() for label in (labels or "").split(",")],
        "problem_type": problem_type,
    }
    given = {option: value for option, value in options.items() if option in request.query}
    cache_name = DEFAULT_CACHE if cache is None else cache
    create_only = only_creates(request.headers)
    to = Destination(name, version, cache_name, create_only, keep=keep, by=request.principal)
    registered, description = await ModelPush(request, to, given).perform()
    response.status_code = 201 if registered.created else 200
    return schemas.model(*description, registered.adapters)


@routes.add("POST /api/v1/parts/missing", Role.CHANGE)
async def missing_parts(request: CurrentRequest, body: PartsQuery) -> Missing:
    """Return those of a file's parts that the server lacks, so that an upload sends no others."""
    worker, by = request.worker, request.principal
    return {
        "missing": await worker.changes.call(worker.store.uploads.missing_parts, body.parts, by)
    }


@routes.add("GET /api/v1/models", Role.READ, response_model=Models)
async def list_models(request: CurrentRequest, limit: Limit = None, after: After = "") -> Response:
    """List the promoted or the highest version of each model, by name."""
    worker = request.worker
    models = await worker.reads.call(
        request.repository.describe_page, "model", after, one_more(limit)
    )
    page = next_page((model.registration.name for model in models), limit)
    rows = (schemas.model(*model) for model in models[:limit])
    return await listing(request, "models", rows, page)


@routes.add(f"GET {_MODEL_PATH}", Role.READ)
async def describe_model(
    request: CurrentRequest,
    name: Name,
    version: Annotated[
        Version | None, Query(description="By default, the promoted or the highest.")
    ] = None,
) -> schemas.Model:
    """Describe a model as it was registered."""
    model = await request.worker.reads.call(
        request.repository.describe_stored, "model", name, version
    )
    return schemas.model(*model)


@routes.add(f"DELETE {_MODEL_PATH}", Role.CHANGE, status_code=204)
async def delete_model(
    request: CurrentRequest,
    name: Name,
    version: Annotated[Version | None, Query(description="By default, all.")] = None,
    keep: Keep = None,
    among: Annotated[
        str | None,
        Query(description="Versions, with commas. All go only if the model has no other."),
    ] = None,
) -> None:
    """Delete one version, the old ones, or all. Runs in progress finish first."""
    changes, management = request.worker.changes, request.management
    given = [option for option in ("version", "keep", "among") if option in request.query]
    if len(given) > 1:
        raise InvalidParameter(f"give either {given[0]} or {given[1]}, and not both")
    if keep is None:
        numbers = None if among is None else list(map(parse_version, among.split(",")))
        await changes.call(management.delete, "model", name, version, numbers)
    else:
        await changes.call(management.prune, name, keep)
