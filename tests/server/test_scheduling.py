"""A busy server: the bounded queue, clients that leave, and draining."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.server import gated, samples
from tests.server.samples import INPUT, OUTPUT, assert_refused
from tests.support.server import PATIENCE, Server, wait_until

RUN = "/api/v1/operators/up/run"


def gated_server(folder, *flags):
    environment = {"GATE": str(folder / "gate")}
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
        return busy.http.post(RUN, content=samples.npy(INPUT)).status_code

    busy.client.create_operator("vast", "resize_bilinear2d", output_size=4000)
    with start_request(busy, samples.npy(INPUT), path=RUN.replace("up", "vast")):
        wait_until(lambda: status() == 503)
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
