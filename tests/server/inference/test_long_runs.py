"""A long run ends when its client has left, and none is made on the event loop."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from packwell.operators.process import planned_runs
from packwell.server import Settings
from packwell.server.context import RequestContext, current_request
from packwell.server.inference import quick_runs
from packwell.server.inference.execution import Executor
from packwell.server.inference.requests import OutputOptions
from packwell.server.worker import Worker
from packwell.wire import tensors
from tests.graph import costly
from tests.graph.models import Net, noise
from tests.server.array_codec import ArrayCodec
from tests.server.costly_clients import http_request, json_request, loop_feeds
from tests.server.grpc.support import stub_of
from tests.server.queues.test_work_queue import wait_for_load
from tests.server.samples import npy
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.breadth

ENDLESS = loop_feeds(10**11)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--max-loop-iterations", 10**12, "--max-multiply-adds", 10**18, "--drain-timeout", 1
    store = tmp_path_factory.mktemp("long") / "store"
    with Server(store, *flags, "--threads", 1, "--grpc-port", 0) as server:
        server.client.push_model("loop", costly.counting_loop())
        yield server


def wait_until_idle(server):
    wait_until(lambda: server.metric("packwell_running") == 0, "the run's end", 20)
    (y,) = server.client.infer("loop", loop_feeds(3)).values()
    assert y.tolist() == [3]
    assert server.metric("packwell_inferences_total", outcome="failure") == 0


@pytest.mark.parametrize("pipelined", [1, 2])
def test_a_run_ends_when_its_http_client_leaves(server, pipelined):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(http_request("loop", json_request(**ENDLESS)) * pipelined)
        wait_for_load(server, 1, 0)
    wait_until_idle(server)


def test_a_run_that_had_to_wait_ends_when_its_client_leaves(server):
    first, second = (socket.create_connection(("127.0.0.1", server.port)) for _ in range(2))
    with first, second:
        for waiting, connection in enumerate((first, second)):
            connection.sendall(http_request("loop", json_request(**ENDLESS)))
            wait_for_load(server, 1, waiting)
        first.close()
        wait_until(lambda: server.metric("packwell_queue_depth") == 0, "its start", 20)
    wait_until_idle(server)


@pytest.mark.parametrize("in_stream", [False, True])
def test_a_run_ends_when_its_grpc_call_is_cancelled(server, in_stream):
    request = service_pb2.ModelInferRequest(
        model_name="loop",
        inputs=[tensors.describe(name, x.shape, x.dtype) for name, x in ENDLESS.items()],
        raw_input_contents=[x.tobytes() for x in ENDLESS.values()],
    )
    with stub_of(server) as stub:
        call = (
            stub.ModelStreamInfer(iter([request])) if in_stream else stub.ModelInfer.future(request)
        )
        wait_for_load(server, 1, 0)
        call.cancel()
        wait_until_idle(server)


def test_an_operators_run_ends_when_its_client_leaves(server):
    weights, x = np.ones((1, 700, 700, 1), np.float32), np.ones((1, 2000, 2000, 1), np.float32)
    server.client.create_operator("wide", "convolution2d", weights, padding=699)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(http_request("wide", npy(x)))
        wait_for_load(server, 1, 0)
    wait_until_idle(server)


def loop_of_products(seed):
    net = Net()
    weights = net.constant(noise(512, 512, seed=seed))
    turns, x = net.input(np.int64(0), "turns"), net.input(noise(1, 512), "x")
    body = net.body([*costly.TURN, ("f4", 2)], lambda _, go, x: [go, net.MatMul(x, weights)])
    return net.file(net.Loop(turns, "", x, body=body))


def test_requests_that_wait_for_room_leave_their_threads_to_loaded_models(tmp_path):
    def send(name, turns):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        feeds = {"turns": np.array(turns), "x": np.zeros((1, 512), np.float32)}
        connection.sendall(http_request(name, json_request(**feeds)))
        return connection

    flags = "--max-loop-iterations", 10**12, "--max-multiply-adds", 10**18, "--drain-timeout", 1
    flags += "--threads", 2, "--memory-budget", 3 << 19
    cold = [f"cold{number}" for number in range(8)]
    with Server(tmp_path, *flags) as server, ExitStack() as stack:
        for seed, name in enumerate(["running", *cold]):
            server.client.push_model(name, loop_of_products(seed))
        server.client.push_model("small", costly.counting_loop())
        server.client.infer("small", loop_feeds(3))
        running = send("running", 10**11)
        wait_for_load(server, 1, 0)
        waiting = [send(name, 1) for name in cold]
        wait_until(lambda: server.metric("packwell_loaded_models") == 3, "the first waiter", 20)
        wait_for_load(server, 1, 0)  # All of them have started, and none counts as running.
        (y,) = server.client.infer("small", loop_feeds(3)).values()
        assert y.tolist() == [3]
        running.close()
        assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 200"}


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.setattr(quick_runs, "QUICK_NS", 1 << 60)  # Every run counts as a quick one.
    worker = Worker(Settings(store=tmp_path, threads=1))
    worker.open()
    worker.startup.wait_until_ready()
    yield worker
    worker.close()


def test_no_plan_is_made_on_the_event_loop(worker, monkeypatch):
    plans_on_the_loop, run = [], Executor.run

    def counted_run(*arguments):
        before = planned_runs["planned"]
        try:
            return run(*arguments)
        finally:
            if threading.current_thread() is threading.main_thread():
                plans_on_the_loop.append(planned_runs["planned"] - before)

    monkeypatch.setattr(Executor, "run", counted_run)
    worker.store.put_model("loop", costly.changing_slices())
    for turns in (0, 0, 30):
        asyncio.run(worker.inference.infer("loop", ArrayCodec(loop_feeds(turns))))
    assert plans_on_the_loop == [0, 0]


@pytest.mark.parametrize("form", ["text", "classes"])
def test_no_long_answer_is_written_on_the_event_loop(worker, form):
    class Recording(ArrayCodec):
        def encode(self, response):
            return threading.current_thread()

    async def encoding_thread(count):
        context = RequestContext()
        context.answers_in_text = form == "text"
        current_request.set(context)
        outputs = [OutputOptions(numbers, 10**6 if form == "classes" else 0)]
        return await worker.inference.infer("range", Recording({"n": np.array(count)}, outputs))

    net = Net()
    numbers = net.Range(0, net.input(np.int64(0), "n"), 1)
    worker.store.put_model("range", net.file(numbers))
    for count in (3, 20_000, 20_000):
        thread = asyncio.run(encoding_thread(count))
    assert thread is not threading.main_thread()
