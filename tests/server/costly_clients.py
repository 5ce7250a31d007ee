"""Clients that cost a server much, for the tests of its limits and for the benchmark."""

import fcntl
import json
import os
import socket
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue

import grpc
import httpx
import numpy as np

from tests.server.grpc import raw
from tests.server.grpc.raw import HEALTH, INFERENCE, RawClient
from tests.server.grpc.support import OPTIONS, message
from tests.server.samples import INPUT, npy, tensor
from tests.support.encoder import QUERY_AND_VALUE, Encoder
from tests.support.server import PATIENCE

MIB = 1 << 20
# Without probing, a call that is not read keeps the small window that it starts with.
_GRPC_OPTIONS = [*OPTIONS, ("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]


def create_enlarger(client, name, answer_bytes):
    """An operator that answers `INPUT` with about so many bytes."""
    client.create_operator(name, "resize_bilinear2d", output_size=int((answer_bytes / 4) ** 0.5))
    return name


def http_request(name, body):
    head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def json_request(**arrays):
    return json.dumps({"inputs": [tensor(name, x) for name, x in arrays.items()]}).encode()


@contextmanager
def unread_http_answer(server, name):
    """Ask for an answer, and give its status without reading the rest."""
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(http_request(name, npy(INPUT)))
        yield int(connection.recv(12, socket.MSG_WAITALL)[9:])


@contextmanager
def _trickling(send):
    """Call `send` five times a second, until the server ends the connection."""

    def repeat():
        with suppress(OSError):
            while not is_done.wait(0.2):
                send()

    is_done = threading.Event()
    (thread := threading.Thread(target=repeat)).start()
    try:
        yield "sending"
    finally:
        is_done.set()
        thread.join()


@contextmanager
def slow_http_body(server, name, nbytes):
    """Send so many bytes of a body at once, and 2 MiB more at 80 KiB a second.

    The server counts that far ahead, so it never has to refuse the rest.
    """
    head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Inference-Header-Content-Length: 100\r\nContent-Length: {nbytes + 2 * MIB}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(head.encode() + bytes(nbytes))
        with _trickling(lambda: connection.sendall(bytes(1 << 14))) as state:
            yield state


@contextmanager
def slow_grpc_message(server, _, nbytes):
    """Do as `slow_http_body` does. The message has yet to name its model."""
    piece = raw.Frame(raw.DATA, 0, 1, bytes(1 << 14))
    with RawClient(server) as client:
        client.call(1, f"{INFERENCE}/ModelInfer", raw.prefixed(b"", nbytes + 2 * MIB), ends=False)
        while client.next(raw.WINDOW_UPDATE).stream != 1:
            pass
        client.send(*[piece] * (nbytes >> 14))
        with _trickling(lambda: client.send(piece)) as state:
            yield state


@contextmanager
def unread_grpc_calls(server, name, count):
    """Make so many calls on one connection, whose window lets no answer through."""
    data = raw.prefixed(message(name, "input", INPUT).SerializeToString())
    with RawClient(server) as client:
        client.send(raw.Frame(raw.SETTINGS, 0, 0, struct.pack(">HI", 4, 0)))
        for stream in range(1, 2 * count, 2):
            client.call(stream, f"{INFERENCE}/ModelInfer", data)
        yield client


def http_status(server, method, path, content, headers):
    """httpx would copy a large body again and again, and hold up this process's other threads."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
        connection.request(method, path, content, headers)
        response = connection.getresponse()
        response.read()
        return response.status


def channel_to(server):
    return grpc.insecure_channel(server.grpc, _GRPC_OPTIONS)


@contextmanager
def unread_grpc_answer(server, name):
    """Ask for an answer on a connection of its own, and never read it."""
    with channel_to(server) as channel:
        request = message(name, "input", INPUT).SerializeToString()
        call = channel.stream_stream(f"{INFERENCE}/ModelInfer")(iter([request]))
        call.initial_metadata()  # It comes with the answer, or with the refusal.
        yield call


def grpc_status(server, path, data, **options):
    """Send these bytes as a message, and return the name of the status and its details."""
    with channel_to(server) as channel:
        try:
            channel.unary_unary(path)(data, timeout=PATIENCE, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", ""


@contextmanager
def watch(server, data=b""):
    """Open a Health/Watch stream on a connection of its own, and give its first status."""
    with channel_to(server) as channel:
        call = channel.unary_stream(f"{HEALTH}/Watch")(data)
        try:
            next(call)
            status = "OK"
        except grpc.RpcError as error:
            status = error.code().name
        yield status


def adapter_form(server, nbytes):
    """Push a base, and return the request that uploads an adapter of about this size for it."""
    base = Encoder()
    server.client.push_model("encoder", base.content)
    with tempfile.TemporaryDirectory() as folder:
        base.adapter(Path(folder), r=nbytes // (len(QUERY_AND_VALUE) * 2 * base.width * 4))
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return httpx.Request("PUT", server.url, files=files)


@contextmanager
def adapters_sent(server, count, form):
    """Upload a form under many names in turn, and give a queue in which the statuses arrive."""
    headers, body = {"content-type": form.headers["content-type"]}, form.read()
    statuses = SimpleQueue()

    def await_status(connection):
        with closing(connection):
            statuses.put(connection.getresponse().status)

    with ThreadPoolExecutor(count) as clients:
        for number in range(count):
            connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
            connection.request("PUT", f"/api/v1/models/adapter-{number}", body, headers)
            clients.submit(await_status, connection)
            time.sleep(0.1)  # for the server to read what the sockets hold
        yield statuses


@contextmanager
def write_lock_of(server):
    """Hold the store's lock, as another worker does during a long import."""
    folder = os.open(server.store / "sources", os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def loop_feeds(turns):
    """The inputs of the loops in tests/graph/costly.py."""
    return {"turns": np.array(turns, np.int64), "x": np.zeros(1, np.float32)}
