"""Lists packwell's public surface as facts, one line each.

`python -m tests.release.surface > tests/release/COMMIT.txt` pins a new release.
"""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

import packwell as pw
from packwell.cli import main
from packwell.store import Store
from tests.server.samples import IMAGE, INPUT, WEIGHTS, scaler, tensor
from tests.support.server import Server, clean_environment

PACKAGES = ["", ".cache", ".operators", ".graph", ".store", ".server", ".ray_serve"]
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__"}
PLAIN = (bool, int, float, str, tuple, type(None), Path)

OPERATOR, MODEL, CACHE = "/api/v1/operators/up", "/api/v1/models/net", "/api/v1/caches/own"
DEFINITION = {"type": "deconvolution2d", "inputs": [tensor("weights", WEIGHTS)]}
RUN = {"inputs": [tensor("input", INPUT)], "id": "1"}
INFER = {"inputs": [tensor("x", IMAGE)], "id": "1"}
PROTOCOL = [f"/v2/models/net{version}" for version in ("", "/versions/1")]

# A label, a method, a path and a body. They run in order, on one server.
CALLS = [
    ("", "PUT", CACHE, {"max_bytes": 1 << 20}),
    ("without a body", "PUT", CACHE, None),
    ("", "PUT", OPERATOR, DEFINITION),
    ("again", "PUT", OPERATOR, DEFINITION),
    ("", "PUT", f"{MODEL}?cache=own&version=1", scaler(2)),
    ("again", "PUT", f"{MODEL}?cache=own", scaler(2)),
    ("", "POST", f"{OPERATOR}/setup?adjustment=0", {"inputs": RUN["inputs"]}),
    ("", "POST", f"{OPERATOR}/run", RUN),
    *(("", "POST", f"{path}/infer", INFER) for path in PROTOCOL),
    *(
        ("", method, path, None)
        for method in ("GET", "HEAD")
        for path in (
            *(OPERATOR, MODEL, f"{MODEL}?version=1", CACHE, f"{CACHE}/entries?limit=5&after="),
            *(f"/api/v1/{kind}" for kind in ("operators", "models", "caches")),
            *("/v2", "/v2/", "/v2/health/live", "/v2/health/ready", "/v2/models/stats"),
            *(path + end for path in PROTOCOL for end in ("", "/ready", "/config", "/stats")),
            *("/", "/docs", "/metrics", "/v2/models/up?unknown=1"),
        )
    ),
    ("", "POST", "/v2/repository/index", {"ready": True, "unknown": 1}),
    ("without a body", "POST", "/v2/repository/index", None),
    ("", "POST", "/v2/repository/models/net/unload", {"parameters": {"unload_dependents": True}}),
    ("unloaded", "GET", "/v2/models/net/ready", None),
    ("unloaded", "POST", "/v2/models/net/infer", INFER),
    ("", "POST", "/v2/repository/models/net/load", None),
    ("", "POST", f"{CACHE}/prune", None),
    ("", "POST", f"{CACHE}/finalize", {"kind": "soft"}),
    ("finalized", "PUT", f"{MODEL}?cache=own", scaler(3)),
    ("in use", "DELETE", CACHE, None),
    ("a full cache", "PUT", "/api/v1/caches/full", {"max_bytes": 0}),
    ("a full cache", "PUT", f"{OPERATOR}2", DEFINITION | {"cache": "full"}),
    ("a model's name", "PUT", "/api/v1/operators/net", DEFINITION),
    ("a model's name", "POST", "/api/v1/operators/net/run", RUN),
    ("not ONNX", "PUT", MODEL, b"junk"),
    ("no such cache", "PUT", f"{MODEL}?cache=absent", scaler(2)),
    ("no such kind", "POST", f"{CACHE}/finalize", {"kind": "firm"}),
    ("without a body", "POST", f"{CACHE}/finalize", None),
    ("a config", "POST", "/v2/repository/models/net/load", {"parameters": {"config": '{"a": 1}'}}),
    ("text", "POST", f"{OPERATOR}/run", {"inputs": [tensor("input", INPUT, datatype="BYTES")]}),
    ("vast", "POST", f"{OPERATOR}/run", {"inputs": [tensor("input", INPUT, shape=[1 << 20] * 4)]}),
    *(
        (repr(body), "PUT", CACHE, body)
        for body in (b"{", b"[]", b"null", {"max_bytes": -1}, {"max_bytes": "1"}, {"max_byte": 1})
    ),
    *(
        ("", method, f"{MODEL}?{query}", None)
        for method in ("GET", "DELETE")
        for query in ("version=0", "version=x", "version=", "version=1.0", "version=1&version=2")
    ),
    *(("", "GET", f"{CACHE}/entries?limit={limit}", None) for limit in (0, 10001, "x")),
    *(
        ("", "GET", path, None)
        for path in (
            *(f"/api/v1/{kind}/absent" for kind in ("operators", "models", "caches")),
            *("/v2/models/absent", "/v2/models/net/versions/2", "/v2/models/net/versions/0"),
            *("/v2/models/absent/stats", "/v2/models/.net", "/v2/models/a%2Fb", "/absent"),
            *("/api/v1/operators/net", "/api/v1/models/up", f"{OPERATOR}/run"),
        )
    ),
    ("", "POST", "/v2/repository/models/absent/load", None),
    ("", "DELETE", f"{MODEL}?versoin=1", None),
    ("", "DELETE", f"{MODEL}?version=2", None),
    *(("", "DELETE", path, None) for path in (f"{MODEL}?version=1", OPERATOR, CACHE)),
]


def python_facts():
    for package in PACKAGES:
        module = importlib.import_module(f"packwell{package}")
        for name in module.__all__:
            yield from _object_facts(f"packwell{package}.{name}", getattr(module, name))


def _object_facts(name, value):
    yield name
    if inspect.isclass(value):
        yield from _class_facts(name, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from _argument_facts(name, value)
    elif isinstance(value, PLAIN):
        yield f"{name} = {value!r}"


def _class_facts(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        yield f"{name}.code = {kind.code!r}"
        return
    yield from _argument_facts(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        yield f"{name} is frozen: {kind.__dataclass_params__.frozen}"
    for member in sorted(set(dir(kind)) - set(dir(tuple))):
        if member in SPECIAL_METHODS or not member.startswith("_"):
            yield from _object_facts(f"{name}.{member}", getattr(kind, member))


def _argument_facts(name, function):
    required = []
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        how = {
            argument.POSITIONAL_ONLY: f"argument {position}",
            argument.POSITIONAL_OR_KEYWORD: f"argument {position}, {argument.name}",
            argument.VAR_POSITIONAL: "further arguments",
            argument.KEYWORD_ONLY: f"keyword {argument.name}",
            argument.VAR_KEYWORD: "further keywords",
        }[argument.kind]
        if isinstance(argument.default, PLAIN):
            how += f" = {argument.default!r}"
        elif argument.default is argument.empty and not how.startswith("further"):
            required.append(argument.name)
        if argument.name != "self":
            yield f"{name} takes {how}"
    yield f"{name} requires {len(required)}"


def attribute_facts(folder):
    """The attributes that instances get in their constructors."""
    operator, model = pw.Deconvolution2D(WEIGHTS), pw.Model(scaler(2))
    with Store(folder / "opened") as store, pw.Client() as client:
        instances = [operator, operator.entry, operator.setup(INPUT.shape), model, store, client]
        for instance in (*instances, pw.WeightsCache(), pw.ThreadPool(1)):
            names = (name for name in vars(instance) if not name.startswith("_"))
            yield from (f"a {type(instance).__name__} has {name}" for name in names)


def command_facts(command=main, name="packwell"):
    yield name
    for parameter in command.params:
        default = parameter.default if isinstance(parameter.default, PLAIN) else None
        for flag in parameter.opts:
            yield f"{name} {flag}, from {parameter.envvar}, by default {default}"
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            yield from command_facts(subcommand, f"{name} {subcommand.name}")


def command_output_facts(folder):
    (folder / "models").mkdir()
    (folder / "models/net.onnx").write_bytes(scaler(2))
    for line in ("inspect models/net.onnx", "pack --models models", "cache list", "cache verify"):
        command = [sys.executable, "-m", "packwell", *line.split(), "--json"]
        printed = subprocess.check_output(command, cwd=folder, env=clean_environment())
        yield from (f"packwell {line} prints {field}" for field in _fields(json.loads(printed)))


def http_facts(folder):
    with Server(folder / "store") as server:
        for path, operations in server.http.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                route = f"{method.upper()} {path}"
                yield f"{route} is {operation['operationId']}"
                for parameter in operation.get("parameters", ()):
                    yield f"{route} takes {parameter['name']} in the {parameter['in']}"
        for label, method, path, body in CALLS:
            content = json.dumps(body) if isinstance(body, dict) else body
            response = server.http.request(method, path, content=content)
            call = f"{method} {path}" + f" ({label})" * bool(label)
            yield from (f"{call} gives {fact}" for fact in _response_facts(response))


def _response_facts(response):
    media_type = response.headers.get("content-type", "nothing").partition(";")[0]
    yield f"{response.status_code} with {media_type}"
    if not response.content:
        return
    if response.is_error:
        yield f"the code {response.json()['code']}"
    elif media_type == "application/json":
        yield from _fields(response.json())
    elif response.url.path == "/metrics":
        for family in text_string_to_metric_families(response.text):
            yield from (f"{family.type} {s.name} {sorted(s.labels)}" for s in family.samples)


def _fields(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, f"{path}[]")
    if path and not (value and isinstance(value, dict | list)):
        yield f"{path}: {type(value).__name__}"


def all_facts(folder):
    in_folder = (attribute_facts, command_output_facts, http_facts)
    return {*python_facts(), *command_facts(), *(f for facts in in_folder for f in facts(folder))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(all_facts(Path(scratch))), sep="\n")
