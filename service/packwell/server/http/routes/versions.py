"""Serves the routes that choose a model's default version, and that give its files back."""

from typing import Annotated

from fastapi import Query, Response

from packwell.server.access import Role
from packwell.server.http import response_schemas as schemas
from packwell.server.http.parameters import Name, Version
from packwell.server.http.request import HttpRequest
from packwell.server.http.request_schemas import Promotion
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.server.protocol import parse_version
from packwell.wire import tar

routes = Routes("Versions", example_name="net", takes_keys=True)
_MODEL_PATH = "/api/v1/models/{name}"
_ONNX_FILE = "application/octet-stream"


@routes.add(f"PUT {_MODEL_PATH}/default", Role.CHANGE)
async def promote(request: CurrentRequest, name: Name, body: Promotion) -> schemas.Model:
    """Choose the version that answers the calls which name none, or with null the highest."""
    model = await request.worker.changes.call(request.management.promote, name, body.version)
    return schemas.model(*model)


@routes.add(f"GET {_MODEL_PATH}/rollback", Role.READ)
async def describe_rollback(request: CurrentRequest, name: Name) -> schemas.Model:
    """Describe the version that a rollback would promote now."""
    reads, repository = request.worker.reads, request.repository
    version = await reads.call(repository.version_before_default, name)
    return schemas.model(*await reads.call(repository.describe_stored, "model", name, version))


@routes.add(f"POST {_MODEL_PATH}/rollback", Role.CHANGE)
async def rollback(request: CurrentRequest, name: Name) -> schemas.Model:
    """Promote the version that answered before the default one did."""
    return schemas.model(*await request.worker.changes.call(request.management.rollback, name))


def _files_signature(
    name: Name,
    version: Annotated[Version | None, Query(description="By default, the default.")] = None,
) -> None:
    """Declare the parameters of `pull` for the OpenAPI document."""


@routes.add(
    f"GET {_MODEL_PATH}/files",
    Role.PRIVATE_READ,
    raw=_files_signature,
    response_class=Response,
    responses={200: {"content": {_ONNX_FILE: {}, tar.MEDIA_TYPE: {}}}},
)
async def pull(request: HttpRequest) -> HttpResponse:
    """Return what was pushed, byte for byte: an ONNX file, or a folder as a tar archive."""
    text = request.query.get("version")
    version = None if text is None else parse_version(text)
    return await request.worker.reads.call(_files, request, request.path_params["name"], version)


def _files(request: HttpRequest, name: str, version: int | None) -> HttpResponse:
    model, files, is_folder = request.repository.files(name, version, request.reservation.add)
    chunks = tar.archive(files) if is_folder else [content.data for content in files.values()]
    file_name = f"{model.name}-{model.version}.{'tar' if is_folder else 'onnx'}"
    headers = {
        "content-type": tar.MEDIA_TYPE if is_folder else _ONNX_FILE,
        "content-disposition": f'attachment; filename="{file_name}"',
        "packwell-version": str(model.version),
    }
    return HttpResponse(chunks, headers).prepare("", keep_views=request.sends_views)
