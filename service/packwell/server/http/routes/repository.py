"""The routes of Triton's model repository extension."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from typing_extensions import TypedDict

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.access import Role
from packwell.server.http.parameters import After, Limit, Name
from packwell.server.http.request_schemas import IndexRequest, RepositoryRequest
from packwell.server.http.routing import Routes, Service
from packwell.wire.documents import brief

routes = Routes("Model repository", example_name="upsample")

_FILE = re.compile(r"file:([1-9][0-9]{0,8})/[\w.-]+\.onnx", re.ASCII)
# What a ModelConfig may hold: these only restate what the ONNX file says, or what packwell does.
_DESCRIPTIVE = frozenset(
    {"name", "platform", "backend", "version_policy", "max_batch_size", "input", "output"}
)


class IndexEntry(TypedDict):
    name: str
    version: str
    state: str
    reason: str


@routes.add("POST /v2/repository/index", Role.READ)
async def repository_index(
    service: Service, body: IndexRequest, limit: Limit = None, after: After = ""
) -> list[IndexEntry]:
    """Every version of every model and operator, with its state. `after` is a page's last name."""
    states = {True: "READY", False: "UNAVAILABLE"}
    return [
        {"name": name, "version": str(version), "state": states[ready], "reason": reason}
        for name, version, ready, reason in await service.index(after, limit)
        if ready or not body.ready
    ]


@routes.add("POST /v2/repository/models/{name}/unload", Role.CHANGE, response_class=Response)
async def unload(service: Service, name: Name, body: RepositoryRequest) -> None:
    """Stop serving a name and free its memory. It stays registered."""
    await service.unload(name)


@routes.add("POST /v2/repository/models/{name}/load", Role.CHANGE, response_class=Response)
async def load(service: Service, name: Name, body: RepositoryRequest) -> None:
    """Serve a name again, reading it anew from `--models`, or from `file:VERSION/model.onnx`."""
    files = await service.submit(Role.CHANGE, lambda: _files(body.parameters or {}))
    await service.load(name, files)


def _files(parameters: Mapping[str, Any]) -> dict[int, bytes]:
    """Decode a load's ONNX files, by version. Their names never reach the disk."""
    files = {}
    for key, value in parameters.items():
        if key == "config":
            _check_config(value)
        elif not (match := _FILE.fullmatch(key)) or int(match[1]) in files:
            raise InvalidParameter(
                f"the parameter {brief(key)} is unknown or repeats a version; a load takes config "
                "and one file:VERSION/model.onnx for each version"
            )
        else:
            try:
                files[int(match[1])] = base64.b64decode(value, validate=True)
            except (TypeError, ValueError):
                raise InvalidParameter(f"the parameter {brief(key)} is not base64") from None
    return files


def _check_config(text: Any) -> None:
    try:
        fields = json.loads(text).keys()
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise InvalidParameter("config must be a string that holds a JSON object") from None
    if unknown := fields - _DESCRIPTIVE:
        raise UnsupportedParameter(
            f"config sets {brief(min(unknown))}; packwell takes a model's settings from its file"
        )
