"""Restarts, damage, other CPUs, other releases, and stores that are packed to be read-only."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.operators import target_name
from packwell.store import Store, pack, verify
from tests.cache.weights import DAMAGE, fingerprint, flip_a_bit, packed_files
from tests.store.samples import Network, Upsampler, source_files

SAMPLES = {"up": Upsampler(1), "net": Network(1)}
FOREIGN_TARGET = "avx2" if target_name() == "neon" else "neon"


def fill(path, state=None, **options):
    with Store(path, **options) as store:
        SAMPLES["up"].put(store, "up")
        store.put_model("net", SAMPLES["net"].content)
        if state:
            store.caches.finalize("default", state)


def check_all(store):
    assert store.restore_all() == []
    for name, sample in SAMPLES.items():
        sample.check(store, name)
    return store.caches.stats("default")


def edit_registry(path, statement, *values):
    with closing(sqlite3.connect(path / "registry.sqlite")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def test_a_warm_restart_reads_no_weights_parses_nothing_and_writes_no_entry(path, tmp_path):
    fill(path)
    Network(2).save(tmp_path / "models/loose.onnx")
    with Store(path) as store:
        store.sync_models(tmp_path / "models")
    for source in source_files(path):
        source.unlink()
    (entries,) = path.glob("caches/*/entries")
    before = fingerprint(entries)
    restart = (
        "import sys; from packwell.store import Store; store = Store(sys.argv[1]);"
        "assert not store.sync_models(sys.argv[2])[0].error; assert not store.restore_all();"
        "assert 'onnx' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", restart, path, tmp_path / "models"], check=True)
    assert fingerprint(entries) == before


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("damage", [*DAMAGE, "another CPU"])
def test_bad_entries_are_rebuilt_in_a_hard_cache(path, damage, read_only):
    if damage in DAMAGE:
        fill(path, "hard")
        spoil, reason = DAMAGE[damage]
        for file in packed_files(path):
            spoil(file)
    else:
        fill(path, "hard", target=FOREIGN_TARGET)
        reason = "layout"
    before = fingerprint(path)
    with Store(path, read_only=read_only) as store:
        stats = check_all(store)
    assert (stats.state, stats.hits, stats.misses, stats.entries) == ("hard", 0, 3, 3)
    assert stats.rebuilt[reason] == sum(stats.rebuilt.values()) == 3
    assert (fingerprint(path) == before) == read_only


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_source_is_named_and_mended_by_registering_again(path, name, damage):
    fill(path, "hard")
    with Store(path) as store:
        (registration,) = store.registrations(name=name)
        for digest in store.registrar.registry.blobs(registration.serial):
            DAMAGE[damage][0](path / f"sources/{digest}.safetensors")
        for file in packed_files(path):
            file.unlink()
        assert [failed.name for failed in store.restore_all()] == [name]
        with pytest.raises(pw.InvalidState, match=f"'{name}.*source file"):
            store.get(name)
        (sound,) = SAMPLES.keys() - {name}
        SAMPLES[sound].check(store, sound)
        assert {(problem.users, problem.repaired) for problem in verify(store)} == {
            ((registration.label,), False)
        }
    fill(path)
    with Store(path) as store:
        assert verify(store) == []
        check_all(store)


def test_verify_repairs_entries_that_a_worker_has_mapped(path):
    fill(path)
    with Store(path) as worker, Store(path) as tool:
        Upsampler(2).put(tool, "unused")
        tool.delete("unused")
        check_all(worker)
        for file in packed_files(path):
            with file.open("r+b") as opened:
                opened.write(b"\x7f" * 64)
        steps = []
        problems = verify(tool, progress=lambda done, total, _: steps.append(done == total))
        assert sorted(problem.users for problem in problems) == [(), *[("net:1",)] * 2, ("up",)]
        assert all(problem.repaired for problem in problems)
        assert steps[-1]
        check_all(worker)
        assert verify(tool) == []


def test_a_model_that_an_older_release_folded_differently_is_imported_again(path):
    fill(path, "hard")
    ((text,),) = edit_registry(path, "SELECT definition FROM registrations WHERE name = 'net'")
    definition = json.loads(text)
    for digest in import_onnx(SAMPLES["net"].content).tensors:
        definition["graph"] = definition["graph"].replace(digest, digest[::-1])
    edit_registry(
        path, "UPDATE registrations SET definition = ? WHERE name = 'net'", json.dumps(definition)
    )
    with Store(path) as store:
        check_all(store)
        store.caches.prune("default")
        rebuilt = store.caches.stats("default").rebuilt
    assert edit_registry(path, "SELECT definition FROM registrations WHERE name = 'net'") == [
        (text,)
    ]
    with Store(path) as store:
        assert check_all(store).rebuilt == rebuilt


def test_a_lost_ledger_is_made_again_from_the_registrations(path):
    fill(path)
    (ledger,) = path.glob("caches/*/ledger.sqlite")
    ledger.write_bytes(b"noise" * 1000)
    with Store(path) as store:
        assert all("ledger.sqlite is damaged" in each.failure for each in store.restore_all())
    ledger.unlink()
    with Store(path) as store:
        stats = check_all(store)
    assert (stats.entries, sum(stats.rebuilt.values())) == (3, 0)


def test_what_a_crash_leaves_is_swept(path):
    fill(path)
    sources = source_files(path)
    for name in (f"{'ab' * 32}.partial", f"{'cd' * 32}.safetensors"):
        (path / "sources" / name).write_bytes(b"half")
    (path / "caches/half-made.0123abcd").mkdir()
    with Store(path) as store:
        check_all(store)
    assert source_files(path) == sources
    assert len(list((path / "caches").iterdir())) == 1


def test_a_sweep_spares_the_files_of_others(path):
    fill(path)
    theirs = ["caches/mine/notes.txt", "sources/tuned.safetensors", "sources/download.partial"]
    for name in theirs:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("precious")
    with Store(path) as store:
        check_all(store)
    assert [(path / name).read_text() for name in theirs] == ["precious"] * 3


@pytest.mark.parametrize("name", ["generation", "reserve", "sources/tuned.safetensors"])
def test_a_new_store_takes_over_no_file(path, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("precious")
    before = fingerprint(path)
    with pytest.raises(pw.InvalidState, match=f"would destroy .*{name}"):
        Store(path)
    assert fingerprint(path) == before


@pytest.mark.parametrize("damage", ["deleted", "emptied"])
def test_a_lost_registry_costs_no_source(path, damage):
    fill(path)
    registry = path / "registry.sqlite"
    backup = registry.read_bytes()
    DAMAGE[damage][0](registry)
    before = fingerprint(path)
    with pytest.raises(pw.InvalidState, match="is missing or empty"):
        Store(path)
    assert fingerprint(path) == before
    registry.write_bytes(backup)
    with Store(path) as store:
        check_all(store)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_newer_format_is_refused_untouched(path, read_only):
    fill(path)
    edit_registry(path, "PRAGMA user_version = 99")
    before = fingerprint(path)
    with pytest.raises(pw.InvalidState, match="format 99, from a newer release"):
        Store(path, read_only=read_only)
    assert fingerprint(path) == before


@pytest.mark.parametrize("read_only", [False, True])
def test_a_file_that_is_no_registry_is_named(path, read_only):
    path.mkdir()
    (path / "registry.sqlite").write_text("version https://git-lfs.github.com/spec/v1\n" * 9)
    with pytest.raises(pw.InvalidState, match=r"registry\.sqlite is damaged"):
        Store(path, read_only=read_only)


def test_read_only_refuses_every_change_and_workers_share_their_scratch(path, tmp_path):
    with pytest.raises(pw.NotFound, match="holds no store"):
        Store(path, read_only=True)
    fill(path)
    flip_a_bit(packed_files(path)[0])
    for _ in range(2):
        with Store(path, read_only=True, scratch=tmp_path / "scratch") as store:
            stats = check_all(store)
            for change in (
                lambda: Upsampler(2).put(store, "new"),
                lambda: store.put_model("new", Network(2).content),
                lambda: store.delete("up"),
                lambda: store.unload("up"),
                lambda: store.caches.put("new"),
                lambda: store.caches.prune("default"),
                lambda: store.caches.finalize("default", "soft"),
            ):
                with pytest.raises(pw.InvalidState, match="read-only"):
                    change()
    assert (stats.restored, stats.rebuilt["damaged"]) == (6, 1)


def test_read_only_sees_what_a_killed_server_had_acknowledged(store, tmp_path):
    Upsampler(1).put(store, "up")
    copy = shutil.copytree(store.path, tmp_path / "copy")
    assert (copy / "registry.sqlite-wal").stat().st_size
    with Store(copy, read_only=True) as reader:
        Upsampler(1).check(reader, "up")


def test_pack_serves_each_target_without_sidecars_or_rebuilds(path, tmp_path):
    with Store(path) as store:
        SAMPLES["up"].put(store, "up")
    SAMPLES["net"].save(tmp_path / "models/net.onnx")
    targets = [FOREIGN_TARGET, "generic", target_name()]
    for _ in range(2):
        packed = pack(path, tmp_path / "models", finalize="hard", targets=targets)
    assert (packed.caches["default"].state, packed.caches["default"].entries) == ("hard", 3)
    for database in path.rglob("*.sqlite"):
        with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
            assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)
    assert list(path.rglob("*.sqlite-*")) == []
    for target in targets[1:]:
        with Store(path, read_only=True, target=target) as store:
            stats = check_all(store)
        assert (stats.restored, sum(stats.rebuilt.values())) == (3, 0)


def test_pack_names_a_bad_file_and_does_not_finalize(path, tmp_path):
    SAMPLES["net"].save(tmp_path / "models/net.onnx")
    (tmp_path / "models/bad.onnx").write_text("not a model")
    with pytest.raises(pw.Error, match=r"bad\.onnx"):
        pack(path, tmp_path / "models", finalize="hard")
    with Store(path) as store:
        assert store.caches.stats("default").state == "open"
