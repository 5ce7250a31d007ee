"""Backups, restores, `gc`, and the fixture of the bucket's format."""

import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import packwell as pw
from packwell.store import KeyRights, Store, UsageQuery, back_up, collect_garbage, restore, verify
from packwell.store.remote.bucket import Bucket
from tests.server.samples import INPUT, WEIGHTS, scaler, upsampled
from tests.store.loading.test_formats import FIXTURES, answers
from tests.store.repositories import factor
from tests.store.samples import Network

FIXTURE = Path(__file__).parent / "fixtures" / "bucket-format-1"
NO_GRACE = timedelta(0)


def test_a_backup_taken_during_pushes_restores_and_verifies(url, tmp_path):
    with Store(tmp_path / "store") as store, ThreadPoolExecutor(1) as thread:
        done = threading.Event()

        def push():
            for number in count(1):
                store.put_model(f"net-{number % 5}", scaler(number), version="next", keep=2)
                if done.wait(0.01):
                    return

        store.put_model("net-0", scaler(5))
        pushes = thread.submit(push)
        try:
            for attempt in range(4):
                versions = back_up(store, url).versions
                assert restore(url, tmp_path / f"{attempt}") == versions > 0
                with Store(tmp_path / f"{attempt}") as copy:
                    assert verify(copy) == []
                    for each in copy.registrations():
                        assert copy.onnx_file(each.name, each.version) == scaler(
                            scale := int(factor(copy, each.name, each.version))
                        )
                        assert each.name == f"net-{scale % 5}"
        finally:
            done.set()
        pushes.result()
        back_up(store, url)
        assert back_up(store, url).sent_bytes == 0
        store.put_model("new", content := Network(1, width=128).content)
        assert len(content) < back_up(store, url).sent_bytes < 1.1 * len(content)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.name)
def test_a_store_of_any_format_is_restored_and_served_whole(fixture, host, url, tmp_path):
    def state(store):
        names = [(each.label, each.loaded, each.cache) for each in store.registrations()]
        caches = {name: (s.state, s.max_bytes) for name, s in store.caches.all_stats().items()}
        return names, caches, store.keys.page(), store.usage.page(UsageQuery())

    with Store(shutil.copytree(fixture / "store", tmp_path / "store")) as store:
        back_up(store, url)
        expected = state(store)
    restore(url, tmp_path / "restored")
    with Store(tmp_path / "restored") as restored:
        for copy in (restored, host()):
            assert state(copy) == expected
            outputs = np.load(fixture / "outputs.npz")
            for name, actual in answers(copy, np.load(fixture / "inputs.npz")).items():
                np.testing.assert_allclose(actual, outputs[name], atol=1e-3, err_msg=name)
            assert verify(copy) == []
            assert not copy.caches.stats("default").rebuilt["missing"]


def test_a_backup_or_a_restore_replaces_nothing_else(host, url, tmp_path):
    with Store(tmp_path / "one") as one, Store(tmp_path / "two") as two:
        one.put_model("net", scaler(2))
        back_up(one, url)
        with pytest.raises(pw.InvalidState, match="is another's"):
            back_up(two, url)
        restore(url, tmp_path / "drill")
        for path in (tmp_path / "drill", shutil.copytree(one.path, tmp_path / "copy")):
            with Store(path) as copy, pytest.raises(pw.InvalidState, match="is another's"):
                back_up(copy, url)
        host().delete("net")
        with pytest.raises(pw.InvalidState, match="changed by hosts"):
            back_up(one, url)
    with pytest.raises(pw.InvalidState, match="not empty"):
        restore(url, tmp_path / "two")
    with pytest.raises(pw.NotFound):
        restore(f"{url}-other", tmp_path / "three")
    assert not list((tmp_path / "three").iterdir())


def test_a_backup_sends_again_what_the_bucket_has_lost(host, url, tmp_path):
    with Store(tmp_path / "store") as store:
        store.put_model("net", scaler(2))
        back_up(store, url)
        bucket = Bucket(url)
        for source in bucket.list("sources"):
            bucket.delete(source.path)
            assert back_up(store, url).sent_bytes == source.size
    assert factor(host(), "net") == 2


def test_gc_removes_only_what_has_been_unused_for_its_grace(host, url):
    store = host()
    for scale in (1, 2):
        store.put_model("net", scaler(scale))
    assert collect_garbage(url, timedelta(hours=1)).removed == 0
    counted = collect_garbage(url, NO_GRACE, dry_run=True)
    assert collect_garbage(url, NO_GRACE) == counted
    assert (counted.removed > 0, len(Bucket(url).list("sources"))) == (True, counted.kept)
    assert factor(host(), "net") == 2


@pytest.mark.parametrize("pushed_before", ["condemns", "deletes"])
def test_a_push_of_the_files_that_gc_is_removing_keeps_them(host, url, proxy, pushed_before):
    store = host()
    store.put_model("net", scaler(2))
    store.delete("net")
    once = threading.Lock()

    def push_first(method, path):
        step = "deletes" if method in ("POST", "DELETE") else "condemns" * ("/log/" in path)
        if method not in ("GET", "HEAD") and step == pushed_before and once.acquire(False):
            store.put_model("net", scaler(2))

    proxy.fault = push_first
    collect_garbage(url, NO_GRACE)
    assert once.locked()
    assert factor(host(), "net") == 2
    collect_garbage(url, NO_GRACE)
    assert factor(host(), "net") == 2


def test_a_bucket_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    bucket = shutil.copytree(FIXTURE, tmp_path / "bucket")
    with Store(tmp_path / "host", remote=bucket.as_uri()) as store:
        assert (factor(store, "net"), factor(store, "net", 3)) == (2, 3)
        np.testing.assert_allclose(store.get("up").runner(INPUT), upsampled(INPUT), atol=1e-4)
        assert [key.rights.models for key in store.keys.page()] == [["net-9"]]
        assert store.usage.page(UsageQuery())["usage"][0]["requests"] == 3
        store.put_model("copy", scaler(3), cache="own")
        with pytest.raises(pw.InvalidState, match="soft-finalized"):
            store.put_model("new", scaler(9), cache="own")
    marker = bucket / "packwell.json"
    marker.write_text(marker.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(pw.InvalidState, match="newer release"):
        Store(tmp_path / "other", remote=bucket.as_uri())


def write_fixture(folder):
    with TemporaryDirectory() as path, Store(path, remote=folder.absolute().as_uri()) as store:
        store.caches.put("own", 10**6)
        for scale in (1, 2, 3):
            store.put_model("net", scaler(scale), version="next", cache="own")
        store.versions.rollback("net")
        store.put_operator("up", "deconvolution2d", {"stride": 2}, {"weights": WEIGHTS})
        for number in range(10):  # enough for a snapshot
            store.keys.put("acme", KeyRights(models=[f"net-{number}"]))
        store.caches.finalize("own", "soft")
        store.usage.add("acme", "net", requests=3)
        store.usage.flush()


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
