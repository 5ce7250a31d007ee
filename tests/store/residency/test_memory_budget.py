"""Under a budget, models load on demand and the least recently used idle ones make room."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import packwell as pw
from packwell.cache.mapping import mapping_count
from packwell.store import Store
from packwell.store.residency import loaded_models
from packwell.store.residency.memory_budget import MemoryBudget
from tests.server.samples import scaler
from tests.store.samples import Network
from tests.support.server import wait_until

NAMES = "abcde"


@pytest.fixture
def sizes(path):
    """Of the backbone and of a head, in a hard cache of five models."""
    with Store(path) as store:
        for seed, name in enumerate(NAMES):
            registration = store.put_model(name, Network(seed).content).registration
        store.caches.finalize("default", "hard")
    return [entry.bytes for entry in registration.entries]


def budget_for(heads, sizes):
    return sizes[0] + heads * sizes[1]


def loaded(store):
    return "".join(name for name in NAMES if store.peek(name))


def mapped(path):
    return sum(
        f"{path}/caches" in line and "entries" in line
        for line in Path("/proc/self/maps").read_text().splitlines()
    )


def test_the_least_recently_used_goes(path, sizes):
    with Store(path, memory_budget=budget_for(3, sizes)) as store:
        assert (store.restore_all(), mapped(path), store.caches.stats("default").bytes_saved) == (
            [],
            0,
            0,
        )
        for name in "abcadbe":
            Network(NAMES.index(name)).check(store, name)
        stats = store.caches.stats("default")
        assert (loaded(store), mapped(path)) == ("bde", 4)
        assert store.budget.stats() == (budget_for(3, sizes), budget_for(3, sizes), 3, 3)
        assert (stats.bytes_saved, stats.bytes_saved_total) == (2 * sizes[0], 4 * sizes[0])
        assert (stats.hits, stats.misses, stats.restored) == (4, 6, 12)
        assert sorted(entry.references for entry in store.caches.entries("default")) == [
            0,
            0,
            1,
            1,
            1,
            3,
        ]
        assert all(each.ready for each in store.registrations())
        store.unload("b")
        store.delete("d")
        assert (store.budget.stats().held, mapped(path)) == (budget_for(1, sizes), 2)


def test_workers_share_one_budget(path, sizes):
    budget = MemoryBudget(budget_for(2, sizes), 2)
    with Store(path, memory_budget=budget) as first, Store(path, memory_budget=budget) as second:
        for store, name in [(first, "a"), (second, "a"), (first, "b"), (second, "c")]:
            store.get(name)
        assert first.refresh()
        assert (loaded(first), loaded(second), budget.stats().evictions) == ("b", "c", 1)


def test_a_running_model_stays_and_a_load_waits_for_it(path, sizes):
    with Store(path, memory_budget=budget_for(1, sizes)) as store, ThreadPoolExecutor(1) as pool:
        with store.running("a"):
            waiting = pool.submit(store.get, "b")
            wait_until(lambda: store.budget.stats().models == 2)
            assert (waiting.done(), loaded(store), store.budget.stats().evictions) == (
                False,
                "a",
                0,
            )
        assert (waiting.result().name, loaded(store)) == ("b", "b")


def test_a_waiter_stops_no_tenant_that_is_loaded_or_fits(path, sizes):
    with Store(path) as store:
        store.caches.put("small")
        for name in ("loaded", "cold"):
            small = store.put_model(name, scaler(len(name)), cache="small").registration
    budget = MemoryBudget(budget_for(1, sizes) + 2 * small.bytes, 2)
    assert 2 * small.bytes < sizes[1]
    with (
        Store(path, memory_budget=budget) as first,
        Store(path, memory_budget=budget) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        served = second.get("loaded")
        with first.running("a"):
            waiting = pool.submit(first.get, "b")
            time.sleep(0.1)
            assert pool.submit(second.get, "loaded").result(10) is served
            for name in ("a", "cold"):
                assert pool.submit(second.get, name).result(10).name == name
            assert not waiting.done()
        assert waiting.result().name == "b"


def test_runs_that_always_overlap_do_not_starve_a_waiter(path, sizes):
    def keep_running():
        while not served.is_set():
            with store.running("a"):
                started.set()
                time.sleep(0.02)

    started, served = threading.Event(), threading.Event()
    with Store(path, memory_budget=budget_for(1, sizes)) as store, ThreadPoolExecutor(7) as pool:
        busy = []
        for _ in range(6):
            busy.append(pool.submit(keep_running))
            time.sleep(0.003)
        started.wait()
        try:
            assert pool.submit(store.get, "b").result(30).name == "b"
        finally:
            served.set()
        assert [each.result() for each in busy] == [None] * 6
        assert store.budget.stats().held <= store.budget.limit


def test_concurrent_first_requests_load_once(path, sizes):
    with Store(path, memory_budget=budget_for(1, sizes)) as store, ThreadPoolExecutor(8) as pool:
        start = threading.Barrier(8)
        served = list(pool.map(lambda _: (start.wait(), store.get("a"))[1], range(8)))
        assert (len(set(served)), store.caches.stats("default").restored) == (1, 2)


def test_threads_that_thrash_get_right_answers(path, sizes):
    def call(turn):
        network = Network(turn * 7 % 5)
        with store.running(NAMES[turn * 7 % 5]) as served:
            y = served.runner.run({"x": network.input()})["y"]
            assert store.budget.holds(served.registration.serial)
        return abs(y - network.expected(network.input())).max()

    with Store(path, memory_budget=budget_for(2, sizes)) as store, ThreadPoolExecutor(4) as pool:
        assert max(pool.map(call, range(200))) < 0.01
        store.refresh()
        assert mapped(path) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_dies_in_a_run_holds_nothing_once_it_is_replaced(path, sizes):
    budget = MemoryBudget(budget_for(1, sizes), 2)
    if not (child := os.fork()):
        try:
            budget.join(1)
            with Store(path, memory_budget=budget).running("a"):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with Store(path, memory_budget=budget) as store, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.get, "b")
        wait_until(lambda: budget.stats().models == 2)
        budget.join(1)
        assert waiting.result().name == store.get("b").name == loaded(store)


def test_a_model_larger_than_the_budget(path, sizes):
    with Store(path, memory_budget=sum(sizes) - 1) as store:
        store.caches.put("open")
        with pytest.raises(pw.TooLarge, match="--memory-budget"):
            store.put_model("new", Network(9).content, cache="open")
        assert (len(store.registrations()), store.caches.stats("open").entries) == (5, 0)
        with pytest.raises(pw.TooLarge, match="--memory-budget"):
            store.get("a")
        assert "--memory-budget" in store.registrations(name="a")[0].failure


def test_without_a_budget_mappings_are_bounded(path, sizes, monkeypatch):
    monkeypatch.setattr(loaded_models, "MOST_MAPPINGS", mapping_count() + 4)
    with Store(path) as store:
        for name in "abcade":
            Network(NAMES.index(name)).check(store, name)
        assert (loaded(store), mapped(path)) == ("ade", 4)
