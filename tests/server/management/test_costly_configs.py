"""A configuration costs what it weighs, and none holds up the other models."""

import threading

import numpy as np
import pytest

from packwell.server import Settings
from packwell.server.inference.execution import Executor
from packwell.server.management import startup
from packwell.server.worker import Worker
from tests.server.samples import assert_refused, binary_request
from tests.store.configuration import costly_configs
from tests.store.configuration.costly_configs import ABSURD_DIMS, COSTLY_JSON, MIB, warm_up_with
from tests.store.registry.test_version_policy import FORMAT_3
from tests.store.repositories import answer, index, write
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.breadth


def load(server, name, body):
    return server.http.post(f"/v2/repository/models/{name}/load", json=body)


@pytest.mark.parametrize(
    "body", [costly_configs.many_warm_ups, costly_configs.labels_of_many_versions]
)
def test_a_file_is_kept_once_however_often_it_is_named(server, name, body):
    def registry_bytes():
        return (server.store / "registry.sqlite").stat().st_size

    before = registry_bytes()
    load(server, name, body()).raise_for_status()
    assert registry_bytes() - before < 2 * MIB
    server.client.delete_model(name)


@pytest.mark.parametrize("kind", COSTLY_JSON)
def test_a_configuration_past_the_limits_is_refused(server, name, kind):
    body = {"parameters": {"config": COSTLY_JSON[kind]()}}
    assert_refused(load(server, name, body), 413)


def test_a_load_past_the_limits_is_refused(server, name):
    files = {f"{version}/model.onnx": b"" for version in range(1, 1000)}
    assert_refused(load(server, name, costly_configs.load_body({}, files)), 413, "parameters")
    config = {"output": [{"name": "means", "label_filename": "l"}]}
    body = costly_configs.load_body(config, {"l": b"\n" * 2 * MIB})
    assert_refused(load(server, name, body), 413, "lines")


def test_labels_are_counted_before_an_answer_repeats_them(tmp_path):
    with Server(tmp_path / "store", "--max-run-bytes", 16 * MIB) as server:
        load(server, "net", costly_configs.one_long_label()).raise_for_status()
        outputs = [{"name": "means", "parameters": {"classification": 3, "binary_data": True}}]
        for rows, status in ((1, 200), (20, 413)):
            request = binary_request(np.zeros((rows, 3, 1, 1), np.float32), "x", outputs=outputs)
            assert server.http.post("/v2/models/net/infer", **request).status_code == status


def test_an_absurd_warm_up_costs_only_its_own_model(tmp_path):
    files = {"sound.onnx": 2}
    for name, dims in ABSURD_DIMS.items():
        files |= {f"{name}/1/model.onnx": 2, f"{name}/config.pbtxt": warm_up_with(dims)}
    server = Server(tmp_path / "store", "--models", write(tmp_path / "models", files))
    assert_becomes_ready(server)
    with server:
        assert answer(server, "sound") == 2
        for name in ABSURD_DIMS:
            assert "warm-up" in index(server, name)[1]


def test_an_absurd_warm_up_that_is_already_stored_is_passed_over():
    with Server(FORMAT_3, "--read-only") as server:
        assert [event["name"] for event in server.events("warm-up failed")] == ["absurd"]
        assert [event["name"] for event in server.events("warmed up")] == ["shaped"]
        assert answer(server, "absurd") == 1


def assert_becomes_ready(server):
    server.start(ready=False)
    try:
        wait_until(lambda: server.events("ready") or server.events("cannot become ready"))
        assert server.events("ready")
    finally:
        server.stop()


def test_readiness_does_not_wait_for_a_long_warm_up(tmp_path, monkeypatch):
    finish, run = threading.Event(), Executor.run

    def slow_run(*arguments):
        finish.wait()
        return run(*arguments)

    monkeypatch.setattr(Executor, "run", slow_run)
    monkeypatch.setattr(startup, "_WARM_UP_SECONDS_BEFORE_READY", 0.05)
    files = {"net/1/model.onnx": 2, "net/config.pbtxt": warm_up_with([3, 2, 2])}
    settings = Settings(store=tmp_path / "store", models=write(tmp_path / "models", files))
    worker = Worker(settings)
    worker.open()
    try:
        wait_until(lambda: worker.ready)
    finally:
        finish.set()
        worker.close()
