"""Fine-tunes and adapters in a store: what they cost, and that each stands on its own."""

import shutil

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store, pack, verify
from tests.cache.weights import packed_files
from tests.graph.models import noise
from tests.store.samples import size_of, source_files
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.imports import counted_imports
from tests.support.paths import STORE_FIXTURES

BASE = Encoder()
TABLE_BYTES = 500 * 40 * 4
FIXTURE = STORE_FIXTURES / "tables-of-format-1"


def check(store, name, model):
    assert_logits(store.get(name).runner.run(FEEDS), model.logits)


@pytest.fixture
def imports(monkeypatch):
    return counted_imports(monkeypatch)


PLAIN = {
    "head": Encoder(head=1),
    "norm": Encoder(tensors={"layer.0.norm.bias": noise(40)}),
    "words": Encoder(tensors={"words.weight": noise(500, 40)}),
    "layer": Encoder(tensors={"layer.1.up.weight": noise(70, 40), "layer.1.key.bias": noise(40)}),
    "signed-zero": Encoder(tensors={"layer.0.key.bias": np.full(40, -0.0, np.float32)}),
}
IMPORTED = {
    "folded": Encoder(tensors={"layer.0.down.weight": noise(40, 70)}),
    "huge": Encoder(tensors={"layer.0.key.bias": np.float32([1e13] + [0] * 39)}),
}


@pytest.mark.parametrize("name", PLAIN | IMPORTED)
def test_a_fine_tune_is_what_its_own_import_gives(store, name, imports):
    model = (PLAIN | IMPORTED)[name]
    store.put_model("base", BASE.content)
    registration = store.put_model(name, model.content).registration
    assert len(imports) == 1 + (name in IMPORTED)
    alone = pw.Model(model.content)
    assert [use.key for use in registration.uses] == [e.key for e in alone.entries + alone.tables]
    store.delete("base")
    store.caches.prune("default")
    for lose_entries in (False, True):
        for file in packed_files(store.path) if lose_entries else ():
            file.unlink()
        with Store(store.path) as restarted:
            assert_logits(restarted.get(name).runner.run(FEEDS), alone.run(FEEDS)["logits"], 0)
            assert restarted.onnx_file(name) == model.content
            assert verify(restarted) == []
    store.delete(name)
    assert source_files(store.path) == []


def test_a_fine_tune_of_a_fine_tune(store, imports):
    models = [
        BASE,
        PLAIN["layer"],
        Encoder(head=2, tensors=PLAIN["layer"].tensors),
        Encoder(head=3),
    ]
    for number, model in enumerate(models):
        store.put_model(f"m{number}", model.content)
    with Store(store.path) as restarted:
        for number, model in enumerate(models):
            check(restarted, f"m{number}", model)
    assert len(imports) == 1


def test_a_table_is_on_disk_once_and_outlasts_pruning(store):
    for head in range(5):
        store.put_model(f"m{head}", Encoder(head=head).content)
    store.caches.finalize("default", "hard")
    table = BASE.tensor("words.weight").tobytes()
    assert sum(table in path.read_bytes() for path in store.path.rglob("*") if path.is_file()) == 1
    assert size_of(source_files(store.path)) < len(BASE.content) + 60_000
    with Store(store.path, read_only=True) as restarted:
        check(restarted, "m4", Encoder(head=4))


def test_a_refused_model_leaves_no_table(store):
    store.put_model("base", BASE.content)
    before = sorted(source_files(store.path))
    store.caches.finalize("default", "soft")
    with pytest.raises(pw.InvalidState, match="table"):
        store.put_model("other", PLAIN["words"].content)
    assert sorted(source_files(store.path)) == before
    store.delete("base")
    assert store.put_model("base", BASE.content).registration.misses == 0
    assert sum(store.caches.stats("default").rebuilt.values()) == 0


@pytest.mark.breadth
def test_damage_to_any_source_is_named_or_mended_and_never_answered(path, tmp_path):
    merged = BASE.adapter(tmp_path / "adapter")
    models = {"encoder": BASE, "tuned": Encoder(head=1), "adapted": merged}

    def fill(store):
        store.put_model("encoder", BASE.content)
        store.put_model("tuned", models["tuned"].content)
        store.put_adapter("adapted", tmp_path / "adapter")

    with Store(tmp_path / "sound") as store:
        fill(store)
        store.caches.finalize("default", "hard")
    for source in source_files(tmp_path / "sound"):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(tmp_path / "sound", path)
        content = bytearray(source.read_bytes())
        content[-1] ^= 0x40
        (path / "sources" / source.name).write_bytes(content)
        with Store(path) as store:
            failed = {each.name: each.failure for each in store.restore_all()}
            assert all(source.name in reason for reason in failed.values())
            for name in models.keys() - failed.keys():
                check(store, name, models[name])
            fill(store)
            assert store.restore_all() == verify(store) == []


@pytest.mark.parametrize("saved", [(), ("classifier",), ("classifier", "layer.0.down")])
def test_an_adapter_of_a_known_shape_is_read_only_to_be_packed(store, tmp_path, saved):
    merged = [BASE.adapter(tmp_path / str(seed), seed, saved=saved) for seed in range(2)]
    store.put_model("encoder", BASE.content)
    store.put_adapter("first", tmp_path / "0")
    before = {*source_files(store.path)}
    store.put_adapter("second", tmp_path / "1")
    (own,) = {*source_files(store.path)} - before
    own.rename(tmp_path / own.name)

    def check_after_restart():
        with Store(store.path) as restarted:
            check(restarted, "first", merged[0])
            check(restarted, "second", merged[1])

    check_after_restart()
    for file in packed_files(store.path):
        file.unlink()
    with pytest.raises(pw.InvalidState, match=f"{own.name} is missing"):
        check_after_restart()
    (tmp_path / own.name).rename(own)
    check_after_restart()


def test_an_adapter_pins_its_base(store, tmp_path, imports):
    merged = PLAIN["layer"].adapter(tmp_path)
    store.put_model("first", BASE.content)
    store.put_model("encoder", PLAIN["layer"].content)
    created, registration, *_ = store.put_adapter("tenant", tmp_path)
    assert (created, registration.hits, registration.misses, len(imports)) == (True, 13, 2, 1)
    assert registration.parameters["adapter"] == {
        "base": "encoder",
        "base_version": 1,
        "absent_modules": [],
    }
    store.put_model("encoder", PLAIN["words"].content)
    check(store, "tenant", merged)
    with pytest.raises(pw.InvalidState, match="no ONNX file holds both: use the adapter's folder"):
        store.onnx_file("tenant")
    for name in ("first", "encoder"):
        store.delete(name)
    store.caches.finalize("default", "hard")
    for file in packed_files(store.path):
        file.unlink()
    with Store(store.path) as restarted:
        check(restarted, "tenant", merged)
    store.delete("tenant")
    assert source_files(store.path) == []


def test_bases_that_cannot_be(store, tmp_path):
    BASE.adapter(tmp_path / "named")
    BASE.adapter(tmp_path / "unnamed", base_model_name_or_path=None)
    with pytest.raises(pw.NotFound, match=r"base is missing.*'encoder'"):
        store.put_adapter("tenant", tmp_path / "named")
    with pytest.raises(pw.InvalidParameter, match="name the base"):
        store.put_adapter("tenant", tmp_path / "unnamed")
    store.put_model("encoder", BASE.content)
    store.put_adapter("tenant", tmp_path / "named")
    with pytest.raises(pw.InvalidState, match="cannot be a base"):
        store.put_adapter("second", tmp_path / "named", base="tenant")


def test_in_a_folder_an_adapter_follows_its_base(store, tmp_path):
    def sync():
        return {
            each.name: each.error or each.action for each in store.sync_models(tmp_path / "models")
        }

    merged = BASE.adapter(tmp_path / "models/a-tenant/1")
    assert isinstance(sync()["a-tenant"], pw.NotFound)
    (tmp_path / "models/encoder.onnx").write_bytes(BASE.content)
    assert sync() == {"encoder": "added", "a-tenant": "added"}
    assert set(sync().values()) == {"unchanged"}
    check(store, "a-tenant", merged)
    (tmp_path / "models/encoder.onnx").write_bytes(PLAIN["words"].content)
    assert sync() == {"encoder": "replaced", "a-tenant": "replaced"}
    check(store, "a-tenant", merged := PLAIN["words"].adapter(tmp_path / "same"))
    pack(tmp_path / "packed", tmp_path / "models", finalize="hard", targets=["generic", "avx2"])
    shutil.copytree(tmp_path / "models", tmp_path / "copy")
    with Store(tmp_path / "packed", read_only=True, target="generic") as packed:
        assert {each.action for each in packed.sync_models(tmp_path / "copy")} == {"unchanged"}
        check(packed, "a-tenant", merged)
        assert sum(packed.caches.stats("default").rebuilt.values()) == 0


def test_the_savings_are_a_recount_of_the_registrations(store, tmp_path):
    def recounted(registrations):
        uses = [use for each in registrations for use in each.uses]
        return sum(use.bytes for use in uses) - sum({use.key: use.bytes for use in uses}.values())

    rng = np.random.default_rng(0)
    BASE.adapter(tmp_path)
    store.put_model("encoder", BASE.content)
    for _ in range(40):
        name, action = f"m{rng.integers(4)}", rng.integers(6)
        if action < 2:
            store.put_model(
                name, list(PLAIN.values())[rng.integers(4)].content, version=int(action) + 1
            )
        elif action == 2:
            store.put_adapter(name, tmp_path)
        elif name in {each.name for each in store.registrations()}:
            (store.unload, store.load, store.delete)[action - 3](name)
        stats, found = store.caches.stats("default"), store.registrations()
        assert stats.bytes_saved == recounted(each for each in found if each.loaded)
        assert stats.bytes_saved_total == recounted(found)
        assert store.states()["model", "unloaded"] == sum(not each.loaded for each in found)
    with Store(store.path) as restarted:
        assert restarted.caches.stats("default") == stats
        assert verify(restarted) == []


@pytest.mark.parametrize("read_only", [False, True])
def test_a_released_store_serves_its_tables_in_every_cache_state(path, read_only):
    shutil.copytree(FIXTURE, path)
    for _ in range(2):
        with Store(path, read_only=read_only) as store:
            assert store.restore_all() == []
            for name in ("open", "capped", "soft", "hard"):
                check(store, name, BASE)
                stats = store.caches.stats(name)
                assert (stats.hits, stats.misses, stats.rejected, stats.entries) == (0, 13, 0, 14)
                assert store.get(name).registration.tables[0].bytes == TABLE_BYTES
            assert {problem.kind for problem in verify(store)} <= {"entry"}  # It has none.
    table = BASE.tensor("words.weight").tobytes()
    assert sum(table in file.read_bytes() for file in source_files(path)) == 1 + read_only


@pytest.mark.parametrize("cache", ["capped", "soft"])
def test_a_released_cache_accepts_the_models_that_it_did(path, cache, tmp_path):
    shutil.copytree(FIXTURE, path)
    (folder,) = path.glob(f"caches/{cache}.*")
    with pw.WeightsCache(shutil.copytree(folder, tmp_path / "cache")) as plain:
        assert_logits(
            pw.Model(PLAIN["words"].content, cache=plain).run(FEEDS), PLAIN["words"].logits
        )
        assert (plain.stats().hits, plain.stats().misses, plain.stats().restored) == (13, 13, 1)
    with Store(path) as store:
        store.put_model("again", PLAIN["words"].content, cache=cache)
        check(store, "again", PLAIN["words"])
        stats = store.caches.stats(cache)
        assert (stats.hits, stats.misses, stats.restored) == (13, 13, 1)
        with pytest.raises((pw.InvalidState, pw.StorageFull)):
            store.put_model("new", PLAIN["head"].content, cache=cache)


def test_an_adapter_on_a_released_base(path, tmp_path):
    shutil.copytree(FIXTURE, path)
    merged = BASE.adapter(tmp_path / "adapter")
    with Store(path, memory_budget=1 << 20) as store:
        assert (
            store.put_adapter("tenant", tmp_path / "adapter", base="open").registration.misses == 2
        )
        check(store, "tenant", merged)
