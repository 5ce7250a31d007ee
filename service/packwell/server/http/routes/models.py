"""The routes under /api/v1/models."""

from typing import Annotated, NotRequired

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.errors import InvalidParameter
from packwell.formats.onnx import parts as onnx_parts
from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http import uploads
from packwell.server.http.listing import listing
from packwell.server.http.parameters import (
    NAME_RULE,
    After,
    Limit,
    Name,
    NewVersion,
    Version,
    next_page,
    only_creates,
)
from packwell.server.http.request_schemas import PartsQuery
from packwell.server.http.routing import CurrentRequest, Routes, Service
from packwell.store import DEFAULT_CACHE, Destination, check_name

routes = Routes("Models", example_name="net")

ONE = "/api/v1/models/{name}"


class Models(TypedDict):
    models: list[schemas.Model]
    next: NotRequired[str | None]


class Missing(TypedDict):
    missing: list[str]


@routes.add(
    f"PUT {ONE}",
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
        NewVersion | None, Query(description="A number or `next`. By default, the highest, or 1.")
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
) -> schemas.Model:
    """Upload an ONNX file, or as a form an adapter's two files. No request fails meanwhile.

    With `If-None-Match: *` it creates, and never replaces.
    """
    service, create_only = request.service, only_creates(request.headers)
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # Whatever can be refused is refused before gigabytes are sent.
    check_name(name)
    uploads.check_declared_size(request)
    to = Destination(name, version, DEFAULT_CACHE if cache is None else cache, create_only)
    await service.check_destination(to)
    if media_type.startswith("multipart/"):
        created, description = await service.put_adapter(
            name,
            await uploads.receive_adapter(request),
            base=base,
            base_version=base_version,
            ignore_modules=ignore_modules or (),
            cache=cache,
            version=version,
            create_only=create_only,
        )
    elif base is not None or base_version or ignore_modules:
        given = "ignore_modules" if ignore_modules else "a base"
        raise InvalidParameter(f"{given} is for an adapter, whose files come as a multipart form")
    else:
        with service.store.uploads.temporary_file() as file:
            await uploads.receive_into(file, request)
            in_parts = media_type == onnx_parts.MEDIA_TYPE
            created, description = await service.put_model(
                name, file, to.cache, version, create_only=create_only, in_parts=in_parts
            )
    response.status_code = 201 if created else 200
    return schemas.model(*description)


@routes.add("POST /api/v1/parts/missing", Role.CHANGE)
async def missing_parts(service: Service, body: PartsQuery) -> Missing:
    """Which of a file's parts the server lacks, so that an upload need send no others."""
    return {"missing": await service.missing_parts(body.parts)}


@routes.add("GET /api/v1/models", Role.READ, response_model=Models)
async def list_models(request: CurrentRequest, limit: Limit = None, after: After = "") -> Response:
    """The highest version of each model, by name."""
    found = await request.service.describe_all("model", after, limit and limit + 1)
    page = next_page((each.registration.name for each in found), limit)
    return await listing(request, "models", (schemas.model(*each) for each in found[:limit]), page)


@routes.add(f"GET {ONE}", Role.READ)
async def describe_model(
    service: Service,
    name: Name,
    version: Annotated[Version | None, Query(description="By default, the highest.")] = None,
) -> schemas.Model:
    """A model, as it was registered."""
    return schemas.model(*await service.describe("model", name, version))


@routes.add(f"DELETE {ONE}", Role.CHANGE, status_code=204)
async def delete_model(
    service: Service,
    name: Name,
    version: Annotated[Version | None, Query(description="By default, all.")] = None,
) -> None:
    """Delete one version, or all. Runs in progress finish first."""
    await service.delete("model", name, version)
