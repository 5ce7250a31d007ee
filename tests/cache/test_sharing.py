"""One cache among threads and processes."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import packwell as pw
from tests.cache.weights import Weights, counts, packed_files

SPAWN = multiprocessing.get_context("spawn")


class SlowWeights(Weights):
    def pack(self, out):
        time.sleep(0.1)
        super().pack(out)


def hold(cache_or_path, start, results):
    cache = cache_or_path
    start.wait(60)
    if not isinstance(cache, pw.WeightsCache):
        cache = pw.WeightsCache(cache_or_path)
    weights = SlowWeights(1)
    entry = weights.acquire(cache)
    results.put((entry.hit, weights.packs))
    time.sleep(120)


def pack_forever(path, packing):
    pw.WeightsCache(path).acquire(
        Weights(1).key, "v1", 1000, lambda out: (packing.set(), time.sleep(120))
    )


def kill(*processes):
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize("opened", ["once", "by each", "privately"])
def test_sixteen_threads_make_one_miss(tmp_path, opened):
    shared = pw.WeightsCache(None if opened == "privately" else tmp_path)
    weights, start = SlowWeights(1), threading.Barrier(16)

    def acquire(_):
        start.wait(60)
        return weights.acquire(pw.WeightsCache(tmp_path) if opened == "by each" else shared)

    with ThreadPoolExecutor(16) as threads:
        entries = list(threads.map(acquire, range(16)))
    assert sum(entry.hit for entry in entries) == 15
    assert (counts(shared), weights.packs) == ((15, 1, 0, 1), 1)
    assert shared.stats().bytes_saved == 15_000


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_four_processes_make_one_miss_and_their_references_die_with_them(tmp_path, method):
    context = multiprocessing.get_context(method)
    start, results = context.Barrier(4), context.Queue()
    cache = pw.WeightsCache(tmp_path) if method == "fork" else tmp_path
    processes = [context.Process(target=hold, args=(cache, start, results)) for _ in range(4)]
    try:
        for process in processes:
            process.start()
        outcomes = sorted(results.get(timeout=60) for _ in processes)
        assert outcomes == [(False, 1), (True, 0), (True, 0), (True, 0)]
        cache = pw.WeightsCache(tmp_path)
        cache.prune()
        assert (counts(cache), cache.stats().bytes_saved) == ((3, 1, 0, 1), 3000)
    finally:
        kill(*processes)
    assert cache.stats().bytes_saved == 0
    cache.prune()
    assert packed_files(tmp_path) == []


def test_a_forked_child_does_not_end_its_parents_reference(tmp_path):
    cache = pw.WeightsCache(tmp_path)
    entry = Weights(1).acquire(cache)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (entry.release(), cache.prune(), cache.close())
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert [entry.references for entry in cache.entries()] == [1]


def test_a_packer_that_is_killed_blocks_nobody(tmp_path):
    packing = SPAWN.Event()
    packer = SPAWN.Process(target=pack_forever, args=(tmp_path, packing))
    packer.start()
    try:
        assert packing.wait(60)
        cache = pw.WeightsCache(tmp_path)
        Weights(2).acquire(cache)
    finally:
        kill(packer)
    assert not Weights(1).acquire(cache).hit


def test_eviction_and_pruning_race_with_look_ups_safely(tmp_path):
    pw.WeightsCache(tmp_path, max_bytes=6000)

    def churn(worker):
        cache = pw.WeightsCache(tmp_path)
        for step in range(100):
            Weights((worker + step * 5) % 9).acquire(cache)
            if step % 25 == worker:
                cache.prune()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    cache = pw.WeightsCache(tmp_path)
    stats = cache.stats()
    assert stats.hits + stats.misses == 400
    assert stats.bytes <= 6000
    assert not any(stats.rebuilt.values())
    assert (cache.verify(), len(packed_files(tmp_path))) == ([], stats.entries)
