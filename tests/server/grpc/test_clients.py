"""Triton's and KServe's own gRPC clients, against a server with two workers."""

import asyncio
import json
import subprocess
import sys
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.ops.support import run, shell_environment
from tests.server.grpc.raw import INFERENCE, field
from tests.server.grpc.support import channel_to, client_of, inputs, refused
from tests.server.samples import IMAGE, INPUT, OUTPUT, create_upsampler, scaler
from tests.support.environments import python_with
from tests.support.server import PATIENCE, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("grpc") / "store"
    with Server(store, "--workers", 2, "--threads", 2, "--grpc-port", 0) as server:
        for version in (1, 2):
            server.client.push_model("net", scaler(version + 1), version=version)
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def test_health_and_metadata_equal_those_of_http(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("net") and client.is_model_ready("net", "1")
    assert not client.is_model_ready("net", "3") and not client.is_model_ready("absent")
    assert client.get_server_metadata(as_json=True) == server.http.get("/v2").json()

    found, expected = client.get_model_metadata("net"), server.http.get("/v2/models/net").json()
    assert (found.name, found.versions) == ("net", expected["versions"])
    for side in ("inputs", "outputs"):
        tensors = [(t.name, t.datatype, list(t.shape)) for t in getattr(found, side)]
        assert tensors == [(t["name"], t["datatype"], t["shape"]) for t in expected[side]]

    config = client.get_model_config("net").config
    expected = server.http.get("/v2/models/net/config").json()
    assert config.max_batch_size == expected["max_batch_size"]
    assert list(config.input[0].dims) == expected["input"][0]["dims"]


def test_the_standard_health_service(server):
    with channel_to(server) as channel:
        health = HealthStub(channel)
        for service in ("", "inference.GRPCInferenceService"):
            answer = health.Check(HealthCheckRequest(service=service))
            assert answer.status == HealthCheckResponse.SERVING
        with refused("NOT_FOUND", "other"):
            health.Check(HealthCheckRequest(service="other"))
        unknown = next(health.Watch(HealthCheckRequest(service="other")))
        assert unknown.status == HealthCheckResponse.SERVICE_UNKNOWN


def test_inference_by_version_and_by_output(server, client):
    result = client.infer("net", inputs(x=IMAGE), request_id="first")
    np.testing.assert_array_equal(result.as_numpy("scaled"), 3 * IMAGE)
    assert (result.get_response().id, result.get_response().model_version) == ("first", "2")

    wanted = [triton.InferRequestedOutput("means")]
    result = client.infer("net", inputs(x=IMAGE), "1", wanted, compression_algorithm="gzip")
    assert result.as_numpy("scaled") is None
    np.testing.assert_array_equal(result.as_numpy("means"), 2 * IMAGE.mean((2, 3)))

    create_upsampler(server.client, "up")
    result = client.infer("up", inputs(input=INPUT))
    np.testing.assert_array_equal(result.as_numpy("output"), OUTPUT)


def test_classification(client):
    wanted = [triton.InferRequestedOutput("means", class_count=2)]
    classes = client.infer("net", inputs(x=IMAGE), outputs=wanted).as_numpy("means")
    pairs = [[tuple(map(float, each.split(b":"))) for each in row] for row in classes]
    assert pairs == [[(28.5, 2), (16.5, 1)], [(64.5, 2), (52.5, 1)]]


def test_asyncio(server):
    async def requests():
        for n in range(5):
            yield {"model_name": "net", "inputs": inputs(x=IMAGE + n)}

    async def calls():
        async with client_of(server, tritonclient.grpc.aio) as client:
            assert await client.is_model_ready("net")
            many = (client.infer("net", inputs(x=IMAGE + n)) for n in range(5))
            results = await asyncio.gather(*many)
            return results, [result async for result, _ in client.stream_infer(requests())]

    for results in asyncio.run(calls()):
        found = [result.as_numpy("scaled") for result in results]
        np.testing.assert_array_equal(found, [3 * (IMAGE + n) for n in range(5)])


def test_a_stream_answers_in_order_and_outlives_an_error(client):
    answers = SimpleQueue()
    client.start_stream(lambda result, error: answers.put((result, error)))
    for n in range(20):
        model = "absent" if n == 7 else "net"
        client.async_stream_infer(model, inputs(x=IMAGE + n), request_id=str(n))
    for n in range(20):
        result, error = answers.get(timeout=PATIENCE)
        if n == 7:
            assert "absent" in error.message()
        else:
            assert result.get_response().id == str(n)
            np.testing.assert_array_equal(result.as_numpy("scaled"), 3 * (IMAGE + n))
    client.stop_stream()
    assert answers.empty()


def test_statistics_and_metrics_count_the_calls_of_all_workers(server, client, name):
    server.client.push_model(name, scaler(2))
    labels = {"route": "/inference.GRPCInferenceService/ModelInfer", "status": "200"}
    before = server.metric("packwell_requests_total", **labels)
    for _ in range(12):
        with client_of(server) as another:
            another.infer(name, inputs(x=IMAGE))
    with refused("INVALID_ARGUMENT"):
        client.infer(name, inputs(y=IMAGE))
    (stats,) = client.get_inference_statistics(name).model_stats
    assert (stats.inference_count, stats.execution_count) == (24, 12)
    assert (stats.inference_stats.success.count, stats.inference_stats.fail.count) == (12, 1)
    assert name in [each.name for each in client.get_inference_statistics().model_stats]
    assert server.metric("packwell_requests_total", **labels) == before + 12


def test_the_repository_calls(client, name):
    def state():
        return [m.state for m in client.get_model_repository_index().models if m.name == name]

    client.load_model(name, config="{}", files={"file:1/model.onnx": scaler(5)})
    assert state() == ["READY"]
    client.unload_model(name)
    assert state() == ["UNAVAILABLE"] and not client.is_model_ready(name)
    with refused("NOT_FOUND", "unloaded"):
        client.infer(name, inputs(x=IMAGE))
    client.load_model(name)
    np.testing.assert_array_equal(client.infer(name, inputs(x=IMAGE)).as_numpy("scaled"), 5 * IMAGE)
    with refused("NOT_FOUND", "absent"):
        client.load_model("absent")


def test_load_and_unload_in_kserves_form(server, client, name):
    server.client.push_model(name, scaler(2))
    with channel_to(server) as channel:
        for method, is_ready in (("Unload", False), ("Load", True)):
            call = channel.unary_unary(f"{INFERENCE}/RepositoryModel{method}")
            assert call(named := field(1, name.encode())) == named + b"\x10\x01"
            assert client.is_model_ready(name) == is_ready


def test_the_server_needs_no_package_for_the_health_service():
    """Its release would decide protobuf's, against the bound of `tritonclient[grpc]`."""
    script = "import sys; sys.modules['grpc_health'] = None; import packwell.server.grpc.server"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_what_is_not_served_is_unimplemented(client):
    for call in (client.get_system_shared_memory_status, client.get_trace_settings):
        with refused("UNIMPLEMENTED"):
            call()


KSERVE_CLIENT = """
import asyncio, json, sys
import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest

async def main():
    client = InferenceGRPCClient(sys.argv[1])
    assert await client.is_server_live() and await client.is_server_ready()
    assert await client.is_model_ready("net")
    x, found = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2), []
    for is_raw in (True, False):
        tensor = InferInput("x", list(x.shape), "FP32")
        tensor.set_data_from_numpy(x, binary_data=is_raw)
        response = await client.infer(InferRequest("net", [tensor]))
        found.append(response.get_output_by_name("scaled").as_numpy().tolist())
    await client.close()
    print(json.dumps(found))

asyncio.run(main())
"""


@pytest.mark.cluster
def test_kserves_client(server):
    python = python_with("kserve==0.21.0")
    output = run(python, "-c", KSERVE_CLIENT, server.grpc, env=shell_environment())
    np.testing.assert_array_equal(json.loads(output.splitlines()[-1]), [3 * IMAGE] * 2)
