"""What release 3b4fd69 stored and answered wrongly is mended, or fails by name and keeps its files.

That release wrote the fixture with `python -m tests.store.loading.test_wrong_answers FOLDER`. It
has the same models in three caches, which are named for their states. Their entries are left out.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store, verify
from tests.cache.weights import fingerprint, packed_files
from tests.graph.models import noise, reference
from tests.store.loading.test_shared_imports import WIDTH, head_and_offset, per_channel_scales
from tests.store.samples import source_files
from tests.support.encoder import save_adapter
from tests.support.imports import counted_imports
from tests.support.paths import STORE_FIXTURES
from tests.support.server import Server

FIXTURE = STORE_FIXTURES / "wrong-answers-of-format-3"
STATES = ("open", "soft", "hard")
FEEDS = {"x": noise(2, WIDTH)}
HEAD = noise(3, WIDTH, seed=1)
ADAPTED = FEEDS["x"] @ HEAD.T + 1


def save_head(folder, *lora_modules):
    tensors = {"head.weight": HEAD}
    for module in lora_modules:
        tensors |= {f"{module}.lora_A.weight": noise(8, 4), f"{module}.lora_B.weight": noise(4, 8)}
    save_adapter(folder, {"peft_type": "LORA", "base_model_name_or_path": "base"}, tensors)
    return folder


def assert_answer(store, name, expected):
    (y,) = store.get(name).runner.run(FEEDS).values()
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"read_only": True}, {"memory_budget": 1 << 20}], ids=str)
def test_a_model_with_anothers_values_is_imported_again(path, options):
    shutil.copytree(FIXTURE, path)
    before, (scaled,) = fingerprint(path), reference(per_channel_scales(1000), FEEDS).values()
    for _ in range(2):
        with Store(path, **options) as store:
            for state in STATES:
                counts = store.caches.stats(state)
                assert_answer(store, f"{state}-scales-b", scaled)
                assert_answer(store, f"{state}-whole", ADAPTED)
                assert_answer(store, f"{state}-pooler", ADAPTED)
                now = store.caches.stats(state)
                assert (now.state, now.hits, now.misses) == (state, counts.hits, counts.misses)
    assert (fingerprint(path) == before) == ("read_only" in options)


@pytest.mark.parametrize("state", STATES)
def test_an_adapter_that_was_applied_in_part_fails_until_its_modules_are_ignored(path, state):
    shutil.copytree(FIXTURE, path)
    name = f"{state}-partial"
    with Store(path) as store:
        failed = {each.name: each.failure for each in store.restore_all()}
        assert failed.keys() == {f"{each}-partial" for each in STATES}
        assert "'encoder.query', 'encoder.value'" in failed[name]
        with pytest.raises(pw.InvalidState, match=f"{name}.*encoder.query.*ignore"):
            store.get(name)
        with pytest.raises(pw.UnsupportedParameter, match=r"base. 'encoder.value': it is not"):
            store.load(name, ignore_modules=["query"])
    with Store(path) as store:
        assert len(store.restore_all()) == 3
        store.load(name, ignore_modules=["encoder"])
        assert_answer(store, name, ADAPTED)
    with Store(path) as store:
        assert len(store.restore_all()) == 2
        assert_answer(store, name, ADAPTED)
        adapter = store.get(name).registration.parameters["adapter"]
        assert adapter["absent_modules"] == ["encoder.query", "encoder.value"]
        assert store.caches.stats(state).state == state


@pytest.mark.parametrize("read_only", [False, True])
def test_verify_names_the_models_that_are_now_refused(path, read_only):
    shutil.copytree(FIXTURE, path)
    with Store(path, read_only=read_only) as store:
        refused = {each.users: each.reason for each in verify(store) if each.kind == "model"}
    assert refused.keys() == {(f"{state}-partial:1",) for state in STATES}
    assert all("'encoder.query'" in reason for reason in refused.values())


def test_fine_tunes_share_their_new_import(path, monkeypatch):
    shutil.copytree(FIXTURE, path)
    imports = counted_imports(monkeypatch)
    with Store(path) as store:
        for name in ("open-offset-b", "open-whole", "soft-whole", "hard-pooler"):
            store.get(name)
    assert len(imports) == 1


def test_a_load_over_http_names_the_modules_to_ignore(path, tmp_path):
    shutil.copytree(FIXTURE, path)
    with Server(path, "--workers=2") as server:
        client = server.client
        with pytest.raises(pw.InvalidState, match=r"hard-partial.*'encoder.query'"):
            client.infer("hard-partial", FEEDS)
        client.load("hard-partial", ignore_modules=["query", "value"])
        for _ in range(8):
            (y,) = pw.Client(server.url).infer("hard-partial", FEEDS).values()
            np.testing.assert_allclose(y, ADAPTED, atol=1e-5)
        with pytest.raises(pw.InvalidParameter, match="no adapter"):
            client.load("hard-offset-a", ignore_modules=["query"])
        folder = save_head(tmp_path / "adapter", "encoder.key")
        with pytest.raises(pw.UnsupportedParameter, match=r"'encoder.key'"):
            client.push_adapter("new", folder, base="open-offset-b")
        pushed = client.push_adapter("new", folder, base="open-offset-b", ignore_modules=["key"])
        assert pushed["adapter"]["absent_modules"] == ["encoder.key"]


def test_a_model_folder_names_the_modules_to_ignore(store, tmp_path):
    def sync():
        return {each.name: each.error or each.action for each in store.sync_models(models)}

    models = tmp_path / "models"
    options = save_head(models / "tenant/1", "encoder.key") / "packwell.json"
    (models / "base.onnx").write_bytes(head_and_offset(100))
    (models / "other.onnx").write_bytes(head_and_offset(1))
    assert "'encoder.key'" in str(sync()["tenant"])
    for text, message in [('{"ignored": ["key"]}', "ignore_modules"), ("{", "packwell.json")]:
        options.write_text(text)
        assert message in str(sync()["tenant"])
    options.write_text(json.dumps({"ignore_modules": ["key"], "base": "other"}))
    assert [sync()["tenant"] for _ in range(2)] == ["added", "unchanged"]
    assert_answer(store, "tenant", ADAPTED)
    store.caches.finalize("default", "hard")
    options.write_text('{"ignore_modules": "encoder"}')
    (models / "tenant/packwell.json").write_text('{"ignore_modules": "none", "base": "other"}')
    assert sync()["tenant"] == "replaced"
    assert_answer(store, "tenant", ADAPTED)


def write_fixture(path):
    with Store(path) as store, tempfile.TemporaryDirectory() as folder:
        adapters = {"whole": (), "pooler": ["pooler.dense"]}
        adapters["partial"] = ["encoder.query", "encoder.value"]
        for state in STATES:
            store.caches.put(state)
            for name, scale, offset in [("a", 1, 100), ("b", 1000, 1)]:
                store.put_model(f"{state}-scales-{name}", per_channel_scales(scale), cache=state)
                store.put_model(f"{state}-offset-{name}", head_and_offset(offset), cache=state)
            for name, modules in adapters.items():
                adapter = save_head(Path(folder, name), *modules)
                store.put_adapter(f"{state}-{name}", adapter, base=f"{state}-offset-b")
            if state != "open":
                store.caches.finalize(state, state)
    assert source_files(path)
    for file in [*packed_files(path), path / "reserve"]:
        file.unlink()


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
