"""Triton's model repository extension."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from typing_extensions import TypedDict

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.access import Role
from packwell.server.http.request import Call
from packwell.server.http.request_schemas import IndexRequest, RepositoryRequest
from packwell.server.http.response import Answer
from packwell.server.http.routing import Routes
from packwell.store import Registration, check_name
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


@routes.add("POST /v2/repository/index", Role.READ, body=IndexRequest)
def repository_index(call: Call) -> list[IndexEntry]:
    """Every version of every model and operator, with its state."""
    only_ready = call.document(IndexRequest).ready
    records = call.service.store.registrations()
    entries = [_entry(record) for record in records] + [
        IndexEntry(name=f.name, version=str(f.version), state="UNAVAILABLE", reason=str(f.error))
        for f in call.service.refused_files()
    ]
    return [entry for entry in entries if entry["state"] == "READY" or not only_ready]


@routes.add("POST /v2/repository/models/{name}/unload", Role.CHANGE, body=RepositoryRequest)
def unload(call: Call) -> Answer:
    """Stop serving a name and free its memory. It stays registered."""
    call.document(RepositoryRequest)
    call.service.store.unload(call.name)
    return Answer()


@routes.add("POST /v2/repository/models/{name}/load", Role.CHANGE, body=RepositoryRequest)
def load(call: Call) -> Answer:
    """Serve a name again, reading it anew from `--models`, or from `file:VERSION/model.onnx`."""
    store, name, folder = call.service.store, call.name, call.service.settings.models
    check_name(name)
    files = _files(call.document(RepositoryRequest).parameters or {})
    if files:
        _replace_versions(call, files)
    elif folder:
        for result in store.sync_models(folder, only=name):
            if result.error:
                raise result.error
    store.load(name)
    return Answer()


def _entry(record: Registration) -> IndexEntry:
    return {
        "name": record.name,
        "version": str(record.version),
        "state": "READY" if record.ready else "UNAVAILABLE",
        "reason": record.failure or ("" if record.loaded else "unloaded"),
    }


def _replace_versions(call: Call, files: Mapping[int, bytes]) -> None:
    store, name = call.service.store, call.name
    before = [record for record in store.registrations("model") if record.name == name]
    cache = before[-1].cache if before else "default"
    for version, content in sorted(files.items()):
        store.put_model(name, content, cache=cache, version=version)
    for record in before:
        if record.version not in files:
            store.delete(name, kind="model", version=record.version)


def _files(parameters: Mapping[str, Any]) -> dict[int, bytes]:
    """The ONNX files among a load's parameters, by version. Their names never reach the disk."""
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
