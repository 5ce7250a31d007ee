"""Serves the routes of Triton's model repository extension."""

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
from packwell.server.http.routing import CurrentRequest, Routes
from packwell.wire.documents import brief

routes = Routes("Model repository", example_name="upsample")


@routes.add(
    "POST /v2/repository/index", Role.READ, takes_keys=True, response_model=list[protocol.IndexRow]
)
async def repository_index(
    request: CurrentRequest, body: IndexRequest, limit: Limit = None, after: After = ""
) -> Response:
    """List every model version and operator, with its state. `after` is a page's last name."""
    entries = await request.worker.reads.call(request.repository.index, after, limit)
    return await listing(request, None, protocol.index(entries, body.ready))


@routes.add("POST /v2/repository/models/{name}/unload", Role.CHANGE, response_class=Response)
async def unload(request: CurrentRequest, name: Name, body: RepositoryRequest) -> None:
    """Stop serving a name and free its memory. It stays registered."""
    await request.worker.changes.call(request.management.unload, name)


@routes.add("POST /v2/repository/models/{name}/load", Role.CHANGE, response_class=Response)
async def load(request: CurrentRequest, name: Name, body: RepositoryRequest) -> None:
    """Serve a name again, reading it anew from `--models`, or from `file:VERSION/model.onnx`.

    Files serve in place of the name's own versions until a load without files. `config` is the
    JSON of a Triton configuration.
    """
    parameters = await request.worker.changes.call(_decode_files, body.parameters or {})
    await request.worker.changes.call(request.management.load, name, parameters)


def _decode_files(parameters: Mapping[str, Any]) -> dict[str, str | bytes]:
    """Return the parameters of a load, with each file decoded from base64."""
    decoded = dict(parameters)
    for key, value in parameters.items():
        if not key.startswith("file:"):
            continue
        try:
            decoded[key] = base64.b64decode(value, validate=True)
        except (TypeError, ValueError):
            raise InvalidParameter(f"the parameter {brief(key)} is not base64") from None
    return decoded
