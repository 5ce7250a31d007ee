"""Tokens and logs, on a real server. ../test_access.py has the rules' other cases."""

import json

import pytest

import packwell as pw
from tests.server import samples
from tests.server.samples import assert_refused
from tests.support.server import Server, wait_until

TOKENS = {"PACKWELL_TOKEN": "ordinary-secret", "PACKWELL_ADMIN_TOKEN": "admin-secret"}
TEXT_ROUTES = ("/v1/", "/v2/rerank", "/tei/")
NOT_CHANGES = ("/setup", "/run", "/infer", "/index")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    store = tmp_path_factory.mktemp("guarded") / "store"
    with Server(store, "--log-level", "debug", env=TOKENS) as server:
        yield server


def test_every_route_takes_the_token_that_it_should(guarded):
    for path, methods in guarded.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            statuses = []
            for token in (None, "wrong", *TOKENS.values()):
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                url = path.format(name="absent", version=1)
                status = guarded.http.request(method, url, headers=headers).status_code
                statuses.append(status if status in (401, 403) else "in")
            if path.startswith("/v2/health/"):
                assert statuses == ["in"] * 4
            elif path.endswith("/files") or "/keys" in path:
                assert statuses == [401, 401, 403, "in"], path
            elif method == "get" or path.endswith(NOT_CHANGES) or path.startswith(TEXT_ROUTES):
                assert statuses == [401, 401, "in", "in"], path
            else:
                assert statuses == [401, 401, 403, "in"], path


def test_the_client_sends_any_printable_token_and_quotes_none(guarded):
    with pw.Client(guarded.url, "gehéim") as client, pytest.raises(pw.Unauthorized):
        client.operators()
    with pytest.raises(pw.InvalidParameter, match="line break") as refusal:
        pw.Client(guarded.url, "first\nsecond")
    assert "second" not in str(refusal.value)


def test_the_client_raises_what_the_server_says(guarded):
    response = guarded.http.get("/metrics", headers={"Authorization": b"Bearer \xff"})
    assert_refused(response, 401)
    assert response.headers["www-authenticate"] == "Bearer"
    with pw.Client(guarded.url) as nobody, pytest.raises(pw.Unauthorized):
        nobody.caches()
    with pw.Client(guarded.url, "ordinary-secret") as user, pytest.raises(pw.Forbidden):
        user.prune()


def test_another_sites_page_changes_nothing(server, cache):
    path, form = f"/api/v1/caches/{cache}/finalize", '{"kind": "hard"}'
    foreign = {"Origin": "https://site.example", "Content-Type": "text/plain"}
    assert_refused(server.http.post(path, content=form, headers=foreign), 403, "another site")
    assert server.client.cache(cache)["state"] == "open"
    assert server.http.post(path, content=form, headers={"Origin": server.url}).is_success


def test_a_site_that_points_its_name_at_loopback_reads_nothing(server, upsampler):
    rebound = {"Host": "site.example", "Origin": "http://site.example"}
    for headers in (rebound, {"Host": "site.example"}):
        assert_refused(server.http.get("/api/v1/models", headers=headers), 403, "--allowed-hosts")
        path, content = f"/v2/models/{upsampler}/infer", samples.npy(samples.INPUT)
        assert_refused(server.http.post(path, content=content, headers=headers), 403)
        assert server.http.get("/v2/health/ready", headers=headers).is_success


def test_a_proxy_comes_in_by_an_allowed_host(tmp_path):
    proxied = {"Host": "models.example", "X-Forwarded-For": "192.0.2.1"}
    with Server(tmp_path, env={"PACKWELL_ALLOWED_HOSTS": "models.example"}) as server:
        assert server.http.get("/api/v1/models", headers=proxied).json() == {"models": []}
        assert_refused(server.http.put("/api/v1/caches/c", headers=proxied), 403, "ADMIN_TOKEN")


def test_logs_are_json_with_request_ids_and_no_tokens(guarded):
    samples.create_upsampler(guarded.client, "up")
    given = guarded.http.get("/v2/x%0Ay?token=admin-secret", headers={"X-Request-ID": "trace-7"})
    made = guarded.http.get("/v2/health/live", headers={"X-Request-ID": "<script>"})
    ids = [response.headers["x-request-id"] for response in (given, made)]
    assert ids[0] == "trace-7"
    assert ids[1].isalnum()

    wait_until(lambda: ids[1] in guarded.log)
    logged = {event["request_id"]: event for event in guarded.events("request")}
    assert [(logged[i]["path"], logged[i]["status"]) for i in ids] == [
        ("/v2/x\ny", 404),
        ("/v2/health/live", 200),
    ]
    assert all({"time", "level"} <= json.loads(line).keys() for line in guarded.log.splitlines())
    assert "secret" not in guarded.log
