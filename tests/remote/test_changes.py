"""Every change made on one host holds on the others."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import packwell as pw
from packwell.store import KeyRights, Store, TritonConfig, UsageQuery, provide
from packwell.store.remote import log
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import INPUT, WEIGHTS, scaler, upsampled
from tests.store.repositories import ONLY_1, factor
from tests.support.server import wait_until


def described(store, name):
    found = store.registration(name)
    return found.version, found.digest, found.hits, found.misses, found.bytes, found.parameters


def test_a_new_name_or_version_is_served_elsewhere_at_once_and_a_replacement_soon(host):
    first, second = host(), host()
    first.put_model("net", scaler(2))
    assert factor(second, "net") == 2
    assert described(second, "net") == described(first, "net")
    assert second.put_model("net", scaler(3), version="next").registration.version == 2
    assert factor(first, "net", 2) == 3
    first.put_model("net", scaler(4))
    wait_until(lambda: factor(second, "net") == 4)
    second.versions.rollback("net")
    wait_until(lambda: factor(first, "net") == 2)
    assert factor(host(), "net") == 2
    first.delete("net")
    wait_until(lambda: not second.catalogue.versions("net"))
    wait_until(lambda: not list((second.path / "sources").iterdir()))
    with pytest.raises(pw.NotFound):
        host().get("net")


def test_operators_configurations_and_unloading(host):
    first, second = host(), host()
    first.put_operator("up", "deconvolution2d", {"stride": 2}, {"weights": WEIGHTS})
    np.testing.assert_allclose(second.get("up").runner(INPUT), upsampled(INPUT), atol=1e-4)
    for scale in (1, 2):
        first.put_model("net", scaler(scale), version="next")
    second.load_files("net", {1: scaler(7)})
    wait_until(lambda: factor(first, "net") == 7)
    first.load("net", TritonConfig.from_text(ONLY_1.encode()).checked(None))
    assert factor(host(), "net") == 1
    second.unload("net")
    with pytest.raises(pw.NotFound, match="unloaded"):
        host().get("net")


def test_an_adapter_comes_with_its_base_and_follows_its_precision(host, tmp_path):
    first, second, base = host(), host(), bert_folder(tmp_path / "base")
    first.put_model("base", base)
    for seed in (1, 2):
        folder = adapter_folder(tmp_path / f"{seed}", seed=seed)
        second.put_adapter(f"tenant-{seed}", folder, base="base")
    third = host()
    for name in ("tenant-2", "tenant-1"):
        inputs = {s.name: np.ones((1, 5), s.dtype) for s in third.registration(name).inputs}
        here, there = (each.get(name).runner.run(inputs) for each in (third, second))
        np.testing.assert_equal(here, there)
    weights = host().versions.files("tenant-1").files["adapter_model.safetensors"]
    assert weights.tobytes() == (tmp_path / "1/adapter_model.safetensors").read_bytes()
    assert host().put_model("base", base, precision="int8").adapters.followed == 2
    assert {each.precision for each in host().registrations()} == {"int8"}


def test_next_versions_and_creations_hold_across_hosts(host):
    hosts = [host() for _ in range(3)]

    def push(number):
        store, is_creator = hosts[number % 3], False
        with suppress(pw.AlreadyExists):
            is_creator = store.put_model("once", scaler(number + 1), create_only=True).created
        version = store.put_model("net", scaler(number + 1), version="next").registration.version
        return is_creator, version

    with ThreadPoolExecutor(3) as threads:
        creators, versions = zip(*threads.map(push, range(18)), strict=True)
    late = host()
    assert [factor(late, "net", version) for version in versions] == list(range(1, 19))
    assert (sum(creators), factor(late, "once")) == (1, creators.index(True) + 1)


@pytest.mark.parametrize("fault", ["lose", "fail"])
def test_a_write_whose_answer_was_lost_is_made_once_and_reported_as_made(host, proxy, fault):
    store, writes = host(), count()
    is_append = lambda method, path: method == "PUT" and "/log/" in path  # noqa: E731
    proxy.fault = lambda *request: fault if is_append(*request) and next(writes) < 2 else None
    assert store.put_model("net", scaler(2), version="next", create_only=True).created
    assert next(writes)
    assert host().catalogue.versions("net") == [1]


def test_a_write_whose_fate_cannot_be_learnt_is_not_called_a_failure(host, proxy, monkeypatch):
    store = host()
    monkeypatch.setattr(log, "_PATIENCE_SECONDS", 0.1)

    def go_down_at_the_append(method, path):
        if method == "PUT" and "/log/" in path:
            proxy.fault = lambda *_: "fail"
            return "lose"
        return None

    proxy.fault = go_down_at_the_append
    with pytest.raises(pw.OutcomeUnknown, match="may or may not"):
        store.put_model("net", scaler(2))
    proxy.fault = lambda *_: None
    wait_until(lambda: store.catalogue.versions("net"))
    assert factor(store, "net") == 2


def test_a_cache_s_state_and_limit_hold_on_a_host_that_has_none_of_its_entries(host):
    first, second = host(), host()
    first.caches.put("own", 10**6)
    second.put_model("net", scaler(2), cache="own")
    with pytest.raises(pw.InvalidState, match="in use by net:1"):
        host().caches.delete("own")
    first.caches.finalize("own", "soft")
    late = host()
    assert (late.caches.stats("own").state, late.caches.stats("own").max_bytes) == ("soft", 10**6)
    with pytest.raises(pw.InvalidState, match="soft-finalized"):
        late.put_model("new", scaler(3), cache="own")
    late.put_model("copy", scaler(2), cache="own")
    late.caches.finalize("own", "hard")
    with pytest.raises(pw.InvalidState, match="hard-finalized"):
        first.put_model("third", scaler(2), cache="own")
    assert factor(host(), "copy") == 2
    for name in ("net", "copy"):
        first.delete(name)
    second.caches.delete("own")
    assert host().caches.names() == ["default"]


def test_a_key_works_elsewhere_at_once_and_its_max_bytes_counts_every_host(host):
    first, second = host(), host()
    rights = KeyRights(models=["acme.*"], push=True, max_bytes=400_000)
    key, token = first.keys.put("acme", rights)
    assert second.keys.find(token).key == key
    first.put_model("acme.one", scaler(1, 256), by=key)
    with pytest.raises(pw.StorageFull, match="max_bytes"):
        second.put_model("acme.two", scaler(2, 256), by=key)
    assert [each.name for each in host().registrations(by=key)] == ["acme.one"]
    second.keys.revoke("acme")
    with pytest.raises(pw.Unauthorized):
        first.put_model("acme.three", scaler(2), by=key)
    assert host().keys.find(token) == (None, True)


def test_usage_is_the_sum_of_all_hosts(host):
    hosts = host(), host()
    for store in hosts * 2:
        store.usage.add("acme", "net", requests=1, tokens=5)
        store.usage.flush()
    rows = host().usage.page(UsageQuery())["usage"]
    assert [sum(row[field] for row in rows) for field in ("requests", "tokens")] == [4, 20]


def test_a_host_that_restarts_with_earlier_files_undoes_no_release(host, url, tmp_path):
    for number, scale in enumerate([1, 1, 2, 1, 2]):
        (tmp_path / "net.onnx").write_bytes(scaler(scale))
        provide(tmp_path / f"pod-{number}", {"net": str(tmp_path / "net.onnx")}, remote=url)
    late = host()
    assert (late.catalogue.versions("net"), factor(late, "net")) == ([1, 2], 2)


def test_a_bucket_without_conditional_writes_is_refused(host, proxy):
    proxy.drops_conditions = True
    with pytest.raises(pw.InvalidState, match="does not honour conditional writes"):
        host()


def test_a_store_and_a_bucket_that_do_not_belong_together_are_refused(host, url, tmp_path):
    with Store(tmp_path / "own") as own:
        own.put_model("net", scaler(2))
    with pytest.raises(pw.InvalidState, match="packwell backup"):
        host(tmp_path / "own")
    cache = host().path
    with pytest.raises(pw.InvalidState, match="is a local cache of"):
        Store(cache)
    with pytest.raises(pw.InvalidState, match="another bucket"):
        host(cache, remote=f"{url}-other")
