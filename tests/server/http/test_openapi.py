"""The OpenAPI document, and the manual, agree with the server."""

import re

import pytest

from tests.server.samples import assert_refused, scaler
from tests.server.tenants.support import ADMIN, bearer
from tests.support.paths import DOCS
from tests.support.server import Server


@pytest.fixture
def guarded(tmp_path):
    with Server(tmp_path, env=ADMIN) as running:
        yield running


def test_every_example_works(guarded):
    """test_tasks.py runs those that send texts."""
    server = guarded
    document = server.http.get("/openapi.json").json()
    calls = [(m, p, o) for p, methods in document["paths"].items() for m, o in methods.items()]
    assert len({operation["operationId"] for _, _, operation in calls}) == len(calls) > 30
    calls = [call for call in calls if not call[1].startswith(("/v1/", "/v2/rerank", "/tei/"))]
    for method, path, operation in sorted(calls, key=lambda call: call[0] == "delete"):
        examples = {p["name"]: p["example"] for p in operation["parameters"] if "example" in p}
        forms = operation.get("requestBody", {}).get("content", {})
        if "application/json" in forms:
            body = {"json": forms["application/json"]["example"]}
        else:
            body = {"content": scaler(2) if forms else None}
        if path.endswith("/rollback"):
            server.client.promote("net", server.client.push_model("net", scaler(3))["version"])
        headers = bearer(ADMIN["PACKWELL_ADMIN_TOKEN"])
        response = server.http.request(method, path.format(**examples), **body, headers=headers)
        assert response.is_success, (method, path, response.text)
        assert str(response.status_code) in operation["responses"]


def test_every_reference_resolves(server):
    response = server.http.get("/openapi.json")
    used = set(re.findall(r'"#/components/schemas/(\w+)"', response.text))
    assert used == set(response.json()["components"]["schemas"])
    assert "/openapi.json" in server.http.get("/docs").text


def test_an_unknown_route_or_method_has_the_error_shape(server):
    assert_refused(server.http.get("/api/v2/nothing"), 404, "/docs")
    response = server.http.post("/api/v1/operators/x")
    assert_refused(response, 405, "POST")
    assert {"PUT", "GET", "DELETE"} <= set(response.headers["allow"].split(", "))


def test_the_manual_names_every_metric(server):
    manual = (DOCS / "http.md").read_text()
    served = set(re.findall(r"^# TYPE (\w+)", server.client.metrics(), re.MULTILINE))
    assert served == set(re.findall(r"^\| `(packwell_\w+)`", manual, re.MULTILINE))
