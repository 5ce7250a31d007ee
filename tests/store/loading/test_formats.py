"""Stores that released formats wrote, which every later release must open.

Never make a fixture again once it is released: add a folder for each new format.
Wrong answers mean that a packed layout has changed while its name has not.
`python -m tests.store.loading.test_formats FOLDER` writes one. In `tables-of-format-1`, 80f7f15
registered `Encoder()` in four caches, which are named for their states. Their entries are left out.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import packwell as pw
from packwell.store import KeyRights, Store, UsageQuery, pack, verify
from packwell.store.loading.upgrades.registry_formats import MIGRATIONS
from tests.cache.weights import fingerprint
from tests.graph import costly
from tests.server.samples import scaler
from tests.store.loading.released import MODES, copy_for, open_in
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.paths import STORE_FIXTURES

FIXTURES = sorted(STORE_FIXTURES.glob("format-*"))


TOKEN = f"pw~{'0' * 64}"  # of the key "acme"
RIGHTS = KeyRights(
    models=["released"],
    push=True,
    bases=["enc*"],
    requests_per_second=2.5,
    max_bytes=10**6,
    expires="2999-01-01",
)


def answers(store, inputs):
    return {
        "up": store.get("up").runner(inputs["up"]),
        "quantized": store.get("quantized").runner(inputs["quantized"]),
        "pool": store.get("pool").runner(inputs["up"]),
        "net1": store.get("net", 1).runner.run({"x": inputs["net"]})["y"],
        "net2": store.get("net").runner.run({"x": inputs["net"]})["y"],
    }


def test_the_current_format_has_a_fixture():
    assert f"format-{len(MIGRATIONS)}" in [fixture.name for fixture in FIXTURES]


def test_a_names_version_policy_of_format_4(path):
    shutil.copytree(FIXTURES[3] / "store", path)
    with Store(path) as store:
        assert store.get("held").version == 1
        with pytest.raises(pw.NotFound, match="policy"):
            store.get("held", 2)


@pytest.mark.parametrize("fixture", FIXTURES[2:], ids=lambda fixture: fixture.name)
def test_a_fine_tune_and_an_adapter(fixture, path, tmp_path):
    shutil.copytree(fixture / "store", path)
    with Store(path) as store:
        for name, model in {
            "tuned": Encoder(head=1),
            "tenant": Encoder().adapter(tmp_path / "a"),
        }.items():
            assert_logits(store.get(name).runner.run(FEEDS), model.logits)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fixture", FIXTURES[5:], ids=lambda fixture: fixture.name)
def test_a_model_keeps_its_precision_and_its_keys(fixture, mode, path):
    copy_for(mode, fixture, path)
    with open_in(mode, path) as store:
        stored = store.registration("narrow")
        model = store.get("narrow").runner
        assert (stored.precision, model.precision, model.narrowed) == ("int8", "int8", 1)
        assert [entry.key for entry in model.entries] == [use.key for use in stored.entries]
        expected = pw.Model(Encoder().content, precision="int8").run(FEEDS)["logits"]
        assert_logits(model.run(FEEDS), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fixture", FIXTURES[6:], ids=lambda fixture: fixture.name)
def test_keys_defaults_and_usage(fixture, mode, path):
    copy_for(mode, fixture, path)
    with open_in(mode, path) as store:
        assert store.keys.page() == [store.keys.find(TOKEN).key]
        assert store.keys.get("acme").rights == RIGHTS
        assert (store.get("released").version, store.registration("released", 2).hits) == (1, 0)
        usage = [list(row.values())[1:] for row in store.usage.page(UsageQuery())["usage"]]
        assert usage == ([] if store.read_only else [["acme", "released", 3, 1, 40, 0.5]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_an_earlier_store_opens_and_answers(fixture, mode, path):
    copy_for(mode, fixture, path)
    before = fingerprint(path)
    with open_in(mode, path) as store:
        assert store.restore_all() == []
        expected = np.load(fixture / "outputs.npz")
        for name, actual in answers(store, np.load(fixture / "inputs.npz")).items():
            np.testing.assert_allclose(actual, expected[name], atol=1e-3, err_msg=name)
        assert [
            each.label for each in store.registrations() if not each.loaded and each.name != "held"
        ] == ["unloaded"]
        assert {
            name: (stats.state, stats.hits, stats.misses, stats.max_bytes)
            for name, stats in store.caches.all_stats().items()
            if name != "encoders"
        } == {"default": ("hard", 2, 4, None), "tenant": ("soft", 0, 1, 10**6)}
        assert [problem for problem in verify(store) if not problem.repaired] == []
    assert (fingerprint(path) == before) == (mode == "read-only")


def write_fixture(folder):
    from tests.store.samples import Network, Upsampler

    networks = [Network(seed, width=32) for seed in (1, 2)]
    upsampler = Upsampler(1)
    inputs = {
        "up": upsampler.input(4, 4),
        "quantized": np.arange(-8, 8, dtype=np.int8).reshape(2, 8),
        "net": networks[0].input(),
    }
    with (
        Store(folder / "store", target="generic") as store,
        tempfile.TemporaryDirectory() as models,
    ):
        upsampler.put(store, "up")
        upsampler.put(store, "unloaded")
        store.unload("unloaded")
        store.put_operator("pool", "max_pooling2d", {"pool_size": 2}, {})
        store.caches.put("tenant", 10**6)
        scales = {"input_scale": 0.5, "weights_scale": [0.5, 0.25], "output_scale": 1.0}
        weights = {"weights": inputs["quantized"]}
        store.put_operator(
            "quantized", "fully_connected", {"dtype": "qs8", **scales}, weights, cache="tenant"
        )
        networks[0].save(Path(models, "net.onnx"))
        store.sync_models(models)
        store.put_model("net", networks[1].content, version=2)
        upsampler.check(store, "up")
        for version, network in enumerate(networks, 1):
            network.check(store, "net", version)
        store.caches.put("encoders")
        for name, head in {"encoder": 0, "tuned": 1}.items():
            store.put_model(name, Encoder(head=head).content, cache="encoders")
        store.put_model("narrow", Encoder().content, cache="encoders", precision="int8")
        Encoder().adapter(Path(models, "adapter"))
        store.put_adapter("tenant", Path(models, "adapter"))
        with mock.patch("secrets.token_hex", return_value="0" * 64):
            key = store.keys.put("acme", RIGHTS).key
        for factor in (2, 3):
            store.put_model("released", scaler(factor), cache="encoders", version="auto", by=key)
        store.versions.rollback("released")
        store.usage.add("acme", "released", requests=3, failures=1, tokens=40, compute_ns=5 * 10**8)
        store.usage.flush()
        held = Path(models, "repository/held")
        for version in (1, 2):
            (held / str(version)).mkdir(parents=True)
            (held / f"{version}/model.onnx").write_bytes(costly.counting_loop())
        (held / "config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
        networks[0].save(held.parent / "net.onnx")
        store.sync_models(held.parent)
        np.savez(folder / "inputs.npz", **inputs)
        np.savez(folder / "outputs.npz", **answers(store, inputs))
        store.caches.finalize("default", "hard")
        store.caches.finalize("tenant", "soft")
    pack(folder / "store", None, targets=["generic", "avx2", "avx512", "neon"])


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
