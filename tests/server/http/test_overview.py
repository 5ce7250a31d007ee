"""The routes that the console polls."""

import pytest

import packwell as pw
from packwell.store import Store
from tests.server.samples import IMAGE, assert_refused, scaler
from tests.support.encoder import Encoder
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--workers", 2, "--max-model-series", 1, "--memory-budget", 50_000
    with Store(path := tmp_path_factory.mktemp("overview")) as store:
        for name, factor in {"net-1": 2, "net-2": 2, "net-10": 2, "alone": 3, "gone": 4}.items():
            store.put_model(name, scaler(factor))
        store.put_model("vast", Encoder().content)
    with Server(path, *flags, env={"PACKWELL_ADMIN_TOKEN": "a"}) as server:
        server.client.delete_model("gone")
        for name in ("net-10", "net-2", "net-2"):
            server.client.infer(name, IMAGE)
        with pytest.raises(pw.InvalidParameter):
            server.client.infer("alone", IMAGE[0])
        yield server


def get(server, path, **query):
    return server.http.get(f"/api/v1/{path}", params=query).raise_for_status().json()


@pytest.mark.parametrize(
    ("query", "total", "names"),
    [
        ({}, 5, "vast net-2 alone net-10 net-1"),
        ({"sort": "name"}, 5, "alone net-1 net-2 net-10 vast"),
        ({"sort": "newest", "offset": 1, "limit": 2}, 5, "alone net-10"),
        ({"sort": "own_bytes", "limit": 2}, 5, "vast alone"),
        ({"sort": "failures", "limit": 1}, 5, "alone"),
        ({"sort": "latency", "offset": 2}, 5, "alone net-1 vast"),
        ({"sort": "waiting", "offset": 2}, 5, "alone net-1 vast"),
        ({"search": "NET-1", "sort": "runs"}, 2, "net-10 net-1"),
        ({"search": "net-1:1"}, 1, "net-1"),
        ({"search": "net_%"}, 0, ""),
        ({"offset": 10**30}, 5, ""),
    ],
)
def test_search_sorting_and_paging(server, query, total, names):
    page = get(server, "registrations", **query)
    assert (page["total"], [row["name"] for row in page["registrations"]]) == (total, names.split())


def test_a_model_past_the_budget_has_failed(server):
    page = get(server, "registrations", limit=1)
    assert page["states"] == {"failed": 1, "ready": 4, "unloaded": 0}
    assert "--memory-budget" in page["registrations"][0]["reason"]


def test_the_totals_cover_every_model_and_the_families_every_saving(server):
    overview, size = get(server, "overview"), server.client.model("alone")["cache"]["bytes"]
    assert (overview["traffic"]["runs"], overview["traffic"]["failures"]) == (4, 1)
    (cache,) = overview["caches"]
    assert cache == server.client.cache() | {"unused_entries": 1, "unused_bytes": size}
    (family,) = get(server, "families")["families"]
    assert family["bytes_saved"] == cache["bytes_saved_total"] == 2 * size
    page = get(server, "families/net-10", offset=1)
    assert page.items() >= family.items() and family["base"]["name"] == "net-1"
    assert page["blocks"] == [{"users": 3, "entries": 1, "bytes": size}]
    assert [(m["name"], m["blocks"]) for m in page["members"]] == [("net-2", [0]), ("net-10", [0])]
    assert not [event for event in server.events("request") if "families" in event["path"]]


@pytest.mark.parametrize(("token", "kind"), [("a", "admin"), ("b", None)])
def test_it_tells_what_a_token_may_do(server, token, kind):
    answer = server.http.get("/api/v1/overview", headers={"Authorization": f"Bearer {token}"})
    assert answer.json()["access"] == {
        "token": kind,
        "needs_admin_token": not kind,
        "refusal": None,
    }


def test_bad_queries(server):
    for query in ("sort=size", "limit=1001", "offset=-1"):
        assert_refused(server.http.get(f"/api/v1/registrations?{query}"), 400, query.split("=")[0])
    assert_refused(server.http.get("/api/v1/families/gone"), 404, "gone")
