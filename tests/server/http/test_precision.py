"""A precision that comes over HTTP holds in every worker, and after a restart."""

import base64

import numpy as np
import pytest

import packwell as pw
from tests.formats.huggingface.wide_bert import NARROWED, wide_adapter, wide_folder
from tests.server.samples import assert_refused, scaler
from tests.support.encoder import FEEDS, Encoder
from tests.support.server import Server

TEXTS = ["a b c", "query: ab " * 30]
EXPORT = Encoder(width=128).content


def test_two_workers_and_a_restart(tmp_path):
    base, adapter = wide_folder(tmp_path / "encoder"), wide_adapter(tmp_path / "acme")
    vectors = pw.Encoder(base, precision="int8").embed(TEXTS)
    labels = {
        name: pw.Encoder(base, adapter=adapter, precision=precision).classify(TEXTS)
        for name, precision in (("acme", "int8"), ("acme-plain", None))
    }
    assert labels["acme"] != labels["acme-plain"]

    def check(server):
        for _ in range(4):  # New connections reach both workers.
            with pw.Client(server.url) as client:
                np.testing.assert_array_equal(client.embed("encoder", TEXTS), vectors)
                assert client.classify(list(labels), TEXTS) == labels
        expected = {"acme": "int8", "acme-plain": None, "encoder": "int8", "plain": None}
        rows = server.http.get("/api/v1/registrations").json()["registrations"]
        for listed in (server.client.models(), rows):
            assert {row["name"]: row["precision"] for row in listed} == expected

    with Server(tmp_path / "store", "--workers", 2) as server:
        client = server.client
        first = client.push_model("encoder", base)
        assert "narrowed" not in first
        client.push_model("plain", base)
        client.push_adapter("acme", adapter)
        client.push_adapter("acme-plain", adapter, base="plain")
        narrowed = client.push_model("encoder", base, version=1, precision="int8")
        assert (narrowed["precision"], narrowed["narrowed"]) == ("int8", NARROWED)
        assert narrowed["bytes_sent"] < first["bytes_sent"] / 50
        assert narrowed["cache"]["bytes"] < first["cache"]["bytes"] / 2
        with pytest.raises(pw.InvalidParameter, match=r"'bf16'.*'encoder:1' has 'int8'"):
            client.push_adapter("other", adapter, precision="bf16")
        check(server)
    with server:
        check(server)
        assert not server.client.cache()["rebuilt"]


def test_a_whole_file(server, name):
    response = server.http.put(f"/api/v1/models/{name}?precision=bf16", content=EXPORT)
    assert (response.status_code, response.json()["precision"]) == (201, "bf16")
    expected = pw.Model(EXPORT, precision="bf16").run(FEEDS)
    np.testing.assert_equal(server.client.infer(name, FEEDS), expected)
    convolution = server.client.push_model(name, scaler(2), precision="int8")
    assert (convolution["precision"], convolution["narrowed"]) == ("int8", 0)


@pytest.mark.parametrize("value", ["INT8", "fp16", "f32", "", "null", 8])
def test_a_wrong_value_is_told_the_choices(server, name, value):
    with pytest.raises(pw.InvalidParameter, match=r"precision is .*'int8' or 'bf16'"):
        server.client.push_model(name, scaler(2), precision=value)
    assert_refused(load(server, name, scaler(2), precision=value), 400, "'int8' or 'bf16'")


def load(server, name, content=None, **parameters):
    if content:
        parameters["file:1/model.onnx"] = base64.b64encode(content).decode()
    return server.http.post(f"/v2/repository/models/{name}/load", json={"parameters": parameters})


def test_a_load_narrows_only_its_own_files(server, name):
    server.client.push_model(name, EXPORT, precision="bf16")
    assert_refused(load(server, name, precision="int8"), 400, "push a stored model again")
    assert load(server, name, EXPORT, precision="int8").is_success
    expected = pw.Model(EXPORT, precision="int8").run(FEEDS)
    np.testing.assert_equal(server.client.infer(name, FEEDS), expected)
    assert load(server, name, precision=None).is_success
    assert server.client.model(name)["precision"] == "bf16"
