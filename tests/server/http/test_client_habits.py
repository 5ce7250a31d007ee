"""Requests as HTTP libraries, proxies and Triton's clients really send them."""

import json

import numpy as np
import pytest

from tests.graph import costly
from tests.graph.models import Net
from tests.server.samples import INPUT, NPY, assert_refused, npy, output_of, tensor


def test_a_pair_as_a_repeated_query_key(server, name):
    server.client.create_operator(name, "resize_bilinear2d")
    for sizes in ([4, 6], [4, 4]):
        response = server.http.post(
            f"/api/v1/operators/{name}/run",
            params={"output_size": sizes},
            json={"inputs": [tensor("input", INPUT)]},
        )
        assert output_of(response).shape == (1, *sizes, 1)
    twice = server.http.delete(f"/api/v1/models/{name}", params={"version": [1, 2]})
    assert_refused(twice, 400, "twice")


def test_a_scalar_sent_as_one_element(server, name):
    net = Net()
    y = net.Mul(net.input(np.float32([0]), "x"), net.input(np.float32(0), "k"))
    server.client.push_model(name, net.file(y))
    inputs = {"x": np.float32([1, 2]), "k": np.float32([3])}
    assert server.client.infer(name, inputs)[y].tolist() == [3, 6]


def test_classification_keeps_the_batch_beside_an_output_of_rank_1(server, name):
    net, x = Net(), np.eye(3, 5, dtype=np.float32)
    scores = net.Relu(net.input(x, "x"))
    model = net.proto(scores, net.ReduceSum(scores, np.int64([1]), keepdims=0))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    server.client.push_model(name, model.SerializeToString())
    asked = [{"name": scores, "parameters": {"classification": 1}}]
    request = {"inputs": [tensor("x", x)], "outputs": asked}
    (output,) = server.http.post(f"/v2/models/{name}/infer", json=request).json()["outputs"]
    assert (output["shape"], output["data"]) == ([3, 1], [f"1.000000:{n}" for n in range(3)])


@pytest.mark.parametrize("data", ["1e999, 1", "Infinity, -1e999", '"Infinity", 1E+400', "1, 1e39"])
def test_a_number_that_does_not_fit(server, upsampler, data):
    text = json.dumps({"inputs": [tensor("input", INPUT, data="DATA")]})
    content = text.replace('"DATA"', f"[{data}]")
    response = server.http.post(f"/api/v1/operators/{upsampler}/run", content=content)
    assert_refused(response, 400, "tensor 'input'", "FP32 ends at")


def test_bare_infinities_leave_text_alone(server, upsampler):
    x = np.float32([np.inf, -np.inf]).reshape(INPUT.shape)
    request = {"id": 'a \\" -Infinity, b', "inputs": [tensor("input", x)]}
    response = server.http.post(f"/api/v1/operators/{upsampler}/run", content=json.dumps(request))
    assert response.json()["id"] == request["id"]
    assert output_of(response).ravel()[1:3].tolist() == [np.inf, -np.inf]


def test_only_text_is_compressed(server, upsampler):
    path, gzip = f"/api/v1/operators/{upsampler}/run", {"Accept-Encoding": "gzip"}
    binary = server.http.post(path, content=npy(INPUT), headers=NPY | gzip)
    text = server.http.post(path, json={"inputs": [tensor("input", INPUT)]}, headers=gzip)
    assert [each.headers.get("content-encoding") for each in (binary, text)] == [None, "gzip"]


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP"])
def test_a_proxy_on_this_host_is_not_local(server, name, header):
    headers = {header: "for=192.0.2.1"}
    response = server.http.put(f"/api/v1/caches/{name}", headers=headers)
    assert_refused(response, 403, "PACKWELL_ADMIN_TOKEN")
    assert server.http.get("/api/v1/caches", headers=headers).status_code == 200


def test_millions_of_unknown_keys(server, upsampler):
    keys = b",".join(b'"%x":0' % n for n in range(2_000_000))
    response = server.http.post(f"/api/v1/operators/{upsampler}/run", content=b"{%b}" % keys)
    assert_refused(response, 413, "keys")


@pytest.mark.parametrize("make", [costly.nested_functions, costly.folded_ranges])
def test_a_small_file_of_a_vast_model(server, name, make):
    assert_refused(server.http.put(f"/api/v1/models/{name}", content=make()), 413)
