"""Tokens, limits, deadlines and a graceful stop, over gRPC."""

import socket
import subprocess
import sys
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.grpc import service_pb2_grpc

from tests.server import gated
from tests.server.grpc import support
from tests.server.grpc.support import first_output, message, refused, stub_of
from tests.server.queues.test_work_queue import gated_server, wait_for_load
from tests.server.samples import INPUT, OUTPUT, create_upsampler
from tests.support.server import PATIENCE, Server, clean_environment, wait_until

REQUEST = message("up", "input", INPUT)


def test_tokens(tmp_path):
    def bearing(token):
        return {"authorization": f"Bearer {token}"}

    tokens = {"PACKWELL_TOKEN": "reader", "PACKWELL_ADMIN_TOKEN": "admin"}
    with (
        Server(tmp_path, "--grpc-port", 0, env=tokens) as server,
        support.client_of(server) as client,
        stub_of(server) as stub,
    ):
        create_upsampler(server.client, "up")
        assert client.is_server_live() and client.is_server_ready()
        for headers in ({}, bearing("wrong")):
            with refused("UNAUTHENTICATED"):
                client.get_model_metadata("up", headers=headers)
            with refused("UNAUTHENTICATED"):
                stub.ModelInfer(REQUEST, metadata=headers.items())
            with refused("UNAUTHENTICATED"):
                next(stub.ModelStreamInfer(iter([REQUEST]), metadata=headers.items()))
        answer = stub.ModelInfer(REQUEST, metadata=bearing("reader").items())
        np.testing.assert_array_equal(first_output(answer), OUTPUT)
        with refused("PERMISSION_DENIED"):
            client.unload_model("up", headers=bearing("reader"))
        client.unload_model("up", headers=bearing("admin"))
        assert not client.is_model_ready("up", headers=bearing("reader"))


def test_another_sites_name_gets_only_the_health(server):
    options = [*support.OPTIONS, ("grpc.default_authority", "site.example")]
    with triton.InferenceServerClient(server.grpc, channel_args=options) as client:
        assert client.is_server_live()
        with refused("PERMISSION_DENIED", "--allowed-hosts"):
            client.get_model_repository_index()


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    flags = "--threads", 1, "--max-queue", 2, "--max-request-bytes", 100_000, "--grpc-port", 0
    with gated_server(tmp_path_factory.mktemp("busy"), *flags) as server:
        create_upsampler(server.client, "up")
        yield server


def test_a_message_past_the_limit(busy):
    with stub_of(busy) as stub, refused("RESOURCE_EXHAUSTED"):
        stub.ModelInfer(message("up", "input", np.ones((1, 200, 200, 1), np.float32)))


def test_a_full_queue_is_unavailable(busy):
    with stub_of(busy) as stub:
        with gated.closed(busy.env["GATE"]):
            admitted = [stub.ModelInfer.future(REQUEST) for _ in range(3)]
            wait_for_load(busy, 1, 2)
            with refused("UNAVAILABLE", "queue is full"):
                stub.ModelInfer(REQUEST)
        for answer in admitted:
            np.testing.assert_array_equal(first_output(answer.result()), OUTPUT)


def test_a_call_that_is_cancelled_or_late_never_runs(busy):
    before = busy.metric("packwell_inferences_total", model="up")
    with stub_of(busy) as stub:
        with gated.closed(busy.env["GATE"]):
            first = stub.ModelInfer.future(REQUEST)
            wait_for_load(busy, 1, 0)
            calls = stub.ModelInfer.future(REQUEST), stub.ModelStreamInfer(iter([REQUEST]))
            wait_for_load(busy, 1, 2)
            for call in calls:
                call.cancel()
            wait_for_load(busy, 1, 0)
            with refused("DEADLINE_EXCEEDED"):
                stub.ModelInfer(REQUEST, timeout=0.1)
            timeout = {"timeout": {"int64_param": 1000}}
            with refused("UNAVAILABLE", "timeout of 1000 microseconds"):
                stub.ModelInfer(message("up", "input", INPUT, parameters=timeout))
            wait_for_load(busy, 1, 0)
        first.result()
        stub.ModelInfer(REQUEST)
    assert busy.metric("packwell_inferences_total", model="up") == before + 2


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_calls_and_then_ends_streams(tmp_path, workers):
    flags = "--workers", workers, "--threads", workers, "--grpc-port", 0
    with gated_server(tmp_path, *flags) as server, support.channel_to(server) as channel:
        create_upsampler(server.client, "up")
        stub, requests = service_pb2_grpc.GRPCInferenceServiceStub(channel), SimpleQueue()
        health = HealthStub(channel).Watch(HealthCheckRequest())
        while next(health).status != HealthCheckResponse.SERVING:  # This worker may be the later.
            pass
        with gated.closed(server.env["GATE"]):
            call = stub.ModelInfer.future(REQUEST)
            stream = stub.ModelStreamInfer(iter(requests.get, None))
            requests.put(REQUEST)
            held = ("packwell_running", "packwell_queue_depth")
            wait_until(lambda: sum(map(server.metric, held)) == 2)
            server.process.terminate()
            assert next(health).status == HealthCheckResponse.NOT_SERVING
        for answer in (call.result(), next(stream).infer_response):
            np.testing.assert_array_equal(first_output(answer), OUTPUT)
        with refused("UNAVAILABLE", "stopping"):
            next(stream)
        requests.put(None)
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.log


def test_a_port_in_use_stops_the_start(tmp_path):
    # Not even a socket that would share its port, as another server's would.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        flags = "--store", tmp_path, "--port", 0, "--grpc-port", taken.getsockname()[1]
        command = [sys.executable, "-m", "packwell", "serve", *map(str, flags)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, env=clean_environment()
        )
    assert done.returncode and "cannot listen" in done.stderr and "Traceback" not in done.stderr
