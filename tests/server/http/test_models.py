"""Model routes, and the Open Inference Protocol through Triton's own client."""

import gzip
import threading

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import packwell as pw
from tests.graph.models import Net
from tests.models import test_defaults as defaults
from tests.server import samples
from tests.server.samples import IMAGE, assert_refused, scaler


@pytest.fixture
def model(server, name):
    server.client.push_model(name, scaler(2))
    return name


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def stock_input(array, name="x", binary=True):
    tensor = triton.InferInput(name, list(array.shape), "FP32")
    return [tensor.set_data_from_numpy(array, binary_data=binary)]


def factor_of(client, name, version=None):
    return client.infer(name, IMAGE, version=version)["scaled"].flat[1]


def test_a_second_model_shares_the_first_ones_layers(server, name, cache):
    path, query = f"/api/v1/models/{name}", {"cache": cache}
    first = server.http.put(path, params=query, content=scaler(2))
    packed = gzip.compress(scaler(2))
    second = server.http.put(
        f"{path}.2", params=query, content=packed, headers={"Content-Encoding": "gzip"}
    )
    assert (first.status_code, second.status_code) == (201, 201)
    size = first.json()["cache"]["bytes"]
    usage = {"name": cache, "bytes": size}
    assert first.json()["cache"] == usage | {"hits": 0, "misses": 1, "bytes_shared": 0}
    assert second.json()["cache"] == usage | {"hits": 1, "misses": 0, "bytes_shared": size}
    assert first.json() == server.client.model(name)
    assert first.json() in server.client.models()


def test_versions(server, model):
    client, path = server.client, f"/api/v1/models/{model}"
    assert client.push_model(model, scaler(5), version=7)["versions"] == [1, 7]
    replaced = server.http.put(path, content=scaler(3))
    assert (replaced.status_code, replaced.json()["version"]) == (200, 7)
    assert [factor_of(client, model, version) for version in (None, 1, 7)] == [3, 2, 3]
    with pytest.raises(pw.NotFound, match="no version 2"):
        client.infer(model, IMAGE, version=2)
    for query in ("version=0", "version=x", "version=", "versoin=7", "version=1&version=7"):
        assert_refused(server.http.delete(f"{path}?{query}"), 400)
    client.delete_model(model, 7)
    assert factor_of(client, model) == 2
    client.delete_model(model)
    assert_refused(server.http.get(path), 404, model)


def test_models_and_operators_share_one_namespace(server, model):
    operator = samples.create_upsampler(server.client, f"{model}.operator")
    with pytest.raises(pw.InvalidState):
        samples.create_upsampler(server.client, model)
    with pytest.raises(pw.InvalidState):
        server.client.push_model(operator, scaler(1))
    with pytest.raises(pw.NotFound, match="is a model"):
        server.client.run(model, IMAGE)
    with pytest.raises(pw.NotFound):
        server.client.delete_model(operator)


@pytest.mark.parametrize("content", [b"", b"not a model", scaler(3)[:-30]], ids=len)
def test_a_bad_upload_keeps_the_old_model(server, model, content):
    assert_refused(server.http.put(f"/api/v1/models/{model}", content=content), 400)
    assert factor_of(server.client, model) == 2


def test_replacement_fails_no_request(server, model):
    seen, stop = [], threading.Event()

    def call():
        while not stop.is_set():
            request = samples.binary_request(IMAGE, "x", outputs=[{"name": "scaled"}])
            response = server.http.post(f"/v2/models/{model}/infer", **request)
            seen.append(samples.output_of(response).flat[1] if response.is_success else None)

    callers = [threading.Thread(target=call) for _ in range(2)]
    for caller in callers:
        caller.start()
    try:
        for factor in range(3, 9):
            server.client.push_model(model, scaler(factor), version=1 if factor < 6 else None)
            assert factor_of(server.client, model) == factor
    finally:
        stop.set()
        for caller in callers:
            caller.join()
    assert seen
    assert set(seen) <= set(range(2, 9))


def test_health_metadata_and_config(stock, model):
    assert stock.is_server_live()
    assert stock.is_server_ready()
    assert stock.is_model_ready(model, "1")
    assert not stock.is_model_ready(model, "2")
    assert not stock.is_model_ready("absent")
    assert "binary_tensor_data" in stock.get_server_metadata()["extensions"]
    metadata = stock.get_model_metadata(model)
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, -1, -1]}]
    config = stock.get_model_config(model, "1")
    assert config["max_batch_size"] > 0
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3, -1, -1]}]
    with pytest.raises(InferenceServerException, match="absent") as refusal:
        stock.infer("absent", stock_input(IMAGE))
    assert refusal.value.status() == "404"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_infer(stock, model, binary, coding):
    result = stock.infer(
        model,
        stock_input(IMAGE, binary=binary),
        outputs=[
            triton.InferRequestedOutput("means", binary_data=binary),
            triton.InferRequestedOutput("scaled", binary_data=not binary),
        ],
        request_id="r1",
        priority=1,
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    np.testing.assert_array_equal(result.as_numpy("scaled"), 2 * IMAGE)
    np.testing.assert_array_equal(result.as_numpy("means"), 2 * IMAGE.mean((2, 3)))
    answer = result.get_response()
    assert (answer["model_name"], answer["model_version"], answer["id"]) == (model, "1", "r1")
    assert ["data" in output for output in answer["outputs"]] == [not binary, binary]


def test_an_answer_is_compressed_when_asked(server, model):
    for offer, coding in (("gzip", "gzip"), ("deflate", "deflate"), ("gzip, deflate", None)):
        response = server.http.get(f"/v2/models/{model}", headers={"Accept-Encoding": offer})
        assert (response.headers.get("content-encoding"), response.json()["name"]) == (
            coding,
            model,
        )


def test_an_operator_speaks_the_protocol_too(stock, upsampler):
    result = stock.infer(
        upsampler,
        stock_input(samples.INPUT, "input"),
        parameters={"adjustment": "1,0"},
        query_params={"trace": "on"},
        timeout=10**9,
        priority=2,
    )
    np.testing.assert_array_equal(result.as_numpy("output")[:, :2], samples.OUTPUT)
    assert result.as_numpy("output").shape == (1, 3, 4, 1)
    assert stock.get_model_metadata(upsampler)["inputs"][0]["shape"] == [-1, -1, -1, 1]


@pytest.mark.parametrize("binary", [True, False])
def test_classification(stock, model, binary):
    def top(count):
        wanted = triton.InferRequestedOutput("means", binary_data=binary, class_count=count)
        return stock.infer(model, stock_input(IMAGE), outputs=[wanted]).as_numpy("means")

    assert top(2).astype(str).tolist() == [
        ["19.000000:2", "11.000000:1"],
        ["43.000000:2", "35.000000:1"],
    ]
    assert top(10).shape == (2, 3)


def test_a_raw_body(server, name, model):
    server.client.create_operator(name + ".fc", "fully_connected", np.ones((1, 4), np.float32))
    raw = {"content": np.arange(8, dtype="<f4").tobytes(), "headers": {samples.JSON_LENGTH: "0"}}
    response = server.http.post(f"/v2/models/{name}.fc/infer", **raw)
    data = response.content[int(response.headers[samples.JSON_LENGTH]) :]
    assert np.frombuffer(data, "<f4").tolist() == [6, 22]
    assert_refused(server.http.post(f"/v2/models/{model}/infer", **raw), 400, "settle the shape")


def test_statistics(stock, model):
    for _ in range(3):
        stock.infer(model, stock_input(IMAGE))
    with pytest.raises(InferenceServerException):
        stock.infer(model, stock_input(IMAGE[:, :1]))
    (stats,) = stock.get_inference_statistics(model)["model_stats"]
    assert stats in stock.get_inference_statistics()["model_stats"]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 6, 3)
    times = stats["inference_stats"]
    assert [times[key]["count"] for key in ("success", "fail", "queue")] == [3, 1, 3]
    assert times["success"]["ns"] > times["compute_infer"]["ns"] > 0


def test_unload_and_load_work_in_a_finalized_cache(server, stock, name, cache):
    def states():
        return [m["state"] for m in stock.get_model_repository_index() if m["name"] == name]

    server.client.push_model(name, scaler(2), cache=cache)
    server.client.finalize("hard", cache)
    stock.unload_model(name)
    assert (states(), stock.is_model_ready(name)) == (["UNAVAILABLE"], False)
    ready = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert name not in [entry["name"] for entry in ready]
    with pytest.raises(InferenceServerException, match="unloaded"):
        stock.infer(name, stock_input(IMAGE))
    stock.load_model(name)
    assert (states(), factor_of(server.client, name)) == (["READY"], 2)
    with pytest.raises(InferenceServerException, match="absent"):
        stock.load_model("absent")


def test_load_from_files(server, stock, model):
    stock.load_model(model, config='{"name": "m"}', files={"file:3/model.onnx": scaler(4)})
    assert stock.get_model_metadata(model)["versions"] == ["3"]
    for refused, words in (
        ({"config": "{}", "files": {"file:../1/model.onnx": scaler(5)}}, "unknown"),
        ({"config": "{}", "files": {"file:1/model.onnx": b"junk"}}, "ONNX"),
        ({"config": '{"instance_groups": []}'}, "instance_groups"),
    ):
        with pytest.raises(InferenceServerException, match=words):
            stock.load_model(model, **refused)
    assert factor_of(server.client, model) == 4


def test_the_client_runs_a_model_named_stats(server):
    server.client.push_model("stats", bytearray(scaler(2)))
    assert factor_of(server.client, "stats") == 2
    server.client.delete_model("stats")


def test_a_form_or_an_unlabelled_coding_is_named(server, model):
    infer = f"/v2/models/{model}/infer"
    form = {"file": scaler(2)}
    assert_refused(server.http.put(f"/api/v1/models/{model}", files=form), 400, "multipart")
    assert_refused(server.http.post(infer, files=form), 400, "multipart")
    assert_refused(server.http.post(infer, content=gzip.compress(b"{}")), 400, r"\x1f\x8b")


def test_the_client_names_a_parameter_that_cannot_be_sent(server, name):
    with pytest.raises(pw.InvalidParameter, match="float16"):
        server.client.create_operator(name, "max_pooling2d", pool_size=2, dtype=np.float16)


def test_a_request_overrides_a_default_even_after_a_reload(server, name):
    (file, factor, y), x = defaults.scaler(), np.float32([1, 2])
    assert [spec["name"] for spec in server.client.push_model(name, file)["inputs"]] == ["x"]
    for action in ("unload", "load"):
        server.http.post(f"/v2/repository/models/{name}/{action}").raise_for_status()
    assert server.client.infer(name, {"x": x, factor: np.float32([3])})[y].tolist() == [3, 6]
    assert server.client.infer(name, {"x": x})[y].tolist() == [10, 20]


def test_the_description_names_the_rare_path(server, name, model):
    assert server.http.get(f"/api/v1/models/{model}").json()["rare_path"] == []
    net = Net()
    server.client.push_model(name, net.file(net.Atan(net.input(IMAGE))))
    assert server.http.get(f"/api/v1/models/{name}").json()["rare_path"] == ["Atan node 'n0'"]
