"""The routes of Triton's model repository extension."""

import base64
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from packwell.errors import InvalidParameter
from packwell.server import protocol
from packwell.server.access import Role
from packwell.server.http.listing import listing
from packwell.server.http.parameters import After, Limit, Name
from packwell.server.http.request_schemas import IndexRequest, RepositoryRequest
from packwell.server.http.routing import CurrentRequest, Routes, Service
from packwell.wire.documents import brief

routes = Routes("Model repository", example_name="upsample")


@routes.add("POST /v2/repository/index", Role.READ, response_model=list[protocol.IndexRow])
async def repository_index(
    request: CurrentRequest, body: IndexRequest, limit: Limit = None, after: After = ""
) -> Response:
    """Every version of every model and operator, with its state. `after` is a page's last name."""
    entries = await request.service.index(after, limit)
    rows = (row for entry in entries for row in protocol.index([entry], body.ready))
    return await listing(request, None, rows)


@routes.add("POST /v2/repository/models/{name}/unload", Role.CHANGE, response_class=Response)
async def unload(service: Service, name: Name, body: RepositoryRequest) -> None:
    """Stop serving a name and free its memory. It stays registered."""
    await service.unload(name)


@routes.add("POST /v2/repository/models/{name}/load", Role.CHANGE, response_class=Response)
async def load(service: Service, name: Name, body: RepositoryRequest) -> None:
    """Serve a name again, reading it anew from `--models`, or from `file:VERSION/model.onnx`.

    Files serve in place of the name's own versions until a load without files. `config` is the
    JSON of a Triton configuration.
    """
    parameters = await service.submit(Role.CHANGE, lambda: _decoded(body.parameters or {}))
    await service.load(name, parameters)


def _decoded(parameters: Mapping[str, Any]) -> dict[str, str | bytes]:
    decoded = dict(parameters)
    for key in (key for key in parameters if key.startswith("file:")):
        try:
            decoded[key] = base64.b64decode(parameters[key], validate=True)
        except (TypeError, ValueError):
            raise InvalidParameter(f"the parameter {brief(key)} is not base64") from None
    return decoded
