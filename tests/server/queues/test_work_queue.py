"""A busy server: the bounded queue, its order, clients that leave, and draining."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from packwell.server.queues.work_queue import Urgency
from tests.graph.models import Net
from tests.server import gated, samples
from tests.server.samples import INPUT, OUTPUT, assert_refused
from tests.support.server import PATIENCE, Server, wait_until

RUN = "/api/v1/operators/up/run"


def gated_server(folder, *flags, **variables):
    environment = {"GATE": str(folder / "gate"), **variables}
    return Server(folder / "store", *flags, env=environment, command=gated.COMMAND)


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    flags = "--threads", 1, "--max-queue", 2, "--body-timeout", 2
    flags += "--max-queue-bytes", 100_000, "--max-request-bytes", 100_000
    with gated_server(tmp_path_factory.mktemp("busy"), *flags) as server:
        samples.create_upsampler(server.client, "up")
        yield server


def start_request(server, body, length=None, path=RUN):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def wait_for_load(server, running, waiting):
    def load():
        return server.metric("packwell_running"), server.metric("packwell_queue_depth")

    wait_until(lambda: load() == (running, waiting), "the queue's depth")


def test_a_full_queue_answers_503_at_once_and_all_else_still_answers(busy):
    with ThreadPoolExecutor(3) as clients, gated.closed(busy.env["GATE"]):
        admitted = [clients.submit(busy.client.run, "up", INPUT) for _ in range(3)]
        wait_for_load(busy, 1, 2)
        refused = busy.http.post(RUN, content=samples.npy(INPUT))
        assert_refused(refused, 503, "queue is full")
        assert refused.headers["retry-after"] == "1"
        with start_request(busy, b"", length=1000) as unsent:
            assert unsent.recv(100).startswith(b"HTTP/1.1 503")
        assert busy.client.ready()
        samples.create_upsampler(busy.client, "another")
    for answer in admitted:
        np.testing.assert_array_equal(answer.result(), OUTPUT)


def test_work_whose_client_left_is_dropped(busy):
    before = busy.metric("packwell_inferences_total", model="up")
    with ThreadPoolExecutor(1) as clients, gated.closed(busy.env["GATE"]):
        clients.submit(busy.client.run, "up", INPUT)
        wait_for_load(busy, 1, 0)
        with start_request(busy, samples.npy(INPUT)), start_request(busy, samples.npy(INPUT)):
            wait_for_load(busy, 1, 2)
        wait_for_load(busy, 1, 0)
    busy.client.run("up", INPUT)
    assert busy.metric("packwell_inferences_total", model="up") == before + 2
    assert busy.metric("packwell_requests_total", status="499") >= 2


def test_the_queue_is_bounded_in_bytes_too(busy):
    large = np.ones((1, 100, 150, 1), np.float32)
    with ThreadPoolExecutor(1) as clients, gated.closed(busy.env["GATE"]):
        clients.submit(busy.client.run, "up", large)
        wait_for_load(busy, 1, 0)
        assert_refused(busy.http.post(RUN, content=samples.npy(large)), 503, "bytes waiting")
    wait_for_load(busy, 0, 0)
    assert busy.client.run("up", large).shape == (1, 200, 300, 1)


def test_an_unread_answer_counts_against_the_queue(busy):
    def status():
        return busy.http.post(path, content=samples.npy(INPUT)).status_code

    busy.client.create_operator("vast", "resize_bilinear2d", output_size=4000)
    path = RUN.replace("up", "vast")
    with start_request(busy, samples.npy(INPUT), path=path) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert status() == 503
    wait_until(lambda: status() == 200)


def test_a_stalled_body_holds_no_place_and_is_refused(busy):
    stalled = [start_request(busy, b"{", length=100) for _ in range(4)]
    np.testing.assert_array_equal(busy.client.run("up", INPUT), OUTPUT)
    for connection in stalled:
        with connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains(tmp_path, workers):
    with gated_server(tmp_path, "--workers", workers, "--threads", workers) as server:
        samples.create_upsampler(server.client, "up")
        with ThreadPoolExecutor(3) as clients, gated.closed(server.env["GATE"]):
            admitted = [clients.submit(server.client.run, "up", INPUT) for _ in range(3)]
            held = ("packwell_running", "packwell_queue_depth")
            wait_until(lambda: sum(map(server.metric, held)) == 3)
            server.process.terminate()
            wait_until(lambda: not server.client.ready())
            assert server.process.poll() is None
        for answer in admitted:
            np.testing.assert_array_equal(answer.result(), OUTPUT)
        assert server.process.wait(PATIENCE) == 0


def infer(server, model="up", **parameters):
    body = {"inputs": [samples.tensor("input", INPUT)], "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


def test_a_timeout_that_passes_in_the_queue(busy):
    before = busy.metric("packwell_inferences_total", model="up")
    with ThreadPoolExecutor(2) as clients, gated.closed(busy.env["GATE"]):
        running = clients.submit(infer, busy, timeout=1)
        wait_for_load(busy, 1, 0)
        patient = clients.submit(infer, busy, timeout=PATIENCE * 10**6)
        wait_for_load(busy, 1, 1)
        assert_refused(infer(busy, timeout=2000), 503, "2000 microseconds", code="timed_out")
    assert [each.result().status_code for each in (running, patient)] == [200, 200]
    assert busy.metric("packwell_inferences_total", model="up") == before + 2


def test_priority_decides_who_runs_next(busy):
    def logged():
        ids = [event["request_id"] for event in busy.events("request")]
        return [each for each in ids if each.startswith("priority-")]

    def send(priority):
        body = {"inputs": [samples.tensor("input", INPUT)], "parameters": {"priority": priority}}
        headers = {"X-Request-Id": f"priority-{priority}"}
        busy.http.post("/v2/models/up/infer", json=body, headers=headers).raise_for_status()

    with ThreadPoolExecutor(3) as clients, gated.closed(busy.env["GATE"]):
        for waiting, priority in enumerate((3, 2, 1)):
            clients.submit(send, priority)
            wait_for_load(busy, 1, waiting)
    wait_until(lambda: len(logged()) == 3)
    assert logged() == ["priority-3", "priority-1", "priority-2"]


def test_overload_refuses_the_tenant_that_fills_the_queue(busy, name):
    samples.create_upsampler(busy.client, name)
    with ThreadPoolExecutor(5) as clients, gated.closed(busy.env["GATE"]):
        greedy = []
        for waiting in range(3):
            greedy.append(clients.submit(infer, busy))
            wait_for_load(busy, 1, waiting)
        time.sleep(0.1)  # The held run becomes a long one, which another model's may pass.
        modest = [clients.submit(infer, busy, name)]
        wait_for_load(busy, 2, 2)
        modest.append(clients.submit(infer, busy, name))
        assert_refused(greedy.pop().result(), 503, "queue is full")
    assert [each.result().status_code for each in (*greedy, *modest)] == [200] * 4


@pytest.mark.parametrize("value", [-1, "soon", None, True, [1], 1.5, 10**30])
def test_a_priority_or_a_timeout_that_is_no_count_has_no_effect(value):
    assert Urgency.of({"priority": value, "timeout": value}) == Urgency()


def test_a_count_may_be_written_as_text():
    assert Urgency.of({"priority": "2", "timeout": 5e3}) == Urgency(2, 5000)


def test_a_request_like_a_quick_one_may_still_take_long(server, name):
    """Quick requests run on the event loop, under a budget that this one passes."""
    net = Net()
    total = net.ReduceSum(net.Range(0, net.input(np.int64(0), "n"), 1), keepdims=0)
    server.client.push_model(name, net.file(total))
    for n in [3] * 20 + [5_000_000, 3]:
        assert server.client.infer(name, np.array(n))[total] == n * (n - 1) // 2
    assert server.metric("packwell_inferences_total", model=name) == 22
    assert server.metric("packwell_inference_failures_total", model=name) == 0
