"""Operators and caches in a store, as two workers see them."""

import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store
from tests.cache.weights import packed_files
from tests.store.samples import Network, Upsampler, assert_close, source_files


def counts(store, cache="default"):
    stats = store.caches.stats(cache)
    return stats.hits, stats.misses, stats.rejected, stats.entries


def test_workers_agree_at_once_on_each_change(store, other):
    assert Upsampler(1).put(store, "up").created
    assert other.peek("up") is None
    Upsampler(1).check(other, "up")
    assert other.peek("up") is other.get("up")

    assert not Upsampler(2).put(store, "up").created
    assert other.peek("up") is None
    Upsampler(2).check(other, "up")

    store.delete("up")
    assert other.peek("up") is None
    with pytest.raises(pw.NotFound, match="'up'"):
        other.get("up")


def test_a_handle_outlasts_changes_to_other_names(store, other):
    Upsampler(1).put(store, "up")
    served = other.get("up")
    Upsampler(2).put(store, "another")
    assert other.get("up") is served


def test_a_change_that_is_announced_but_never_committed_is_harmless(store, other):
    Upsampler(1).put(store, "up")
    served = other.get("up")
    store.registrar.registry.published[0] += 1
    assert other.get("up") is served
    other.refresh()
    assert other.peek("up") is served
    store.delete("up")
    assert other.peek("up") is None


def test_savings_count_registrations_not_workers(store, other):
    for name in "abc":
        registration = Upsampler(1).put(store, name).registration
        other.get(name)
    assert counts(store) == counts(other) == (2, 1, 0, 1)
    assert other.caches.stats("default").bytes_saved == 2 * registration.bytes
    (entry,) = other.caches.entries("default")
    assert (entry.users, entry.references) == (("a", "b", "c"), 3)
    assert len(source_files(store.path)) == 2


def test_deleting_frees_memory_in_an_idle_worker_and_sources_on_disk(store, other):
    for name in "ab":
        Upsampler(1).put(store, name)
        Upsampler(1).check(other, name)
    runner = weakref.ref(other.get("a").runner)
    store.delete("a")
    assert len(source_files(store.path)) == 2
    store.delete("b")
    assert other.refresh()
    assert not other.refresh()
    assert runner() is None
    assert str(packed_files(store.path)[0]) not in Path("/proc/self/maps").read_text()
    assert source_files(store.path) == []


def test_a_deleted_and_pruned_operator_finishes_its_run(store):
    upsampler = Upsampler(1)
    upsampler.put(store, "up")
    served = store.get("up")
    store.delete("up")
    assert store.caches.prune("default").entries == 0
    assert_close(served.runner(upsampler.input()), upsampler.expected(upsampler.input()))


def test_replacement_fails_no_request(store, other):
    versions = [Upsampler(seed) for seed in range(20)]
    x = versions[0].input()
    answers = [version.expected(x) for version in versions]
    versions[0].put(store, "up")

    def replace():
        for version in versions:
            version.put(store, "up")
            store.caches.prune("default")

    with ThreadPoolExecutor(1) as threads:
        replacing = threads.submit(replace)
        # Without a pause, this loop would win the GIL back before the other thread has woken.
        while wait([replacing], timeout=1e-4).not_done:
            y = other.get("up").runner(x)
            assert any(np.allclose(y, answer, atol=1e-4) for answer in answers)
        replacing.result()
    versions[-1].check(other, "up")


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_restores_are_allowed_after_finalization_and_are_no_look_ups(store, other, kind):
    upsampler = Upsampler(1)
    upsampler.put(store, "up")
    store.unload("up")
    with pytest.raises(pw.NotFound, match="unloaded"):
        other.get("up")
    store.caches.finalize("default", kind)
    store.load("up")
    upsampler.check(other, "up")
    again = upsampler.put(other, "up", {"stride": [2, 2], "padding": 0})
    assert (again.created, again.registration.hits) == (False, 1)
    assert counts(store) == (0, 1, 0, 1)
    assert not any(store.caches.stats("default").rebuilt.values())


def test_a_refused_replacement_leaves_the_old_operator_and_nothing_else(store):
    Upsampler(1).put(store, "up")
    store.caches.finalize("default", "hard")
    sources = source_files(store.path)
    with pytest.raises(pw.InvalidState, match="hard"):
        Upsampler(2).put(store, "up")
    with pytest.raises(pw.InvalidState, match="hard"):
        Upsampler(1).put(store, "up", {"stride": 2, "output_min": 0})
    with pytest.raises(pw.InvalidParameter, match="stride"):
        Upsampler(1).put(store, "up", {"stride": 0})
    Upsampler(1).check(store, "up")
    assert (source_files(store.path), counts(store)) == (sources, (0, 1, 2, 1))


@pytest.mark.parametrize(
    ("type", "parameters", "tensors"),
    [
        ("max_pooling2d", {"pool_size": 2, "output_max": float("inf"), "ceil_mode": True}, {}),
        ("resize_bilinear2d", {"output_size": "5,3", "mode": "align_corners"}, {}),
        ("fully_connected", {"dtype": "f16"}, {"weights": np.eye(4, dtype=np.float32)}),
        (
            "convolution2d",
            {
                "dtype": "qs8",
                "padding": "same",
                "input_scale": 0.1,
                "weights_scale": [0.1, 0.3],
                "output_scale": 0.7,
                "input_zero_point": 3,
            },
            {"weights": np.arange(72, dtype=np.int8).reshape(4, 3, 3, 2).T},
        ),
    ],
)
def test_any_operator_comes_back_the_same(store, other, type, parameters, tensors):
    registered = store.put_operator("op", type, parameters, tensors).registration
    assert other.registrations() == [registered]
    x = np.arange(64).reshape(1, 4, 4, 4).astype(registered.inputs[0].dtype)
    np.testing.assert_array_equal(other.get("op").runner(x), store.get("op").runner(x))
    store.caches.finalize("default", "hard")
    assert not store.put_operator("op", type, parameters, tensors).created


def test_named_caches_are_apart_and_outlive_a_restart(store):
    assert store.caches.put("tenant", 10**6)
    for cache in ("default", "tenant"):
        assert Upsampler(1).put(store, cache, cache=cache).registration.misses == 1
    store.caches.finalize("tenant", "soft")
    store.close()
    with Store(store.path) as store:
        stats = store.caches.all_stats()
    assert {name: (s.state, s.misses, s.max_bytes) for name, s in stats.items()} == {
        "default": ("open", 1, None),
        "tenant": ("soft", 1, 10**6),
    }


def test_only_unused_caches_are_deleted_and_default_comes_back_open(store, other):
    store.caches.put("tenant")
    for cache in ("default", "tenant"):
        Upsampler(1).put(store, "up", cache=cache)
        other.caches.finalize(cache, "hard")
        with pytest.raises(pw.InvalidState, match="in use by up"):
            store.caches.delete(cache)
        store.delete("up")
        store.caches.delete(cache)
    assert other.caches.names() == ["default"]
    assert (other.caches.stats("default").state, counts(other)) == ("open", (0, 0, 0, 0))
    assert packed_files(store.path) == []
    with pytest.raises(pw.NotFound, match="'tenant'"):
        Upsampler(1).put(other, "up", cache="tenant")


def test_eviction_spares_what_is_registered_even_if_no_worker_has_it(store):
    nbytes = Upsampler(1).put(store, "kept").registration.bytes
    store.unload("kept")
    store.caches.put("default", 2 * nbytes)
    Upsampler(2).put(store, "passing")
    with pytest.raises(pw.StorageFull, match="max_bytes"):
        Upsampler(3).put(store, "new")
    store.delete("passing")
    Upsampler(3).put(store, "new")
    assert {entry.users for entry in store.caches.entries("default")} == {("kept",), ("new",)}


def test_entries_are_paged_by_key(store):
    for seed in range(5):
        Upsampler(seed).put(store, f"up{seed}")
    first = store.caches.entries("default", limit=3)
    rest = store.caches.entries("default", after=first[-1].key, limit=3)
    assert (len(first), first + rest) == (3, store.caches.entries("default"))


def test_operators_and_models_share_one_namespace(store):
    Upsampler(1).put(store, "up")
    store.put_model("net", Network(1).content)
    with pytest.raises(pw.InvalidState, match="held by the operator"):
        store.put_model("up", Network(1).content)
    with pytest.raises(pw.InvalidState, match="held by the model"):
        Upsampler(1).put(store, "net")
    with pytest.raises(pw.NotFound, match="no operator named 'net'"):
        store.delete("net", kind="operator")


@pytest.mark.parametrize("name", ["", ".hidden", "..", "a/b", "a b", "a\n", "é", "x" * 129])
def test_bad_names_are_refused(store, name):
    for call in (store.get, store.delete, store.caches.put, lambda n: Upsampler(1).put(store, n)):
        with pytest.raises(pw.InvalidParameter, match="1 to 128"):
            call(name)
