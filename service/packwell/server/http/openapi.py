"""Adds to FastAPI's OpenAPI document what it cannot see: tokens, errors, files and examples."""

from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from packwell import __version__
from packwell.formats.peft import files as adapter_files
from packwell.server.access import Role
from packwell.server.http.request_schemas import RunRequest
from packwell.server.http.response import usual_error_body
from packwell.server.http.response_schemas import Failure
from packwell.server.http.routes import SECTIONS
from packwell.server.http.routing import Route
from packwell.wire import npy, tar

_DESCRIPTION = """\
Neural-network operators and models on CPUs, with each weight packed once and shared.

Tensors travel as in the Open Inference Protocol: as JSON, or after the JSON in its binary \
extension. A body may be gzip or deflate. The examples work when they are run from top to bottom, \
with the deletions last. Those that send texts need a model of that task, under their name. \
A rollback needs a second version, and keys need an admin token.
"""
_FILE = {"schema": {"type": "string", "format": "binary"}}
_ADAPTER = {
    "schema": {"type": "object", "properties": dict.fromkeys(adapter_files.FILES, _FILE["schema"])}
}
_FAILURE = {"application/json": {"schema": {"$ref": "#/components/schemas/Failure"}}}


def document() -> dict[str, Any]:
    """Return the OpenAPI document of all the routes."""
    spec = get_openapi(
        title="packwell",
        version=__version__,
        description=_DESCRIPTION,
        servers=[{"url": "."}],  # Relative to the document, so a proxy may add a prefix.
        routes=[route.build() for section in SECTIONS for route in section],
        tags=[{"name": section.heading} for section in SECTIONS],
    )
    for section in SECTIONS:
        for route in section:
            if route.build().include_in_schema:
                operation = spec["paths"][route.path][route.method.lower()]
                _complete(operation, route.build(), {"name": section.example_name, "version": 1})
    schemas = spec["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]  # Errors have one shape here.
    schemas["Failure"] = TypeAdapter(Failure).json_schema()
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return spec


def _complete(operation: dict[str, Any], route: Route, examples: dict[str, object]) -> None:
    """Add a route's examples, its token, its errors and its binary bodies to its operation."""
    for parameter in operation.setdefault("parameters", []):
        if parameter["in"] == "path":
            parameter["example"] = examples[parameter["name"]]
    operation["responses"].pop("422", None)
    if route.error_body is usual_error_body:
        operation["responses"]["default"] = {"description": "An error", "content": _FAILURE}
    else:
        operation["responses"]["default"] = {"description": "An error, in this API's own shape"}
    if route.role is not Role.OPEN:
        operation["security"] = [{}, {"token": []}]
        operation["x-takes-keys"] = route.takes_keys
    if route.is_upload:
        content = {"application/octet-stream": _FILE, "multipart/form-data": _ADAPTER}
        content[tar.MEDIA_TYPE] = _FILE
        operation["requestBody"] = {"required": True, "content": content}
    elif route.schema:
        body = operation["requestBody"]
        schema = route.schema.model_json_schema()
        body["required"] = "required" in schema  # An empty body counts as an empty object.
        body["content"]["application/json"]["example"] = schema["examples"][0]
        if issubclass(route.schema, RunRequest):
            body["content"][npy.MEDIA_TYPE] = _FILE
            forms = operation["responses"]["200"]["content"]
            forms |= {"application/octet-stream": _FILE, npy.MEDIA_TYPE: _FILE}
