"""The files of a `load` serve in place of a name's own versions, and delete none of them."""

import json

import pytest

from packwell.store import Store, verify
from tests.server.grpc.support import client_of, refused
from tests.server.samples import assert_refused, scaler
from tests.store.configuration.costly_configs import load_body
from tests.store.repositories import ONLY_1, answer, index, write
from tests.support.server import Server

ALL = {"version_policy": {"all": {}}}


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def uploaded(server, name):
    for version in (1, 2):
        server.client.push_model(name, scaler(version), version=version)
    return name


def load(client, name, factors, config=ALL):
    files = {f"file:{version}/model.onnx": scaler(factor) for version, factor in factors.items()}
    client.load_model(name, config=json.dumps(config), files=files)


def answers(server, name):
    return [answer(server, name, version) for version in (None, 1, 2, 3)]


@pytest.mark.parametrize(
    ("files", "during"), [({3: 7}, [7, 404, 404, 7]), ({1: 7}, [7, 7, 404, 404])]
)
def test_the_uploaded_versions_come_back(server, client, uploaded, files, during):
    load(client, uploaded, {2: 6})
    load(client, uploaded, files, {})
    assert answers(server, uploaded) == during
    assert "files of a load" in index(server, uploaded)[2]
    client.unload_model(uploaded)
    client.load_model(uploaded)
    assert answers(server, uploaded) == [2, 1, 2, 404]
    assert index(server, uploaded) == {1: "", 2: ""}


def test_they_come_back_after_a_restart_a_prune_and_a_finalization(tmp_path):
    with Server(tmp_path / "store") as server:
        server.client.push_model("net", scaler(1))
        body = load_body({}, {"1/model.onnx": scaler(7)})
        server.http.post("/v2/repository/models/net/load", json=body).raise_for_status()
        server.client.finalize("hard")
    with Store(tmp_path / "store") as store:
        assert (store.restore_all(), verify(store)) == ([], [])
        assert [each.label for each in store.registrations()] == ["net:1"]
    with Server(tmp_path / "store") as server:
        assert answer(server, "net") == 7
        server.client.load("net")
        assert answer(server, "net") == 1
        server.client.delete_model("net")
    assert list((tmp_path / "store/sources").iterdir()) == []


def test_a_folder_s_versions_and_policy_come_back(tmp_path):
    files = {"net/1/model.onnx": 1, "net/2/model.onnx": 2, "net/config.pbtxt": ONLY_1}
    with Server(tmp_path / "store", "--models", write(tmp_path / "models", files)) as server:
        body = load_body({}, {"1/model.onnx": scaler(6), "3/model.onnx": scaler(7)})
        server.http.post("/v2/repository/models/net/load", json=body).raise_for_status()
        assert answers(server, "net") == [7, 404, 404, 7]
        server.client.load("net")
        assert answers(server, "net") == [1, 1, 404, 404]


def test_a_name_that_only_loads_have_filled_loses_nothing(server, client, name):
    load(client, name, {1: 1, 2: 2})
    load(client, name, {3: 3})
    assert answers(server, name) == [3, 404, 404, 3]
    server.client.push_model(name, scaler(4), version=4)
    client.load_model(name)
    assert answers(server, name) == [4, 1, 2, 3]


def test_a_push_meanwhile_stays_and_a_deletion_takes_only_the_loads_file(server, client, uploaded):
    load(client, uploaded, {1: 6, 2: 7, 3: 8})
    server.client.push_model(uploaded, scaler(9), version=1)
    server.client.delete_model(uploaded, version=2)
    client.load_model(uploaded)
    assert answers(server, uploaded) == [2, 9, 2, 404]


@pytest.mark.parametrize(
    ("config", "files", "words"),
    [
        (ALL, {"2/model.onnx": b"junk"}, "ONNX"),
        ({"version_policy": {"specific": {"versions": [2]}}}, {}, "version 2"),
        ({"input": [{"name": "y"}]}, {}, "no input 'y'"),
        ({"max_batch_size": "many"}, {}, "cannot be parsed"),
        ({"default_model_filename": "absent.onnx"}, {}, "absent.onnx"),
        ({"output": [{"name": "means", "label_filename": "absent"}]}, {}, "has no labels"),
    ],
)
def test_a_load_that_fails_changes_nothing(server, uploaded, config, files, words):
    body = load_body(config, {"1/model.onnx": scaler(7)} | files)
    assert_refused(
        server.http.post(f"/v2/repository/models/{uploaded}/load", json=body), 400, words
    )
    assert answers(server, uploaded) == [2, 1, 2, 404]


def test_a_configuration_alone_holds_or_is_refused(server, client, uploaded):
    client.load_model(uploaded, config='{"version_policy": {"specific": {"versions": [1]}}}')
    for config in ({"version_policy": {"specific": {"versions": [9]}}}, {"name": "another"}):
        with refused("INVALID_ARGUMENT"):
            client.load_model(uploaded, config=json.dumps(config))
    server.client.push_model(uploaded, scaler(3), version=3)
    client.unload_model(uploaded)
    client.load_model(uploaded)
    assert answers(server, uploaded) == [1, 1, 404, 404]


def test_config_pbtxt_may_be_one_of_the_files(server, name):
    body = load_body(
        {}, {"config.pbtxt": ONLY_1.encode()} | {f"{n}/model.onnx": scaler(n) for n in (1, 2)}
    )
    del body["parameters"]["config"]
    server.http.post(f"/v2/repository/models/{name}/load", json=body).raise_for_status()
    assert answers(server, name) == [1, 1, 404, 404]
