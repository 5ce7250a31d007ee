"""One tenant walks every route and gRPC call, and cannot tell whether a rival is on the server.

The rival has the very files that the tenant pushes, so every part and entry could be a hit.
"""

import re
from contextlib import ExitStack
from typing import NamedTuple

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from packwell.formats.peft.files import FILES
from packwell.formats.upload import Upload
from packwell.server.grpc.methods import METHODS
from packwell.store import Store
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.grpc.support import channel_to, message
from tests.server.samples import (
    IMAGE,
    WEIGHTS,
    assert_refused,
    create_upsampler,
    scaler,
    tar_of,
    tensor,
)
from tests.server.tenants.support import bearer, keyed_server, tenant
from tests.store.repositories import write
from tests.support.encoder import Encoder

OWN = ["acme.net", "acme.op", "acme.text", "acme.hidden-base", "acme.absent"]
RIVALS = ["rival.net", "rival.op", "rival.text", "rival.tuned", "rival.broken", "rival.cache"]
NAMES = [*RIVALS, "rival", "default", "base", "a b", *OWN]
# What differs between any two runs.
TIMES = re.compile(rb'"(ns|last_inference|\w+_seconds|hour|latency_buckets)":(\[.*?\]|[^,}]+)')


class Files(NamedTuple):
    base: object
    text: object
    adapter: object
    net: bytes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    text = bert_folder(root / "text", "SequenceClassification", ["score"], seed=5)
    base, adapter = bert_folder(root / "base"), adapter_folder(root / "adapter", base="base")
    return Files(base, text, adapter, Encoder().content)


def fill(server, files, has_rival, finalization):
    """Give a server the tenant's models and perhaps the rival's. Return the tenant's token."""
    admin = server.client
    admin.push_model("base", files.base)
    admin.push_model("operators-own", files.base)
    if has_rival:
        admin.create_cache("rival.cache", 10**8)
        with tenant(server, "rival", push=True, bases=["base"]) as rival:
            rival.push_model("rival.net", files.net)
            rival.push_model("rival.net", scaler(2))
            rival.push_model("rival.net", scaler(3), cache="rival.cache")
            rival.push_model("rival.text", files.text)
            rival.push_adapter("rival.tuned", files.adapter)
            create_upsampler(rival, "rival.op")
            create_upsampler(rival, "rival.op2", WEIGHTS + 1)
            rival.embed("base", "a b")
            rival.classify("rival.tuned", "a b")
    admin.push_model("acme.net", scaler(2))
    admin.push_adapter("acme.hidden-base", files.adapter, base="operators-own")
    admin.push_adapter("acme.text", files.adapter)
    create_upsampler(admin, "acme.op")
    if finalization:
        admin.finalize(finalization)
    with tenant(server, "acme", push=True, bases=["base"], max_bytes=10**7) as acme:
        return acme.token


def bodies_of(method, path, operation, name, files):
    """Yield the query and the body of each request that is tried on one route, for one name."""
    forms = operation.get("requestBody", {}).get("content", {})
    example = forms.get("application/json", {}).get("example")
    queries = {each["name"] for each in operation["parameters"] if each["in"] == "query"}
    for parameter in queries & {"model", "key", "search", "after"}:
        yield {"params": {parameter: name}, "json": example}
    if "limit" in queries:
        yield {"params": {"limit": 1, "after": name}, "json": example}
    if (method, path) == ("put", "/api/v1/models/{name}"):
        form = {file: (file, (files.adapter / file).read_bytes()) for file in FILES}
        yield {"files": form, "params": {"version": "next"}}
        for other in RIVALS[::2]:
            yield {"files": form, "params": {"base": other}}
            yield {"files": form, "params": {"cache": other}}
        yield {"content": scaler(3), "params": {"cache": "rival.cache"}}
        for upload in (Upload(files.net), Upload(files.text)):
            for chunks, media_type in (upload.body(()), upload.whole_body()):
                content, headers = b"".join(chunks), {"content-type": media_type}
                yield {"content": content, "headers": headers, "params": {"version": "auto"}}
        for folder in (files.text, files.adapter):
            headers = {"content-type": "application/x-tar"}
            yield {"content": tar_of(folder), "headers": headers, "params": {"version": "next"}}
    elif path == "/api/v1/registrations":
        for sort in ("name", "newest", "own_bytes", "runs"):
            yield {"params": {"sort": sort, "bases": sort == "name"}}
    elif path == "/api/v1/parts/missing":
        for source in (files.net, files.text, files.base):
            yield {"json": {"parts": list(Upload(source).parts)}}
    elif (method, path) == ("put", "/api/v1/operators/{name}"):
        yield {"json": example | {"inputs": [tensor("weights", WEIGHTS + 1)]}}
        yield {"json": example | {"cache": "rival.cache"}}
    elif example and "model" in example:
        for model in (name, f"{name}:1", ["acme.text", name]):
            yield {"json": example | {"model": model}}
    elif path.endswith("/infer"):
        yield {"json": {"inputs": [tensor("x", IMAGE)]}}
    yield {"json": example}


def walk_http(server, token, files):
    """Yield each request's description with its answer. Reads come before and after changes."""
    document = server.http.get("/openapi.json").json()
    calls = [(m, p, o) for p, methods in document["paths"].items() for m, o in methods.items()]
    calls.sort(key=lambda call: call[0] == "put")
    reads = [call for call in calls if call[0] == "get"]
    calls = sorted([*calls, *reads], key=lambda call: call[0] == "delete")
    for method, path, operation in calls:
        for name in NAMES:
            for request in bodies_of(method, path, operation, name, files):
                headers = request.pop("headers", {}) | bearer(token) | {"x-request-id": "walk"}
                url = path.format(name=name, version=1)
                response = server.http.request(method, url, headers=headers, **request)
                body = TIMES.sub(b"", response.content)
                kept = {k: v for k, v in response.headers.items() if k[:4] not in ("date", "cont")}
                asked = f"{url} {request.get('params')} {request.get('json')}"
                yield (method, path, name, asked), (response.status_code, kept, body)


def grpc_request(path, name):
    method = path.rpartition("/")[2]
    if "Infer" in method:
        return message(name, "x", IMAGE).SerializeToString()
    kind = getattr(service_pb2, f"{method}Request", None)
    fields = {"name", "model_name"}.intersection(kind.DESCRIPTOR.fields_by_name) if kind else ()
    return kind(**dict.fromkeys(fields, name)).SerializeToString() if fields else b""


def walk_grpc(server, token):
    metadata = [*bearer(token).items(), ("x-request-id", "walk")]
    with channel_to(server) as channel:
        for path in METHODS:
            for name in [*NAMES, ""]:
                call = channel.unary_stream(path)(grpc_request(path, name), metadata=metadata)
                try:
                    status, body = grpc.StatusCode.OK, next(call)
                    call.cancel()
                except grpc.RpcError as error:
                    status, body = error.code(), error.details().encode()
                if status is grpc.StatusCode.OK and path.endswith("Statistics"):
                    rows = service_pb2.ModelStatisticsResponse.FromString(body).model_stats
                    body = repr([(row.name, row.inference_count) for row in rows]).encode()
                yield ("grpc", path, name, name), (status, {}, body)


def rivals_digests(store_path):
    """The digests of files, parts and cache entries that only the rival has."""
    with Store(store_path) as store:
        digests = {True: set(), False: set()}
        for each in store.registrations():
            own = {each.digest, *(use.key for use in each.uses)}
            own.update(store.registrar.registry.blobs(each.serial))
            digests[each.name.startswith("rival.")].update(own)
    return digests[True] - digests[False] - {""}


@pytest.mark.parametrize("finalization", [None, pytest.param("soft", marks=pytest.mark.breadth)])
def test_every_answer_is_the_same_without_the_rival(files, tmp_path, finalization):
    walks = []
    with ExitStack() as stack:
        for has_rival in (False, True):
            folder = {"rival.broken.onnx": b"no model"} if has_rival else {}
            models = write(tmp_path / f"models-{has_rival}", folder)
            store = tmp_path / f"store-{has_rival}"
            server = stack.enter_context(keyed_server(store, "--models", models))
            token = fill(server, files, has_rival, finalization)
            secrets = rivals_digests(store)
            before = server.client.models(), server.client.operators()
            walks.append([*walk_grpc(server, token), *walk_http(server, token, files)])
        after = server.client.models(), server.client.operators()
        np.testing.assert_array_equal(
            server.client.infer("rival.net", {"x": IMAGE})["scaled"], 3 * IMAGE
        )

    for (asked, alone), (_, beside_rival) in zip(*walks, strict=True):
        assert beside_rival == alone, asked
    for old, new in zip(before, after, strict=True):
        assert [each for each in old if not each["name"].startswith("acme.")] == new

    # An answer may repeat what its request said, and the tenant's own files have those digests too.
    own_digests = {*Upload(files.net).parts, *Upload(files.text).parts}
    assert len(secrets) > 20
    for (_, path, name, asked), (status, _, body) in walks[1]:
        text = body.decode("latin-1")
        assert "operators-own" not in text
        assert "rival" not in text or "rival" in asked or name.startswith("rival"), asked
        if name not in OWN:
            assert secrets.intersection(re.findall("[0-9a-f]{64}", text)) <= own_digests, asked
        if name in RIVALS and "{name}" in path:
            assert status in (400, 403, 404), asked
        assert status not in (500, grpc.StatusCode.INTERNAL), asked

    served = {(m, path) for (m, path, *_), (status, *_) in walks[1] if status in (200, 201, 204)}
    assert len(served) >= 35
    assert {path for (kind, path, *_), _ in walks[1] if kind == "grpc"} == METHODS.keys()


def test_a_route_is_closed_to_keys_unless_it_says_otherwise(server):
    document = server.http.get("/openapi.json").json()
    closed = set()
    with tenant(server, "everything", "*", push=True) as client:
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                if operation.get("x-takes-keys") is False:
                    url = path.format(name="default")
                    response = server.http.request(method, url, headers=bearer(client.token))
                    assert_refused(response, 403, "closed to a tenant's key")
                    closed.add(path)
    prefixes = {re.sub(r"(/api/v1)?(/\w+(/repository)?).*", r"\2", path) for path in closed}
    names = ["caches", "keys", "metrics", "families", "v2/repository"]
    assert prefixes == {f"/{name}" for name in names}
    assert [
        path for path, method in METHODS.items() if "Model" in path and not method.takes_keys
    ] == [f"/inference.GRPCInferenceService/RepositoryModel{end}" for end in ("Load", "Unload")]
