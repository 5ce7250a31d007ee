"""Usage equals what the clients count, in all workers and across restarts."""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import packwell as pw
from packwell.store import UsageLog
from packwell.wire import usage_csv
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.grpc.support import message, stub_of
from tests.server.samples import IMAGE, INPUT, assert_refused, create_upsampler, scaler
from tests.server.tenants.support import ADMIN, bearer, keyed_server, tenant
from tests.support.server import wait_until

FIELDS = ("requests", "failures", "tokens")


def totals(rows):
    counts = Counter()
    for row in rows:
        counts.update({(row["key"], row["model"], field): row[field] for field in FIELDS})
    return +counts


def fill(server, folder, keys):
    server.client.push_model("base", bert_folder(folder / "base"))
    for key in keys:
        for seed in range(2):
            adapter = adapter_folder(folder / f"{key}{seed}", seed=seed)
            server.client.push_adapter(f"{key}.text{seed}", adapter, base="base")
        server.client.push_model(f"{key}.net", scaler(2))
        create_upsampler(server.client, f"{key}.op")


def call_at_random(server, key, token, seed):
    """Make calls of every kind, and return the client's own counts."""
    rng, counts = random.Random(seed), Counter()

    def count(model, tokens=0, failures=0):
        own = zip(FIELDS, (1, failures, tokens), strict=True)
        counts.update({(key, model, field): n for field, n in own})

    with pw.Client(server.url, token) as client, stub_of(server) as stub:
        for _ in range(12):
            texts = [" ".join("abc" * rng.randrange(1, 9)) for _ in range(rng.choice([1, 2, 40]))]
            count("base", sum(client.embed("base", texts).tokens))
            models = [f"{key}.text0", f"{key}.text1"][: rng.choice([1, 2])]
            for model, results in client.classify(models, texts).items():
                count(model, sum(each.tokens for each in results))
            mask = np.array([[1, 1, 1], [1, 1, 0]])
            client.infer(
                "base", {"input_ids": mask, "attention_mask": mask, "token_type_ids": mask}
            )
            count("base", 5)
            client.run(f"{key}.op", INPUT)
            count(f"{key}.op")
            stub.ModelInfer(message(f"{key}.net", "x", IMAGE), metadata=[*bearer(token).items()])
            count(f"{key}.net")
            with pytest.raises(pw.InvalidParameter):
                client.infer(f"{key}.net", {"y": IMAGE})
            count(f"{key}.net", failures=1)
            for uncounted in (f"{key}.absent", "others.net"):
                with pytest.raises(pw.NotFound):
                    client.infer(uncounted, {"x": IMAGE})
            client.setup(f"{key}.op", INPUT.shape)
    return counts


def test_two_workers_count_what_the_clients_do_and_a_clean_stop_keeps_it(tmp_path):
    with keyed_server(tmp_path / "store", "--workers", 2) as server:
        fill(server, tmp_path, "ab")
        tokens = {k: server.client.create_key(k, [f"{k}.*"], bases=["base"])["token"] for k in "ab"}
        with ThreadPoolExecutor(8) as pool:
            calls = [
                pool.submit(call_at_random, server, key, tokens[key], seed)
                for seed, key in enumerate("abababab")
            ]
        expected = +sum((call.result() for call in calls), Counter())
        measured = server.metric("packwell_inference_compute_seconds_total")
    with server, pw.Client(server.url, tokens["a"]) as client:
        rows = server.client.usage()
        assert totals(rows) == expected
        assert sum(row["compute_seconds"] for row in rows) == pytest.approx(measured, rel=0.05)
        assert client.usage() == server.client.usage(key="a") != []
        assert client.usage(key="b") == client.usage(model="b.net") == []


def test_a_merged_run_is_split_by_tokens(tmp_path):
    repository = tmp_path / "models"
    bert_folder(repository / "base/1")
    delay = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    (repository / "base/config.pbtxt").write_text(delay)
    with keyed_server(tmp_path / "store", "--models", repository) as server:

        def embed(key, words):
            with tenant(server, key, "base") as client:
                client.embed("base", " ".join("a" * words))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(embed, ["long", "short"], [28, 8]))
        long, short = sorted(server.client.usage(), key=lambda row: row["key"])
        assert server.metric("packwell_run_requests_count") == 1
    assert (long["tokens"], short["tokens"]) == (30, 10)
    assert long["compute_seconds"] == pytest.approx(3 * short["compute_seconds"], rel=1e-3)


def test_the_runs_that_skip_the_queue_count_too(tmp_path):
    always_quick = "from packwell.server.inference import quick_runs as q; q.QUICK_NS = 10**12"
    command = [sys.executable, "-c", f"{always_quick}; from packwell.cli import main; main()"]
    with keyed_server(tmp_path / "store", command=command) as server:
        server.client.push_model("base", bert_folder(tmp_path / "base"))
        names = "input_ids", "attention_mask", "token_type_ids"
        for _ in range(4):
            server.client.infer("base", dict.fromkeys(names, np.array([[1, 1, 0]])))
        assert list(totals(server.client.usage()).values()) == [4, 8]


@pytest.mark.breadth
def test_a_kill_loses_only_the_last_seconds(tmp_path):
    with keyed_server(tmp_path, "--workers", 2) as server:
        server.client.push_model("net", scaler(2))
        with tenant(server, "acme", "net") as client:
            token = client.token
        for _ in range(20):
            with pw.Client(server.url, token) as client:
                client.infer("net", {"x": IMAGE})
        time.sleep(10)  # This is what the manual promises, and reading it would flush it.
        server.kill()
        server.start()
        assert totals(server.client.usage()) == {("acme", "net", "requests"): 20}


def test_the_query(server):
    server.client.push_model("net", scaler(2))
    for key in ("p1", "p2", "p3"):
        with tenant(server, key, "net") as client:
            client.infer("net", {"x": IMAGE})
    server.client.infer("net", {"x": IMAGE})
    rows, headers = server.client.usage(), bearer(ADMIN["PACKWELL_ADMIN_TOKEN"])
    assert sorted(row["key"] for row in rows) == [".admin", "p1", "p2", "p3"]

    def get(**query):
        return server.http.get("/api/v1/usage", params=query, headers=headers)

    first = get(limit=3).json()
    assert first["usage"] + get(after=first["next"]).json()["usage"] == rows
    assert get(limit=4).json()["next"] is None
    assert server.client.usage(since="2020-01-01", until="2999-01-01 00:00+02:00") == rows
    assert server.client.usage(until=rows[0]["hour"]) == []
    assert server.client.usage(since=rows[0]["hour"].replace("00:00Z", "59:00Z")) == rows
    assert_refused(get(since="last week"), 400, "since")
    assert_refused(get(after="x"), 400, "`next`")


def test_the_sums_of_each_hour_and_the_pages_of_csv(tmp_path):
    hours = [1_800_000_000 + 3600 * n for n in (0, 1, 30)]
    with closing(UsageLog(tmp_path)) as log:
        for n, hour in enumerate(hours, 1):
            names = [("acme", "acme.a"), ("acme", "007"), ("globex", "b")]
            log.replace_hour(hour, [(hour, *each, n, 1, 10, 10**9) for each in names])
    with keyed_server(tmp_path) as server, tenant(server, "acme") as acme:

        def get(path, token=ADMIN["PACKWELL_ADMIN_TOKEN"], **query):
            return server.http.get(f"/api/v1/usage{path}", params=query, headers=bearer(token))

        def requests(*token, **query):
            return [each["requests"] for each in get("/hours", *token, **query).json()["hours"]]

        sums = {"requests": 3, "failures": 3, "tokens": 30, "compute_seconds": 3}
        assert get("/hours").json()["hours"][0] == {"hour": "2027-01-15T08:00:00Z", **sums}
        assert requests() == [3, 6, 9]
        assert requests(key="acme", since="2027-01-15T09:30", until="2027-01-16") == [4]
        assert (requests(acme.token), requests(acme.token, key="globex")) == ([1, 2, 3], [])

        text, after = "", ""
        while after is not None:
            page = get("", format="csv", limit=4, after=after)
            text, after = text + page.text, page.headers.get("packwell-next")
        assert page.headers["content-type"] == "text/csv"
        assert text == usage_csv.dumps(server.client.usage())
        assert text.splitlines()[1] == "2027-01-15T08:00:00Z,acme,'007,1,1,10,1.000000"


def test_a_damaged_file_stops_no_inference_and_what_waits_is_written_later(tmp_path):
    (tmp_path / "usage.sqlite").write_bytes(b"x" * 5000)
    with keyed_server(tmp_path) as server:
        server.client.push_model("net", scaler(2))
        server.client.infer("net", {"x": IMAGE})
        with pytest.raises(pw.InvalidState, match=r"usage\.sqlite"):
            server.client.usage()
        wait_until(lambda: server.events("cannot write usage"))
        (tmp_path / "usage.sqlite").unlink()
        assert totals(server.client.usage()) == {(".admin", "net", "requests"): 1}


@pytest.mark.parametrize("query", ["key=", "model=", "keys=acme", "since=2027", "until=1800000000"])
def test_a_filter_that_could_be_misread_is_refused(server, query):
    response = server.http.get(f"/api/v1/usage?{query}", headers=bearer("admin-secret"))
    assert_refused(response, 400, query.partition("=")[0])


def test_a_date_may_be_written_without_dashes(server, name):
    server.client.push_model(name, scaler(2))
    server.client.infer(name, IMAGE)
    wait_until(lambda: server.client.usage(model=name, since="20200101", until="29990101"))
    assert not server.client.usage(model=name, since="29990101")
    assert server.client.create_key(name, [], expires="29990101")["expires"][:10] == "2999-01-01"
