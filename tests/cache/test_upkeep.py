"""Making room does not read every entry, retired files go, and an old SQLite is named."""

import subprocess
import sys

import pytest

import packwell as pw
from packwell.cache.usage import Counts
from tests.cache.weights import Weights, packed_files
from tests.support.server import PATIENCE

NBYTES = 64


class Registered:
    """Stands for a store's registrations, and counts the keys that it is asked about."""

    def __init__(self):
        self.keys, self.asked = set(), 0

    def references(self, keys):
        self.asked += len(keys)
        return {key: Counts(0, 1) for key in keys if key in self.keys}

    def names(self, keys):
        return {}

    def bytes_saved(self):
        return Counts()


def add(cache, seed):
    (weights := Weights(seed, NBYTES)).acquire(cache).release()
    return weights.key


def full_cache(used, unused):
    """Return a full cache whose oldest entries are in use, its users, and its keys by age."""
    users = Registered()
    cache = pw.WeightsCache(max_bytes=(used + unused) * NBYTES, users=users)
    keys = [add(cache, seed) for seed in range(used + unused)]
    users.keys.update(keys[:used])
    return cache, users, keys


def keys_of(cache):
    return {entry.key for entry in cache.entries()}


@pytest.mark.breadth
@pytest.mark.parametrize(("used", "unused"), [(0, 2500), (2499, 1)])
def test_making_room_does_not_read_every_entry(used, unused):
    cache, users, keys = full_cache(used, unused)
    add(cache, 10_000)
    users.asked = 0
    for seed in range(10_001, 10_011):
        add(cache, seed)
    assert users.asked / 10 < 2000
    assert keys_of(cache) >= set(keys[:used] + keys[used + 11 :])


def test_an_old_entry_that_falls_out_of_use_is_soon_evicted():
    cache, users, keys = full_cache(1000, 100)
    add(cache, 10_000)
    users.keys.remove(keys[700])
    for seed in range(10_001, 10_006):
        add(cache, seed)
    assert keys[700] not in keys_of(cache)


def test_nothing_is_refused_while_any_entry_is_unused():
    cache, users, keys = full_cache(1500, 1)
    users.keys.add(add(cache, 10_000))
    users.keys.remove(keys[1400])
    users.keys.add(add(cache, 10_001))
    assert keys_of(cache) == users.keys
    with pytest.raises(pw.StorageFull):
        add(cache, 10_002)


def test_a_layout_of_a_new_packer_replaces_the_old_one_for_that_target_only(tmp_path):
    with pw.WeightsCache(tmp_path) as cache:
        layouts = ["gemm1-neon", "gemm1-avx2", "gemm1-avx2-0123abcd", "gemm1-avx2-4567cdef"]
        entries = [Weights(1).acquire(cache, layout) for layout in layouts]
        assert [path.suffix[1:] for path in packed_files(tmp_path)] == [layouts[3], layouts[0]]
        assert not cache.verify()
        assert all((entry.data == Weights(1).content).all() for entry in entries)


def test_a_server_on_an_old_sqlite_says_what_it_needs(tmp_path):
    script = (
        "import sqlite3 as s; s.sqlite_version, s.sqlite_version_info = '3.34.1', (3, 34, 1)\n"
        "from packwell.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "serve", "--store", tmp_path, "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode
    assert "needs SQLite 3.35 or later" in done.stderr
    assert "uses SQLite 3.34.1" in done.stderr
