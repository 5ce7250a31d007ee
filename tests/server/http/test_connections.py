"""Clients that stall, never read, or speak HTTP in a way of their own."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.server import samples
from tests.server.samples import INPUT, tensor
from tests.support.server import Server, wait_until

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n"
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    flags = [f"--{stage}-timeout=1" for stage in ("idle", "header", "body", "send")]
    flags += [f"--max-{size}-bytes={40 << 20}" for size in ("queue", "request")]
    with Server(tmp_path_factory.mktemp("impatient") / "store", *flags) as server:
        server.client.create_operator("resize", "resize_bilinear2d")
        samples.create_upsampler(server.client, "up")
        yield server


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), 20)
    connection.sendall(sent)
    return connection


def until_closed(connection):
    received = b""
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            received += piece
    return received


def request(line, body=b"", headers=b""):
    head = b"%b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % (line, len(body))
    return head + headers + b"\r\n" + body


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", b""),
        (LIVE, b"408"),
        (LIVE + b"\r\n", b"200"),
        (LIVE + b"\r\n\r\n", b"200"),
        (request(b"POST /api/v1/operators/up/run", b"{}")[:-1], b"400"),
        (LIVE + b"Long: " + b"x" * 70_000, b"431"),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", b"400"),
    ],
    ids=["silent", "headers", "idle", "blank line", "body", "long headers", "connect"],
)
def test_a_client_that_never_finishes_is_cut_off(impatient, sent, status):
    assert until_closed(connect(impatient, sent))[9:12] == status


@pytest.mark.breadth
@pytest.mark.parametrize(
    "start", [LIVE + b"Slow: ", request(b"POST /api/v1/operators/up/run", bytes(999))[:-999]]
)
def test_a_trickle_is_no_progress(impatient, start):
    with connect(impatient, start) as connection, pytest.raises(ConnectionError):
        for _ in range(200):
            connection.sendall(b"x")
            time.sleep(0.1)


@pytest.mark.breadth
def test_an_answer_that_is_not_read_frees_its_memory(impatient):
    parameters = {"output_size": 4000, "binary_data_output": True}
    body = json.dumps({"inputs": [tensor("input", INPUT)], "parameters": parameters}).encode()
    with connect(impatient, request(b"POST /api/v1/operators/resize/run", body)) as deaf:
        assert deaf.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: impatient.metric("packwell_queue_bytes") == 0, timeout=20)
        assert len(until_closed(deaf)) < 64_000_000


@pytest.mark.breadth
def test_a_slow_reader_gets_its_whole_answer(impatient):
    parameters = {"output_size": 3000, "binary_data_output": True}
    body = json.dumps({"inputs": [tensor("input", INPUT)], "parameters": parameters}).encode()
    line, size = b"POST /api/v1/operators/resize/run", 0
    with connect(impatient, request(line, body, b"Connection: close\r\n")) as slow:
        while piece := slow.recv(1 << 20, socket.MSG_WAITALL):
            size += len(piece)
            time.sleep(len(piece) / 12e6)
    assert size > 36_000_000


def test_idle_connections_make_way_for_a_probe(tmp_path):
    with Server(tmp_path, "--max-connections", 16) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect(server, LIVE)) for _ in range(40)]
        probe = connect(server, LIVE + b"Connection: close\r\n\r\n")
        assert until_closed(probe).startswith(b"HTTP/1.1 200")
        assert until_closed(idle[0]) == b""


def test_endless_pipelining_is_cut_off(server):
    with connect(server) as connection, pytest.raises(ConnectionError):
        for _ in range(2000):
            connection.sendall((LIVE + b"\r\n") * 1000)


@pytest.mark.parametrize("form", ["whole", "late body", "chunked"])
def test_an_upgrade_is_declined_and_the_body_kept(server, name, form):
    line, body = b"PUT /api/v1/caches/" + name.encode(), b'{"max_bytes": 1000}'
    sent = request(line, body, UPGRADE)
    if form == "chunked":
        sent = sent.replace(b"Content-Length: 19", b"Transfer-Encoding: chunked")
        sent = sent.replace(body, b"13\r\n%b\r\n0\r\n\r\n" % body)
    connection = connect(server, sent[:-5])
    time.sleep(0.1 * (form == "late body"))
    connection.sendall(sent[-5:] + LIVE + UPGRADE + b"Connection: close\r\n\r\n")
    assert until_closed(connection).endswith(b'{"live":true}')
    assert server.client.cache(name)["max_bytes"] == 1000


@pytest.mark.parametrize(
    ("line", "status"), [(b"POST /api/v1/operators/up/run", b"413"), (b"POST /nowhere", b"404")]
)
def test_an_early_refusal_closes_the_connection(server, line, status):
    head = b"%b HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (line, 1 << 30)
    answer = until_closed(connect(server, head))
    assert answer[9:12] == status
    assert b"connection: close" in answer
