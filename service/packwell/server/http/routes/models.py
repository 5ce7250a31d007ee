"""The routes under /api/v1/models."""

import asyncio
from typing import IO, Annotated

from fastapi import Query, Response
from typing_extensions import TypedDict

from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.body import byte_count, check_size, refuse_form
from packwell.server.http.parameters import NAME_RULE, Name, Version
from packwell.server.http.request import HttpRequest
from packwell.server.http.routing import CurrentRequest, Routes, Service
from packwell.store import DEFAULT_CACHE, check_name
from packwell.wire.compression import Inflater

routes = Routes("Models", example_name="net")

ONE = "/api/v1/models/{name}"
# An upload is handed to a thread for writing in batches of this size.
_BATCH_BYTES = 1 << 22


class Models(TypedDict):
    models: list[schemas.Model]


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
        str, Query(description="The weights cache.", json_schema_extra=NAME_RULE)
    ] = DEFAULT_CACHE,
    version: Annotated[Version | None, Query(description="By default, the highest, or 1.")] = None,
) -> schemas.Model:
    """Upload an ONNX file. Requests go on being answered while it replaces a version."""
    service = request.service
    # Whatever can be refused is refused before gigabytes are sent.
    check_name(name)
    refuse_form(request.headers)
    declared = byte_count(request.headers, "content-length") or 0
    check_size(declared, service.settings, "max_model_bytes", "the model")
    await service.cache(cache)
    with service.store.upload() as file:
        await _receive_into(file, request)
        created, description = await service.put_model(name, file, cache, version)
    response.status_code = 201 if created else 200
    return schemas.model(*description)


@routes.add("GET /api/v1/models", Role.READ)
async def list_models(service: Service) -> Models:
    """The highest version of each model, by name."""
    return {"models": [schemas.model(*each) for each in await service.describe_all("model")]}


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


async def _receive_into(file: IO[bytes], request: HttpRequest) -> None:
    settings = request.service.settings
    inflater = Inflater(request.headers.get("content-encoding", ""))
    batch: list[bytes] = []
    received = written_up_to = 0

    def write_batch() -> None:
        for chunk in batch:
            for piece in inflater.feed(chunk):
                check_size(file.tell() + len(piece), settings, "max_model_bytes", "the model")
                file.write(piece)
        batch.clear()

    async for chunk in request.chunks():
        batch.append(chunk)
        received += len(chunk)
        check_size(received, settings, "max_model_bytes", "the model")
        if received - written_up_to >= _BATCH_BYTES:
            await asyncio.to_thread(write_batch)
            written_up_to = received
    await asyncio.to_thread(write_batch)
    inflater.finish()
