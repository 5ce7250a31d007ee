"""A host fetches what it is asked for, bounds its disk, and outlasts damage and outages."""

import shutil
import time

import numpy as np
import pytest

import packwell as pw
from packwell.store import KeyRights, Store, UsageQuery, verify
from packwell.store.remote.bucket import Bucket
from tests.server.samples import scaler
from tests.store.repositories import factor
from tests.store.samples import Network
from tests.support.server import wait_until


def files_in(store, pattern):
    return [path for path in store.path.glob(pattern) if path.is_file()]


def test_a_new_host_reads_no_model_and_few_objects(host, proxy, url, tmp_path):
    with Store(tmp_path / "first", remote=url) as first:
        for number in range(70):
            first.put_model(f"net-{number:02}", scaler(number + 1))
    proxy.requests.clear()
    late = host()
    assert proxy.requests.total() < 35
    assert late.restore_all() == []
    assert late.states()["model", "ready"] == 70
    page = late.registrations(after="net-10", limit=2)
    assert [each.name for each in page] == ["net-11", "net-12"]
    assert not files_in(late, "sources/*")
    assert factor(late, "net-69") == 70
    assert not any(late.caches.stats("default").rebuilt.values())  # That would raise an alert.
    assert len(late.catalogue.listing()) == 70
    proxy.requests.clear()
    started = time.monotonic()
    wait_until(lambda: proxy.requests["GET"] >= 2)
    assert proxy.requests.total() <= 2 + time.monotonic() - started


def test_a_host_stays_within_its_size_and_fetches_again(host):
    first, limit = host(), 7_000_000
    for number in range(8):
        first.put_model(f"net-{number}", scaler(number + 1, 512))
    ones = np.ones((1, 512, 1, 1), np.float32)
    assert sum(path.stat().st_size for path in files_in(first, "**/*")) > 2 * limit
    small = host(max_store_bytes=limit)
    for number in [*range(8)] * 2:
        assert small.get(f"net-{number}").runner.run({"x": ones})["means"][0, 0] == number + 1
        assert sum(path.stat().st_size for path in files_in(small, "**/*")) <= limit


def test_under_a_memory_budget_a_fetched_model_is_counted(host):
    host().put_model("net", Network(1, width=128).content)
    late = host(memory_budget=10**7)
    late.get("net")
    assert late.budget.stats().held == late.registration("net").bytes


@pytest.mark.parametrize("mended_by", ["a load", "verify"])
def test_a_damaged_source_is_fetched_again(host, url, tmp_path, mended_by):
    network = Network(1, width=128)
    with Store(tmp_path / "host", remote=url) as store:
        store.put_model("net", network.content)
    for path in [*files_in(store, "sources/*"), *files_in(store, "caches/*/entries/**/*")]:
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    again = host(store.path)
    if mended_by == "verify":
        assert {finding.repaired for finding in verify(again)} == {True}
    network.check(again, "net")
    assert again.onnx_file("net") == network.content
    assert all(finding.repaired for finding in verify(again))


def test_a_damaged_source_in_the_bucket_gives_no_answer_until_it_is_pushed_again(host, url):
    host().put_model("net", scaler(2))
    bucket, late = Bucket(url), host()
    part = min(late.replica.record_of(late.registration("net")).sizes)
    path = f"sources/{part}.safetensors"
    bucket.put(path, bucket.get(path)[:-4] + b"oops")
    with pytest.raises(pw.InvalidState, match="damaged there"):
        late.get("net")
    late.put_model("net", scaler(2))
    assert factor(host(), "net") == 2


def test_a_damaged_registry_is_read_again_from_the_bucket(host, url, tmp_path):
    with Store(tmp_path / "host", remote=url) as store:
        store.put_model("net", scaler(2))
        token = store.keys.put("acme", KeyRights(models=["net"])).token
    registry = store.path / "registry.sqlite"
    content = registry.read_bytes()
    registry.write_bytes(content[:8192] + np.random.default_rng(0).bytes(len(content) - 8192))
    again = host(store.path)
    assert (factor(again, "net"), again.keys.find(token).key.name) == (2, "acme")


@pytest.mark.parametrize("kept", [0, 2])
def test_a_host_never_follows_a_log_that_was_rolled_back_and_has_grown_again(host, url, kept):
    old, bucket = host(), Bucket(url)
    for scale in (1, 2, 3):
        old.put_model("net", scaler(scale))
    for entry in bucket.list("log")[kept:]:
        bucket.delete(entry.path)
    new = host()
    for scale in range(10, 16):
        new.put_model("other", scaler(scale))
    for call in (lambda: old.get("other"), lambda: old.put_model("net", scaler(4))):
        with pytest.raises(pw.Unavailable, match="has lost changes"):
            call()


def test_hosts_whose_disks_are_clones_count_each_call_once(host, url, proxy, tmp_path):
    with Store(tmp_path / "image", remote=url) as store:
        store.usage.add("acme", "net", requests=10)
        proxy.fault = lambda *_: "fail"
        with pytest.raises(pw.Unavailable):
            store.usage.flush()
    proxy.fault = lambda *_: None
    for requests in (5, 7):
        clone = host(shutil.copytree(store.path, tmp_path / f"{requests}"))
        clone.usage.add("acme", "net", requests=requests)
        clone.usage.flush()
    assert sum(row["requests"] for row in clone.usage.page(UsageQuery())["usage"]) == 22


def test_a_host_with_wrong_credentials_does_not_start_on_its_old_keys(host, url, proxy, tmp_path):
    Store(tmp_path / "host", remote=url).close()
    proxy.fault = lambda *_: "deny"
    with pytest.raises(pw.Unavailable, match=r"refuses the credentials: AccessDenied$"):
        host(tmp_path / "host")
