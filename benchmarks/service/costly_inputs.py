"""Defines the small inputs that could cost a server a great deal, which `costly` sends.

To add one, write a function under `@costly(...)`. It sets the server up, which is not measured,
and returns a function that sends the input and gives its outcome.
"""

import base64
import gzip
import json
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from tests.graph import costly as models
from tests.graph.models import Net, noise
from tests.server import costly_clients as clients
from tests.server.costly_clients import MIB, grpc_status, json_request, loop_feeds
from tests.server.grpc.raw import INFERENCE, field, varint
from tests.server.grpc.support import message
from tests.server.samples import INPUT, npy, scaler
from tests.store.configuration import costly_configs as configs
from tests.support.encoder import Encoder
from tests.support.server import Server, wait_until

Send = Callable[[], object]
Prepare = Callable[[Server], Send]

_HOLD_SECONDS = 1  # for which clients keep what they have, so that the probes meet it
_INFER = "/v2/models/m/infer"


class CostlyInput(NamedTuple):
    name: str
    prepare: Prepare
    flags: tuple[object, ...]
    request_mib: int
    run_mib: int


INPUTS: list[CostlyInput] = []


def costly(
    name: str, *flags: object, request_mib: int = 0, run_mib: int = 0
) -> Callable[[Prepare], Prepare]:
    """Register an input, with its server's flags.

    `request_mib` is what one such request needs for its body, its tensors and its answer, and
    `run_mib` what one run needs. The stated limits allow those besides --max-queue-bytes.
    """

    def register(prepare: Prepare) -> Prepare:
        INPUTS.append(CostlyInput(name, prepare, flags, request_mib, run_mib))
        return prepare

    return register


def http_request(server: Server, method: str, path: str, content: bytes, **headers: str) -> Send:
    return partial(clients.http_status, server, method, path, content, headers)


def _tally(outcomes: Iterable[object]) -> str:
    return ", ".join(f"{count} x {outcome}" for outcome, count in Counter(outcomes).most_common())


def _held(count: int, start: Callable[[], AbstractContextManager[object]]) -> str:
    """Start so many clients, one after another, and keep them all for a moment."""
    with ExitStack() as stack:
        outcomes = [stack.enter_context(start()) for _ in range(count)]
        time.sleep(_HOLD_SECONDS)
        return _tally(outcomes)


def _at_once(count: int, send: Send) -> str:
    with ThreadPoolExecutor(count) as threads:
        return _tally(threads.map(lambda _: send(), range(count)))


def _push_sum(server: Server, dtype: type = np.float32, rank: int = 1) -> None:
    net, x = Net(), np.ones([9] * rank, dtype)
    server.client.push_model("m", net.file(net.ReduceMax(net.input(x, "x"))))
    server.client.infer("m", x)


def _enlarger(server: Server, answer_mib: int) -> None:
    clients.create_enlarger(server.client, "m", answer_mib * MIB)
    server.client.run("m", INPUT, output_size=2)


def _grpc_infer(server: Server, data: bytes, **options: object) -> Send:
    data = field(1, b"m") + data
    return lambda: grpc_status(server, f"{INFERENCE}/ModelInfer", data, **options)[0]


def _load(server: Server, body: object) -> Send:
    return http_request(server, "POST", "/v2/repository/models/m/load", json.dumps(body).encode())


def _json_tensor(unit: bytes, count: int, *inner: int) -> bytes:
    head = b'{"inputs":[{"name":"x","datatype":"FP32","shape":%b,"data":[' % (
        str([count, *inner]).encode()
    )
    return head + (unit + b",") * (count - 1) + unit + b"]}]}"


# Objects that a reader would build


@costly("gRPC: 32 MiB of empty inputs, gzipped", request_mib=32)
def _empty_inputs(server: Server) -> Send:
    return _grpc_infer(server, field(5, b"") * 16 * MIB, compression=grpc.Compression.Gzip)


@costly("gRPC: 16 million typed INT64, gzipped", request_mib=16 + 128)
def _typed_contents(server: Server) -> Send:
    _push_sum(server, np.int64)
    tensor = field(1, b"x") + field(2, b"INT64") + field(3, varint(16 * MIB))
    tensor += field(5, field(3, bytes(16 * MIB)))
    return _grpc_infer(server, field(5, tensor), compression=grpc.Compression.Gzip)


@costly("JSON: two million unknown keys", request_mib=22)
def _unknown_keys(server: Server) -> Send:
    _push_sum(server)
    keys = b"{%b}" % b",".join(b'"%x":0' % n for n in range(2_000_000))
    return http_request(server, "POST", _INFER, keys)


@costly("JSON: 60 MB of numbers in a parameter", request_mib=58)
def _numbers_in_a_parameter(server: Server) -> Send:
    _push_sum(server)
    content = b'{"inputs":[],"parameters":{"a":[%b0]}}' % (b"0.5," * 15_000_000)
    return http_request(server, "POST", _INFER, content)


@costly("JSON: an id of 60 MB, with an emoji", request_mib=58)
def _long_id(server: Server) -> Send:
    _push_sum(server)
    content = '{"inputs":[],"id":"%s\N{GRINNING FACE}"}' % ("a" * 60_000_000)
    return http_request(server, "POST", _INFER, content.encode())


@costly("JSON: a tensor of 60 MB", request_mib=58 + 115)
def _flat_tensor(server: Server) -> Send:
    _push_sum(server)
    return http_request(server, "POST", _INFER, _json_tensor(b"1", 30_000_000))


@costly("JSON: the same in 15 million lists", request_mib=58 + 58 + 129)
def _nested_tensor(server: Server) -> Send:
    _push_sum(server, rank=2)
    return http_request(server, "POST", _INFER, _json_tensor(b"[1]", 15_000_000, 1))


@costly("JSON: the same of bare Infinity", request_mib=58 + 26)
def _infinite_tensor(server: Server) -> Send:
    _push_sum(server)
    return http_request(server, "POST", _INFER, _json_tensor(b"Infinity", 6_700_000))


@costly("JSON: eight such tensors at once", request_mib=58 + 115)
def _many_tensors(server: Server) -> Send:
    return partial(_at_once, 8, _flat_tensor(server))


@costly("JSON: a load with 60 MB of base64", request_mib=4 * 58)
def _long_string(server: Server) -> Send:
    content = b'{"parameters":{"file:1/model.onnx":"%b"}}' % base64.b64encode(bytes(45_000_000))
    return http_request(server, "POST", "/v2/repository/models/m/load", content)


@costly("A form of 30 MiB that is nearly all boundary", request_mib=30)
def _boundaries(server: Server) -> Send:
    content = b'--edge\r\nContent-Disposition: form-data; name="a"\r\n\r\n' + b"\r\n--edg" * (
        30 * MIB // 7
    )
    form = {"content-type": "multipart/form-data; boundary=edge"}
    return http_request(server, "PUT", "/api/v1/models/m", content, **form)


@costly("A model of 24 nested functions")
def _nested_functions(server: Server) -> Send:
    return http_request(server, "PUT", "/api/v1/models/m", models.nested_functions())


@costly("A model of 12 folded ranges", request_mib=256)  # what an import may compute
def _folded_ranges(server: Server) -> Send:
    return http_request(server, "PUT", "/api/v1/models/m", models.folded_ranges())


@costly("A model of 16 million empty nodes, gzipped", request_mib=32)
def _empty_nodes(server: Server) -> Send:
    content = gzip.compress(models.SWARMS["nodes"](16 * MIB))
    return http_request(server, "PUT", "/api/v1/models/m", content, **{"content-encoding": "gzip"})


@costly("A load with 1,500 warm-ups that name one file")
def _many_warm_ups(server: Server) -> Send:
    return _load(server, configs.many_warm_ups())


@costly("A warm-up with the dims [0, 2^62]")
def _absurd_warm_up(server: Server) -> Send:
    config = configs.warm_up_with(configs.ABSURD_DIMS["empty-and-huge"]).encode()
    files = {"config.pbtxt": config, "1/model.onnx": scaler(2)}
    encoded = {f"file:{path}": base64.b64encode(data).decode() for path, data in files.items()}
    return _load(server, {"parameters": encoded})


@costly("An adapter whose rank_pattern backtracks")
def _backtracking(server: Server) -> Send:
    def send() -> str:
        with tempfile.TemporaryDirectory() as folder:
            Encoder().adapter(Path(folder), rank_pattern={".?" * 40 + "!": 2})
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return str(server.http.put("/api/v1/models/m", files=files).status_code)

    server.client.push_model("encoder", Encoder().content)
    return send


# Bytes that clients make a worker hold


@costly("40 clients do not read 40 MiB each", request_mib=40, run_mib=40)
def _unread_http(server: Server) -> Send:
    _enlarger(server, 40)
    return partial(_held, 40, partial(clients.unread_http_answer, server, "m"))


@costly("gRPC: 8 such, each after the last timed out", "--send-timeout=1", run_mib=40)
def _unread_grpc(server: Server) -> Send:
    def send() -> str:
        with ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(clients.unread_grpc_answer(server, "m"))
                time.sleep(2)
            return f"{server.metric('packwell_queue_bytes'):.0f} bytes held"

    _enlarger(server, 40)
    return send


@costly("gRPC: 40 clients send 30 MiB each at once", request_mib=30)
def _many_messages(server: Server) -> Send:
    _push_sum(server)
    tensor = field(1, b"x") + field(2, b"FP32") + field(3, varint(30 * MIB // 4))
    return partial(_at_once, 40, _grpc_infer(server, field(5, tensor) + field(7, bytes(30 * MIB))))


@costly("Three uploads at 80 KiB/s hold all of the queue's bytes", request_mib=17)
def _slow_uploads(server: Server) -> Send:
    def send() -> str:
        with ExitStack() as stack:
            for name, mib in (("a", 53), ("b", 12), ("c", 4)):
                stack.enter_context(clients.slow_http_body(server, name, mib * MIB))
            time.sleep(0.5)
            started = time.perf_counter()
            wait_until(lambda: request() == 200, "room for another model", 20)
            return f"10 MiB served in {time.perf_counter() - started:.1f} s"

    _push_sum(server)
    request = http_request(server, "POST", _INFER, npy(np.ones(10 * MIB // 4, np.float32)))
    return send


@costly("gRPC: 7,500 unread answers of 14 KB", request_mib=7500 * 12 // 1024)  # the open calls
def _small_unread_answers(server: Server) -> Send:
    def send() -> str:
        with ExitStack() as stack:
            for _ in range(30):
                stack.enter_context(clients.unread_grpc_calls(server, "m", 250))
            time.sleep(6)
            return f"{server.metric('packwell_queue_bytes') / MIB:.0f} MiB counted"

    clients.create_enlarger(server.client, "m", 14_000)
    for _ in range(50):
        server.client.run("m", INPUT)
    return send


@costly("gRPC: 20 Watch calls with 30 MiB each")
def _large_watches(server: Server) -> Send:
    return partial(_held, 20, partial(clients.watch, server, field(15, bytes(30 * MIB))))


@costly("24 adapters of 24 MiB wait for the write lock", request_mib=48)
def _waiting_adapters(server: Server) -> Send:
    def send() -> str:
        with ExitStack() as sending, clients.write_lock_of(server):
            statuses = sending.enter_context(clients.adapters_sent(server, 24, form))
            time.sleep(_HOLD_SECONDS)
        return _tally(statuses.get(timeout=60) for _ in range(24))

    form = clients.adapter_form(server, 24 * MIB)
    return send


@costly("A 36 MB answer in JSON, gzipped", request_mib=36 + 206, run_mib=36)
def _long_text(server: Server) -> Send:
    _enlarger(server, 34)
    content, headers = json_request(input=INPUT), {"accept-encoding": "gzip"}
    return http_request(server, "POST", _INFER, content, **headers)


# Places that clients keep


@costly("gRPC: 60 silent Watch streams, and 40 connections", "--max-connections=40")
def _idle_streams(server: Server) -> Send:
    return partial(_held, 60, partial(clients.watch, server))


def _cut_off(server: Server, sent: bytes) -> str:
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent)
        return connection.recv(12)[9:].decode() or "closed"


@costly("Unfinished headers", "--header-timeout=2")
def _unfinished_headers(server: Server) -> Send:
    return partial(_cut_off, server, b"GET / HTTP/1.1\r\n")


@costly("An idle connection", "--idle-timeout=2")
def _idle_connection(server: Server) -> Send:
    return partial(_cut_off, server, b"")


# Work


@costly("gRPC: 20 channels make 200 tiny calls each at once")
def _burst(server: Server) -> Send:
    def send() -> str:
        with ExitStack() as stack:
            channels = [stack.enter_context(clients.channel_to(server)) for _ in range(20)]
            methods = [channel.unary_unary(f"{INFERENCE}/ModelInfer") for channel in channels]
            calls = [method.future(data, timeout=60) for method in methods for _ in range(200)]
            return _tally(call.code().name for call in calls)

    _push_sum(server)
    data = message("m", "x", np.ones(9, np.float32)).SerializeToString()
    return send


@costly("20 pads to 16 million", run_mib=1024)
def _padded_sums(server: Server) -> Send:
    server.client.push_model("m", models.padded_sums())
    return http_request(server, "POST", _INFER, npy(np.float32([1])))


@costly("A Loop of 999,999 turns that each need a plan")
def _replanning(server: Server) -> Send:
    server.client.push_model("m", models.changing_slices())
    server.client.infer("m", loop_feeds(1))
    return http_request(server, "POST", _INFER, json_request(**loop_feeds(999_999)))


@costly("The same, and its client leaves")
def _client_leaves(server: Server) -> Send:
    def send() -> str:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(clients.http_request("m", json_request(**loop_feeds(999_999))))
            time.sleep(0.5)
        left = time.perf_counter()
        wait_until(lambda: not server.metric("packwell_running"), "the run's end", 60)
        return f"ends in {time.perf_counter() - left:.2f} s"

    _replanning(server)
    return send


@costly("That Loop with 0 turns until it is quick, then 30")
def _on_the_event_loop(server: Server) -> Send:
    server.client.push_model("m", models.changing_slices())
    for _ in range(50):
        server.client.infer("m", loop_feeds(0))
    return http_request(server, "POST", _INFER, json_request(**loop_feeds(30)))


@costly("A cold model waits for a running one's room", "--workers=2", f"--memory-budget={24 * MIB}")
def _one_waiter(server: Server) -> Send:
    def run(name: str, turns: int) -> object:
        content = json_request(turns=np.array(turns), x=np.zeros((1, 2048), np.float32))
        return http_request(server, "POST", f"/v2/models/{name}/infer", content)()

    def send() -> str:
        with ThreadPoolExecutor(9) as threads:
            running = threads.submit(run, "running", 4000)
            time.sleep(0.5)
            cold = [threads.submit(run, "cold", 1) for _ in range(8)]  # so as to meet both workers
            return _tally(future.result() for future in (running, *cold))

    for seed, name in enumerate(("cold", "running")):
        net = Net()
        weights = net.constant(noise(2048, 2048, seed=seed))
        turns, x = net.input(np.int64(0), "turns"), net.input(noise(1, 2048), "x")

        def turn(number: str, go: str, x: str, net: Net = net, weights: str = weights) -> list[str]:
            return [go, net.MatMul(x, weights)]

        body = net.body([*models.TURN, ("f4", 2)], turn)
        server.client.push_model(name, net.file(net.Loop(turns, "", x, body=body)))
        run(name, 1)
    return send


@costly("480 versions of one name")
def _many_versions(server: Server) -> Send:
    def send() -> str:
        seconds = []
        for version in range(1, 481):
            content, started = scaler(version), time.perf_counter()
            server.client.push_model("m", content, version=version)
            seconds.append(time.perf_counter() - started)
        first, last = (1000 * np.median(some) for some in (seconds[:40], seconds[-40:]))
        return f"{first:.0f} ms at first, {last:.0f} at last"

    return send
