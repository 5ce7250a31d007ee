"""The OpenAPI document, written from the table of routes."""

import inspect
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from packwell import __version__
from packwell.server.access import Role
from packwell.server.http.request_schemas import RunRequest
from packwell.server.http.response import Answer
from packwell.server.http.response_schemas import Failure
from packwell.server.http.routes import SECTIONS
from packwell.server.http.routing import Route, Routes
from packwell.wire import npy

_DESCRIPTION = """\
Neural-network operators and ONNX models on CPUs, with each weight packed once and shared.

Tensors travel as in the Open Inference Protocol: as JSON, or after the JSON in its binary \
extension. A body may be gzip or deflate. The examples work when they are run from top to bottom, \
with the deletions last.
"""
_NAME = {"type": "string", "pattern": "^[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}$"}
_POSITIVE = {"type": "integer", "minimum": 1}
_PARAMETER_SCHEMAS = {"name": _NAME, "cache": _NAME, "version": _POSITIVE, "limit": _POSITIVE}
_FILE = {"schema": {"type": "string", "format": "binary"}}

Json = dict[str, Any]


def document() -> Json:
    schemas: Json = {}

    def json_of(kind: Any) -> Json:
        # Wrapped in a list, so that a named type comes out as a reference too.
        schema = TypeAdapter(list[kind]).json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.get("$defs", {}))
        return {"application/json": {"schema": schema["items"]}}

    paths: dict[str, Json] = {}
    for section in SECTIONS:
        for route in section:
            if not route.path.endswith("/"):
                operation = _operation(route, section, json_of)
                paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "packwell", "version": __version__, "description": _DESCRIPTION},
        "tags": [{"name": section.heading} for section in SECTIONS],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, section: Routes, json_of: Callable[[Any], Json]) -> Json:
    name = route.handler.__name__ + ("_at_version" if "{version}" in route.path else "")
    examples = {"name": section.example_name, "version": 1}
    in_path = re.findall(r"{(\w+)}", route.path)
    operation: Json = {
        "tags": [section.heading],
        "operationId": f"{name}_by_name" if "{name}" in route.path else name,
        "summary": name.replace("_", " ").capitalize(),
        "description": inspect.getdoc(route.handler),
        "parameters": [
            *(_parameter(n, "path", required=True, example=examples[n]) for n in in_path),
            *(_parameter(n, "query", description=text) for n, text in route.query.items()),
        ],
        "responses": {
            **{str(s): _response(HTTPStatus(s).phrase, route, json_of) for s in route.statuses},
            "default": {"description": "An error", "content": json_of(Failure)},
        },
    }
    if route.role is not Role.OPEN:
        operation["security"] = [{}, {"token": []}]
    if route.upload:
        operation["requestBody"] = {
            "required": True,
            "content": {"application/octet-stream": _FILE},
        }
    elif route.body:
        content = json_of(route.body)
        schema = route.body.model_json_schema()
        content["application/json"]["example"] = schema["examples"][0]
        content |= {npy.MEDIA_TYPE: _FILE} if _takes_tensors(route) else {}
        operation["requestBody"] = {"required": "required" in schema, "content": content}
    return operation


def _takes_tensors(route: Route) -> bool:
    return route.body is not None and issubclass(route.body, RunRequest)


def _parameter(name: str, place: str, **details: object) -> Json:
    schema = _PARAMETER_SCHEMAS.get(name, {"type": "string"})
    return {"name": name, "in": place, "schema": schema, **details}


def _response(description: str, route: Route, json_of: Callable[[Any], Json]) -> Json:
    kind = route.answer or get_type_hints(route.handler)["return"]
    if kind is Answer:
        return {"description": description}
    content = {kind: {"schema": {"type": "string"}}} if isinstance(kind, str) else json_of(kind)
    if _takes_tensors(route):
        content |= {"application/octet-stream": _FILE, npy.MEDIA_TYPE: _FILE}
    return {"description": description, "content": content}
