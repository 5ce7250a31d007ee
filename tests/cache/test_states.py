"""The state table, references, bounds and transactions, on disk and in a private cache."""

import gc
from pathlib import Path

import pytest

import packwell as pw
from tests.cache.weights import Weights, counts


@pytest.fixture(params=["disk", "private"])
def cache(request, tmp_path):
    with pw.WeightsCache(tmp_path if request.param == "disk" else None) as cache:
        yield cache


def keys(cache):
    return [entry.key for entry in cache.entries()]


def test_known_weights_hit_and_are_not_packed(cache):
    weights = Weights(1)
    first, second = weights.acquire(cache), weights.acquire(cache)
    assert (first.hit, second.hit, weights.packs) == (False, True, 1)
    assert first.data.ctypes.data == second.data.ctypes.data
    assert counts(cache) == (1, 1, 0, 1)
    assert cache.stats().bytes == 1000


def test_packed_weights_are_mapped_read_only(cache):
    data = Weights(1).acquire(cache).data
    with pytest.raises(ValueError, match="read-only"):
        data[0] = 1
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= data.ctypes.data < end:
            assert permissions.startswith("r-")
            return
    pytest.fail("the entry is not mapped")


def test_bytes_saved_follows_live_references(cache):
    entries = [Weights(1).acquire(cache) for _ in range(4)]
    assert cache.stats().bytes_saved == 3000
    entries[0].release()
    entries[0].release()
    assert cache.stats().bytes_saved == 2000
    entries.clear()
    assert cache.stats().bytes_saved == 0


def test_soft_accepts_only_known_weights(cache):
    known, new = Weights(1), Weights(2)
    known.acquire(cache)
    cache.finalize("soft")
    cache.finalize("soft")
    assert known.acquire(cache).hit
    with pytest.raises(pw.InvalidState, match="soft-finalized"):
        new.acquire(cache)
    assert (counts(cache), new.packs) == ((1, 2, 1, 1), 0)


def test_hard_refuses_all_and_drops_unreferenced_entries(cache):
    held = Weights(1).acquire(cache)
    Weights(2).acquire(cache)
    cache.finalize("hard")
    cache.finalize("hard")
    for seed in (1, 3):
        with pytest.raises(pw.InvalidState, match="hard-finalized"):
            Weights(seed).acquire(cache)
    assert counts(cache) == (0, 2, 2, 1)
    assert keys(cache) == [held.key]
    with pytest.raises(pw.InvalidState, match="cannot go back"):
        cache.finalize("soft")
    assert cache.stats().state == "hard"


@pytest.mark.parametrize("kind", ["soft", "hard"])
def test_a_restore_is_allowed_in_every_state_and_is_no_look_up(cache, kind):
    weights = Weights(1)
    held = weights.acquire(cache)
    cache.finalize(kind)
    assert weights.acquire(cache.restoring()).key == held.key
    assert (counts(cache), cache.stats().restored, weights.packs) == ((0, 1, 0, 1), 1, 1)


def test_finalizing_during_a_pack_refuses_it(cache):
    with pytest.raises(pw.InvalidState):
        cache.acquire("ab", "v1", 10, lambda out: cache.finalize("soft"))
    assert counts(cache) == (0, 1, 1, 0)


def test_another_layout_is_the_same_key(cache):
    weights = Weights(1)
    weights.acquire(cache, "avx2")
    cache.finalize("soft")
    assert weights.acquire(cache, "neon").hit
    weights.acquire(cache, "avx2")
    assert (counts(cache), weights.packs) == ((2, 1, 0, 1), 2)
    assert cache.stats().rebuilt == {"missing": 0, "damaged": 0, "layout": 1}


def test_max_bytes_evicts_unreferenced_entries_oldest_first(cache):
    cache.set_max_bytes(3000)
    held = Weights(0).acquire(cache)
    for seed in (1, 2, 3):
        Weights(seed).acquire(cache)
    assert keys(cache) == [held.key, Weights(2).key, Weights(3).key]
    cache.set_max_bytes(1500)
    assert keys(cache) == [held.key]


def test_a_refusal_for_room_evicts_and_packs_nothing(cache):
    cache.set_max_bytes(2500)
    held = Weights(0).acquire(cache)
    Weights(1).acquire(cache)
    large = Weights(2, 2000)
    with pytest.raises(pw.StorageFull, match="max_bytes of 2500"):
        large.acquire(cache)
    assert (keys(cache), large.packs) == ([held.key, Weights(1).key], 0)
    assert counts(cache) == (0, 3, 1, 2)


def test_pruned_weights_stay_readable_through_their_array(cache):
    weights = Weights(1)
    view = weights.acquire(cache).data[10:]
    cache.prune()
    gc.collect()
    assert cache.stats().entries == 0
    assert (view == weights.content[10:]).all()


def test_a_failed_transaction_leaves_only_what_others_have(cache):
    Weights(0).acquire(cache)
    with pytest.raises(RuntimeError), cache.transaction() as source:
        layers = [Weights(seed).acquire(source) for seed in (0, 1, 1, 2)]
        with source.transaction() as inner:
            layers.append(Weights(3).acquire(inner))
        shared = Weights(2).acquire(cache)
        raise RuntimeError
    assert keys(cache) == [Weights(0).key, shared.key]
    assert [entry.references for entry in cache.entries()] == [0, 1]


def test_a_failed_pack_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        cache.acquire(Weights(1).key, "v1", 1000, lambda out: 1 / 0)
    assert not Weights(1).acquire(cache).hit


def test_entries_may_be_collected_at_any_moment(cache):
    thresholds = gc.get_threshold()
    gc.set_threshold(7, 1, 10**6)
    try:
        for seed in range(60):
            cycle = [Weights(seed % 3).acquire(cache)]
            cycle.append(cycle)
    finally:
        gc.set_threshold(*thresholds)
    del cycle
    gc.collect()
    assert [entry.references for entry in cache.entries()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.finalize("firm"), "'firm'"),
        (lambda cache: cache.set_max_bytes(-1), "-1"),
        (lambda cache: cache.set_max_bytes(2**63), "max_bytes"),
        (lambda cache: cache.acquire("../x", "v1", 1, print), "hexadecimal"),
        (lambda cache: cache.acquire("ab", "../x", 1, print), "layout"),
    ],
)
def test_bad_arguments_are_named(cache, call, message):
    with pytest.raises(pw.InvalidParameter, match=message):
        call(cache)


def test_the_least_recently_used_entry_is_evicted():
    cache, (first, second, third) = pw.WeightsCache(max_bytes=2000), map(Weights, range(3))
    for weights in (first, second, first, third):
        weights.acquire(cache).release()
    assert [entry.key for entry in cache.entries()] == [first.key, third.key]
