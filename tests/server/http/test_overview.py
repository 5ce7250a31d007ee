"""The routes that the console polls."""

import pytest

import packwell as pw
from packwell.store import Store
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import IMAGE, assert_refused, scaler
from tests.server.tenants.support import ADMIN, bearer, keyed_server, tenant
from tests.support.encoder import Encoder
from tests.support.server import Server, wait_until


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


def test_a_row_says_where_a_version_is_and_a_search_finds_a_caches_models(server):
    rows = get(server, "registrations", search="Default", sort="name")["registrations"]
    locations = {row["name"]: row["location"] for row in rows}
    assert (locations["net-2"], locations["vast"], len(rows)) == ("memory", "disk", 5)
    assert get(server, "registrations", search="defaul")["total"] == 0


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    root = tmp_path_factory.mktemp("tenants")
    with keyed_server(root / "store") as server:
        server.http.headers.update(bearer(ADMIN["PACKWELL_ADMIN_TOKEN"]))
        server.client.push_model("encoder", bert_folder(root / "encoder"))
        for name in ("acme.a", "acme.b", "globex.a"):
            server.client.push_adapter(name, adapter_folder(root / "adapter"))
        server.client.push_adapter("acme.a", root / "adapter", version=2)
        server.client.promote("acme.a", 1)
        yield server


def test_the_list_of_bases_has_no_adapter(tenants):
    (row,) = get(tenants, "registrations", bases=True)["registrations"]
    task = {"kind": "embedding", "label_count": 0, "takes_pictures": False}
    assert (row["name"], row["task"]) == ("encoder", task)


def test_the_runs_that_merging_saves_are_counted(tenants):
    tenants.client.classify(["acme.a", "acme.b", "globex.a"], "a b")
    tenants.client.embed("encoder", "a b")
    merging = {"runs": 2, "requests": 2, "tenants": 4, "runs_saved": 2}
    assert get(tenants, "overview")["merging"] == merging
    assert tenants.metric("packwell_runs_saved_total") == 2


def test_a_key_gets_its_own_part(tenants):
    with tenant(tenants, "acme", bases=["encoder"]) as acme:
        own, rows = (
            tenants.http.get(f"/api/v1/{path}", headers=bearer(acme.token)).json()
            for path in ("overview", "registrations?sort=name")
        )
    assert own.keys() == {"version", "access"}
    assert own["access"]["key"] == tenants.client.keys()[0]
    assert "no right to push" in own["access"]["refusal"]
    assert rows["states"]["ready"] == rows["total"] == 4
    assert [(r["name"], r["is_default"], bool(r["traffic"])) for r in rows["registrations"]] == [
        ("acme.a", True, True),
        ("acme.a", False, True),
        ("acme.b", True, True),
        ("encoder", True, False),
    ]
    hidden = ("own_bytes", "shared_bytes", "location")
    assert {row[field] for row in rows["registrations"] for field in hidden} == {None}


def test_calls_to_an_unloaded_model_are_its_failures(tenants):
    tenants.client.unload("globex.a")
    for name in ("globex.a", "globex.a:1", "globex.a:2", "nobody"):
        with pytest.raises(pw.NotFound):
            tenants.client.classify(name, "a b")
    (row,) = get(tenants, "registrations", search="globex")["registrations"]
    assert row["traffic"]["failures"] == 2
    assert get(tenants, "overview")["refusals"] == {"404": 4}


def test_all_versions_go_only_if_each_was_named(tenants):
    for version in (1, 2):
        tenants.client.push_model("net", scaler(2), version=version)
    tenants.client.promote("net", 1)
    assert_refused(tenants.http.delete("/api/v1/models/net?among=1"), 409, "also has version 2")
    for query in ("among=", "among=1,x", "among=1&version=1", "among=1&keep=1"):
        assert_refused(tenants.http.delete(f"/api/v1/models/net?{query}"), 400)
    assert tenants.client.model("net")["versions"] == [1, 2]
    assert tenants.http.delete("/api/v1/models/net?among=1,2,3").status_code == 204
    assert get(tenants, "registrations", search="net")["total"] == 0


def test_a_replica_lists_its_names_without_fetching_or_expanding_them(tmp_path):
    remote = (tmp_path / "bucket").as_uri()
    (tmp_path / "bucket").mkdir()
    with Store(tmp_path / "first", remote=remote) as first:
        first.put_model("encoder", bert_folder(tmp_path / "encoder"))
        for name in ("a", "b", "c"):
            first.put_adapter(name, adapter_folder(tmp_path / "adapter"))
        first.unload("c")
        with Server(tmp_path / "second", "--remote", remote) as server:
            page = get(server, "registrations", sort="name", limit=1)
            assert page["states"] == {"failed": 0, "ready": 3, "unloaded": 1}
            assert [(r["name"], r["location"]) for r in page["registrations"]] == [("a", "bucket")]
            with Store(server.store, remote=remote) as second:
                assert second.registrar.registry.mirror.deferred_count() == 3
            assert get(server, "registrations", bases=True)["total"] == 1
            first.delete("b")
            wait_until(lambda: get(server, "registrations", limit=1)["total"] == 3)
            status = get(server, "overview")["remote"]
            assert status["reachable"] and status["position"] == first.replica.status()["position"]
