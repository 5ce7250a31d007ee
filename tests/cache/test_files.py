"""What a cache keeps on disk: damage, read-only folders, formats and descriptors."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import packwell as pw
from packwell.cache import Damage
from packwell.cache.database import Database
from tests.cache.weights import DAMAGE, Weights, counts, fingerprint, flip_a_bit, packed_files


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_state_counters_and_entries_outlive_the_object(tmp_path):
    weights = Weights(1)
    with pw.WeightsCache(tmp_path, max_bytes=5000) as cache:
        weights.acquire(cache)
        cache.finalize("soft")
    with pw.WeightsCache(tmp_path) as cache:
        assert weights.acquire(cache).hit
        assert (counts(cache), weights.packs) == ((1, 1, 0, 1), 1)
        assert (cache.stats().state, cache.stats().max_bytes) == ("soft", 5000)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("read_only", [False, True])
def test_a_damaged_entry_is_rebuilt_and_is_no_miss(tmp_path, damage, read_only):
    folder, weights = tmp_path / "cache", Weights(1)
    with pw.WeightsCache(folder) as cache:
        weights.acquire(cache)
    spoil, reason = DAMAGE[damage]
    spoil(*packed_files(folder))
    before = fingerprint(folder)
    with pw.WeightsCache(folder, scratch=tmp_path / "scratch" if read_only else None) as cache:
        assert cache.verify() == [Damage(weights.key, "v1", reason)]
        assert weights.acquire(cache).hit
        weights.acquire(cache)
        assert (counts(cache), weights.packs) == ((2, 1, 0, 1), 2)
        assert cache.stats().rebuilt[reason] == 1
        assert cache.verify() == []
    assert (fingerprint(folder) == before) == read_only


def test_a_file_that_changes_while_mapped_is_not_handed_out_again(tmp_path):
    cache, weights = pw.WeightsCache(tmp_path), Weights(1)
    held = weights.acquire(cache)
    (path,) = packed_files(tmp_path)
    copy = Path(shutil.copy(path, tmp_path / "copy"))
    flip_a_bit(copy)
    copy.replace(path)
    assert weights.acquire(cache).data is not held.data
    assert cache.stats().rebuilt["damaged"] == 1


def test_a_sound_file_under_another_key_is_damage(tmp_path):
    cache = pw.WeightsCache(tmp_path)
    for seed in (1, 2):
        Weights(seed).acquire(cache)
    shutil.copy(*packed_files(tmp_path))
    assert [damage.reason for damage in cache.verify()] == ["damaged"]


def test_read_only_refuses_changes_and_follows_a_changed_folder(tmp_path):
    folder, scratch = tmp_path / "cache", tmp_path / "scratch"
    with pytest.raises(pw.NotFound):
        pw.WeightsCache(folder, scratch=scratch)
    for state in ("soft", "hard"):
        with pw.WeightsCache(folder) as cache:
            cache.finalize(state)
        with pw.WeightsCache(folder, scratch=scratch) as cache:
            assert cache.stats().state == state
            with pytest.raises(pw.InvalidState, match="read-only"):
                cache.prune()


def test_prune_removes_every_layout_and_leftovers(tmp_path):
    cache = pw.WeightsCache(tmp_path)
    held = Weights(1).acquire(cache)
    (kept,) = packed_files(tmp_path)
    for layout in ("avx2", "neon"):
        Weights(2).acquire(cache, layout)
    kept.with_name("partial").write_bytes(b"half")
    cache.prune()
    assert packed_files(tmp_path) == [kept]
    assert kept.name.startswith(held.key)


def test_a_cache_spares_the_files_of_others(tmp_path):
    theirs = [tmp_path / name for name in ("entries/12/diary.txt", "entries/a1", "holders/all.csv")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    cache = pw.WeightsCache(tmp_path)
    Weights(1).acquire(cache)
    cache.prune()
    assert [path.read_text() for path in theirs] == ["precious"] * 3


def test_thousands_of_entries_and_private_caches_hold_no_descriptors(tmp_path):
    cache = pw.WeightsCache(tmp_path)
    before = descriptors()
    entries = [Weights(seed, 64).acquire(cache) for seed in range(2000)]
    entries += [Weights(seed, 64).acquire(pw.WeightsCache()) for seed in range(100)]
    assert descriptors() <= before + 1
    assert counts(cache) == (0, 2000, 0, 2000)
    entries.clear()
    assert f"{tmp_path}/entries" not in Path("/proc/self/maps").read_text()


def test_a_database_is_migrated_step_by_step_and_never_back(tmp_path):
    path = tmp_path / "test.sqlite"
    first = "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
    second = "ALTER TABLE t ADD b DEFAULT 2"
    Database(path, [first]).close()
    with pytest.raises(sqlite3.OperationalError):
        Database(path, [first, f"{second}; NONSENSE"])
    with closing(Database(path, [first, second])) as database, database.transaction() as rows:
        assert rows.execute("SELECT * FROM t").fetchall() == [(1, 2)]
    before = fingerprint(tmp_path)
    with pytest.raises(pw.InvalidState, match="format 2, from a newer release"):
        Database(path, [first])
    assert fingerprint(tmp_path) == before
