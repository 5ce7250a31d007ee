"""Requests that wait for one trunk share a run, and each gets what it would have got alone."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import packwell as pw
from tests.formats.huggingface.small_bert import lora_folder
from tests.models import tenants
from tests.server import gated, samples
from tests.server.queues.test_work_queue import gated_server, start_request, wait_for_load
from tests.support.server import Server

CAPACITY = 120
SIZES = ("tokens", "tenants", "requests")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tenants.write_tenants(tmp_path_factory.mktemp("tenants"))


@pytest.fixture(scope="module")
def alone(root):
    """Gives a tenant's answer without a server."""
    encoder_of = cache(lambda name: tenants.encoder_of(root, name))
    return lambda name, texts: ask(encoder_of(name), name, texts)


def ask(way, name, texts):
    model = [name] if isinstance(way, pw.Client) else []
    if name in tenants.EMBEDDERS:
        return way.embed(*model, texts).tobytes()
    return way.classify(*model, texts)


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    flags = ["--models", root, "--threads", 1, "--max-batch-tokens", CAPACITY, "--max-models", 20]
    flags += "--max-inputs", 64
    with gated_server(tmp_path_factory.mktemp("merged"), *flags, GATE_HOLDS_ALL="") as running:
        samples.create_upsampler(running.client, "up")
        yield running


@contextmanager
def piling_up(server):
    """Keeps the one thread busy, and yields a function that makes one more request wait."""
    waiting = []

    def submit(function, *arguments):
        waiting.append(clients.submit(function, *arguments))
        wait_for_load(server, 1, len(waiting))
        return waiting[-1]

    with ThreadPoolExecutor(32) as clients, gated.closed(server.env["GATE"]):
        clients.submit(server.client.run, "up", samples.INPUT)
        wait_for_load(server, 1, 0)
        yield submit


@contextmanager
def counting_runs(server):
    """Yields a dict that then has the number of runs, and the sums of their sizes."""

    def read():
        sums = {name: server.metric(f"packwell_run_{name}_sum") for name in SIZES}
        return sums | {"runs": server.metric("packwell_run_requests_count")}

    before, counts = read(), {}
    yield counts
    counts |= {name: count - before[name] for name, count in read().items()}


def test_all_tenants_of_a_trunk_share_one_run(server, alone):
    names = tenants.CLASSIFIERS + tenants.EMBEDDERS
    with counting_runs(server) as counts, piling_up(server) as submit:
        answers = {name: submit(ask, server.client, name, "a b") for name in names}
    for name, answer in answers.items():
        assert answer.result() == alone(name, "a b")
    count = len(names)  # The stranger has a run of its own.
    assert counts == {"runs": 2, "requests": count, "tenants": count, "tokens": 4 * count}


def test_a_run_takes_no_more_than_its_tokens(server, alone):
    text = "a " * 33
    with counting_runs(server) as counts, piling_up(server) as submit:
        answers = [submit(ask, server.client, "queries", text) for _ in range(7)]
    assert [answer.result() for answer in answers] == [alone("queries", text)] * 7
    assert counts == {"runs": 3, "requests": 7, "tenants": 3, "tokens": 7 * 35}


def test_short_requests_get_in_between_the_runs_of_a_long_one(server, alone):
    texts = ["b " * (n % 30) for n in range(64)]
    with counting_runs(server) as counts, piling_up(server) as submit:
        long = submit(ask, server.client, "dora", texts)
        short = [submit(ask, server.client, name, "a") for name in ("dora", "stranger")]
    assert long.result() == alone("dora", texts)
    assert [each.result() for each in short] == [alone("dora", "a"), alone("stranger", "a")]
    assert counts["runs"] > sum(2 + n % 30 for n in range(64)) // CAPACITY
    answered = [line for line in server.events("request") if line["path"] == "/v1/classify"][-3:]
    assert answered[-1]["ms"] == max(
        line["ms"] for line in answered
    )  # The first to come ends last.


def test_tensors_merge_with_texts_and_a_bad_neighbour_fails_alone(server, alone, tmp_path):
    weights = lora_folder(tmp_path, tenants.EVERY) / "adapter_model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(weights).items()}, weights)
    server.client.push_adapter("diverged", tmp_path)
    ids = np.array([[2, 5, 6, 3], [2, 3, 0, 0]])
    padded = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": 0 * ids}
    expected = server.client.infer("tagger", padded)["logits"]
    with counting_runs(server) as counts, piling_up(server) as submit:
        sound = [submit(ask, server.client, "top", "a c")]
        tensors = submit(server.client.infer, "tagger", padded)
        failures = {
            "NaN": submit(ask, server.client, "diverged", "a"),
            "cannot classify": submit(server.client.classify, "encoder", "a"),
            # Only the run finds this one.
            "index 99": submit(
                server.client.infer, "top", padded | {"token_type_ids": ids * 0 + 99}
            ),
            "no model": submit(ask, server.client, "absent", "a"),
        }
        sound.append(submit(ask, server.client, "top", "a c"))
    assert [each.result() for each in sound] == [alone("top", "a c")] * 2
    np.testing.assert_array_equal(tensors.result()["logits"], expected)
    for words, failure in failures.items():
        with pytest.raises(pw.Error, match=words):
            failure.result()
    assert (counts["runs"], counts["requests"]) == (1, 5)


def test_tensors_are_held_to_the_limits_on_texts(server):
    ids = np.ones((65, 1), np.int64)
    with pytest.raises(pw.TooLarge, match="65 rows"):
        server.client.infer(
            "top", dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids)
        )


def test_one_tenants_delay_holds_up_no_other(server, root, alone):
    server.client.push_adapter("patient", root / "queries")
    config = {"max_batch_size": 8, "dynamic_batching": {"max_queue_delay_microseconds": 10**7}}
    body = {"parameters": {"config": json.dumps(config)}}
    server.http.post("/v2/repository/models/patient/load", json=body).raise_for_status()
    with ThreadPoolExecutor(1) as clients:
        patient = clients.submit(ask, server.client, "patient", "a")
        with pytest.raises(TimeoutError):
            patient.result(0.2)
        assert ask(server.client, "top", "a") == alone("top", "a")
        assert not patient.done()
        ask(server.client, "patient", ["a " * 37] * 3)  # This fills its run.
    assert patient.result() == alone("queries", "a")


def test_a_neighbour_that_leaves_changes_nothing(server, alone):
    body = json.dumps({"model": "queries", "input": ["a b c " * 12] * 64}).encode()
    with piling_up(server) as submit:
        answer = submit(ask, server.client, "everywhere", ["a b"] * 64)
        leaving = start_request(server, body, path="/v1/classify")
        wait_for_load(server, 1, 2)
    leaving.close()
    assert answer.result() == alone("everywhere", ["a b"] * 64)
    wait_for_load(server, 0, 0)


def test_statistics_count_a_shared_run_once(server):
    def counts():
        (row,) = server.http.get("/v2/models/alike/stats").json()["model_stats"]
        return np.array([row["inference_count"], row["execution_count"]])

    before = counts()
    with piling_up(server) as submit:
        for _ in range(3):
            submit(ask, server.client, "alike", ["a", "b"])
    assert (counts() - before).tolist() == [6, 1]


def classify_all(server, names, texts):
    return server.http.post("/v1/classify", json={"model": names, "input": texts})


def check_list(server, names, texts):
    rows = classify_all(server, names, texts).json()["data"]
    assert rows == [
        row for name in names for row in classify_all(server, name, texts).json()["data"]
    ]


def test_one_request_for_many_models(server):
    check_list(server, [*tenants.CLASSIFIERS, "head:1", "head"], ["a b", "", "c " * 50])
    with counting_runs(server) as counts:
        classify_all(server, ["head", "pooler", "two_layers", "top"], "a b")
    assert counts == {"runs": 1, "requests": 1, "tenants": 4, "tokens": 8}  # 1, 1, 3 and 3 passes


@pytest.mark.parametrize(
    ("names", "inputs", "status", "words"),
    [
        ([], 1, 400, "empty"),
        (["head"] * 21, 1, 413, "max_models"),
        (["head"] * 20, 4, 413, "max_inputs"),
        (["head", "absent"], 1, 404, "'absent'"),
        (["head", "encoder"], 1, 400, "model 'encoder': this model is for embedding"),
        (["head", "up"], 1, 400, "'up' takes only tensors"),
        (["head", 3], 1, 400, "model[1] is 3"),
    ],
)
def test_a_list_is_refused_whole(server, names, inputs, status, words):
    samples.assert_refused(classify_all(server, names, ["a"] * inputs), status, words)


def test_a_failure_counts_only_against_the_model_at_fault(server):
    def failures():
        stats = (server.http.get(f"/v2/models/{name}/stats").json() for name in ("head", "encoder"))
        return np.array([s["model_stats"][0]["inference_stats"]["fail"]["count"] for s in stats])

    before = failures()
    assert classify_all(server, ["head", "encoder"], "a").status_code == 400
    assert (failures() - before).tolist() == [0, 1]


def test_limits_count_what_a_request_costs_and_not_how_it_is_run(root, alone, tmp_path):
    flags = "--models", root, "--max-input-tokens", 500, "--max-run-bytes", 60_000, "--threads", 1
    with Server(tmp_path, *flags) as small:
        texts = ["a b c " * 4] * 30
        assert small.client.classify("head", texts) == alone("head", texts)
        assert small.metric("packwell_run_requests_count") == 1
        check_list(small, ["head", "pooler"], texts)
        samples.assert_refused(classify_all(small, ["head", "top"], texts), 413, "for 2 trunks")


def budget_for(server, name, times):
    return int(times * server.http.get(f"/api/v1/models/{name}").json()["cache"]["bytes"])


def test_lists_that_do_not_fit_the_memory_budget_at_once(server, root, tmp_path):
    flags = "--models", root, "--memory-budget", budget_for(server, "everywhere", 1.1)
    with Server(tmp_path, *flags) as small, ThreadPoolExecutor(4) as clients:
        orders = [tenants.CLASSIFIERS, tenants.CLASSIFIERS[::-1]] * 2
        list(clients.map(lambda names: check_list(small, names, ["a b", "c"]), orders))
        assert small.metric("packwell_model_evictions_total")
        assert small.metric("packwell_loaded_bytes") <= flags[-1]


@pytest.mark.parametrize(
    ("calls", "workers"),
    [(25, 1), *(pytest.param(1500, workers, marks=pytest.mark.soak) for workers in (1, 2))],
)
def test_tenants_are_replaced_deleted_and_evicted_under_load(
    server, root, alone, tmp_path, calls, workers
):
    kinds = {"x": ["queries", "dora", "words"], "y": ["everywhere", "alike", "head"]}
    steady = [*tenants.EMBEDDERS, "everywhere", "norms", "stranger", "tagger", "two_layers"]
    texts = ["a", "b c a " * 9, "c b"]
    expected = {
        (name, text): alone(name, text)
        for name in (*tenants.CLASSIFIERS, *steady)
        for text in texts
    }
    flags = ["--models", root, "--workers", workers, "--threads", 2, "--max-batch-tokens", 60]
    flags += "--memory-budget", budget_for(server, "everywhere", 1.1)
    stop = threading.Event()

    def change():
        rng = np.random.default_rng(0)
        while not stop.is_set():
            name = str(rng.choice(list(kinds)))
            busy.client.push_adapter(name, root / rng.choice(kinds[name]), version=1)
            if rng.random() < 0.2:
                assert busy.http.delete(f"/api/v1/models/{name}").status_code == 204

    def call(seed):
        rng, answered = np.random.default_rng(seed), 0
        for _ in range(calls):
            name, text = str(rng.choice([*steady, *kinds, *kinds])), str(rng.choice(texts))
            count = rng.choice([1, 1, 6])
            with suppress(*([pw.NotFound] if name in kinds else [])):
                if name in tenants.EMBEDDERS:
                    assert ask(busy.client, name, [text] * count) == expected[name, text] * count
                else:  # One version answers all of a request, however many runs that takes.
                    (answer,) = set(ask(busy.client, name, [text] * count))
                    assert answer in [expected[kind, text] for kind in kinds.get(name, [name])]
                answered += name in kinds
        return answered

    with Server(tmp_path, *flags) as busy, ThreadPoolExecutor(13) as threads:
        changes = threads.submit(change)
        try:
            assert sum(threads.map(call, range(12))) > 0
        finally:
            stop.set()
        changes.result()
        assert busy.metric("packwell_model_evictions_total")
        runs, requests = (busy.metric(f"packwell_run_requests_{n}") for n in ("count", "sum"))
        assert requests > runs
