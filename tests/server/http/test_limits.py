"""Input past a limit is refused, by a server that could not survive taking it."""

import gzip
import json
import resource
import socket
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from tests.graph.models import Net
from tests.server import samples
from tests.server.samples import INPUT, OUTPUT, assert_refused, tensor
from tests.support.server import PATIENCE, Server

MIB = 1 << 20
RUN = "/api/v1/operators/up/run"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Default limits but for uploads, and only 768 MiB of address space to spare."""
    store = tmp_path_factory.mktemp("capped") / "store"
    flags = "--threads", 1, "--max-model-bytes", MIB
    with Server(store, *flags) as server:
        samples.create_upsampler(server.client, "up")
        pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[0])
        cap = pages * resource.getpagesize() + 768 * MIB
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        yield server
        np.testing.assert_array_equal(server.client.run("up", INPUT), OUTPUT)


def bomb(head=b""):
    """4 GiB of spaces, in 4 MB."""
    return gzip.compress(head) + gzip.compress(b" " * 8 * MIB) * 512


@pytest.mark.parametrize(
    ("line", "headers", "limit"),
    [
        (f"POST {RUN}", f"Content-Length: {256 * MIB + 1}", "--max-request-bytes"),
        (
            f"POST {RUN}",
            f"Content-Type: application/json\r\nContent-Length: {64 * MIB + 1}",
            "--max-json-bytes",
        ),
        ("PUT /api/v1/models/m", f"Content-Length: {MIB + 1}", "--max-model-bytes"),
    ],
)
def test_a_long_body_is_refused_before_it_is_sent(capped, line, headers, limit):
    with socket.create_connection(("127.0.0.1", capped.port), PATIENCE) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode())
        answer = b""
        while not answer.endswith(b"}"):
            answer += connection.recv(1000)
    assert answer.startswith(b"HTTP/1.1 413")
    assert limit.encode() in answer


def test_a_body_of_unknown_length_is_cut_off(capped):
    spaces = (b" " * MIB for _ in range(65))
    assert_refused(capped.http.post(RUN, content=spaces), 413, "--max-json-bytes")
    upload = capped.http.put("/api/v1/models/m", content=iter([bytes(MIB)] * 2))
    assert_refused(upload, 413, "--max-model-bytes")


def test_a_client_that_closes_its_connections_still_reads_the_refusal(capped):
    request = urllib.request.Request(f"{capped.url}/api/v1/models/m", bytes(30 * MIB), method="PUT")
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@pytest.mark.parametrize(
    ("line", "head", "limit"),
    [
        (f"POST {RUN}", b"{", "--max-json-bytes"),
        (f"POST {RUN}", b"\x93NUMPY", "--max-request-bytes"),
        ("PUT /api/v1/models/m", b"", "--max-model-bytes"),
    ],
)
def test_compressed_bombs(capped, line, head, limit):
    content = bomb(head)[:MIB]
    response = capped.http.request(
        *line.split(), content=content, headers={"Content-Encoding": "gzip"}
    )
    assert_refused(response, 413, limit)


@pytest.mark.parametrize(
    ("unit", "count", "status"),
    [(b"[", 10**5, 400), (b'{"a":', 10**4, 400), (b"[],", 20 * MIB, 413), (b"{},", 20 * MIB, 413)],
)
def test_deep_or_wide_nesting(capped, unit, count, status):
    assert_refused(capped.http.post(RUN, content=b'{"inputs":[' + unit * count), status)


@pytest.mark.parametrize("shape", [[2**20] * 4, [1, 2**23, 2**23, 1], [0, 2**62, 2**62, 1]])
@pytest.mark.parametrize("route", ["run", "setup"])
def test_oversized_shapes(capped, shape, route):
    request = {"inputs": [tensor("input", INPUT, shape=shape)]}
    assert_refused(capped.http.post(f"/api/v1/operators/up/{route}", json=request), 413)


def test_a_small_request_for_a_vast_result(capped):
    client, pixel = capped.client, INPUT[:, :, :1]
    client.create_operator("resize", "resize_bilinear2d")
    with pytest.raises(pw.TooLarge):
        client.run("resize", pixel, output_size=2**20)
    request = {"inputs": [tensor("input", pixel)], "parameters": {"output_size": 7000}}
    as_json = capped.http.post("/api/v1/operators/resize/run", json=request)
    assert_refused(as_json, 413, "binary_data_output")


def test_a_small_request_for_vast_work(capped):
    weights = np.ones((1, 700, 700, 1), np.float32)
    capped.client.create_operator("wide", "convolution2d", weights, padding=699)
    with pytest.raises(pw.TooLarge):
        capped.client.setup("wide", (1, 6000, 6000, 1))


@pytest.mark.parametrize(
    "name",
    ["..", ".hidden", "a/b", "../../x", "a\\b", "a b", "a\0", "a\n", "é", "x" * 129, "up/run"],
)
def test_names_with_path_characters(capped, name):
    client = capped.client
    for attempt in (
        lambda: samples.create_upsampler(client, name),
        lambda: samples.create_upsampler(client, "fine", cache=name),
        lambda: client.push_model(name, b""),
        lambda: client.create_cache(name),
        lambda: client.delete_cache(name),
        lambda: client.run(name, INPUT),
        lambda: client.load(name),
    ):
        with pytest.raises(pw.InvalidParameter, match="name"):
            attempt()
    assert [cache["name"] for cache in client.caches()] == ["default"]
    assert [path.name for path in capped.store.parent.iterdir()] == ["store"]


def test_a_message_never_repeats_a_vast_value(capped):
    vast = "x" * MIB
    definition = {"type": "max_pooling2d", "parameters": {"pool_size": vast, vast: 1}}
    response = capped.http.put("/api/v1/operators/vast", json=definition)
    assert (response.status_code, len(response.content) < MIB / 10) == (400, True)
    request = json.dumps({"inputs": [tensor("input", INPUT, shape=vast, datatype=[vast])]})
    assert_refused(capped.http.post(RUN, content=request), 400)


def test_loops_end_at_the_limits_and_new_shapes_are_not_planned(tmp_path):
    with Server(tmp_path, "--max-loop-iterations", 500, "--max-run-bytes", 8 * MIB) as server:
        for grows, reason in ((False, "500 iterations"), (True, "bytes")):
            net = Net()

            def turn(number, go, x, net=net, grows=grows):
                return [go, net.Concat(x, x, axis=0) if grows else net.Neg(x)]

            body = net.body([("i8", 0), ("?", 0), ("f4", 4)], turn)
            server.client.push_model("m", net.file(net.Loop("", "", net.input(INPUT), body=body)))
            with pytest.raises(pw.TooLarge, match=reason):
                server.client.infer("m", INPUT)
        server.client.push_model("scaler", samples.scaler(2))
        samples.create_upsampler(server.client, "up")
        before = server.metric("packwell_planned_runs_total")
        for size in range(2, 30):
            server.client.infer("scaler", np.ones((2, 3, size + 1, size), np.float32))
            server.client.run("up", np.ones((1, size, 3, 1), np.float32))
        assert server.metric("packwell_planned_runs_total") == before + 2
