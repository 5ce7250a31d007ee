"""The usage log adds up by the hour, and forgets only what it is told to."""

import time
from datetime import UTC, datetime

from packwell.store import KeyRights, Store, UsageQuery
from tests.cache.weights import fingerprint


def rows(store, *reader, **query):
    page = store.usage.page(UsageQuery(**query), *reader)
    return [(row["hour"], row["key"], row["model"], row["requests"]) for row in page["usage"]]


def test_hours_and_retention(store, other, monkeypatch):
    now = datetime(2027, 1, 10, 12, 30, tzinfo=UTC).timestamp()
    for hours_ago, worker in [(50, store), (48, store), (48, other), (0, other)]:
        monkeypatch.setattr(time, "time", lambda: now - 3600 * hours_ago)  # noqa: B023
        worker.usage.add("acme", "net", requests=1)
        worker.usage.flush()
    hours = ["2027-01-08T10:00:00Z", "2027-01-08T12:00:00Z", "2027-01-10T12:00:00Z"]
    assert rows(store) == [(h, "acme", "net", n) for h, n in zip(hours, (1, 2, 1), strict=True)]
    store.usage.forget_older_than(2)
    assert [row[0] for row in rows(other)] == hours[1:]


def test_a_new_key_of_an_old_name_is_not_told_of_the_old_one_s_models(store):
    for model in ("new.net", "old.net"):
        store.usage.add("acme", model, requests=1)
    store.usage.flush()
    key = store.keys.put("acme", KeyRights(models=["new.*"])).key
    assert store.usage.page(UsageQuery(limit=1), key)["next"] is None
    assert [row[2] for row in rows(store, key)] == ["new.net"]


def test_a_read_only_store_counts_only_its_own_calls_and_keeps_them(path, tmp_path):
    for expected in (1, 2):
        with Store(path) as store:
            store.usage.add("acme", "net", requests=10)
            store.usage.flush()
        before = fingerprint(path)
        with Store(path, read_only=True, scratch=tmp_path / "scratch") as store:
            store.usage.add("acme", "net", requests=1)
            store.usage.flush()
            assert sum(row[3] for row in rows(store)) == expected
        assert fingerprint(path) == before
