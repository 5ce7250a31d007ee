"""The work of one change or one look-up does not grow with what else is stored."""

import pytest
from google.protobuf import text_format

from packwell.store.registry import rows as registry_rows
from tests.server.samples import scaler
from tests.store.repositories import ALL, ONLY_1, factor, write


@pytest.fixture
def rows_read(monkeypatch):
    """Returns how many of the registry's rows an action checks against their checksums."""
    calls, checksum = [], registry_rows._checksum
    monkeypatch.setattr(registry_rows, "_checksum", lambda row: calls.append(0) or checksum(row))

    def count(action):
        calls.clear()
        action()
        return len(calls)

    return count


@pytest.mark.parametrize("config", [None, "", ALL, ONLY_1], ids=["none", "latest", "all", "one"])
def test_a_name_s_other_versions_are_not_read(store, other, tmp_path, rows_read, config):
    files = {"net/1/model.onnx": 1} | ({} if config is None else {"net/config.pbtxt": config})
    store.sync_models(write(tmp_path / "models", files))

    def push_call_and_delete():
        version = store.put_model("net", scaler(2), version="next").registration.version
        factor(other, "net")
        store.put_model("net", scaler(3))
        store.delete("net", version=version)

    counts = []
    push_call_and_delete()  # A name's first deletion gives it a record.
    for more in (3, 20):
        for _ in range(more):
            store.put_model("net", scaler(1), version="next")
        counts.append(rows_read(push_call_and_delete))
    assert counts[1] <= counts[0]


def test_the_other_caches_are_not_read(store, rows_read):
    counts = []
    for number in range(2):
        counts.append(rows_read(lambda: store.caches.stats("default")))
        store.caches.put(f"cache-{number}")
    assert counts[1] == counts[0]


def test_a_load_parses_no_other_model_s_configuration(store, tmp_path, monkeypatch):
    files = {f"{name}/1/model.onnx": 1 for name in "abc"}
    models = write(
        tmp_path / "models", files | {f"{n}/config.pbtxt": f'name: "{n}"' for n in "abc"}
    )
    parsed, parse = [], text_format.Parse
    monkeypatch.setattr(
        text_format, "Parse", lambda text, message: parsed.append(text) or parse(text, message)
    )
    store.sync_models(models, only="b")
    assert parsed == ['name: "b"']
