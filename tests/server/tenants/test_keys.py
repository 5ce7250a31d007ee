"""Keys are created, limited and revoked, in every worker and on both transports."""

import queue
import socket
import time
from datetime import UTC, datetime, timedelta

import grpc
import pytest

import packwell as pw
from tests.server.grpc.support import message, refused, stub_of
from tests.server.samples import IMAGE, assert_refused, scaler, tensor
from tests.server.tenants.support import (
    ADMIN,
    bearer,
    keyed_server,
    one_connection_for_each_worker,
    tenant,
)
from tests.support.server import Server, wait_until

CALL = {"inputs": [tensor("x", IMAGE)]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--workers", 2, "--log-level", "debug"
    with keyed_server(tmp_path_factory.mktemp("keys") / "store", *flags) as running:
        running.client.push_model("net", scaler(2))
        yield running


class OpenStream:
    def __init__(self, stub, token):
        self._requests = queue.SimpleQueue()
        requests = iter(self._requests.get, None)
        self._answers = stub.ModelStreamInfer(requests, metadata=[*bearer(token).items()])

    def call(self):
        self._requests.put(message("net", "x", IMAGE))
        return next(self._answers).error_message


def test_a_key_is_listed_updated_and_revoked(server, name):
    admin = server.client
    created = admin.create_key(name, ["a.*"], bases=["net"], expires="2999-01-01T01:00+01:00")
    token = created.pop("token")
    assert created == {
        "name": name,
        "models": ["a.*"],
        "push": False,
        "bases": ["net"],
        "requests_per_second": None,
        "max_bytes": None,
        "expires": "2999-01-01T00:00:00Z",
    }
    assert created in admin.keys()  # noqa: SIM118
    with pytest.raises(pw.AlreadyExists):
        admin.create_key(name, ["*"])
    with pw.Client(server.url, token) as client:
        assert client.infer("net", IMAGE)
        assert admin.update_key(name, bases=[]) == created | {"bases": []}
        with pytest.raises(pw.NotFound, match="no model or operator named 'net'"):
            client.infer("net", {"x": IMAGE})
        admin.revoke_key(name)
        with pytest.raises(pw.Unauthorized, match="not known"):
            client.models()
    assert name not in [key["name"] for key in admin.keys()]  # noqa: SIM118
    for call in (admin.revoke_key, admin.update_key):
        with pytest.raises(pw.NotFound, match="no key"):
            call(name)
    headers = bearer(ADMIN["PACKWELL_ADMIN_TOKEN"]) | {"if-match": "*"}
    assert_refused(
        server.http.put(f"/api/v1/keys/{name}", json={"models": []}, headers=headers), 404
    )


@pytest.mark.parametrize(
    ("rights", "words"),
    [
        ({}, "models is missing"),
        ({"models": "acme.*"}, "valid list"),
        ({"models": ["a,b"]}, "one name"),
        ({"models": ["net:1"]}, "without a version"),
        ({"models": ["a?"]}, "one name"),
        ({"models": ["a"], "bases": [""]}, "bases[0]"),
        ({"models": ["a"], "requests_per_second": 0}, "requests_per_second"),
        ({"models": ["a"], "expires": "2020-01-01"}, "has passed"),
        ({"models": ["a"], "expires": 3600}, "ISO 8601"),
        ({"models": ["a"], "expires": "soon"}, "expires"),
        ({"models": ["a"], "expires": "9999-12-31T23:59-23:00"}, "ISO 8601"),
        ({"models": ["a"], "admin": True}, "not a known field"),
    ],
)
def test_wrong_rights(server, rights, words):
    headers = bearer(ADMIN["PACKWELL_ADMIN_TOKEN"])
    assert_refused(server.http.put("/api/v1/keys/k", json=rights, headers=headers), 400, words)


def test_a_revoked_key_stops_in_every_worker_and_on_an_open_stream(server):
    for number in range(3):
        with (
            tenant(server, f"revoked-{number}", "net") as client,
            one_connection_for_each_worker(server, client.token) as connections,
            stub_of(server) as stub,
        ):
            stream = OpenStream(stub, client.token)
            assert stream.call() == ""
            for http in connections:
                assert http.post("/v2/models/net/infer", json=CALL).status_code == 200
            server.client.revoke_key(f"revoked-{number}")
            for http in connections:
                assert_refused(http.post("/v2/models/net/infer", json=CALL), 401)
            with refused("UNAUTHENTICATED", "not known"):
                stream.call()


@pytest.mark.breadth
def test_an_expired_key_does_likewise(server):
    expires = datetime.now(UTC) + timedelta(seconds=6)
    with (
        tenant(server, "expiring", "net", expires=expires) as client,
        one_connection_for_each_worker(server, client.token) as connections,
        stub_of(server) as stub,
    ):
        stream = OpenStream(stub, client.token)
        assert stream.call() == ""
        wait_until(lambda: datetime.now(UTC) > expires)
        for http in connections:
            assert_refused(http.post("/v2/models/net/infer", json=CALL), 401, "expired")
        with refused("UNAUTHENTICATED", "expired"):
            stream.call()


@pytest.mark.parametrize(
    ("line", "body"),
    [("PUT /api/v1/models/slow.net", scaler(2)), ("POST /v2/models/net/infer", b"{}" + b" " * 99)],
    ids=["push", "call"],
)
def test_a_request_whose_body_outlasts_its_key(server, name, line, body):
    with (
        tenant(server, name, "slow.*", "net", push=True) as client,
        socket.create_connection(("127.0.0.1", server.port)) as connection,
    ):
        head = f"{line} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {client.token}\r\n"
        head += f"expect: 100-continue\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        server.client.revoke_key(name)
        connection.sendall(body)
        assert connection.recv(4096).startswith(b"HTTP/1.1 401")
    assert [model["name"] for model in server.client.models()] == ["net"]


def test_one_rate_holds_for_all_workers_and_both_transports(server):
    with (
        tenant(server, "limited", "net") as client,
        tenant(server, "neighbour", "net", requests_per_second=1000) as neighbour,
        one_connection_for_each_worker(server, client.token) as connections,
        stub_of(server) as stub,
    ):
        stream = OpenStream(stub, client.token)
        assert stream.call() == ""
        server.client.update_key("limited", requests_per_second=0.001)
        assert stream.call() == ""
        for http in connections:
            response = http.post("/v2/models/net/infer", json=CALL)
            assert_refused(response, 429, "0.001 requests a second", code="rate_limited")
            assert 800 < int(response.headers["retry-after"]) <= 1000
        assert "past its rate" in stream.call()
        with refused("RESOURCE_EXHAUSTED", "past its rate") as caught:
            stub.ModelInfer(message("net", "x", IMAGE), metadata=[*bearer(client.token).items()])
        assert int(dict(caught.value.trailing_metadata())["retry-after"]) > 800
        with pytest.raises(pw.RateLimited) as caught:
            client.embed("net", "a")
        assert caught.value.retry_after > 800
        assert neighbour.infer("net", IMAGE)
        server.client.update_key("limited", requests_per_second=None)
        assert stream.call() == ""


def test_a_rate_admits_a_second_s_requests_at_once_and_no_more_on_average(server):
    with tenant(server, "twenty", "net", requests_per_second=20) as client:
        started, headers = time.monotonic(), bearer(client.token)
        statuses = [server.http.get("/v2", headers=headers).status_code for _ in range(200)]
        assert statuses[:20] == [200] * 20
        assert statuses.count(200) <= 20 + 20 * (time.monotonic() - started)


def test_no_token_is_in_the_store_the_log_a_metric_or_an_error(server):
    admin_token = ADMIN["PACKWELL_ADMIN_TOKEN"]
    with tenant(server, "careless", "*", push=True) as client, stub_of(server) as stub:
        token, texts = client.token, []
        client.infer("net", IMAGE)
        for sender in (token, admin_token, token + "0"):
            headers = bearer(sender) | {"x-request-id": token}
            for method, path, body in [
                ("PUT", f"/api/v1/keys/{token}", {"models": ["a"]}),
                ("PUT", "/api/v1/keys/k", {"models": [token]}),
                ("DELETE", f"/api/v1/keys/{token}", None),
                ("GET", f"/api/v1/usage?after={token}", None),
                ("GET", f"/{token}", None),
                ("GET", "/api/v1/keys", None),
                ("POST", "/v1/embeddings", {"model": token, "input": "a"}),
                ("POST", "/v1/embeddings", {token: 1}),
            ]:
                response = server.http.request(method, path, json=body, headers=headers)
                texts += response.text, str(response.headers)
            with pytest.raises(grpc.RpcError) as caught:
                stub.ModelInfer(message(token, "x", IMAGE), metadata=[*headers.items()])
            texts.append(str(caught.value))
    assert wait_until(lambda: server.client.usage(key="careless"))
    texts += server.client.metrics(), server.log
    texts += (p.read_bytes().decode("latin-1") for p in server.store.rglob("*") if p.is_file())
    for secret in (token[3:19], token[-16:], admin_token):
        assert not [text for text in texts if secret in text]


def test_a_store_that_has_had_a_key_needs_a_token_for_good(tmp_path):
    with keyed_server(tmp_path) as server, stub_of(server) as stub:
        server.client.push_model("net", scaler(2))
        stream = OpenStream(stub, "whatever a client of OpenAI sends")
        assert stream.call() == ""
        tenant(server, "gone").close()
        server.client.revoke_key("gone")
        assert_refused(server.http.get("/v2/models/net"), 401, "a token is needed")
        with refused("UNAUTHENTICATED"):
            stream.call()
        with tenant(server, "kept", "net", push=True) as client:
            token = client.token
    for flags in ([], ["--read-only"]):
        with Server(tmp_path, *flags) as server, pw.Client(server.url, token) as client:
            for method in ("GET", "DELETE"):
                assert_refused(server.http.request(method, "/api/v1/models/net"), 401)
            assert server.http.get("/v2/health/ready").status_code == 200
            assert client.infer("net", IMAGE)
            assert client.pull_model("net", tmp_path / f"{len(flags)}.onnx")["version"] == 1


def test_only_the_admin_token_manages_keys(tmp_path):
    rights = {"json": {"models": ["*"]}}
    with Server(tmp_path / "open") as server:
        assert_refused(server.http.put("/api/v1/keys/k", **rights), 403, "PACKWELL_ADMIN_TOKEN")
        assert_refused(server.http.get("/api/v1/keys"), 403, "PACKWELL_ADMIN_TOKEN")
    with Server(tmp_path / "guarded", env=ADMIN | {"PACKWELL_TOKEN": "t"}) as server:
        server.client.push_model("net", scaler(2))
        with tenant(server, "k", "*") as client:
            for token in ("t", client.token):
                headers = bearer(token)
                assert_refused(server.http.put("/api/v1/keys/k", **rights, headers=headers), 403)
                for path in ("keys", "keys/k", "models/net/files"):
                    assert_refused(server.http.get(f"/api/v1/{path}", headers=headers), 403)
                assert server.http.get("/api/v1/models/net", headers=headers).is_success
